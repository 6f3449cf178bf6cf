"""Confidence intervals for the difference between two systems."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def paired_bootstrap(
    scores: ArrayLike, baseline: ArrayLike, confidence: float = 0.95, resamples: int = 10_000, seed: int = 0
) -> Interval:
    """The mean of `scores - baseline`, which score the same images, and its percentile interval over those images."""
    ours, theirs = np.asarray(scores, np.float64), np.asarray(baseline, np.float64)
    if ours.ndim != 1 or ours.shape != theirs.shape or not len(ours):
        raise ValueError(f"expected two scores for each image, but got shapes {ours.shape} and {theirs.shape}")
    gains, rng = ours - theirs, np.random.default_rng(seed)
    means = [gains[rng.integers(len(gains), size=len(gains))].mean() for _ in range(resamples)]
    low, high = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2])
    return Interval(float(gains.mean()), float(low), float(high))
