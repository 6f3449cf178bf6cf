"""Choosing a method's settings by the score of its captions on held-back images.

Likelihood misleads here: it favours settings that decode worse. Where the images have facts, each is captioned both
with them and without, since users do both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import methodcaller
from typing import Any

import numpy as np

from memcap_ray.choosing import Ballot, Choice, ballots_of, choose, search_config
from memcap_ray.core.batches import batched
from memcap_ray.core.progress import log
from memcap_ray.evaluation.split import Split
from memcap_ray.inference import batch_size, decode_config, look_up, similar_needed
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import MethodSettings
from memcap_ray.methods import merged, method_named, settings_of
from memcap_ray.methods.base import Method, Proposal, Query, TuningStep
from memcap_ray.metrics.cider import Cider, bounded
from memcap_ray.models.store import Model


@dataclass
class Trial:
    settings: MethodSettings
    by_image: list[np.ndarray]
    """Each split's CIDEr for each of its images."""

    @property
    def ciders(self) -> list[float]:
        return [float(scores.mean()) for scores in self.by_image]

    @property
    def cider(self) -> float:
        return _overall(self.ciders)

    @property
    def score(self) -> float:
        """What tuning compares. See `bounded` for why it is not the CIDEr itself."""
        return _overall([float(bounded(scores).mean()) for scores in self.by_image])

    def to_dict(self) -> dict[str, Any]:
        return {
            "settings": describe(self.settings),
            "score": self.score,
            "CIDEr": self.cider,
            "by_dataset": self.ciders,
        }


def _overall(means: Sequence[float]) -> float:
    """Take the geometric mean, so that a domain with high scores does not drown one with low."""
    return math.exp(np.mean(np.log1p(means))) - 1


class Tuner:
    """Tries methods and settings on the same images, whose similar examples are looked up once."""

    def __init__(self, model: Model, memory: Memory, splits: Sequence[Split]) -> None:
        self.model, self.memory, self.decode = model, memory, decode_config(model)
        with_facts = [split for split in splits if split.has_facts(memory.bank.manifest.facts)]
        self.splits = [*splits, *(split.without_facts() for split in with_facts)]
        self.originals = [*splits, *with_facts]
        """Each of `splits` with all its facts."""
        self.scorers = [Cider(split.references, memory.bank.manifest.tag_separator) for split in self.splits]
        self.trials: dict[str, Trial] = {}
        self._queries: tuple[int, list[list[Query]]] = 0, []
        self._batches: tuple[tuple[str, int] | None, list[list[Method]]] = None, []
        self._searched: dict[str, list[list[Proposal]]] = {}
        self._ballots: tuple[object, list[list[Ballot]]] = None, []

    def tune(self, start: MethodSettings, steps: Sequence[TuningStep]) -> Trial:
        """At each step the best score wins, and of equal scores the first tried.

        `start` is only the base of the first step, and has no claim of its own.
        """
        possible = [start, *(_changed(start, change) for step in steps for change in step)]
        self._look_up(max(similar_needed(self._in_effect(settings), self.memory) for settings in possible))
        best: Trial | None = None
        for step in filter(None, steps):
            tried = [self.trial(_changed(best.settings if best else start, change)) for change in step]
            best = max([*filter(None, [best]), *tried], key=lambda trial: trial.score)
        return best or self.trial(start)

    def trial(self, settings: MethodSettings) -> Trial:
        if (name := settings.METHOD + settings.model_dump_json()) not in self.trials:
            captions = [[choice.winner.text for choice in choices] for choices in self.choices(settings)]
            by_image = [scorer.score(texts) for scorer, texts in zip(self.scorers, captions, strict=True)]
            trial = self.trials[name] = Trial(settings, by_image)
            labels = (
                "" if split is original else " with no facts"
                for split, original in zip(self.splits, self.originals, strict=True)
            )
            ciders = " and ".join(f"{cider:.1f}{label}" for cider, label in zip(trial.ciders, labels, strict=True))
            log.info("  %s: score %.1f, CIDEr %s", describe(settings), trial.score, ciders)
        return self.trials[name]

    def choices(self, settings: MethodSettings) -> list[list[Choice]]:
        """Return each split's choices. Votes that are tried one after another share their ballots."""
        settings = self._in_effect(settings)
        if (key := (self._search_key(settings), settings.pooled)) != self._ballots[0]:
            splits = zip(self._methods(settings), self._proposals(settings), strict=True)
            self._ballots = key, [self._ballots_of(batches, proposals, settings) for batches, proposals in splits]
        return [[choose(ballot, settings, self.decode) for ballot in ballots] for ballots in self._ballots[1]]

    def _search_key(self, settings: MethodSettings) -> str:
        """Return the settings that a method's own candidates depend on. A vote matters only by widening the beam."""
        own = settings.model_dump_json(exclude={"consensus", "pooled"})
        return repr((settings.METHOD, own, search_config(settings, self.decode, None), bool(settings.consensus)))

    def _proposals(self, settings: MethodSettings) -> list[list[Proposal]]:
        """Return each split's proposals. They are kept, since the best settings are asked for again later."""
        if (key := self._search_key(settings)) not in self._searched:
            config = search_config(settings, self.decode, self.memory.bank.manifest.tag_separator)
            search = methodcaller("propose", settings, config, evidence=False)
            self._searched[key] = [
                [_without_evidence(proposal) for batch in batches for proposal in search(batch)]
                for batches in self._methods(settings)
            ]
        return self._searched[key]

    def _ballots_of(self, batches: list[Method], proposals: list[Proposal], settings: MethodSettings) -> list[Ballot]:
        remaining, ballots = iter(proposals), []
        for batch in batches:
            ballots += ballots_of(batch, list(islice(remaining, len(batch.queries))), settings, self.decode)
        return ballots

    def _in_effect(self, settings: MethodSettings) -> MethodSettings:
        return settings.in_effect(self.memory.leaves_one_out)

    def _look_up(self, count: int) -> list[list[Query]]:
        if count > self._queries[0]:
            looked_up = [
                [query for features in split.features() for query in look_up(self.memory, features, count)]
                for split in self.splits
            ]
            self._queries, self._batches = (count, looked_up), (None, [])
        return self._queries[1]

    def _methods(self, settings: MethodSettings) -> list[list[Method]]:
        """Return each split's batches. They last while the method is tuned, since they keep what can be used again."""
        queries = self._look_up(similar_needed(settings, self.memory))
        size = batch_size(self.model, self.memory, settings, self.decode)
        name, made_for = settings.METHOD, self._batches[0]
        if not (made_for and made_for[0] == name and made_for[1] <= size):
            method = method_named(name)
            batches = [
                [method(self.model, self.memory, batch, tuning=True) for batch in batched(of_split, size)]
                for of_split in queries
            ]
            self._batches = (name, size), batches
        return self._batches[1]


def _without_evidence(proposal: Proposal) -> Proposal:
    """Drop each candidate's `explain`, which keeps the whole search in memory: megabytes for each image."""
    return replace(proposal, candidates=[replace(candidate, explain=list) for candidate in proposal.candidates])


def _changed(settings: MethodSettings, change: Any) -> MethodSettings:
    return settings_of(settings.METHOD, merged(settings.model_dump(), change))


def describe(settings: MethodSettings) -> str:
    text = method_named(settings.METHOD).describe(settings)
    if vote := settings.in_effect(leaves_one_out=False).consensus:
        pooled = "".join(f", pooled with {name} (lead {vote.lead:g})" for name in settings.pooled)
        text += f"{pooled}, and a vote of {vote.images} images (likelihood {vote.likelihood:g})"
    return text
