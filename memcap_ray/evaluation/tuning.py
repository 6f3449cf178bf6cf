"""Choosing a method's settings by the score of its captions on held-back images, and calibrating their confidence.

Likelihood misleads here: it favours settings that decode worse.

Shapes: B images, G whole-image width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memcap_ray.choosing import Choice, choose, propose, search_config
from memcap_ray.core.progress import log
from memcap_ray.evaluation.split import Split
from memcap_ray.inference import batch_size, decode_config, look_up, similar_needed
from memcap_ray.memory import confidence
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.memory.settings import Calibration, MethodSettings, TuneConfig
from memcap_ray.methods import merged, method_named, settings_of
from memcap_ray.methods.base import Proposal
from memcap_ray.metrics.cider import Cider
from memcap_ray.models.store import Model

_CALIBRATION_CAPTIONS = 2
"""With fewer different captions than this, no caption could have been wrong."""


@dataclass
class Trial:
    settings: MethodSettings
    by_image: list[np.ndarray]
    """Each dataset's CIDEr for each of its images."""

    @property
    def ciders(self) -> list[float]:
        return [float(scores.mean()) for scores in self.by_image]

    @property
    def score(self) -> float:
        """The geometric mean, so that a domain with high scores does not drown one with low."""
        return math.exp(np.mean(np.log1p(self.ciders))) - 1

    def to_dict(self) -> dict[str, Any]:
        return {"settings": describe(self.settings), "CIDEr": self.score, "by_dataset": self.ciders}


class Tuner:
    """Tunes one method, a step at a time. At each step the best score wins, and of equal scores the first tried.

    The settings that it starts from are only the base of the first step, and have no claim of their own.
    """

    def __init__(
        self, model: Model, memory: Memory, splits: Sequence[Split], start: MethodSettings, config: TuneConfig
    ) -> None:
        self.memory, self.splits, self.start, self.decode = memory, splits, start, decode_config(model)
        method = method_named(start.METHOD)
        self.steps = method.steps(memory, config)
        self.scorers = [Cider(split.references, memory.bank.manifest.tag_separator) for split in splits]
        self.trials: dict[str, Trial] = {}
        self._last: tuple[object, list[list[list[Proposal]]]] = None, []

        possible = [start, *(self._changed(start, change) for step in self.steps for change in step)]
        possible = [settings.in_effect(memory.leaves_one_out) for settings in possible]
        count = max(map(similar_needed, possible))
        size = min(batch_size(model, memory, settings, self.decode) for settings in possible)
        self.batches = [
            [method(model, memory, look_up(memory, features, count), tuning=True) for features in split.features(size)]
            for split in splits
        ]

    def tune(self) -> Trial:
        best: Trial | None = None
        for step in filter(None, self.steps):
            tried = [self.trial(self._changed(best.settings if best else self.start, change)) for change in step]
            best = max([*filter(None, [best]), *tried], key=lambda trial: trial.score)
        return best or self.trial(self.start)

    def trial(self, settings: MethodSettings) -> Trial:
        if (name := settings.model_dump_json()) not in self.trials:
            captions = [[choice.winner.text for choice in choices] for choices in self.choices(settings)]
            by_image = [scorer.score(texts) for scorer, texts in zip(self.scorers, captions, strict=True)]
            self.trials[name] = Trial(settings, by_image)
            log.info("  %s: CIDEr %s", describe(settings), " and ".join(f"{one.mean():.1f}" for one in by_image))
        return self.trials[name]

    def choices(self, settings: MethodSettings) -> list[list[Choice]]:
        """Return each split's choices. Votes that are tried one after another share their candidates."""
        settings = settings.in_effect(self.memory.leaves_one_out)
        search = settings.model_dump_json(exclude={"consensus"}), search_config(settings, self.decode, None)
        if (key := (search, bool(settings.consensus))) != self._last[0]:
            self._last = key, [[propose(batch, settings, self.decode) for batch in split] for split in self.batches]
        return [
            [choice for pair in zip(*split, strict=True) for choice in choose(*pair, settings, self.decode)]
            for split in zip(self.batches, self._last[1], strict=True)
        ]

    def calibrate(self, settings: MethodSettings) -> Calibration | None:
        """Fit the confidence to these settings' captions, and find how far off an unfamiliar image is."""
        separator, by_split = self.memory.bank.manifest.tag_separator, self.choices(settings)
        thresholds = []
        for choices in by_split:
            images_BG = np.stack([choice.query.features.image_G for choice in choices])
            nearest_B = np.array([choice.query.images[0].similarity for choice in choices if choice.query.images])
            if self.memory.bank.manifest.counts.searched > self.memory.bank.manifest.counts.texts:
                thresholds.append(confidence.familiarity_threshold(images_BG, nearest_B))
        familiar_from = min(thresholds, default=None)

        choices = [choice for of_split in by_split for choice in of_split]
        references = [captions for split in self.splits for captions in split.references]
        images = len(np.unique(unit(np.stack([choice.query.features.image_G for choice in choices])), axis=0))
        rows = [choice.signals() for choice in choices]
        if images < confidence.FEW_IMAGES or len(set(map(tuple, references))) < _CALIBRATION_CAPTIONS or not all(rows):
            return Calibration(familiar_from=familiar_from)
        pairs = zip(choices, references, strict=True)
        overlaps_B = np.array(
            [confidence.word_overlap(choice.winner.text, texts, separator) for choice, texts in pairs]
        )
        ceiling = round((images + 1) / (images + 2), 3)  # Laplace's rule, for when every caption was right
        coefficients = confidence.fit_confidence(rows, overlaps_B)
        return Calibration(coefficients=coefficients, ceiling=ceiling, familiar_from=familiar_from)

    @staticmethod
    def _changed(settings: MethodSettings, change: Any) -> MethodSettings:
        return settings_of(settings.METHOD, merged(settings.model_dump(), change))


def describe(settings: MethodSettings) -> str:
    text = method_named(settings.METHOD).describe(settings)
    vote = settings.in_effect(leaves_one_out=False).consensus
    return f"{text}, and a vote of {vote.images} images (likelihood {vote.likelihood:g})" if vote else text
