"""How far to trust a caption, and whether its image is like any that the bank holds.

A caption's confidence estimates its word overlap: the F1 score of its words against the nearest reference.

Shapes: B captions, S signals, I similar examples, G whole-image width.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from memcap_ray.memory.consensus import Electorate
from memcap_ray.memory.ratings import logit
from memcap_ray.memory.retrieval.neighbours import SimilarImage, unit
from memcap_ray.memory.settings import Calibration
from memcap_ray.text.splitting import term_numbers, terms

FAMILIAR_TEXT = 0.08
"""An image is familiar if a caption with no image has this cosine with it. A fitting one has about 0.14 in SigLIP 2."""
FEW_IMAGES = 10
"""With fewer distinct images than this, tuning cannot measure how often a caption is right."""
_THRESHOLD_FOR_FEW = (0.7, 0.8)
_LOWEST_LOG_PROBABILITY = -10.0
_SHRINKAGE = 2.0
"""The L2 penalty on the standardised coefficients, which matters only with few tuning images."""


def word_overlap(caption: str, references: Sequence[str], tag_separator: str | None = None) -> float:
    """Return the F1 score of a caption's words against the reference that matches them best."""
    ours = Counter(terms(caption, tag_separator))
    theirs = (Counter(terms(text, tag_separator)) for text in references)
    return max(2 * (ours & words).total() / max(1, ours.total() + words.total()) for words in theirs)


def mean_probability(log_probs: Sequence[float]) -> float:
    """Return the tokens' geometric mean probability, which is a decoder's confidence until it is calibrated."""
    return math.exp(np.maximum(log_probs or [0.0], _LOWEST_LOG_PROBABILITY).mean())


def signals(
    caption: str,
    log_probs: Sequence[float],
    word_chances: Sequence[float],
    electorate: Electorate,
    similar: Sequence[SimilarImage],
) -> dict[str, float]:
    """Compute the regression's inputs. A word's support is the weight of the examples whose captions have it."""
    distinct = list(dict.fromkeys(term_numbers([caption], electorate.tag_separator)[:-1].tolist())) or [0]
    support = (electorate.holders(np.array(distinct)) @ electorate.shares_R).clip(0, 1)
    nearest = [image.similarity for image in similar[:8]]
    expected_overlap = 2 * sum(word_chances) / (len(word_chances) + electorate.usual_length)
    return {
        "bias": 1.0,
        "similarity": -math.log(max(1 - nearest[0], 0) + 0.02),
        "margin": nearest[0] - float(np.mean(nearest)),
        "mean_probability": mean_probability(log_probs),
        "least_probability": math.exp(min(log_probs, default=0)),
        "agreement": float(electorate.agreement([caption])[0]),
        "mean_support": float(support.mean()),
        "least_support": float(support.min()),
        "first_support": float(support[0]),  # no word before it narrows the choice, and in a title it is the brand
        "expected_overlap": float(logit(np.array(expected_overlap))),
    }


def probability(coefficients: Mapping[str, float], inputs: Mapping[str, Any]) -> Any:
    """Apply a logistic regression to the signals, each of which is a number or an array."""
    return (1 + np.tanh(sum(coefficients.get(name, 0) * value for name, value in inputs.items()) / 2)) / 2


def confidence(calibration: Calibration, inputs: Mapping[str, float]) -> float:
    if calibration.coefficients is None:
        return 0.0
    return min(float(probability(calibration.coefficients, inputs)), calibration.ceiling)


def fit_logistic(inputs: Mapping[str, np.ndarray], targets_B: np.ndarray) -> dict[str, float]:
    """Fit a logistic regression, and return the coefficients of the unstandardised signals. The first is the bias.

    A higher value of any signal should mean a better caption, so no coefficient may be negative. On few images, noise
    could otherwise make one negative.
    """
    from scipy.optimize import minimize  # slow to import, and only tuning needs it

    raw_BS = np.column_stack(list(inputs.values())).astype(np.float64)
    mean_S, spread_S = raw_BS.mean(0), np.maximum(raw_BS.std(0), 0.01)
    mean_S[0], spread_S[0] = 0, 1
    inputs_BS = (raw_BS - mean_S) / spread_S
    penalty_S = np.append(0.1, np.full(len(mean_S) - 1, _SHRINKAGE))

    def loss_and_gradient(fitted_S: np.ndarray) -> tuple[float, np.ndarray]:
        logits_B = inputs_BS @ fitted_S
        loss = (np.logaddexp(0, logits_B) - targets_B * logits_B).sum() + penalty_S @ fitted_S**2 / 2
        return loss, ((1 + np.tanh(logits_B / 2)) / 2 - targets_B) @ inputs_BS + penalty_S * fitted_S

    bounds = [(None, None), *[(0, None)] * (len(mean_S) - 1)]
    fitted_S = minimize(loss_and_gradient, np.zeros(len(mean_S)), jac=True, bounds=bounds).x
    fitted_S /= spread_S
    fitted_S[0] -= fitted_S @ mean_S
    return {name: round(value, 5) for name, value in zip(inputs, fitted_S.tolist(), strict=True)}


def familiarity_threshold(images_BG: np.ndarray, nearest_B: np.ndarray) -> float:
    """Choose `familiar_from`, given held-out images and each one's similarity to its nearest in the bank.

    The threshold is the mean of two similarities: the 5th percentile of the nearest neighbours', and the median of
    random pairs'. So it is low for a varied bank. The second is capped, so that a bank of near-copies still accepts an
    image that differs a little. With only a few images, the threshold is kept within a range that suits the usual
    encoders.
    """
    units_BG = np.unique(unit(images_BG), axis=0)
    if len(units_BG) < 2 or not len(nearest_B):
        return _THRESHOLD_FOR_FEW[0]
    low_nearest = float(np.quantile(nearest_B, 0.05))
    random_pair = float(np.median((units_BG @ units_BG.T)[np.triu_indices(len(units_BG), 1)]))
    threshold = (low_nearest + min(random_pair, low_nearest - (1 - low_nearest) / 2)) / 2
    return round(float(np.clip(threshold, *_THRESHOLD_FOR_FEW)) if len(units_BG) < FEW_IMAGES else threshold, 4)


def own_familiarity_threshold(images_BG: np.ndarray) -> float:
    """Choose `familiar_from` from a sample of the bank's own images, each against the others."""
    units_BG = np.unique(unit(images_BG), axis=0)
    similarities_BB = units_BG @ units_BG.T - 2 * np.eye(len(units_BG))
    return familiarity_threshold(units_BG, similarities_BB.max(1))


def is_familiar(nearest: Sequence[SimilarImage], calibration: Calibration | None) -> bool:
    """Return whether any of these records is similar enough to the image.

    `nearest` holds the most similar image and the best caption with no image, where the bank has them.
    """
    threshold = calibration.familiar_from if calibration else None

    def is_near(record: SimilarImage) -> bool:
        if record.text_only:
            return record.similarity >= FAMILIAR_TEXT
        return threshold is None or record.similarity >= threshold

    return any(map(is_near, nearest))
