"""Kernel ridge regression from image vectors, as a weight for each similar example.

Anything known of the examples, such as whether each one's caption has a word, is then estimated for the new image as a
weighted sum. Weights by distance alone would count a cluster of near-duplicates many times over, and these do not.

Shapes: I similar examples, G whole-image width.
"""

import numpy as np


def ridge_weights(
    vectors_IG: np.ndarray, similarities_I: np.ndarray, width: float = 1.0, ridge: float = 0.1, intercept: bool = False
) -> np.ndarray:
    """Return weights that sum to 1. Some may be negative.

    The kernel is exp(-cosine distance / (`width` * the image's mean cosine distance to the examples)).
    """
    distances_I = np.maximum(1 - similarities_I, 0)
    scale = width * max(distances_I.mean(), 1e-4)
    kernel_II = np.exp(np.minimum(vectors_IG @ vectors_IG.T - 1, 0, dtype=np.float64) / scale)
    targets_I2 = np.column_stack([np.exp(-distances_I / scale), np.ones(len(distances_I))])
    weights_I, constant_I = np.linalg.solve(kernel_II + ridge * np.eye(len(distances_I)), targets_I2).T
    if intercept:
        return weights_I + constant_I * (1 - weights_I.sum()) / constant_I.sum()
    return weights_I / max(weights_I.sum(), 1e-6)
