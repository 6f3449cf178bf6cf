"""How far to trust a caption, and whether its image is like any that the bank holds.

A caption's confidence estimates its word overlap: the F1 score of its words against the nearest reference.

Shapes: B captions, S signals, I similar examples, G whole-image width.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from memcap_ray.memory.consensus import agreement
from memcap_ray.memory.retrieval.neighbours import SimilarImage, unit
from memcap_ray.memory.settings import Calibration
from memcap_ray.text.words import plain_words

SIMILAR_IMAGES = 32
"""How many examples a caption is compared with."""
FAMILIAR_TEXT = 0.08
"""A caption with no image makes an image familiar from this cosine. SigLIP 2 gives a fitting one about 0.14."""
_LOWEST_LOG_PROBABILITY = -10.0
_SHRINKAGE = 2.0
"""The L2 penalty on the standardised coefficients, which matters only with few tuning images."""


def word_overlap(caption: str, references: Sequence[str]) -> float:
    ours = Counter(plain_words(caption))
    theirs = (Counter(plain_words(text)) for text in references)
    return max(2 * (ours & one).total() / max(1, ours.total() + one.total()) for one in theirs)


def mean_probability(log_probs: Sequence[float]) -> float:
    """Return the tokens' geometric mean probability, which is the confidence until a bank is calibrated."""
    return math.exp(np.maximum(log_probs or [0.0], _LOWEST_LOG_PROBABILITY).mean())


@lru_cache(8192)
def _word_set(text: str) -> frozenset[str]:
    return frozenset(plain_words(text))


def signals(
    caption: str, log_probs: Sequence[float], similar: Sequence[SimilarImage], weights_I: np.ndarray
) -> dict[str, float]:
    """Compute the regression's inputs. A word's support is the weight of the examples whose captions have it."""
    words = list(dict.fromkeys(plain_words(caption))) or [""]
    support = np.zeros(len(words))
    for one, weight in zip(similar, weights_I.tolist(), strict=True):
        for text in one.captions:
            support += weight / len(one.captions) * np.array([word in _word_set(text) for word in words])
    support, nearest = support.clip(0, 1), [one.similarity for one in similar[:8]]
    return {
        "bias": 1.0,
        "similarity": -math.log(max(1 - nearest[0], 0) + 0.02),
        "margin": nearest[0] - float(np.mean(nearest)),
        "mean_probability": mean_probability(log_probs),
        "least_probability": math.exp(min(log_probs, default=0)),
        "agreement": float(agreement([caption], similar, weights_I)[0]),
        "mean_support": float(support.mean()),
        "least_support": float(support.min()),
        "first_support": float(support[0]),  # no word before it narrows the choice, and in a title it is the brand
    }


def confidence(calibration: Calibration, found: dict[str, float]) -> float:
    logit = sum(calibration.coefficients.get(name, 0) * value for name, value in found.items())
    return (1 + math.tanh(logit / 2)) / 2


def fit_confidence(rows: Sequence[dict[str, float]], overlaps_B: np.ndarray) -> dict[str, float]:
    """Fit the logistic regression, and return its coefficients for the signals as they come.

    More of any signal is better, so no coefficient may be negative. On few images, noise would otherwise make one so.
    """
    from scipy.optimize import minimize  # slow to import, and only tuning needs it

    raw_BS = np.array([list(row.values()) for row in rows])
    mean_S, spread_S = raw_BS.mean(0), np.maximum(raw_BS.std(0), 0.01)
    mean_S[0], spread_S[0] = 0, 1
    inputs_BS, penalty_S = (raw_BS - mean_S) / spread_S, np.append(0.1, np.full(len(mean_S) - 1, _SHRINKAGE))

    def loss(fitted_S: np.ndarray) -> float:
        logits_B = inputs_BS @ fitted_S
        return (np.logaddexp(0, logits_B) - overlaps_B * logits_B).sum() + penalty_S @ fitted_S**2 / 2

    bounds = [(None, None), *[(0, None)] * (len(mean_S) - 1)]
    fitted_S = minimize(loss, np.zeros(len(mean_S)), bounds=bounds).x
    fitted_S /= spread_S
    fitted_S[0] -= fitted_S @ mean_S
    return {name: round(value, 5) for name, value in zip(rows[0], fitted_S.tolist(), strict=True)}


def familiarity_threshold(images_BG: np.ndarray, nearest_B: np.ndarray) -> float:
    """Choose `familiar_from`, given held-out images and each one's similarity to its nearest in the bank.

    It lies half-way between the loneliest twentieth of them and two that are picked at random. So it is low for a bank
    of everything, and a bank of near-copies does not disown the next image that differs a little.
    """
    units_BG, lonely = unit(images_BG), float(np.quantile(nearest_B, 0.05))
    strangers = float(np.median((units_BG @ units_BG.T)[np.triu_indices(len(units_BG), 1)]))
    return round((lonely + min(strangers, lonely - (1 - lonely) / 2)) / 2, 4)


def is_familiar(nearest: Sequence[SimilarImage], calibration: Calibration | None) -> bool:
    """`nearest` has the most similar image, and the best caption with no image, as far as the bank has them."""
    threshold = calibration.familiar_from if calibration else None
    return any(
        one.similarity >= FAMILIAR_TEXT if one.text_only else threshold is None or one.similarity >= threshold
        for one in nearest
    )
