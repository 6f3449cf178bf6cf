"""What a method is given and what it gives back.

A method proposes candidate captions from images and their similar examples. `inference.py` does the rest: an image's
own caption, familiarity, the choice among the candidates, and the confidence.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.base import Features
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.evidence import Word
from memcap_ray.memory.facts import GivenFacts
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.memory.settings import MethodSettings, TuneConfig
from memcap_ray.models.store import Model

TuningStep = Sequence[Mapping[str, Any]]
"""One step of tuning: some changes, each of which is tried on the best settings so far."""


@dataclass(frozen=True)
class Query:
    features: Features
    images: Sequence[SimilarImage] = ()
    """The bank's most similar images, the nearest first. Facts count towards that, if any are given."""
    texts: Sequence[SimilarImage] = ()
    """The bank's captions with no image that match this image best."""
    facts: GivenFacts = field(default_factory=lambda: GivenFacts({}))
    lookalikes: Sequence[SimilarImage] = ()
    """The nearest few by the image alone. They say whether it is familiar, or is itself in the bank."""

    def similar(self, count: int) -> list[SimilarImage]:
        return [*self.images[:count], *self.texts[:count]]


@dataclass(frozen=True)
class Candidate:
    text: str
    score: float = 0.0
    """The method's own score, such as a mean log-probability. The vote multiplies it by its `likelihood`."""
    bonus: float = 0.0
    """Added to its agreement in a vote, with no weight."""
    log_probs: Sequence[float] = ()
    """The log-probability of each token that the method chose, if it has probabilities."""
    truncated: bool = False
    is_pooled: bool = False
    """Whether it came from another method than the bank's own."""
    explain: Callable[[], list[Word]] = field(default=list, repr=False)
    """Gives the evidence. It is called only for the winner, and only if evidence was asked for."""


@dataclass(frozen=True)
class Proposal:
    candidates: Sequence[Candidate]
    """The method's first choice comes first."""
    voters: tuple[Sequence[SimilarImage], np.ndarray] | None = None
    """Similar examples and their weights, if the method has weighted them in its own way."""
    failure: str | None = None
    """Why there is no candidate, if that is an error for this image alone, such as a model's refusal."""


class Method(ABC):
    """An instance serves one batch of images. Tuning asks it many times, so it may keep what it can use again."""

    Settings: ClassVar[type[MethodSettings]]
    READS_WORD_INDEX: ClassVar[bool] = False
    READS_WORD_VECTORS: ClassVar[bool] = False

    def __init__(self, model: Model, memory: Memory | None, queries: Sequence[Query], tuning: bool = False) -> None:
        self.model, self.memory, self.queries, self.tuning = model, memory, queries, tuning
        self.tag_separator = memory.bank.manifest.tag_separator if memory else None

    @abstractmethod
    def propose(self, settings: Any, config: DecodeConfig, evidence: bool) -> list[Proposal]:
        """Return a proposal for each query, with up to `config.beam` candidates if it searches for them.

        A method should respect the prefix, the required and banned words, and the query's facts. If it does not, its
        text is edited afterwards so that it does.
        """

    @classmethod
    def why_not(cls, model: Model) -> str | None:
        """Return what this model lacks for the method, if anything."""
        return None

    @classmethod
    def suits(cls, bank: Bank) -> bool:
        """Return whether it is worth racing on this bank's captions."""
        return True

    @classmethod
    def needs_examples(cls, settings: Any) -> bool:
        """Return whether it can caption only from similar examples, and so not with an empty bank or none."""
        return True

    @classmethod
    def steps(cls, memory: Memory, config: TuneConfig) -> Sequence[TuningStep]:
        """Return what tuning tries."""
        return ()

    @classmethod
    def batch_size(cls, model: Model, memory: Memory | None, settings: Any, config: DecodeConfig, at_most: int) -> int:
        """Return how many images fit in memory at once."""
        return at_most

    @classmethod
    def describe(cls, settings: Any) -> str:
        """Return the method and its settings in a few words, for logs and reports."""
        return cls.Settings.METHOD
