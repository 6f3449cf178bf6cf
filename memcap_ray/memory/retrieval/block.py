"""A block: the part of a shard that one index covers, loaded for searching by key or by whole-image vector.

Shapes: N entries, I images, Q queries, C candidates, D key width, G whole-image width.
"""

import copy
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from memcap_ray.memory.bank import index
from memcap_ray.memory.bank.examples import CORRECTIONS, UNTAUGHT, Kind, of_kinds
from memcap_ray.memory.bank.gpu_index import GpuIvfIndex, faiss_has_gpu
from memcap_ray.memory.bank.manifest import IMAGE_INDEX, KEY_INDEX, SearchBudget, SegmentRecord
from memcap_ray.memory.bank.segments import Slice, unit_vectors
from memcap_ray.memory.retrieval.neighbours import Among, Hits, ImageEntries, SimilarImage, Source

_COLUMNS = ["source", "id", "hash", "captions", "kind"]
_PIN_COLUMNS = ["sketch", "upload"]
_PLACE_BITS = 20


class Block:
    """Its keys and its two indexes are loaded when first used, and shared with the same block of later versions."""

    def __init__(
        self,
        slices: Sequence[Slice],
        record: SegmentRecord | None = None,
        indexes: Collection[str] = (),
        gpu: bool = False,
    ) -> None:
        """With a `record`, the one slice is that whole segment, which has these `indexes`. Other search is exact."""
        self.slices, self.stored_keys = slices, cache(partial(_StoredKeys, slices))
        self.key_index = cache(
            partial(_key_index, slices, self.stored_keys, record if KEY_INDEX in indexes else None, gpu)
        )
        self.image_index = cache(partial(_image_index, slices, record if IMAGE_INDEX in indexes else None, gpu))
        self.key_bytes = 2 * sum(part.size for part in slices) * slices[0].segment.keys().shape[1]
        self.on_device: dict[Hashable, Any] = {}
        """The copies of its keys that a `DeviceRetriever` has made."""
        images = pa.concat_tables(part.images(_COLUMNS) for part in slices)
        self.images, self.pinned = images.combine_chunks(), np.flatnonzero(of_kinds(images, CORRECTIONS))
        self.text_only_I = of_kinds(images, [Kind.TEXT])
        self.subsets: dict[Among, np.ndarray] = {"corrections": self.pinned, "texts": np.flatnonzero(self.text_only_I)}
        self.subset_index = cache(partial(_subset_index, slices, self.subsets))
        self.taught_I = ~of_kinds(images, UNTAUGHT)
        self.pins: dict[int, dict[str, Any]] = {}
        """By a correction's row, what its copies are recognised by."""
        if len(self.pinned):
            pins = pa.concat_tables(part.images(_PIN_COLUMNS) for part in slices).take(self.pinned)
            self.pins = dict(zip(self.pinned.tolist(), pins.to_pylist(), strict=True))

        # These are held for every key, so each takes the narrowest type that fits.
        entries = pa.concat_tables(part.entries() for part in slices)
        tokens, spellings = (entries[name].combine_chunks().dictionary_encode() for name in ("token", "spelling"))
        self.known_tokens, self.spellings = tokens.dictionary.to_numpy(), spellings.dictionary
        columns = tokens.indices, spellings.indices, entries["caption"], entries["position"]
        self.token_N, self.spelling_N, self.caption_N, self.position_N = (_narrow(one.to_numpy()) for one in columns)

        sizes_I = np.concatenate([part.sizes_I for part in slices])
        self.image_N = np.repeat(_narrow(np.arange(len(sizes_I))), sizes_I)
        # An entry's rank is its image's serial with the low bits replaced by its place among that image's entries.
        self.serials_I = np.concatenate([part.serials_I for part in slices])
        self.starts_I = np.append(0, np.cumsum(sizes_I))
        self.rank_shifts_I = (self.serials_I >> _PLACE_BITS << _PLACE_BITS) - self.starts_I[:-1]

        self.tombstones: Sequence[int] = ()
        self.live_I = np.ones(len(sizes_I), bool)
        self.budget = SearchBudget()

    def read_keys(self) -> np.ndarray:
        return _read_keys(self.slices)

    def in_version(self, tombstones: Sequence[int], budget: SearchBudget) -> Self:
        """The same loaded data with these image rows, and no others, hidden."""
        if (list(tombstones), budget) == (list(self.tombstones), self.budget):
            return self
        view = copy.copy(self)
        view.budget = budget
        view.tombstones, view.live_I = tombstones, ~np.isin(np.arange(len(self.live_I)), tombstones)
        for name in ("live_keys", "live_images", "hashes"):
            view.__dict__.pop(name, None)
        return view

    @property
    def searched_I(self) -> np.ndarray:
        """Which images' words a caption may draw on."""
        return self.live_I & self.taught_I

    @cached_property
    def live_keys(self) -> Any:
        return None if self.searched_I.all() else self.key_index().selector(self.searched_I[self.image_N])

    @cached_property
    def live_images(self) -> Any:
        shown_I = self.searched_I & ~self.text_only_I
        return None if shown_I.all() else self.image_index().selector(shown_I)

    @cached_property
    def hashes(self) -> set[str]:
        return set(self.images["hash"].filter(self.live_I).to_pylist())

    def tokens(self, rows: np.ndarray) -> np.ndarray:
        return self.known_tokens[self.token_N[rows]]

    def search(self, queries_QD: np.ndarray, k: int, first_handle: int) -> Hits:
        distances_QC, rows_QC = self.key_index().search(queries_QD, k, self.live_keys, self.budget)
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
        text_only = self.text_only_I[owners].tolist()
        return [
            Source(sources[owner], ids[owner], captions[owner][caption], position, spelling, text_only[owner])
            for owner, (caption, position, spelling) in zip(owner_C.tolist(), places, strict=True)
        ]

    def nearest_images(self, units_QG: np.ndarray, k: int, among: Among, first_handle: int) -> Hits:
        """A subset is searched exactly: a pin must never be missed, and an index of images would not find a text."""
        if among == "images":
            distances_QC, rows_QC = self.image_index().search(units_QG, k, self.live_images, self.budget)
        elif len(rows := self.subsets[among]):
            subset = self.subset_index(among)
            distances_QC, places_QC = subset.search(units_QG, k, subset.selector(self.live_I[rows]))
            rows_QC = np.where(places_QC >= 0, rows[places_QC], -1)
        else:
            return Hits.none(len(units_QG), 0)
        handles_QC = np.where(rows_QC >= 0, rows_QC + first_handle, -1)
        return Hits(distances_QC, self.serials_I[rows_QC], np.zeros_like(rows_QC), handles_QC)

    def image_entries(self, images_C: np.ndarray, first_handle: int) -> list[ImageEntries]:
        stored, starts_C, ends_C = self.stored_keys(), self.starts_I[images_C], self.starts_I[images_C + 1]
        sizes_C = ends_C - starts_C
        places_C = np.cumsum(sizes_C) - sizes_C
        rows = np.arange(sizes_C.sum()) + np.repeat(starts_C - places_C, sizes_C)
        stored.check(rows)
        tokens = self.tokens(rows)
        return [
            ImageEntries(stored.keys_ND[start:end], tokens[place : place + end - start], first_handle + start)
            for start, end, place in zip(starts_C.tolist(), ends_C.tolist(), places_C.tolist(), strict=True)
        ]

    def similar_images(self, images_C: np.ndarray, among: Among) -> list[SimilarImage]:
        """Describe these images. Their similarity is left for the caller, who knows the query."""
        facts = self.images.select(["source", "id", "captions", "kind", "hash"]).take(images_C).to_pylist()
        if among == "images":
            vectors_CG = self.image_index().keys_ND[images_C].astype(np.float32)
        else:
            vectors_CG = self.subset_index(among).keys_ND[self.subsets[among].searchsorted(images_C)]
        return [
            SimilarImage(
                one["source"],
                one["id"],
                one["captions"],
                0.0,
                Kind(one["kind"]),
                vector=vector_G,
                hash=one["hash"],
                **(self.pins[row] if among == "corrections" else {}),
            )
            for row, one, vector_G in zip(images_C.tolist(), facts, vectors_CG, strict=True)
        ]


def _read_keys(slices: Sequence[Slice]) -> np.ndarray:
    return np.concatenate([chunk for part in slices for chunk in part.key_chunks()])


class _StoredKeys:
    """A block's fp16 keys. A whole segment's stay mapped, and each is verified when it is first read."""

    def __init__(self, slices: Sequence[Slice]) -> None:
        self.segment = slices[0].segment
        mapped = len(slices) == 1 and slices[0].size == len(keys_ND := self.segment.keys())
        self.keys_ND = keys_ND if mapped else _read_keys(slices)
        self.checked_N = (np.zeros if mapped else np.ones)(len(self.keys_ND) + 1, bool)
        self.checked_N[-1] = True  # row -1 is no key

    def check(self, rows: np.ndarray) -> None:
        if len(new := np.sort(rows[~self.checked_N[rows]])):
            new = new[np.append(True, new[1:] > new[:-1])]  # np.unique takes longer than checking a few keys does
            self.segment.check_keys(self.keys_ND[new], new)
            self.checked_N[new] = True


def _inverted_lists(whole: Slice, record: SegmentRecord, kind: str, gpu: bool) -> index.IvfIndex:
    stored = index.load_index(whole.segment, record, kind)
    return GpuIvfIndex(stored) if gpu and faiss_has_gpu() else stored


def _key_index(
    slices: Sequence[Slice], stored: Callable[[], _StoredKeys], indexed: SegmentRecord | None, gpu: bool
) -> Any:
    if indexed:
        found = _inverted_lists(slices[0], indexed, KEY_INDEX, gpu)
        found.check_rows = stored().check
        return found
    if not gpu:
        return index.ExactIndex(_read_keys(slices))
    from memcap_ray.memory.retrieval.device import DeviceIndex  # only a shard with a GPU loads torch

    return DeviceIndex(_read_keys(slices))


def _image_index(
    slices: Sequence[Slice], indexed: SegmentRecord | None, gpu: bool, rows: np.ndarray | None = None
) -> Any:
    """Index the whole-image vectors of these rows, or of all."""
    found: index.IvfIndex | index.ExactIndex
    if indexed:
        found = _inverted_lists(slices[0], indexed, IMAGE_INDEX, gpu)
    else:
        vectors = pa.concat_tables(part.images(["vector"]) for part in slices)["vector"]
        found = index.ExactIndex(unit_vectors(vectors if rows is None else vectors.take(rows)))
    pa.default_memory_pool().release_unused()
    return found


def _subset_index(slices: Sequence[Slice], subsets: dict[Among, np.ndarray], among: Among) -> Any:
    return _image_index(slices, None, False, subsets[among])


def _narrow(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(values.max(initial=0)))
