"""What a search of the bank returns, and merging the answers of its blocks and shards.

The order of ties depends on the entries alone, not on where they lie.

Shapes: N vectors, Q queries, K neighbours, C candidates, D width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from memcap_ray.memory.bank.examples import Kind
from memcap_ray.text.splitting import SplitCaptions

Among = Literal["images", "corrections", "texts"]
"""Which records a search by whole-image vector sees: the images that teach, the corrections, or the texts."""


def unit(vectors_ND: np.ndarray) -> np.ndarray:
    vectors_ND = vectors_ND.astype(np.float32, copy=False)
    return vectors_ND / np.maximum(np.linalg.norm(vectors_ND, axis=-1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class Hits:
    """Each query's nearest entries or images. A missing one has an infinite distance, token 0 and handle -1."""

    distances_QK: np.ndarray
    """float32 squared Euclidean distances."""
    ranks_QK: np.ndarray
    """Among equally near entries, the lower rank comes first."""
    tokens_QK: np.ndarray
    """As `stored_token` gives them."""
    entries_QK: np.ndarray
    """Handles that `describe` takes, valid for this version of the bank."""

    @classmethod
    def none(cls, queries: int, count: int) -> Self:
        zeros_QK = np.zeros((queries, count), np.int64)
        return cls(np.full((queries, count), np.inf, np.float32), zeros_QK, zeros_QK, zeros_QK - 1)


class ImageEntries(NamedTuple):
    """All the entries of one image."""

    keys_ND: np.ndarray
    tokens_N: np.ndarray
    first_entry: int
    """The first entry's handle. The others have the numbers that follow."""


@dataclass(frozen=True)
class Source:
    """Where an entry came from."""

    source: str
    image_id: str
    caption: str
    position: int
    """The token's index among the caption's pieces."""
    spelling: str
    text_only: bool = False


class SimilarImage(NamedTuple):
    """A record of the bank, as a search by whole-image vector found it."""

    source: str
    image_id: str
    captions: list[str]
    similarity: float
    """Cosine similarity of the whole-image vectors."""
    kind: Kind
    vector: np.ndarray
    """The whole-image vector, at length 1."""
    split: SplitCaptions
    facts: dict[str, str]
    hash: str = ""
    handle: int = -1
    """For `Datastore.image_entries`."""
    sketch: bytes | None = None
    """A miniature of a correction's image. Other records have none here."""
    location: str = ""
    """Where the user had its file."""
    upload: str | None = None
    """The name of the bank's own copy of that file, if it keeps one."""
    steered_vector: np.ndarray | None = None
    """Its image vector joined with its facts', if facts have changed its similarity."""

    @property
    def point(self) -> np.ndarray:
        """The vector by which its similarity was measured."""
        return self.vector if self.steered_vector is None else self.steered_vector

    @property
    def text_only(self) -> bool:
        """Whether it is a caption with no image. Its vector and similarity are then the text's."""
        return self.kind == Kind.TEXT


def merge_hits(parts: Sequence[Hits], queries: int, k: int) -> Hits:
    """The k nearest of all the parts, nearest first, padded where they have fewer."""
    missing = max(0, k - sum(part.entries_QK.shape[1] for part in parts))
    fields = (vars(part).values() for part in [*parts, Hits.none(queries, missing)])
    joined = [np.concatenate(arrays, axis=1) for arrays in zip(*fields, strict=True)]
    distances_QC, ranks_QC, *_ = joined
    best_QC = distances_QC.argsort(axis=1)[:, : k + 1]
    # Sorting by rank as well takes several times as long, and most queries have no ties.
    nearest_QC = np.take_along_axis(distances_QC, best_QC, 1)
    tied_Q = (nearest_QC[:, 1:] == nearest_QC[:, :-1]).any(1)
    best_QC = best_QC[:, :k].copy()
    best_QC[tied_Q] = np.lexsort((ranks_QC[tied_Q], distances_QC[tied_Q]), axis=1)[:, :k]
    best_QC += np.arange(queries)[:, None] * distances_QC.shape[1]  # `take` indexes the flattened array
    return Hits(*(array.take(best_QC) for array in joined))
