"""Whether captions could be published: how many have no false word, and how much of what there was to say they say.

A word is false if it is in neither a reference nor the image's facts. That is strict: a synonym counts as false too.

Shapes: I images.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memcap_ray.data.dataset import Example
from memcap_ray.memory.facts import known_facts
from memcap_ray.memory.settings import Fact
from memcap_ray.metrics.coco import paired_bootstrap
from memcap_ray.text.splitting import terms

MEASURES = ("no_false_word", "words_said", "CIDEr")
_RESAMPLES = 2000


def true_terms(example: Example, facts: Sequence[Fact], tag_separator: str | None) -> set[str]:
    texts = [*example.captions, *known_facts(example.facts, facts).values()]
    return {term for text in texts for term in terms(text, tag_separator)}


@dataclass(frozen=True)
class Measured:
    """One system's results for each image."""

    no_false_word: np.ndarray
    """An empty caption does not count."""
    words_said: np.ndarray
    """The share of a reference's words that the caption has, for the reference of which it has most."""
    CIDEr: np.ndarray

    @classmethod
    def of(
        cls,
        captions: Sequence[str],
        examples: Sequence[Example],
        cider_I: np.ndarray,
        facts: Sequence[Fact],
        tag_separator: str | None,
    ) -> "Measured":
        right, said = [], []
        for caption, example in zip(captions, examples, strict=True):
            ours = set(terms(caption, tag_separator))
            right.append(bool(ours) and ours <= true_terms(example, facts, tag_separator))
            references = (set(terms(text, tag_separator)) for text in example.captions)
            said.append(max(len(ours & theirs) / max(1, len(theirs)) for theirs in references))
        return cls(np.array(right, np.float64), np.array(said), cider_I)

    def among(self, chosen_I: np.ndarray) -> "Measured":
        return Measured(*(values_I[chosen_I] for values_I in vars(self).values()))

    def summary(self, ours: "Measured | None" = None) -> dict[str, Any]:
        """Return each measure's mean and 95% interval and, for a control, how far `ours` is ahead of it."""
        row: dict[str, Any] = {"images": len(self.CIDEr)}
        for name, values_I in vars(self).items():
            _, *interval = paired_bootstrap(values_I, 0 * values_I, resamples=_RESAMPLES)
            if name == "no_false_word":
                interval = list(binomial_interval(int(values_I.sum()), len(values_I)))
            row[name] = {"mean": float(values_I.mean()), "interval": interval}
            if ours:
                lead, *interval = paired_bootstrap(getattr(ours, name), values_I, resamples=_RESAMPLES)
                row[name]["our_lead"] = {"mean": lead, "interval": interval}
        return row


def binomial_interval(right: int, count: int, tail: float = 0.025) -> tuple[float, float]:
    """Return the exact (Clopper-Pearson) bounds on a share. Each is wrong with probability `tail` at most."""
    from scipy.special import betaincinv  # slow to import, and only a report needs it

    low = betaincinv(right, count - right + 1, tail) if right else 0.0
    high = betaincinv(right + 1, count - right, 1 - tail) if right < count else 1.0
    return float(low), float(high)
