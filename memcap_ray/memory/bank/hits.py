"""Merging what blocks and shards find. The order of ties depends on the entries alone, not on where they lie.

Shapes: Q queries, C candidates.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from memcap_ray.memory.neighbours import SimilarImage


@dataclass(frozen=True)
class Hits:
    distances_QC: np.ndarray
    ranks_QC: np.ndarray
    """Among equally near entries, the lower rank comes first."""
    tokens_QC: np.ndarray
    entries_QC: np.ndarray

    @classmethod
    def none(cls, queries: int, count: int) -> Self:
        zeros_QC = np.zeros((queries, count), np.int64)
        return cls(np.full((queries, count), np.inf, np.float32), zeros_QC, zeros_QC, zeros_QC - 1)


def merge_hits(parts: Sequence[Hits], queries: int, k: int) -> Hits:
    """The k nearest of all the parts, nearest first, padded where they have fewer."""
    missing = max(0, k - sum(part.entries_QC.shape[1] for part in parts))
    fields = (vars(part).values() for part in [*parts, Hits.none(queries, missing)])
    joined = [np.concatenate(arrays, axis=1) for arrays in zip(*fields, strict=True)]
    best_QC = joined[0].argsort(axis=1)[:, : k + 1]
    # Sorting by rank as well takes several times as long, and most queries have no ties.
    nearest_QC = np.take_along_axis(joined[0], best_QC, 1)
    tied_Q = (nearest_QC[:, 1:] == nearest_QC[:, :-1]).any(1)
    best_QC = best_QC[:, :k].copy()
    best_QC[tied_Q] = np.lexsort((joined[1][tied_Q], joined[0][tied_Q]), axis=1)[:, :k]
    best_QC += np.arange(queries)[:, None] * joined[0].shape[1]
    return Hits(*(array.take(best_QC) for array in joined))


def merge_similar(parts: Iterable[list[list[SimilarImage]]], queries: int, k: int) -> list[list[SimilarImage]]:
    """Each part has one list for each query."""
    return [
        sorted(chain(*lists), key=lambda image: (-image.similarity, image.source, image.image_id))[:k]
        for lists in zip([[]] * queries, *parts, strict=True)
    ]
