"""The bank as a replica sees it: always its newest version, and whatever is wrong with it is not the client's fault."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from memcap_ray.cluster.shard_pool import Pool, ShardPool
from memcap_ray.cluster.shards import Observe, RemoteSearch, ShardActors, ShardUnavailable, VersionGone
from memcap_ray.memory.reader import LocalMemory, Memory
from memcap_ray.models.store import Model
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.errors import Unavailable, unavailable_on_error

Result = TypeVar("Result")

_ATTEMPTS = 5


class ServedMemory:
    """Any number of threads may use it."""

    def __init__(self, model: Model, config: ServeConfig, pool: Pool | None, observe: Observe) -> None:
        assert config.memory
        self._model, self._may_degrade, self._refreshing = model, config.degraded, threading.Lock()
        self._memory: Memory | None = None
        self._newest: Callable[[], Memory] = self._newest_of_actors
        if config.shard_replicas:
            pool = pool or ShardPool(config.memory, config.shard_replicas, config.shard_gpus)
            self._actors = ShardActors(config.memory, config.shard_timeout, pool, observe)
        else:
            self._newest = LocalMemory(model, config.memory)

    def newest(self) -> Memory:
        """With every shard. It costs one small read, unless the bank has changed."""
        with unavailable_on_error(), self._refreshing:
            return self._newest()

    def use(self, work: Callable[[Memory, bool], Result]) -> Result:
        """Do all of `work` with one version and one set of shards. It is told whether that set lacks any."""
        with unavailable_on_error():
            return with_steady_bank(lambda: self._use(self.newest(), work))

    def ready(self, timeout: float) -> tuple[int, bool]:
        """The newest version, and whether an answer would be degraded. Raises when there would be none."""

        def probe() -> tuple[int, bool]:
            memory = self.newest()
            try:
                if isinstance(memory.search, RemoteSearch):
                    memory.search.wait_until_loaded(timeout)
            except ShardUnavailable:
                if not self._may_degrade:
                    raise
                return memory.bank.version, True
            return memory.bank.version, False

        with unavailable_on_error():
            return with_steady_bank(probe)

    def tend(self) -> None:
        if isinstance(search := self.newest().search, RemoteSearch):
            search.tend()

    def _use(self, memory: Memory, work: Callable[[Memory, bool], Result]) -> Result:
        if not isinstance(search := memory.search, RemoteSearch):
            return work(memory, False)
        if not self._may_degrade:
            search.require()
            return work(memory, False)
        # Beginning again, rather than going on without a shard, keeps a caption's words and evidence consistent.
        lost = search.lost()
        while True:
            try:
                return work(replace(memory, search=search.without(lost)), bool(lost))
            except ShardUnavailable as error:
                lost |= error.shards

    def _newest_of_actors(self) -> Memory:
        search = self._actors.latest()
        if self._memory is None or self._memory.search is not search:
            self._memory = Memory.of(self._model, search.bank, search)
        return self._memory


def with_steady_bank(work: Callable[[], Result]) -> Result:
    """Do it again when an edit takes away the version that it began with."""
    for _ in range(_ATTEMPTS):
        try:
            return work()
        except VersionGone:
            continue
    raise Unavailable("the bank is changing faster than its shards can load it")
