"""The shard actor, which loads versions of a bank's shards and answers searches on them.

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

import ray

from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import show_progress
from memcap_ray.memory.bank.manifest import VersionGone
from memcap_ray.memory.bank.store import Bank, Hidden
from memcap_ray.memory.retrieval.shard import Shard

_KEPT_VERSIONS, _KEPT_SECONDS = 3, 30
_PIECE_BYTES = 96 * 1024


class VersionId(NamedTuple):
    bank: str
    version: int
    digest: str
    """It changes when a later removal renumbers this version's entries, since removals apply to old versions too."""
    hidden: Hidden = ()

    @classmethod
    def of(cls, bank: Bank) -> Self:
        return cls(bank.location.uri, bank.version, bank.digest, bank.hidden)


def serialize_call(version_id: VersionId, method: str, arguments: tuple) -> list[bytes]:
    """Pickle a call to a `Shard`, in pieces of under 100 KB.

    Ray sends a larger argument through its object store, which takes about as long as the search does, and it passes
    bytes on faster than it serialises objects.
    """
    data = pickle.dumps((version_id, method, arguments))
    return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]


@dataclass
class _Version:
    bank: Bank
    shards: dict[int, Shard] = field(default_factory=dict)
    used: float = 0.0


class ShardActor:
    """Answers calls to shards of any bank. It keeps each bank's last few versions, so that requests can finish.

    Our errors travel as values: raised here, Ray would bury the message under its tracebacks.
    """

    def __init__(self, gpu: bool) -> None:
        show_progress()
        self.gpu = gpu
        self.versions: dict[VersionId, _Version] = {}
        self._loading: dict[str, threading.Lock] = {}

    @ray.method(concurrency_group="ping")
    def ping(self) -> None:
        """Answer a health check, in a separate thread, so that a loading actor is not mistaken for a hung one."""

    def load(self, version_id: VersionId, numbers: Sequence[int]) -> MemcapError | None:
        try:
            for number in numbers:
                self._ensure_loaded(version_id, number)
        except MemcapError as error:
            return error
        return None

    @ray.method(concurrency_group="preload")
    def preload(self, version_id: VersionId, numbers: Sequence[int]) -> None:
        """Load a version in a thread of its own, while calls about the earlier ones are answered."""
        self.load(version_id, numbers)  # whoever asks about this version is told of a failure

    def ask(self, number: int, *pieces: bytes) -> bytes:
        """Run a call made by `serialize_call` on one shard. Return its answer and the seconds that it took, pickled."""
        started = time.perf_counter()
        version_id, method, arguments = pickle.loads(b"".join(pieces))
        try:
            answer = getattr(self._ensure_loaded(version_id, number).shards[number], method)(*arguments)
        except MemcapError as error:
            answer = error
        return pickle.dumps((answer, time.perf_counter() - started))

    def _ensure_loaded(self, version_id: VersionId, number: int) -> _Version:
        """Return this version with this shard loaded, and evict the versions that have not been used lately."""
        held = self.versions.get(version_id)
        if held is None or number not in held.shards:
            with self._loading.setdefault(version_id.bank, threading.Lock()):  # a loaded version never waits here
                held = self.versions.get(version_id) or _Version(self._open(version_id))
                if number not in held.shards:
                    recent = (version.shards for _, version in self._recent(version_id.bank))
                    previous = next((shards[number] for shards in recent if number in shards), None)
                    held.shards[number] = Shard(held.bank, number, previous, gpu=self.gpu)
                held.used, self.versions[version_id] = time.monotonic(), held
        held.used = time.monotonic()
        for age, (key, version) in enumerate(self._recent(version_id.bank)):
            if age >= _KEPT_VERSIONS or held.used - version.used > _KEPT_SECONDS:
                self.versions.pop(key, None)
        return held

    def _recent(self, bank: str) -> list[tuple[VersionId, _Version]]:
        """List a bank's loaded versions, the most recently used first."""
        loaded = (pair for pair in self.versions.copy().items() if pair[0].bank == bank)
        return sorted(loaded, key=lambda pair: -pair[1].used)

    def _open(self, version_id: VersionId) -> Bank:
        bank = Bank(version_id.bank)
        if bank.version != version_id.version or version_id.hidden:
            with suppress(InputError):
                bank = Bank(version_id.bank, version_id.version, version_id.hidden)
        if VersionId.of(bank) != version_id:
            raise VersionGone(f"the bank changed while version {version_id.version} was being loaded")
        return bank
