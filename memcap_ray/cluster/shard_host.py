"""What runs in a shard actor.

Every call names the version that it is about, and the actor loads what it lacks. So it has no state that its death
could lose, and an edit needs no announcement. This module does not import torch, so neither do the actors.
"""

import pickle
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import ray

from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import show_progress
from memcap_ray.core.storage import Location
from memcap_ray.memory.bank.search import Shard, ShardedSearch
from memcap_ray.memory.bank.store import Bank

_KEPT_VERSIONS, _KEPT_SECONDS = 3, 30
_PIECE_BYTES = 96 * 1024


class VersionGone(MemcapError):
    """A removal or a compaction came before a shard had loaded this version. Begin again with the newest."""


class Stamp(NamedTuple):
    version: int
    digest: str
    """A later removal applies to old versions too, and renumbers their entries. Then this differs."""

    @classmethod
    def of(cls, bank: Bank) -> Self:
        return cls(bank.version, bank.digest)


def question(stamp: Stamp, method: str, arguments: tuple) -> list[bytes]:
    """A call to a `Shard`, in pieces. Ray sends an argument of over 100 KB through its object store, which takes about
    as long as the search does, and it passes bytes on faster than it serialises objects."""
    data = pickle.dumps((stamp, method, arguments))
    return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]


def load_image_vectors(search: Shard | ShardedSearch, bank: Bank) -> None:
    """Load the image vectors that captions will ask for. A shard would otherwise read them during the first."""
    if width := bank.manifest.image_width:
        for pinned in (True, False) if bank.manifest.mixing.consensus else (True,):
            search.similar_images(np.ones((1, width), np.float32), 1, pinned)


@dataclass
class _Version:
    bank: Bank
    shards: dict[int, Shard] = field(default_factory=dict)
    used: float = 0.0


class ShardHost:
    """It keeps the last few versions, so that requests under way can finish.

    Our errors travel as values: raised here, Ray would bury the message under its tracebacks.
    """

    def __init__(self, location: Location, gpu: bool) -> None:
        show_progress()
        self.location, self.gpu = location, gpu
        self.versions: dict[Stamp, _Version] = {}
        self._loading = threading.Lock()

    @ray.method(concurrency_group="ping")
    def ping(self) -> None:
        """It has a thread of its own, which tells a process that is loading from one that has hung."""

    def load(self, stamp: Stamp, numbers: Sequence[int]) -> MemcapError | None:
        try:
            for number in numbers:
                self._holding(stamp, number)
        except MemcapError as error:
            return error
        return None

    @ray.method(concurrency_group="preload")
    def preload(self, stamp: Stamp, numbers: Sequence[int]) -> None:
        """Load a version in a thread of its own, while calls about the earlier ones are answered."""
        with suppress(MemcapError):  # whoever asks about this version is told
            for number in numbers:
                held = self._holding(stamp, number)
                load_image_vectors(held.shards[number], held.bank)

    def ask(self, number: int, *pieces: bytes) -> bytes:
        """Takes a `question`. Gives the answer and the seconds that it took, pickled."""
        started = time.perf_counter()
        stamp, method, arguments = pickle.loads(b"".join(pieces))
        try:
            answer = getattr(self._holding(stamp, number).shards[number], method)(*arguments)
        except MemcapError as error:
            answer = error
        return pickle.dumps((answer, time.perf_counter() - started))

    def _holding(self, stamp: Stamp, number: int) -> _Version:
        """This version, with this shard loaded."""
        held = self.versions.get(stamp)
        if held is None or number not in held.shards:
            with self._loading:  # a call about a version that is loaded never takes this
                held = self.versions.get(stamp) or _Version(self._open(stamp))
                if number not in held.shards:
                    previous = next((one.shards[number] for _, one in self._recent() if number in one.shards), None)
                    held.shards[number] = Shard(held.bank, number, previous, gpu=self.gpu)
                held.used, self.versions[stamp] = time.monotonic(), held
        held.used = time.monotonic()
        for age, (key, one) in enumerate(self._recent()):
            if age >= _KEPT_VERSIONS or held.used - one.used > _KEPT_SECONDS:
                self.versions.pop(key, None)
        return held

    def _recent(self) -> list[tuple[Stamp, _Version]]:
        """The most recently used first."""
        return sorted(self.versions.copy().items(), key=lambda pair: -pair[1].used)

    def _open(self, stamp: Stamp) -> Bank:
        bank = Bank(self.location)
        if bank.version != stamp.version:
            with suppress(InputError):
                bank = Bank(self.location, stamp.version)
        if Stamp.of(bank) != stamp:
            raise VersionGone(f"the bank changed while version {stamp.version} was being loaded")
        return bank
