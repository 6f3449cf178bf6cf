"""The bank as a replica sees it: always its newest version, and whatever is wrong with it is not the client's fault."""

import threading
from collections.abc import Callable
from typing import TypeVar

from memcap_ray.cluster.shards import RemoteSearch, ShardActors, VersionGone
from memcap_ray.core.errors import MemcapError
from memcap_ray.memory.reader import LocalMemory, Memory
from memcap_ray.models.store import Model
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.errors import Unavailable

Result = TypeVar("Result")

_ATTEMPTS = 5


class ServedMemory:
    def __init__(self, model: Model, config: ServeConfig) -> None:
        assert config.memory
        self._model, self._refreshing = model, threading.Lock()
        self._actors = ShardActors(config.memory, config.shard_timeout) if config.shard_replicas else None
        self._local = None if self._actors else LocalMemory(model, config.memory)
        self._memory: Memory | None = None

    def newest(self) -> Memory:
        try:
            with self._refreshing:
                if self._local:
                    return self._local()
                search = self._actors.latest()
                if self._memory is None or self._memory.search is not search:
                    self._memory = Memory.of(self._model, search.bank, search)
                return self._memory
        except MemcapError as error:
            raise Unavailable(str(error)) from None

    def use(self, work: Callable[[Memory], Result]) -> Result:
        for _ in range(_ATTEMPTS):
            try:
                return work(self.newest())
            except VersionGone:
                continue
            except MemcapError as error:
                raise Unavailable(str(error)) from None
        raise Unavailable("the bank is changing faster than its shards can load it")

    def ready(self, timeout: float) -> int:
        def probe(memory: Memory) -> int:
            if isinstance(memory.search, RemoteSearch):
                memory.search.wait_until_loaded(timeout)
            return memory.bank.version

        return self.use(probe)
