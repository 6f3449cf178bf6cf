"""The decoder seam. Search, SCST, the bank and serving know this much about a model and no more.

Shapes: R rows being decoded, V vocabulary, H context width, M regions, N real tokens of a batch of captions.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from memcap_ray.models.batch import Captions, Regions


@dataclass
class Step:
    log_probs_RV: Tensor
    """Normalised, in float32 or wider."""
    context_RH: Tensor
    """The vector that enters the output layer: the key of Fei's memory."""
    attention_RM: Tensor
    state: Any
    recall: Any = None
    """What the memory contributed, when this decoder has one."""


class Decoder(Protocol):
    """A state is opaque, and is never changed in place: a search may step or reorder one twice."""

    def start(self, regions: Regions) -> Any:
        """The state before the first word: one row for each image."""
        ...

    def step(self, state: Any, tokens_R: Tensor) -> Step:
        """Read each row's last token (START at first) and predict the next."""
        ...

    def reorder(self, state: Any, rows_R: Tensor) -> Any:
        """The state of the given rows, which may repeat some and leave others out."""
        ...


class TrainableDecoder(nn.Module, ABC):
    """A decoder with weights. A parameter that has a row for each token has the vocabulary as its first axis."""

    context_width: int

    @abstractmethod
    def start(self, regions: Regions) -> Any: ...

    @abstractmethod
    def step(self, state: Any, tokens_R: Tensor) -> Step: ...

    @abstractmethod
    def reorder(self, state: Any, rows_R: Tensor) -> Any: ...

    @abstractmethod
    def contexts(self, regions: Regions, captions: Captions) -> Tensor:
        """`contexts_NH`: what stepping through the captions would give, computed at once."""

    @abstractmethod
    def log_probs(self, regions: Regions, captions: Captions) -> Tensor:
        """`log_probs_NV`: what stepping through the captions would give, computed at once."""

    @abstractmethod
    def loss(self, regions: Regions, captions: Captions, label_smoothing: float = 0.0) -> Tensor:
        """The XE objective, summed over the captions. Every parameter takes part in it."""
