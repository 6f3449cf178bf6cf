"""A block: what a shard searches in one go. It is one large segment, or all the small ones together.

Shapes: N entries, I images, Q queries, C candidates, D key width, G whole-image width.
"""

import copy
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from memcap_ray.memory import index
from memcap_ray.memory.bank.hits import Hits
from memcap_ray.memory.bank.segments import Segment, Slice
from memcap_ray.memory.neighbours import Company, SimilarImage, Source, unit

_COLUMNS = ["source", "id", "hash", "captions", "pin"]
_PLACE_BITS = 20


class Block:
    def __init__(self, slices: Sequence[Slice], keys: "index.Approximate | type[index.Exact]") -> None:
        """`keys` is an index of the slices' entries, in order, or the kind of exact search to make of them."""
        chunks = (chunk for part in slices for chunk in part.key_chunks())
        self.keys = keys(np.concatenate(list(chunks))) if isinstance(keys, type) else keys
        if not isinstance(keys, type):
            self.keys.check_rows = _checking_once(slices[0].segment, keys.keys_ND)
        images = pa.concat_tables(part.images(_COLUMNS) for part in slices)
        self.images, self.pins_I = images.combine_chunks(), images["pin"].to_numpy()
        self.units = cache(partial(_units, slices, self.pins_I))
        self.sketches: dict[int, bytes | None] = {}
        if len(pinned := np.flatnonzero(~np.isnan(self.pins_I))):
            sketches = pa.concat_tables(part.images(["sketch"]) for part in slices)["sketch"]
            self.sketches = dict(zip(pinned.tolist(), sketches.take(pinned).to_pylist(), strict=True))

        # These are held for every key, so each takes the narrowest type that fits.
        entries = pa.concat_tables(part.entries() for part in slices)
        tokens, spellings = (entries[name].combine_chunks().dictionary_encode() for name in ("token", "spelling"))
        self.known_tokens, self.spellings = tokens.dictionary.to_numpy(), spellings.dictionary
        columns = tokens.indices, spellings.indices, entries["caption"], entries["position"]
        self.token_N, self.spelling_N, self.caption_N, self.position_N = (_narrow(one.to_numpy()) for one in columns)

        sizes_I = np.concatenate([part.sizes_I for part in slices])
        self.image_N = np.repeat(_narrow(np.arange(len(sizes_I))), sizes_I)
        # An entry's rank is its image's serial with the low bits replaced by its place among that image's entries.
        serials_I = np.concatenate([part.serials_I for part in slices])
        self.rank_shifts_I = (serials_I >> _PLACE_BITS << _PLACE_BITS) - (np.cumsum(sizes_I) - sizes_I)

        self.dead: Sequence[int] = ()
        self.live_I = np.ones(len(sizes_I), bool)
        self.admitted: Any = None
        self.company = Company()

    def in_version(self, dead: Sequence[int], company: Company) -> Self:
        """The same loaded data with these image rows, and no others, hidden."""
        if (list(dead), company) == (list(self.dead), self.company):
            return self
        view = copy.copy(self)
        view.company = company
        view.dead, view.live_I = dead, ~np.isin(np.arange(len(self.live_I)), dead)
        view.admitted = self.keys.admit(view.live_I[self.image_N]) if dead else None
        view.__dict__.pop("hashes", None)
        return view

    @cached_property
    def hashes(self) -> set[str]:
        return set(self.images["hash"].filter(self.live_I).to_pylist())

    def tokens(self, rows: np.ndarray) -> np.ndarray:
        return self.known_tokens[self.token_N[rows]]

    def search(self, queries_QD: np.ndarray, k: int, first_handle: int) -> Hits:
        distances_QC, rows_QC = self.keys.search(queries_QD, k, self.admitted, self.company)
        found_QC = rows_QC >= 0
        return Hits(
            distances_QC,
            self.rank_shifts_I[self.image_N[rows_QC]] + rows_QC,
            np.where(found_QC, self.tokens(rows_QC), 0),
            np.where(found_QC, rows_QC + first_handle, -1),
        )

    def describe(self, rows_C: np.ndarray) -> list[Source]:
        # Neighbours often share an image, and turning captions into Python strings is the main cost.
        owners, owner_C = np.unique(self.image_N[rows_C], return_inverse=True)
        sources, ids, captions = (self.images[name].take(owners).to_pylist() for name in ("source", "id", "captions"))
        spellings = self.spellings.take(self.spelling_N[rows_C]).to_pylist()
        places = zip(self.caption_N[rows_C].tolist(), self.position_N[rows_C].tolist(), spellings, strict=True)
        return [
            Source(sources[owner], ids[owner], captions[owner][caption], position, spelling)
            for owner, (caption, position, spelling) in zip(owner_C.tolist(), places, strict=True)
        ]

    def similar_images(self, units_QG: np.ndarray, k: int, pinned: bool) -> list[list[SimilarImage]]:
        if pinned and not self.sketches:
            return [[] for _ in units_QG]
        eligible, vectors = self.units(pinned)
        distances_QC, places_QC = vectors.search(units_QG, k, vectors.admit(self.live_I[eligible]))
        found_QC = places_QC >= 0
        places, row_C = np.unique(places_QC[found_QC], return_inverse=True)
        facts = self.images.select(["source", "id", "captions", "pin"]).take(eligible[places]).to_pylist()
        known = [
            (*fields.values(), self.sketches.get(row), vector_G)
            for row, fields, vector_G in zip(eligible[places].tolist(), facts, vectors.keys_ND[places], strict=True)
        ]
        results: list[list[SimilarImage]] = [[] for _ in units_QG]
        for query, row, distance in zip(np.nonzero(found_QC)[0], row_C, distances_QC[found_QC].tolist(), strict=True):
            source, image_id, captions, pin, sketch, vector_G = known[row]
            results[query].append(SimilarImage(source, image_id, captions, 1 - distance / 2, pin, sketch, vector_G))
        return results


def _checking_once(segment: Segment, keys_ND: np.ndarray) -> Callable[[np.ndarray], None]:
    """Verifies each mapped key when a search first reads it, so that opening a bank does not read them all."""
    unchecked_N = np.append(np.ones(len(keys_ND), bool), False)  # the last is for row -1, which is no key

    def check(rows: np.ndarray) -> None:
        if len(new := np.unique(rows[unchecked_N[rows]])):
            segment.check_keys(keys_ND[new], new)
            unchecked_N[new] = False

    return check


def _units(slices: Sequence[Slice], pins_I: np.ndarray, pinned: bool) -> tuple[np.ndarray, index.Exact]:
    """The rows of the corrections, or of all images, and their vectors. Only a vote or an edit loads them all."""
    rows = np.flatnonzero(~np.isnan(pins_I)) if pinned else np.arange(len(pins_I))
    stored = pa.concat_tables(part.images(["vector"]) for part in slices)["vector"].take(rows).to_pylist()
    return rows, index.Exact(unit(np.frombuffer(b"".join(stored), "<f2").reshape(len(rows), -1)))


def _narrow(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(values.max(initial=0)))
