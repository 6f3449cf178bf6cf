"""A server's access to a bank: which version captions use, and how its own edits are written.

Loading a merged segment takes longer than a caption does. So captions keep using the version before it while no client
could tell the difference: until this replica has acknowledged its own edit, or while both hold the same entries.
"""

import contextvars
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from memcap_ray.core.errors import StorageError
from memcap_ray.core.storage import Location
from memcap_ray.memory.bank import adding
from memcap_ray.memory.bank.manifest import Damaged, VersionGone
from memcap_ray.memory.bank.segments import Entries
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory, MemoryReader
from memcap_ray.models.store import Model
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.errors import Unavailable, unavailable_on_error

Result = TypeVar("Result")

_ATTEMPTS = 5
_SAME_ENTRIES = ("compact", "reshard")
"""The edits that only move entries between segments."""
_WRITER_NICENESS = 5
"""This niceness gives a merge a quarter of a busy core. With much less, it would hold the writer's lock for minutes."""


class ServedMemory:
    """Gives requests a version with every acknowledged edit, and reports a bank's faults as 503s. Thread-safe."""

    FAULTS: tuple[type[Exception], ...] = (Damaged, VersionGone, StorageError)
    """The errors in decoding that are the bank's, which any request would meet, and not one request's own."""

    def __init__(self, model: Model, config: ServeConfig, name: str) -> None:
        self.name, self.location = name, Location(config.all_banks[name])
        self._model, self._refreshing = model, threading.Lock()
        self._loaded: Memory | None = None
        """The version that captions were last given, or that was last loaded for them."""
        self._unacknowledged: dict[int, Future[int]] = {}
        """This replica's edit under way: the version that it would write, and a future for the version it ends at."""
        self._writer = ThreadPoolExecutor(1, initializer=_lower_priority)
        self._reader: MemoryReader | None = None

    def newest(self) -> Memory:
        """Return the newest version, with every shard. It costs one small read, unless the bank has changed."""
        with unavailable_on_error(), self._refreshing:
            self._reader = self._reader or self._open()
            return self._reader()

    def add(
        self, bank: Bank, entries: Entries, replace: bool, check: Callable[[Bank], None] | None = None
    ) -> adding.Added:
        """Run `adding.add` at a low priority, and return once its version is loaded. Make one call at a time."""
        final_version: Future[int] = Future()

        def locked(newest: Bank) -> None:
            if check:
                check(newest)
            self._unacknowledged = {newest.version + 1: final_version}

        self._load()
        try:
            in_context = contextvars.copy_context().run  # the context says how long to wait for another writer
            added = self._writer.submit(in_context, adding.add, bank, entries, replace, locked).result()
            final_version.set_result(added.version)
            self._load()
            return added
        finally:
            self._unacknowledged = {}
            final_version.cancel()

    def use(self, work: Callable[[Memory, bool], Result]) -> Result:
        """Call `work(memory, degraded)` with one version and one set of shards; `degraded` says if any is missing."""
        with unavailable_on_error():
            return self._with_current(lambda memory: self._use(memory, work))

    def ready(self, timeout: float) -> tuple[int, bool]:
        """Return the current version and whether an answer would be degraded. Raise if a request would fail."""
        with unavailable_on_error():
            return self._with_current(lambda memory: (memory.bank.version, self._is_degraded(memory, timeout)))

    def check_health(self) -> None:
        self._load().datastore.check_health()

    def _load(self) -> Memory:
        """Load the newest version, and only then move the captions on to it."""
        memory = self.newest()
        if memory is not self._loaded:
            memory.datastore.preload()
            self._loaded = memory
        return memory

    def _with_current(self, work: Callable[[Memory], Result]) -> Result:
        """Call `work` with the loaded version if no client could tell it from the newest, or else with the newest."""
        if memory := self._loaded_if_current():
            with suppress(VersionGone):
                return work(memory)

        def with_newest() -> Result:
            memory = self._loaded = self.newest()
            return work(memory)

        return retry_on_version_change(with_newest)

    def _loaded_if_current(self) -> Memory | None:
        if (loaded := self._loaded) is None or (newest := loaded.bank.latest()) is loaded.bank:
            return loaded
        if newest.version == loaded.bank.version + 1 and newest.shares_keys_with(loaded.bank):
            # The version exists, so our edit is about to end. If it wrote nothing, the version is another writer's.
            with suppress(KeyError, CancelledError):
                if self._unacknowledged[newest.version].result() == newest.version:
                    return loaded
            if newest.manifest.kind_of_edit in _SAME_ENTRIES and newest.manifest.counts == loaded.bank.manifest.counts:
                return replace(loaded, bank=newest)
        return None

    # Shards in this process are never lost. `ShardedMemory` overrides the rest.

    def _open(self) -> MemoryReader:
        return MemoryReader.open(self._model, self.location)

    def _is_degraded(self, memory: Memory, timeout: float) -> bool:
        return False

    def _use(self, memory: Memory, work: Callable[[Memory, bool], Result]) -> Result:
        return work(memory, False)


def _lower_priority() -> None:
    """Lower the priority of this thread and those that FAISS starts from it. Only Linux has thread priorities."""
    if sys.platform == "linux":
        os.nice(_WRITER_NICENESS)


def retry_on_version_change(work: Callable[[], Result]) -> Result:
    """Call `work`, and retry when an edit invalidates the version that it began with."""
    for _ in range(_ATTEMPTS):
        try:
            return work()
        except VersionGone:
            continue
    raise Unavailable("the bank is changing faster than its shards can load it")
