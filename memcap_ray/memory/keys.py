"""Making a bank's word index: reading captions into context vectors, and transforming those into keys.

The transform is fitted once, when the bank is built.

Shapes: N contexts, H context width, P kept components, G whole-image width, D key width, Q sampled queries.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from torch.nn.functional import normalize

from memcap_ray.core.progress import Progress
from memcap_ray.encoders.base import Features
from memcap_ray.memory.bank.segments import WordKeys
from memcap_ray.memory.retrieval.nearest_images import ImagePart
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.models.decoder import Captions, Regions
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import START, Piece
from memcap_ray.text.splitting import stored_token

RECENT_WORDS = 3
BATCH_IMAGES = 32
_SCALE_QUERIES = 1000


@dataclass(frozen=True)
class KeyTransform:
    recipe: KeyRecipe
    mean_H: np.ndarray
    components_HP: np.ndarray | None
    width: int
    scale: float
    """The typical squared distance from a key to the nearest one of another image. It is the temperature's unit."""
    _tensors: dict[torch.device, list[Tensor]] = field(default_factory=dict, init=False, repr=False, compare=False)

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
        keys_ND = unscaled.of_arrays(contexts_NH, images_NG, recent_N3)
        return replace(unscaled, width=keys_ND.shape[1], scale=_typical_distance(keys_ND, image_N))

    def __call__(self, contexts_NH: Tensor, images_NG: Tensor, recent_N3: Tensor) -> Tensor:
        """Return the keys. `recent_N3` is the stored tokens of the last three words, the latest first."""
        mean_H, *components = self._on(contexts_NH.device)
        keys_ND = contexts_NH.float() - mean_H  # centring changes no distance, and suits fp16
        if components:
            keys_ND = keys_ND @ components[0]
        if self.recipe.kind == "context":
            return keys_ND
        image_part_NG = self.image_part(images_NG).values_BG
        return torch.hstack([normalize(keys_ND), image_part_NG, self.recipe.words_weight * _hashed(recent_N3)])

    def image_part(self, images_NG: Tensor) -> ImagePart:
        """Return the part of these images' keys that is the same at every word. The paper's key has none."""
        start = len(self.mean_H) if self.components_HP is None else self.components_HP.shape[1]
        width = 0 if self.recipe.kind == "context" else images_NG.shape[1]
        return ImagePart(
            slice(start, start + width), self.recipe.image_weight * normalize(images_NG[:, :width].float())
        )

    def of_arrays(self, contexts_NH: np.ndarray, images_NG: np.ndarray, recent_N3: np.ndarray) -> np.ndarray:
        return self(*map(torch.from_numpy, (contexts_NH, images_NG, recent_N3))).numpy()

    def _on(self, device: torch.device) -> list[Tensor]:
        if device not in self._tensors:
            arrays = [self.mean_H] + ([] if self.components_HP is None else [self.components_HP])
            self._tensors[device] = [torch.tensor(array, dtype=torch.float32, device=device) for array in arrays]
        return self._tensors[device]

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        return KeyTransform.from_bytes, (self.to_bytes(),)  # a worker may not have this process's GPU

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


def _hashed(recent_N3: Tensor) -> Tensor:
    """Hash the last one, two and three words to 64 random signs each, and sum them to a vector of about length 1.

    The hash is SplitMix64. Stored keys depend on its exact bits, so it can never change. Torch's integers are signed,
    so each constant has 2**64 subtracted, and each shift clears the bits that the sign filled.
    """

    def mixed(state_N: Tensor, shift: int) -> Tensor:
        return state_N ^ ((state_N >> shift) & ((1 << 64 - shift) - 1))

    bit_D = torch.arange(64, device=recent_N3.device) ^ 7  # each byte's highest bit first
    state_N, bits = torch.zeros_like(recent_N3[:, 0]), []
    for tokens_N in recent_N3.T:
        state_N = mixed(state_N + tokens_N + (0x9E3779B97F4A7C15 - 2**64), 30) * (0xBF58476D1CE4E5B9 - 2**64)
        state_N = mixed(mixed(state_N, 27) * (0x94D049BB133111EB - 2**64), 31)
        bits.append((state_N[:, None] >> bit_D) & 1)
    return (2 * torch.stack(bits).sum(0) - RECENT_WORDS) / (64 * RECENT_WORDS) ** 0.5


def _typical_distance(keys_ND: np.ndarray, image_N: np.ndarray) -> float:
    queries_Q = np.linspace(0, len(keys_ND) - 1, min(len(keys_ND), _SCALE_QUERIES)).astype(int)
    norms_N = np.square(keys_ND).sum(1)
    distances_QN = norms_N[queries_Q, None] - 2 * keys_ND[queries_Q] @ keys_ND.T + norms_N
    distances_QN[image_N[queries_Q, None] == image_N] = np.inf
    typical = float(np.median(distances_QN.min(1)))
    # A sample of one image, or of copies of one, has no such distance; the keys' own size stands in.
    return typical if 1e-4 * norms_N.mean() < typical < np.inf else float(norms_N.mean() / 4) or 1.0


@dataclass
class CaptionContexts:
    """The decoder's context at each token of some captions, with that token. A `KeyTransform` makes them keys."""

    contexts_NH: np.ndarray
    images_NG: np.ndarray
    recent_N3: np.ndarray
    tokens_N: np.ndarray
    spellings: list[str]
    image_N: np.ndarray
    caption_N: np.ndarray
    position_N: np.ndarray

    def keys(self, transform: KeyTransform) -> np.ndarray:
        return transform.of_arrays(self.contexts_NH, self.images_NG, self.recent_N3)

    def fit(self, recipe: KeyRecipe) -> KeyTransform:
        return KeyTransform.fit(recipe, self.contexts_NH, self.images_NG, self.recent_N3, self.image_N)

    def word_keys(self, transform: KeyTransform) -> WordKeys:
        return WordKeys(
            keys_ND=self.keys(transform).astype(np.float16),
            tokens_N=self.tokens_N,
            spellings=np.array(self.spellings, object),
            image_N=self.image_N,
            caption_N=self.caption_N,
            position_N=self.position_N,
        )


def teacher_batches(
    model: Model, captions: Sequence[Sequence[str]], features: Sequence[Features]
) -> Iterator[tuple[Regions, Captions]]:
    """Yield batches for teacher forcing. Captions are never truncated, so the bank keeps what training cut off."""
    for start in range(0, len(captions), BATCH_IMAGES):
        batch = captions[start : start + BATCH_IMAGES]
        tokens = [[[piece.token for piece in model.vocabulary.pieces(text)] for text in texts] for texts in batch]
        if any(tokens):
            yield model.regions(features[start : start + BATCH_IMAGES]), Captions.collate(tokens, model.device)


@torch.no_grad()
def read_captions(model: Model, captions: Sequence[Sequence[str]], features: Sequence[Features]) -> CaptionContexts:
    """Compute every token's context by teacher forcing. `captions` and `features` have one item for each image."""
    contexts, progress = [], Progress("Read the captions of", len(captions))
    for regions, tokens in teacher_batches(model, captions, features):
        contexts.append(model.decoder.contexts(regions, tokens).float().cpu().numpy())
        progress.advance(len(regions))
    pieces: list[Piece] = []
    places: list[tuple[int, int, int]] = []
    for image, texts in enumerate(captions):
        for caption, text in enumerate(texts):
            of_caption = model.vocabulary.pieces(text)
            pieces += of_caption
            places += [(image, caption, position) for position in range(len(of_caption))]
    image_N, caption_N, position_N = np.array(places, np.int32).reshape(-1, 3).T.copy()
    tokens_N = np.array([stored_token(piece) for piece in pieces], np.int64)
    recent = [np.where(position_N >= back, np.roll(tokens_N, back), START) for back in range(1, RECENT_WORDS + 1)]
    return CaptionContexts(
        np.concatenate(contexts or [np.zeros((0, model.decoder.context_width), np.float32)]),
        np.stack([image.image_G for image in features])[image_N],
        np.stack(recent, 1),
        tokens_N,
        [piece.spelling for piece in pieces],
        image_N,
        caption_N,
        position_N,
    )
