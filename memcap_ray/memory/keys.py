"""From a decoder's context vector to a bank's key. The transform is fitted once, when the bank is built.

Shapes: N contexts, H context width, P kept components, G whole-image width, D key width.
"""

import json
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy

from memcap_ray.memory.settings import KeyRecipe

RECENT_WORDS = 3
_SCALE_QUERIES = 1000


@dataclass(frozen=True)
class KeyTransform:
    recipe: KeyRecipe
    mean_H: np.ndarray
    components_HP: np.ndarray | None
    width: int
    scale: float
    """The typical squared distance from a key to the nearest one of another image. It is the temperature's unit."""

    @classmethod
    def fit(
        cls,
        recipe: KeyRecipe,
        contexts_NH: np.ndarray,
        images_NG: np.ndarray,
        recent_N3: np.ndarray,
        image_N: np.ndarray,
    ) -> "KeyTransform":
        mean_H, components_HP = contexts_NH.mean(0), None
        if recipe.context_dims and recipe.context_dims < len(mean_H):
            centred_NH = contexts_NH - mean_H
            vectors_HH = np.linalg.eigh(centred_NH.T @ centred_NH).eigenvectors
            components_HP = np.ascontiguousarray(vectors_HH[:, ::-1][:, : recipe.context_dims])
        unscaled = cls(recipe, mean_H, components_HP, 0, 1.0)
        keys_ND = unscaled(contexts_NH, images_NG, recent_N3)
        return replace(unscaled, width=keys_ND.shape[1], scale=_typical_distance(keys_ND, image_N))

    def __call__(self, contexts_NH: np.ndarray, images_NG: np.ndarray, recent_N3: np.ndarray) -> np.ndarray:
        """`recent_N3` is the stored tokens of the last three words, the latest first."""
        keys_ND = contexts_NH - self.mean_H  # centring changes no distance, and suits fp16
        if self.components_HP is not None:
            keys_ND = keys_ND @ self.components_HP
        if self.recipe.kind == "context":
            return keys_ND
        image_part_NG = self.recipe.image_weight * unit(images_NG)
        return np.hstack([unit(keys_ND), image_part_NG, self.recipe.words_weight * _hashed(recent_N3)])

    def to_bytes(self) -> bytes:
        facts = json.dumps({"recipe": self.recipe.model_dump(), "width": self.width, "scale": self.scale})
        arrays = {"facts": np.frombuffer(facts.encode(), np.uint8), "mean": self.mean_H}
        return safetensors.numpy.save(
            arrays | ({} if self.components_HP is None else {"components": self.components_HP})
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> "KeyTransform":
        arrays = safetensors.numpy.load(data)
        facts = json.loads(arrays["facts"].tobytes())
        return cls(
            KeyRecipe(**facts["recipe"]), arrays["mean"], arrays.get("components"), facts["width"], facts["scale"]
        )


def unit(vectors_ND: np.ndarray) -> np.ndarray:
    vectors_ND = vectors_ND.astype(np.float32, copy=False)
    return vectors_ND / np.maximum(np.linalg.norm(vectors_ND, axis=-1, keepdims=True), 1e-12)


def _hashed(recent_N3: np.ndarray) -> np.ndarray:
    """A vector of about length 1: the sum of 64 random signs for each of the last word, last two and last three.

    Stored keys depend on these very bits (SplitMix64's), so they can never change.
    """
    state_N = np.zeros(len(recent_N3), np.uint64)
    total_ND = np.zeros((len(recent_N3), 64), np.float32)
    for tokens_N in recent_N3.T:
        state_N = state_N + tokens_N.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state_N = (state_N ^ (state_N >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        state_N = (state_N ^ (state_N >> 27)) * np.uint64(0x94D049BB133111EB)
        state_N ^= state_N >> 31
        total_ND += np.unpackbits(state_N.astype("<u8").view(np.uint8).reshape(-1, 8), axis=1)
    return (2 * total_ND - RECENT_WORDS) / (64 * RECENT_WORDS) ** 0.5


def _typical_distance(keys_ND: np.ndarray, image_N: np.ndarray) -> float:
    queries_Q = np.linspace(0, len(keys_ND) - 1, min(len(keys_ND), _SCALE_QUERIES)).astype(int)
    norms_N = np.square(keys_ND).sum(1)
    distances_QN = norms_N[queries_Q, None] - 2 * keys_ND[queries_Q] @ keys_ND.T + norms_N
    distances_QN[image_N[queries_Q, None] == image_N] = np.inf
    typical = float(np.median(distances_QN.min(1)))
    # A sample of one image, or of copies of one, has no such distance; the keys' own size stands in.
    return typical if 1e-4 * norms_N.mean() < typical < np.inf else float(norms_N.mean() / 4) or 1.0
