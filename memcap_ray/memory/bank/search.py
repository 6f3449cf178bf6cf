"""Searching a bank: one shard, and the fan-out and merge over all of them.

Shapes: Q queries, K neighbours, D key width, G whole-image width.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from memcap_ray.memory import index
from memcap_ray.memory.bank.blocks import Block
from memcap_ray.memory.bank.cache import load_index
from memcap_ray.memory.bank.hits import Hits, merge_hits, merge_similar
from memcap_ray.memory.bank.records import Entries
from memcap_ray.memory.bank.segments import Slice, Unsaved
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.neighbours import Neighbours, SimilarImage, Source, unit

# A handle holds a shard, a block of that shard, and a row of that block.
_SHARD_SHIFT, _BLOCK_SHIFT = 48, 32

CallShards = Callable[[str, Mapping[int, tuple[Any, ...]]], Mapping[int, Any]]
"""Given the name of a `Shard` method and each shard's arguments, gives each shard's answer."""


class Shard:
    """One shard of one version. It loads nothing of the others, never changes, and may be shared between threads."""

    def __init__(self, bank: Bank, number: int, previous: "Shard | None" = None, gpu: bool = False) -> None:
        """Segments that `previous` has already loaded are shared with it. With `gpu`, exact search runs there."""
        self.number, self.version = number, bank.version
        loaded = previous._loaded if previous else {}
        self._loaded: dict[Hashable, Block] = {}
        small, exact = [], index.Flat if gpu else index.Exact
        for record in bank.manifest.segments:
            dead = bank.dead(record)
            if record.shard != number or len(dead) == record.stored.images:
                continue
            if not record.stored.is_large():
                small.append(record)
                continue
            segment = bank.segments[record.name]
            block = loaded.get(record.name) or Block(
                [Slice.of(segment)], exact if bank.manifest.exact else load_index(segment, record)
            )
            self._loaded[record.name] = block.in_version(dead, bank.manifest.company(record))
        if small:
            pool = tuple((record.name, *bank.dead(record)) for record in small)
            self._loaded[pool] = loaded.get(pool) or Block([bank.live(record) for record in small], exact)
        self._blocks = list(self._loaded.values())
        pa.default_memory_pool().release_unused()  # the tables that were read are several times what is kept

    @classmethod
    def of(cls, entries: Entries) -> Self:
        shard = cls.__new__(cls)
        shard.number = 0
        shard._blocks = [Block([Slice.of(Unsaved(entries))], index.Exact)] if entries.images else []
        return shard

    def blocks(self) -> list[tuple[int, Block]]:
        """Each with the handle of its first entry."""
        return [(self.number << _SHARD_SHIFT | slot << _BLOCK_SHIFT, block) for slot, block in enumerate(self._blocks)]

    def search(self, queries_QD: np.ndarray, k: int) -> Hits:
        queries_QD = np.ascontiguousarray(queries_QD, np.float32)
        parts = [block.search(queries_QD, k, first) for first, block in self.blocks()]
        if len(parts) == 1 and parts[0].entries_QC.shape[1] <= k:
            return parts[0]  # whoever asked will sort it
        return merge_hits(parts, len(queries_QD), k)

    def describe(self, entries: Sequence[int]) -> list[Source]:
        slots, rows = np.divmod(np.asarray(entries, np.int64) % (1 << _SHARD_SHIFT), 1 << _BLOCK_SHIFT)
        answers = {slot: iter(self._blocks[slot].describe(rows[slots == slot])) for slot in set(slots.tolist())}
        return [next(answers[slot]) for slot in slots.tolist()]

    def similar_images(self, images_QG: np.ndarray, k: int, pinned: bool = False) -> list[list[SimilarImage]]:
        units_QG = unit(np.ascontiguousarray(images_QG))
        return merge_similar((block.similar_images(units_QG, k, pinned) for block in self._blocks), len(units_QG), k)

    def holds(self, hashes: Sequence[str]) -> list[bool]:
        return [any(one in block.hashes for block in self._blocks) for one in hashes]


class ShardedSearch:
    """`NeighbourSearch` over shards, wherever they run. `call` may leave a lost shard's answer out of a search."""

    def __init__(self, shards: int, call: CallShards) -> None:
        self._numbers, self._call = range(shards), call

    def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return list(self._call(method, dict.fromkeys(self._numbers, arguments)).values())

    def search(self, queries_QD: np.ndarray, k: int) -> Neighbours:
        hits = merge_hits(self._ask_all("search", queries_QD, k), len(queries_QD), k)
        return Neighbours(hits.distances_QC, hits.tokens_QC, hits.entries_QC)

    def describe(self, entries: Sequence[int]) -> list[Source]:
        handles = np.asarray(entries, np.int64)
        owners = handles >> _SHARD_SHIFT
        answers = self._call("describe", {owner: (handles[owners == owner],) for owner in set(owners.tolist())})
        sources = {owner: iter(answer) for owner, answer in answers.items()}
        return [next(sources[owner]) for owner in owners.tolist()]

    def similar_images(self, images_QG: np.ndarray, k: int, pinned: bool = False) -> list[list[SimilarImage]]:
        return merge_similar(self._ask_all("similar_images", images_QG, k, pinned), len(images_QG), k)

    def holds(self, hashes: Sequence[str]) -> list[bool]:
        return [any(answers) for answers in zip([False] * len(hashes), *self._ask_all("holds", hashes), strict=True)]


class LocalSearch(ShardedSearch):
    """Every shard in this process."""

    def __init__(self, bank: Bank, previous: "LocalSearch | None" = None) -> None:
        earlier = dict(enumerate(previous.shards)) if previous else {}
        self.bank = bank
        self.shards: list[Shard] = [Shard(bank, number, earlier.get(number)) for number in range(bank.manifest.shards)]
        super().__init__(len(self.shards), _in_process(self.shards))

    def blocks(self) -> list[tuple[int, Block]]:
        return [pair for shard in self.shards for pair in shard.blocks()]

    def refreshed(self, bank: Bank | None = None) -> "LocalSearch":
        """A search of `bank`, by default the newest version, that loads only the segments that this one lacks."""
        bank = bank or self.bank.latest()
        return self if bank is self.bank else LocalSearch(bank, self)


class MemorySearch(ShardedSearch):
    """Exact search over entries that are in no bank."""

    def __init__(self, entries: Entries) -> None:
        super().__init__(1, _in_process([Shard.of(entries)]))


def _in_process(shards: Sequence[Shard]) -> CallShards:
    return lambda method, calls: {number: getattr(shards[number], method)(*given) for number, given in calls.items()}
