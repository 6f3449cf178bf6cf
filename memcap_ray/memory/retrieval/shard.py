"""Searching one shard of a bank. It is made of blocks: each large segment is one, and all the small ones are another.

Shapes: N entries, I images, Q queries, C candidates, D key width, G whole-image width.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from memcap_ray.memory.bank import index
from memcap_ray.memory.bank.manifest import SearchBudget, SegmentRecord
from memcap_ray.memory.bank.segments import BufferedSegment, Entries, Segment, Slice
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.neighbours import Hits, SimilarImage, Source, merge_hits, merge_similar, unit

# An entry's handle holds its shard, its block in that shard, and its row in that block.
SHARD_SHIFT, _BLOCK_SHIFT = 48, 32
_COLUMNS = ["source", "id", "hash", "captions", "pin"]
_PLACE_BITS = 20


class Block:
    def __init__(self, slices: Sequence[Slice], indexed: SegmentRecord | None = None, gpu: bool = False) -> None:
        """With `indexed`, the one slice is that whole segment, searched by its index. Otherwise search is exact."""
        self.slices, self.keys = slices, self._index(slices, indexed, gpu)
        self.key_bytes = 2 * sum(part.size for part in slices) * slices[0].segment.keys().shape[1]
        self.on_device: dict[Hashable, Any] = {}
        """The copies of its keys that a `DeviceRetriever` has made."""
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

        self.tombstones: Sequence[int] = ()
        self.live_I = np.ones(len(sizes_I), bool)
        self.selector: Any = None
        self.budget = SearchBudget()

    @staticmethod
    def _index(slices: Sequence[Slice], indexed: SegmentRecord | None, gpu: bool) -> Any:
        if indexed:
            found = index.load_index(slices[0].segment, indexed)
            found.check_rows = _checking_once(slices[0].segment, found.keys_ND)
            return found
        if not gpu:
            return index.ExactIndex(_read_keys(slices))
        from memcap_ray.memory.retrieval.device import DeviceIndex  # only a shard with a GPU loads torch

        return DeviceIndex(_read_keys(slices))

    def read_keys(self) -> np.ndarray:
        return _read_keys(self.slices)

    def in_version(self, tombstones: Sequence[int], budget: SearchBudget) -> Self:
        """The same loaded data with these image rows, and no others, hidden."""
        if (list(tombstones), budget) == (list(self.tombstones), self.budget):
            return self
        view = copy.copy(self)
        view.budget = budget
        view.tombstones, view.live_I = tombstones, ~np.isin(np.arange(len(self.live_I)), tombstones)
        view.selector = self.keys.selector(view.live_I[self.image_N]) if tombstones else None
        view.__dict__.pop("hashes", None)
        return view

    @cached_property
    def hashes(self) -> set[str]:
        return set(self.images["hash"].filter(self.live_I).to_pylist())

    def tokens(self, rows: np.ndarray) -> np.ndarray:
        return self.known_tokens[self.token_N[rows]]

    def search(self, queries_QD: np.ndarray, k: int, first_handle: int) -> Hits:
        distances_QC, rows_QC = self.keys.search(queries_QD, k, self.selector, self.budget)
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
        distances_QC, places_QC = vectors.search(units_QG, k, vectors.selector(self.live_I[eligible]))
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


def _read_keys(slices: Sequence[Slice]) -> np.ndarray:
    return np.concatenate([chunk for part in slices for chunk in part.key_chunks()])


def _checking_once(segment: Segment, keys_ND: np.ndarray) -> Callable[[np.ndarray], None]:
    """Verifies each mapped key when a search first reads it, so that opening a bank does not read them all."""
    unchecked_N = np.append(np.ones(len(keys_ND), bool), False)  # the last is for row -1, which is no key

    def check(rows: np.ndarray) -> None:
        if len(new := np.unique(rows[unchecked_N[rows]])):
            segment.check_keys(keys_ND[new], new)
            unchecked_N[new] = False

    return check


def _units(slices: Sequence[Slice], pins_I: np.ndarray, pinned: bool) -> tuple[np.ndarray, index.ExactIndex]:
    """The rows of the corrections, or of all images, and their vectors. Only a vote or an edit loads them all."""
    rows = np.flatnonzero(~np.isnan(pins_I)) if pinned else np.arange(len(pins_I))
    stored = pa.concat_tables(part.images(["vector"]) for part in slices)["vector"].take(rows).to_pylist()
    return rows, index.ExactIndex(unit(np.frombuffer(b"".join(stored), "<f2").reshape(len(rows), -1)))


def _narrow(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(values.max(initial=0)))


class Shard:
    """One shard of one version. It loads nothing of the others, never changes, and may be shared between threads."""

    def __init__(self, bank: Bank, number: int, previous: "Shard | None" = None, gpu: bool = False) -> None:
        """Segments that `previous` has already loaded are shared with it. With `gpu`, exact search runs there."""
        self.number, self.version = number, bank.version
        loaded = previous._loaded if previous else {}
        self._loaded: dict[Hashable, Block] = {}
        small = []
        for record in bank.manifest.segments:
            tombstones = bank.tombstones(record)
            if record.shard != number or len(tombstones) == record.stored.images:
                continue
            if not record.stored.is_large():
                small.append(record)
                continue
            indexed = record if bank.manifest.is_indexed(record) else None
            block = loaded.get(record.name) or Block([Slice.of(bank.segments[record.name])], indexed, gpu)
            self._loaded[record.name] = block.in_version(tombstones, bank.manifest.budget(record))
        if small:
            pool = tuple((record.name, *bank.tombstones(record)) for record in small)
            self._loaded[pool] = loaded.get(pool) or Block([bank.live(record) for record in small], gpu=gpu)
        self._blocks = list(self._loaded.values())
        pa.default_memory_pool().release_unused()  # the tables that were read are several times what is kept

    @classmethod
    def of(cls, entries: Entries) -> Self:
        shard = cls.__new__(cls)
        shard.number = 0
        shard._blocks = [Block([Slice.of(BufferedSegment(entries))])] if entries.images else []
        return shard

    def blocks(self) -> list[tuple[int, Block]]:
        """Each with the handle of its first entry."""
        return [(self.number << SHARD_SHIFT | slot << _BLOCK_SHIFT, block) for slot, block in enumerate(self._blocks)]

    def search(self, queries_QD: np.ndarray, k: int) -> Hits:
        queries_QD = np.ascontiguousarray(queries_QD, np.float32)
        parts = [block.search(queries_QD, k, first) for first, block in self.blocks()]
        if len(parts) == 1 and parts[0].entries_QK.shape[1] <= k:
            return parts[0]  # whoever asked will sort it
        return merge_hits(parts, len(queries_QD), k)

    def describe(self, entries: Sequence[int]) -> list[Source]:
        slots, rows = np.divmod(np.asarray(entries, np.int64) % (1 << SHARD_SHIFT), 1 << _BLOCK_SHIFT)
        answers = {slot: iter(self._blocks[slot].describe(rows[slots == slot])) for slot in set(slots.tolist())}
        return [next(answers[slot]) for slot in slots.tolist()]

    def similar_images(self, images_QG: np.ndarray, k: int, pinned: bool = False) -> list[list[SimilarImage]]:
        units_QG = unit(np.ascontiguousarray(images_QG))
        return merge_similar((block.similar_images(units_QG, k, pinned) for block in self._blocks), len(units_QG), k)

    def preload(self, images: bool) -> None:
        """Load the corrections' vectors and, with `images`, all the others, which the first caption would wait for."""
        for block in self._blocks:
            for pinned in [True] * bool(block.sketches) + [False] * images:
                block.units(pinned)

    def holds(self, hashes: Sequence[str]) -> list[bool]:
        return [any(one in block.hashes for block in self._blocks) for one in hashes]
