"""A block: the part of a shard that one index covers, loaded for searching by whole-image vector or by key.

Shapes: N entries, I images, Q queries, C candidates, D key width, G whole-image width.
"""

import copy
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa

from memcap_ray.memory.bank.exact import ExactIndex
from memcap_ray.memory.bank.examples import (
    CORRECTIONS,
    SPLIT_COLUMNS,
    UNTAUGHT,
    Kind,
    facts_in,
    of_kinds,
    with_split_captions,
)
from memcap_ray.memory.bank.manifest import IMAGE_INDEX, KEY_INDEX, SearchBudget, SegmentRecord
from memcap_ray.memory.bank.segments import Slice, unit_vectors
from memcap_ray.memory.retrieval.entries import BlockEntries, StoredKeys, read_keys
from memcap_ray.memory.retrieval.neighbours import Among, Hits, ImageEntries, SimilarImage, Source
from memcap_ray.text.splitting import SplitCaptions

_COLUMNS = ["source", "id", "hash", "captions", "kind", "facts", "location", "upload", *SPLIT_COLUMNS]


class Block:
    """Its table of examples is loaded at once, and the rest on first use. Later versions share what it has loaded."""

    def __init__(
        self,
        slices: Sequence[Slice],
        record: SegmentRecord | None = None,
        indexes: Collection[str] = (),
        gpu: bool = False,
        tag_separator: str | None = None,
    ) -> None:
        """Make a block of these slices, which is searched exactly.

        With a `record`, there is one slice, which is that whole segment, and its `indexes` are searched instead.
        """
        self.slices, self.tag_separator = slices, tag_separator
        self.images = pa.concat_tables(part.images(_COLUMNS) for part in slices).combine_chunks()
        self.serials_I = np.concatenate([part.serials_I for part in slices])
        self.text_only_I, self.taught_I = of_kinds(self.images, [Kind.TEXT]), ~of_kinds(self.images, UNTAUGHT)
        pinned = np.flatnonzero(of_kinds(self.images, CORRECTIONS))
        self.subsets: dict[Among, np.ndarray] = {"corrections": pinned, "texts": np.flatnonzero(self.text_only_I)}
        self.sketches: dict[int, bytes | None] = {}
        """The sketch of each correction, by its row. Its copies are recognised by it."""
        if len(pinned):
            sketches = pa.concat_tables(part.images(["sketch"]) for part in slices)["sketch"].take(pinned)
            self.sketches = dict(zip(pinned.tolist(), sketches.to_pylist(), strict=True))

        self.image_index = cache(partial(_image_index, slices, record if IMAGE_INDEX in indexes else None, gpu))
        self.subset_index = cache(partial(_subset_index, slices, self.subsets))
        self.word_vectors = cache(partial(_word_vectors, slices))
        self.entries = cache(partial(BlockEntries, slices))
        self.stored_keys = cache(partial(StoredKeys, slices))
        self.key_index = cache(
            partial(_key_index, slices, self.stored_keys, record if KEY_INDEX in indexes else None, gpu)
        )
        self.on_device: dict[Hashable, Any] = {}
        """The copies of its keys that a `DeviceRetriever` has made."""

        self.tombstones: Sequence[int] = ()
        self.live_I = np.ones(len(self.images), bool)
        self.budget = SearchBudget()

    @property
    def key_bytes(self) -> int:
        return 2 * sum(part.size for part in self.slices) * (self.slices[0].segment.key_width() or 0)

    def read_keys(self) -> np.ndarray:
        return read_keys(self.slices)

    def in_version(self, tombstones: Sequence[int], budget: SearchBudget) -> Self:
        """Return a view that shares this block's loaded data, and hides exactly these image rows."""
        if (list(tombstones), budget) == (list(self.tombstones), self.budget):
            return self
        view = copy.copy(self)
        view.budget = budget
        view.tombstones = tombstones
        view.live_I = ~np.isin(np.arange(len(self.live_I)), tombstones)
        for name in ("live_keys", "live_images", "hashes"):
            vars(view).pop(name, None)
        return view

    @property
    def searched_I(self) -> np.ndarray:
        """Which images' words a caption may draw on."""
        return self.live_I & self.taught_I

    @cached_property
    def live_keys(self) -> Any:
        return None if self.searched_I.all() else self.key_index().selector(self.searched_I[self.entries().image_N])

    @cached_property
    def live_images(self) -> Any:
        shown_I = self.searched_I & ~self.text_only_I
        return None if shown_I.all() else self.image_index().selector(shown_I)

    @cached_property
    def hashes(self) -> set[str]:
        return set(self.images["hash"].filter(self.live_I).to_pylist())

    def search(self, queries_QD: np.ndarray, k: int, first_handle: int) -> Hits:
        distances_QC, rows_QC = self.key_index().search(queries_QD, k, self.live_keys, self.budget)
        real_QC, entries = rows_QC >= 0, self.entries()
        return Hits(
            distances_QC,
            entries.ranks(rows_QC),
            np.where(real_QC, entries.tokens(rows_QC), 0),
            np.where(real_QC, rows_QC + first_handle, -1),
        )

    def describe(self, rows_C: np.ndarray) -> list[Source]:
        # Neighbours often share an image, and turning captions into Python strings is the main cost.
        entries = self.entries()
        owners, owner_C = np.unique(entries.image_N[rows_C], return_inverse=True)
        sources, ids, captions = (self.images[name].take(owners).to_pylist() for name in ("source", "id", "captions"))
        spellings = entries.spellings.take(entries.spelling_N[rows_C]).to_pylist()
        places = zip(entries.caption_N[rows_C].tolist(), entries.position_N[rows_C].tolist(), spellings, strict=True)
        text_only = self.text_only_I[owners].tolist()
        return [
            Source(sources[owner], ids[owner], captions[owner][caption], position, spelling, text_only[owner])
            for owner, (caption, position, spelling) in zip(owner_C.tolist(), places, strict=True)
        ]

    def nearest_images(self, units_QG: np.ndarray, k: int, among: Among, first_handle: int) -> Hits:
        """Return the nearest records by whole-image vector.

        Corrections and texts are searched exactly. A correction must never be missed, and an index that was trained on
        images would not find a text.
        """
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
        stored, entries = self.stored_keys(), self.entries()
        starts_C, ends_C = entries.starts_I[images_C], entries.starts_I[images_C + 1]
        sizes_C = ends_C - starts_C
        places_C = np.cumsum(sizes_C) - sizes_C
        rows = np.arange(sizes_C.sum()) + np.repeat(starts_C - places_C, sizes_C)
        stored.check(rows)
        tokens = entries.tokens(rows)
        return [
            ImageEntries(stored.keys_ND[start:end], tokens[place : place + end - start], first_handle + start)
            for start, end, place in zip(starts_C.tolist(), ends_C.tolist(), places_C.tolist(), strict=True)
        ]

    def similar_images(self, images_C: np.ndarray, among: Among) -> list[SimilarImage]:
        """Describe these images. Their similarity is left for the caller, who knows the query."""
        table = with_split_captions(self.images.take(images_C), self.tag_separator)  # an older format has none
        splits = map(SplitCaptions, *(_arrays(table[name]) for name in SPLIT_COLUMNS))
        rows = table.drop_columns(SPLIT_COLUMNS).to_pylist()
        if among == "images":
            vectors_CG = self.image_index().keys_ND[images_C].astype(np.float32)
        else:
            vectors_CG = self.subset_index(among).keys_ND[self.subsets[among].searchsorted(images_C)]
        return [
            SimilarImage(
                source=row["source"],
                image_id=row["id"],
                captions=row["captions"],
                similarity=0.0,
                kind=Kind(row["kind"]),
                vector=vector_G,
                hash=row["hash"],
                split=split,
                facts=facts_in(row["facts"]),
                sketch=self.sketches.get(place),
                location=row["location"],
                upload=row["upload"],
            )
            for place, row, vector_G, split in zip(images_C.tolist(), rows, vectors_CG, splits, strict=True)
        ]


def _arrays(column: pa.ChunkedArray) -> list[np.ndarray]:
    lists = column.combine_chunks()
    values, offsets = lists.values.to_numpy(), lists.offsets.to_numpy().tolist()
    return [values[start:end] for start, end in pairwise(offsets)]


def _word_vectors(slices: Sequence[Slice]) -> dict[int, np.ndarray]:
    return {token: vector_G for part in slices for token, vector_G in part.segment.word_vectors().items()}


def _inverted_lists(whole: Slice, record: SegmentRecord, kind: str, gpu: bool) -> Any:
    # Only a large segment loads FAISS, whose OpenMP runtime can clash with torch's.
    from memcap_ray.memory.bank.gpu_index import GpuIvfIndex, faiss_has_gpu
    from memcap_ray.memory.bank.index import load_index

    stored = load_index(whole.segment, record, kind)
    return GpuIvfIndex(stored) if gpu and faiss_has_gpu() else stored


def _key_index(
    slices: Sequence[Slice], stored: Callable[[], StoredKeys], indexed: SegmentRecord | None, gpu: bool
) -> Any:
    if indexed:
        index = _inverted_lists(slices[0], indexed, KEY_INDEX, gpu)
        index.check_rows = stored().check
        return index
    if not gpu:
        return ExactIndex(read_keys(slices))
    from memcap_ray.memory.retrieval.device import DeviceIndex  # only a shard with a GPU loads torch

    return DeviceIndex(read_keys(slices))


def _image_index(
    slices: Sequence[Slice], indexed: SegmentRecord | None, gpu: bool, rows: np.ndarray | None = None
) -> Any:
    """Index the whole-image vectors of these rows, or of all."""
    if indexed:
        index = _inverted_lists(slices[0], indexed, IMAGE_INDEX, gpu)
    else:
        vectors = pa.concat_tables(part.images(["vector"]) for part in slices)["vector"]
        index = ExactIndex(unit_vectors(vectors if rows is None else vectors.take(rows)))
    pa.default_memory_pool().release_unused()
    return index


def _subset_index(slices: Sequence[Slice], subsets: dict[Among, np.ndarray], among: Among) -> Any:
    return _image_index(slices, None, False, subsets[among])
