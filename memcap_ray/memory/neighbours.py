"""The neighbour-search seam: queries in; distances, tokens and sources out.

Shapes: Q queries, K neighbours, D key width, G whole-image width.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from memcap_ray.text.lexicon import UNKNOWN, Piece


def unit(vectors_ND: np.ndarray) -> np.ndarray:
    vectors_ND = vectors_ND.astype(np.float32, copy=False)
    return vectors_ND / np.maximum(np.linalg.norm(vectors_ND, axis=-1, keepdims=True), 1e-12)


def stored_token(piece: Piece) -> int:
    """The value that the bank keeps for a piece of a caption.

    A word outside the model's vocabulary is a negative hash of the word. Every shard then agrees on it without
    sharing a table of new words.
    """
    if piece.token != UNKNOWN:
        return piece.token
    return -1 - int.from_bytes(hashlib.blake2b(piece.spelling.lower().encode(), digest_size=7).digest())


class Company(NamedTuple):
    """What else an index's answer is merged with. The more there is, the less thoroughly it need search."""

    shards: int = 1
    """Images are dealt to them at random, so each holds about as many of the nearest keys."""
    rivals: int = 1
    """Huge segments in the bank, if this is one."""


@dataclass(frozen=True)
class Neighbours:
    """Nearest first. Where the bank has fewer than K live entries, the rest are at an infinite distance."""

    distances_QK: np.ndarray
    """float32 squared Euclidean distances."""
    tokens_QK: np.ndarray
    """int64 values, as `stored_token` gives them; 0 where there is no neighbour."""
    entries_QK: np.ndarray
    """int64 handles that `describe` takes, valid for this version of the bank; -1 where there is no neighbour."""


@dataclass(frozen=True)
class Source:
    """Where an entry came from."""

    source: str
    image_id: str
    caption: str
    position: int
    """The token's index among the caption's pieces."""
    spelling: str


@dataclass(frozen=True)
class SimilarImage:
    source: str
    image_id: str
    captions: list[str]
    similarity: float
    """Cosine similarity of the whole-image vectors."""
    pin: float | None = None
    """For a correction: the similarity from which an image counts as a copy of this one."""
    sketch: bytes | None = field(default=None, repr=False)
    """A correction's pixels in miniature."""
    vector: np.ndarray = field(default_factory=lambda: np.zeros(0), compare=False, repr=False)
    """The whole-image vector, at length 1."""


class NeighbourSearch(Protocol):
    """One version of a bank. The in-process and fanned-out forms give the same answers."""

    def search(self, queries_QD: np.ndarray, k: int) -> Neighbours: ...

    def describe(self, entries: Sequence[int]) -> list[Source]: ...

    def similar_images(self, images_QG: np.ndarray, k: int, pinned: bool = False) -> list[list[SimilarImage]]:
        """Each query's k most similar live images, best first; with `pinned`, among corrections only."""
        ...

    def holds(self, hashes: Sequence[str]) -> list[bool]:
        """Whether a live image has each content hash."""
        ...
