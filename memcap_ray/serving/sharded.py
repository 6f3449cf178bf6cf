"""A bank whose shards are Ray actors, and what a replica does when one of them is lost."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from memcap_ray.cluster.shards.datastore import Observe, ShardActors, ShardUnavailable
from memcap_ray.cluster.shards.pool import Pool
from memcap_ray.memory.reader import Memory, MemoryReader
from memcap_ray.models.store import Model
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.memory import Result, ServedMemory
from memcap_ray.serving.metrics import Metrics
from memcap_ray.serving.supervisor import RemoteSupervisor


class ShardedMemory(ServedMemory):
    FAULTS = (*ServedMemory.FAULTS, ShardUnavailable)

    def __init__(self, model: Model, config: ServeConfig, name: str, pool: Pool, observe: Observe) -> None:
        super().__init__(model, config, name)
        self._actors = ShardActors(self.location, config.shard_timeout, pool, observe)
        self._may_degrade = config.degraded

    def _open(self) -> MemoryReader:
        return MemoryReader(self._model, self._actors.latest())

    def _is_degraded(self, memory: Memory, timeout: float) -> bool:
        try:
            memory.datastore.wait_until_loaded(timeout)
        except ShardUnavailable:
            if not self._may_degrade:
                raise
            return True
        return False

    def _use(self, memory: Memory, work: Callable[[Memory, bool], Result]) -> Result:
        if not self._may_degrade:
            memory.datastore.require()
            return work(memory, False)
        # If a shard is lost midway, the work starts again without it, so that a caption's words and evidence agree.
        lost = memory.datastore.lost()
        while True:
            try:
                return work(replace(memory, datastore=memory.datastore.without(lost)), bool(lost))
            except ShardUnavailable as error:
                lost |= error.shards


def replica_engine(config: ServeConfig, supervisor: RemoteSupervisor, device: str | None = None) -> Engine:
    """Make an engine that shares the supervisor's metrics and, unless the config has none, its shard actors."""
    metrics = Metrics(supervisor)
    sharded = partial(ShardedMemory, pool=supervisor, observe=metrics.observe)
    return Engine(config, device, metrics, sharded if config.shard_replicas else ServedMemory)
