"""A datastore: one version of a bank, searchable. It fans each call out to the shards, and merges their answers.

Shapes: Q queries, D key width, G whole-image width.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from memcap_ray.core.storage import Where
from memcap_ray.core.threads import map_ahead
from memcap_ray.memory.bank.manifest import VersionGone
from memcap_ray.memory.bank.segments import Entries
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.block import Block
from memcap_ray.memory.retrieval.neighbours import Among, Hits, ImageEntries, SimilarImage, Source, merge_hits
from memcap_ray.memory.retrieval.shard import SHARD_SHIFT, Shard

CallShards = Callable[[str, Mapping[int, tuple[Any, ...]]], Mapping[int, Any]]
"""Given the name of a `Shard` method and each shard's arguments, gives each shard's answer."""


class Datastore:
    """Gives the same answers wherever its shards run. `call` may leave a lost shard's answer out of a search."""

    bank: Bank

    def __init__(self, shards: int, call: CallShards) -> None:
        self._numbers, self._call = range(shards), call
        self.retrievers: dict[Hashable, Any] = {}
        """By device, the copy of the keys that `whole_bank_retriever` has uploaded."""
        self.derived: dict[str, Any] = {}
        """What methods derive from this version and keep, such as a word index under its model's fingerprint."""

    def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return list(self._call(method, dict.fromkeys(self._numbers, arguments)).values())

    def _ask_owners(self, method: str, handles: Sequence[int], *arguments: Any) -> list[Any]:
        """Ask each shard about its own handles, and return the answers in the handles' order."""
        wanted = np.asarray(handles, np.int64)
        owners = wanted >> SHARD_SHIFT
        answers = self._call(method, {owner: (wanted[owners == owner], *arguments) for owner in set(owners.tolist())})
        remaining = {owner: iter(answer) for owner, answer in answers.items()}
        return [next(remaining[owner]) for owner in owners.tolist()]

    def search(self, queries_QD: np.ndarray, k: int) -> Hits:
        """Each query's k nearest live entries, nearest first."""
        return merge_hits(self._ask_all("search", queries_QD, k), len(queries_QD), k)

    def nearest_images(self, images_QG: np.ndarray, k: int, among: Among = "images") -> Hits:
        """Each query's k most similar live records, best first."""
        return merge_hits(self._ask_all("nearest_images", images_QG, k, among), len(images_QG), k)

    def describe(self, entries: Sequence[int]) -> list[Source]:
        """Where each entry came from."""
        return self._ask_owners("describe", entries)

    def image_entries(self, images: Sequence[int]) -> list[ImageEntries]:
        """The entries of each image that `nearest_images` found."""
        return self._ask_owners("image_entries", images)

    def similar_images(self, images_QG: np.ndarray, k: int, among: Among = "images") -> list[list[SimilarImage]]:
        """As `nearest_images`, but return the records themselves, with their captions and similarities."""
        hits = self.nearest_images(images_QG, k, among)
        handles = sorted(set(hits.entries_QK.ravel().tolist()) - {-1})
        known = dict(zip(handles, self._ask_owners("similar_images", handles, among), strict=True))
        return [
            [
                known[handle]._replace(similarity=1 - distance / 2, handle=handle)
                for handle, distance in zip(*row, strict=True)
                if handle >= 0
            ]
            for row in zip(hits.entries_QK.tolist(), hits.distances_QK.tolist(), strict=True)
        ]

    def word_vectors(self, tokens: Sequence[int]) -> dict[int, np.ndarray]:
        """The stored vectors of those of these words that the bank has one for."""
        return {token: vector for shard in self._ask_all("word_vectors", tokens) for token, vector in shard.items()}

    def holds(self, hashes: Sequence[str]) -> list[bool]:
        """Whether a live image has each content hash."""
        return [any(answers) for answers in zip([False] * len(hashes), *self._ask_all("holds", hashes), strict=True)]

    def latest(self) -> "Datastore":
        """The datastore of the bank's newest version: this same object, unless the bank has changed."""
        return self

    def local_blocks(self) -> list[tuple[int, Block]]:
        """Every block with the handle of its first entry, if the shards are in this process."""
        return []

    # Shards in this process are always there. `RemoteDatastore` overrides the rest.

    def lost(self) -> frozenset[int]:
        """The shards that are known not to answer."""
        return frozenset()

    def without(self, shards: frozenset[int]) -> Self:
        """A datastore of the other shards alone."""
        return self

    def preload(self) -> None:
        """Have the shards load this version beside their other work."""

    def require(self) -> None:
        """Wait for the lost shards as a call would."""

    def wait_until_loaded(self, timeout: float) -> None:
        """Wait until every shard holds this version."""

    def check_health(self) -> None:
        """Replace the shards that have died."""


class LocalDatastore(Datastore):
    """Every shard in this process."""

    def __init__(self, bank: Bank, previous: "LocalDatastore | None" = None) -> None:
        """Segments that `previous` has loaded are shared with it."""
        earlier = dict(enumerate(previous.shards)) if previous else {}
        self.bank = bank
        numbers = range(bank.manifest.shards)
        self.shards: list[Shard] = list(map_ahead(lambda number: Shard(bank, number, earlier.get(number)), numbers))
        super().__init__(len(self.shards), _in_process(self.shards))

    def local_blocks(self) -> list[tuple[int, Block]]:
        return [pair for shard in self.shards for pair in shard.blocks()]

    def latest(self) -> "LocalDatastore":
        return self if self.bank.is_latest() else self.newest(self.bank.location, self)

    @classmethod
    def newest(cls, where: Where, previous: "LocalDatastore | None" = None) -> "LocalDatastore":
        """Load the bank's newest version, and begin again if a writer deletes its files meanwhile."""
        while True:
            with suppress(VersionGone):
                return cls(Bank(where), previous)


class BufferedDatastore(Datastore):
    """Exact search over entries that are in no bank."""

    def __init__(self, entries: Entries) -> None:
        super().__init__(1, _in_process([Shard.of(entries)]))


def _in_process(shards: Sequence[Shard]) -> CallShards:
    return lambda method, calls: {number: getattr(shards[number], method)(*given) for number, given in calls.items()}
