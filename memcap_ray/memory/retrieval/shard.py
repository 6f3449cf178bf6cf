"""Searching one shard of a bank. It is made of blocks: each large segment is one, and all the small ones are another.

Shapes: Q queries, D key width, G whole-image width.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa

from memcap_ray.memory.bank.manifest import KEY_INDEX, BankManifest
from memcap_ray.memory.bank.segments import BufferedSegment, Entries, Slice
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.block import Block
from memcap_ray.memory.retrieval.neighbours import Among, Hits, ImageEntries, SimilarImage, Source, merge_hits, unit

T = TypeVar("T")

# The handle of an entry, or of an image, holds its shard, its block in that shard, and its row in that block.
SHARD_SHIFT, _BLOCK_SHIFT = 48, 32


class Shard:
    """One shard of one version. It loads nothing of the others, never changes, and may be shared between threads."""

    def __init__(self, bank: Bank, number: int, previous: "Shard | None" = None, gpu: bool = False) -> None:
        """Segments that `previous` has already loaded are shared with it. With `gpu`, it searches there."""
        self.number, self.version = number, bank.version
        loaded = previous._loaded if previous else {}
        self._loaded: dict[Hashable, Block] = {}
        small = []
        make_block = partial(Block, gpu=gpu, tag_separator=bank.manifest.tag_separator)
        for record in bank.manifest.segments:
            tombstones = bank.tombstones(record)
            if record.shard != number or len(tombstones) == record.stored.images:
                continue
            if not record.stored.is_large():
                small.append(record)
                continue
            segment = bank.segments[record.name]
            indexes = bank.manifest.indexes(record.stored)
            block = loaded.get(record.name) or make_block([Slice.of(segment)], record, indexes)
            self._loaded[record.name] = block.in_version(tombstones, bank.manifest.budget(record))
        if small:
            # The small segments make one block. Removed images stay in it, hidden, so a removal loads nothing again.
            pool, firsts = (
                tuple(record.name for record in small),
                accumulate((record.stored.images for record in small), initial=0),
            )
            hidden = [
                first + row for record, first in zip(small, firsts, strict=False) for row in bank.tombstones(record)
            ]
            block = loaded.get(pool) or make_block([Slice.of(bank.segments[name]) for name in pool])
            self._loaded[pool] = block.in_version(hidden, block.budget)
        self._blocks = list(self._loaded.values())
        self._load(bank.manifest)
        pa.default_memory_pool().release_unused()  # the tables that were read are several times what is kept

    @classmethod
    def of(cls, entries: Entries) -> Self:
        """Make a shard of entries that are in no bank."""
        shard = cls.__new__(cls)
        shard.number = 0
        shard._blocks = [Block([Slice.of(BufferedSegment(entries))])] if entries.images else []
        return shard

    def blocks(self) -> list[tuple[int, Block]]:
        """Return each block, after the handle of its first entry."""
        return [(self.number << SHARD_SHIFT | slot << _BLOCK_SHIFT, block) for slot, block in enumerate(self._blocks)]

    def search(self, queries_QD: np.ndarray, k: int) -> Hits:
        queries_QD = np.ascontiguousarray(queries_QD, np.float32)
        parts = [block.search(queries_QD, k, first) for first, block in self.blocks()]
        if len(parts) == 1 and parts[0].entries_QK.shape[1] <= k:
            return parts[0]  # whoever asked will sort it
        return merge_hits(parts, len(queries_QD), k)

    def nearest_images(self, images_QG: np.ndarray, k: int, among: Among) -> Hits:
        units_QG = unit(np.ascontiguousarray(images_QG))
        parts = [block.nearest_images(units_QG, k, among, first) for first, block in self.blocks()]
        return merge_hits(parts, len(units_QG), k)

    def describe(self, entries: Sequence[int]) -> list[Source]:
        return self._by_block(entries, lambda block, rows, first: block.describe(rows))

    def image_entries(self, images: Sequence[int]) -> list[ImageEntries]:
        return self._by_block(images, Block.image_entries)

    def similar_images(self, images: Sequence[int], among: Among) -> list[SimilarImage]:
        return self._by_block(images, lambda block, rows, first: block.similar_images(rows, among))

    def _by_block(self, handles: Sequence[int], ask: Callable[[Block, np.ndarray, int], list[T]]) -> list[T]:
        """Ask each block about its own rows, and return the answers in the handles' order."""
        slots, rows = np.divmod(np.asarray(handles, np.int64) % (1 << SHARD_SHIFT), 1 << _BLOCK_SHIFT)
        blocks = self.blocks()
        answers = {
            slot: iter(ask(blocks[slot][1], rows[slots == slot], blocks[slot][0])) for slot in set(slots.tolist())
        }
        return [next(answers[slot]) for slot in slots.tolist()]

    def _load(self, manifest: BankManifest) -> None:
        """Load the indexes that this version's captions use, so that none waits for them."""
        for block in self._blocks:
            block.image_index()
            block.word_vectors()
            if manifest.word_index:
                block.entries()
                block.stored_keys()
            if manifest.searched_index == KEY_INDEX:
                block.key_index()
            for among, rows in block.subsets.items():
                if len(rows):
                    block.subset_index(among)

    def word_vectors(self, tokens: Sequence[int]) -> dict[int, np.ndarray]:
        """Return the stored vectors of those of these words that the shard has."""
        tables = [block.word_vectors() for block in self._blocks]
        return {token: table[token] for table in tables for token in tokens if token in table}

    def holds(self, hashes: Sequence[str]) -> list[bool]:
        return [any(content_hash in block.hashes for block in self._blocks) for content_hash in hashes]
