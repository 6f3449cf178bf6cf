"""A block: what a shard searches in one go. It is one large segment, or all the small ones together.

Shapes: N entries, I images, Q queries, C candidates, D key width, G whole-image width.
"""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from memcap_ray.memory import index
from memcap_ray.memory.bank.hits import Hits
from memcap_ray.memory.bank.segments import Slice
from memcap_ray.memory.keys import unit
from memcap_ray.memory.neighbours import SimilarImage, Source

_COLUMNS = ["source", "id", "hash", "captions", "vector", "pin"]
_PLACE_BITS = 20


class Block:
    def __init__(self, slices: Sequence[Slice], keys: index.Exact | index.Approximate | None = None) -> None:
        """`keys` searches the slices' entries, in order. By default they are searched exactly."""
        self.keys = keys or index.Exact(np.concatenate([chunk for part in slices for chunk in part.key_chunks()]))
        images = pa.concat_tables(part.images(_COLUMNS) for part in slices)
        vectors_IG = np.frombuffer(b"".join(images["vector"].to_pylist()), "<f2").reshape(len(images), -1)
        self.vectors = index.Exact(unit(vectors_IG))
        self.pins_I = images["pin"].to_numpy()
        self.sketches: dict[int, bytes | None] = {}
        if len(pinned := np.flatnonzero(~np.isnan(self.pins_I))):
            sketches = pa.concat_tables(part.images(["sketch"]) for part in slices)["sketch"]
            self.sketches = dict(zip(pinned.tolist(), sketches.take(pinned).to_pylist(), strict=True))
        self.images = images.drop_columns("vector").combine_chunks()

        entries = pa.concat_tables(part.entries() for part in slices)
        self.tokens_N = entries["token"].to_numpy()
        self.places = pa.table(
            {
                "caption": entries["caption"],
                "position": entries["position"],
                "spelling": entries["spelling"].combine_chunks().dictionary_encode(),
            }
        ).combine_chunks()

        sizes_I = np.concatenate([part.sizes_I for part in slices])
        self.image_N = np.repeat(np.arange(len(sizes_I), dtype=np.int32), sizes_I)
        # An entry's rank is its image's serial with the low bits replaced by its place among that image's entries.
        serials_I = np.concatenate([part.serials_I for part in slices])
        self.rank_shifts_I = (serials_I >> _PLACE_BITS << _PLACE_BITS) - (np.cumsum(sizes_I) - sizes_I)

        self.dead: Sequence[int] = ()
        self.live_I = np.ones(len(sizes_I), bool)
        self.admitted: Any = None

    def without(self, dead: Sequence[int]) -> Self:
        """The same loaded data with these image rows, and no others, hidden."""
        if list(dead) == list(self.dead):
            return self
        view = copy.copy(self)
        view.dead, view.live_I = dead, ~np.isin(np.arange(len(self.live_I)), dead)
        view.admitted = self.keys.admit(view.live_I[self.image_N]) if dead else None
        view.__dict__.pop("hashes", None)
        return view

    @cached_property
    def hashes(self) -> set[str]:
        return set(self.images["hash"].filter(self.live_I).to_pylist())

    def search(self, queries_QD: np.ndarray, k: int, first_handle: int) -> Hits:
        distances_QC, rows_QC = self.keys.search(queries_QD, k, self.admitted)
        found_QC = rows_QC >= 0
        return Hits(
            distances_QC,
            self.rank_shifts_I[self.image_N[rows_QC]] + rows_QC,
            np.where(found_QC, self.tokens_N[rows_QC], 0),
            np.where(found_QC, rows_QC + first_handle, -1),
        )

    def describe(self, rows_C: np.ndarray) -> list[Source]:
        # Neighbours often share an image, and turning captions into Python strings is the main cost.
        owners, owner_C = np.unique(self.image_N[rows_C], return_inverse=True)
        sources, ids, captions = (self.images[name].take(owners).to_pylist() for name in ("source", "id", "captions"))
        caption_C, position_C, spelling_C = self.places.take(rows_C).columns
        places = zip(caption_C.to_pylist(), position_C.to_pylist(), spelling_C.cast("string").to_pylist(), strict=True)
        return [
            Source(sources[owner], ids[owner], captions[owner][caption], position, spelling)
            for owner, (caption, position, spelling) in zip(owner_C.tolist(), places, strict=True)
        ]

    def similar_images(self, units_QG: np.ndarray, k: int, pinned: bool) -> list[list[SimilarImage]]:
        eligible_I = self.live_I & ~np.isnan(self.pins_I) if pinned else self.live_I
        if not eligible_I.any():
            return [[] for _ in units_QG]
        distances_QC, rows_QC = self.vectors.search(units_QG, k, self.vectors.admit(eligible_I))
        found_QC = rows_QC >= 0
        rows, row_C = np.unique(rows_QC[found_QC], return_inverse=True)
        facts = self.images.select(["source", "id", "captions", "pin"]).take(rows).to_pylist()
        known = [
            (*fields.values(), self.sketches.get(row), vector_G)
            for row, fields, vector_G in zip(rows.tolist(), facts, self.vectors.keys_ND[rows], strict=True)
        ]
        results: list[list[SimilarImage]] = [[] for _ in units_QG]
        for query, row, distance in zip(np.nonzero(found_QC)[0], row_C, distances_QC[found_QC].tolist(), strict=True):
            source, image_id, captions, pin, sketch, vector_G = known[row]
            results[query].append(SimilarImage(source, image_id, captions, 1 - distance / 2, pin, sketch, vector_G))
        return results
