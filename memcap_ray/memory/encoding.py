"""Reading known captions with a model, to get the bank's entries: one (key, next token) for each token.

Shapes: N tokens, H context width, G whole-image width.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from memcap_ray.core.progress import Progress
from memcap_ray.encoders.base import Features
from memcap_ray.memory.bank.records import BankImage, Entries
from memcap_ray.memory.keys import RECENT_WORDS, KeyTransform
from memcap_ray.memory.neighbours import stored_token
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.models.batch import Captions, Regions
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import START, Piece

BATCH_IMAGES = 32


@dataclass
class Reading:
    """What a model's keys are made from, and what each should recall."""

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

    def entries(self, transform: KeyTransform, images: Sequence[BankImage]) -> Entries:
        return Entries(
            images=list(images),
            keys_ND=self.keys(transform).astype(np.float16),
            tokens_N=self.tokens_N,
            spellings=self.spellings,
            image_N=self.image_N,
            caption_N=self.caption_N,
            position_N=self.position_N,
        )


def teacher_batches(
    model: Model, captions: Sequence[Sequence[str]], features: Sequence[Features]
) -> Iterator[tuple[Regions, Captions]]:
    """Whole captions, never cut: the bank keeps what training had no room for."""
    for start in range(0, len(captions), BATCH_IMAGES):
        some = captions[start : start + BATCH_IMAGES]
        tokens = [[[piece.token for piece in model.vocabulary.pieces(text)] for text in texts] for texts in some]
        if any(tokens):
            yield model.regions(features[start : start + BATCH_IMAGES]), Captions.collate(tokens, model.device)


@torch.no_grad()
def read_captions(model: Model, captions: Sequence[Sequence[str]], features: Sequence[Features]) -> Reading:
    """`captions` and `features` have one item for each image."""
    contexts, progress = [], Progress("Read the captions of", len(captions))
    for regions, tokens in teacher_batches(model, captions, features):
        contexts.append(model.decoder.contexts(regions, tokens).float().cpu().numpy())
        progress.advance(len(regions))
    pieces: list[Piece] = []
    places: list[tuple[int, int, int]] = []
    for image, texts in enumerate(captions):
        for caption, text in enumerate(texts):
            found = model.vocabulary.pieces(text)
            pieces += found
            places += [(image, caption, position) for position in range(len(found))]
    image_N, caption_N, position_N = np.array(places, np.int32).reshape(-1, 3).T.copy()
    tokens_N = np.array([stored_token(piece) for piece in pieces], np.int64)
    recent = [np.where(position_N >= back, np.roll(tokens_N, back), START) for back in range(1, RECENT_WORDS + 1)]
    return Reading(
        np.concatenate(contexts or [np.zeros((0, model.decoder.context_width), np.float32)]),
        np.stack([one.image_G for one in features])[image_N],
        np.stack(recent, 1),
        tokens_N,
        [piece.spelling for piece in pieces],
        image_N,
        caption_N,
        position_N,
    )


def encode_entries(
    model: Model, transform: KeyTransform, images: Sequence[BankImage], features: Sequence[Features]
) -> Entries:
    return read_captions(model, [image.captions for image in images], features).entries(transform, images)
