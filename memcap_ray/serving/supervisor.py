"""The supervisor actor, which owns the shard actors and the metrics so that they outlive any replica.

Replicas call the shards directly: no request waits for the supervisor unless a shard has to be started.
"""

from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from memcap_ray.cluster.shards.pool import Handle, Place, ShardPool
from memcap_ray.core.errors import MemcapError
from memcap_ray.serving.metrics import Observation, Registry


@ray.remote
class Supervisor(ShardPool, Registry):
    def __init__(self, replicas: int, gpus: float) -> None:
        Registry.__init__(self)
        ShardPool.__init__(self, replicas, gpus)


class RemoteSupervisor:
    """A replica's client for the supervisor. Serve replaces a supervisor that dies, and `find` returns the new one."""

    def __init__(self, find: Callable[[], Handle], timeout: float) -> None:
        self._find, self._timeout = find, timeout
        self._handle: Handle = None

    def hosts(self, bank: str, shards: int) -> list[list[Handle]]:
        return self._call("hosts", bank, shards)

    def replace(self, place: Place, lost: Handle) -> Handle:
        return self._call("replace", place, lost)

    def rebalance(self) -> None:
        self._call("rebalance")

    def record(self, observations: Sequence[Observation]) -> None:
        self._call("record", observations)

    def exposition(self) -> bytes:
        return self._call("exposition")

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            handle = self._handle = self._handle or self._find()
            return ray.get(getattr(handle, method).remote(*arguments), timeout=self._timeout)
        except (RayError, ValueError):  # ValueError: no actor has that name just now
            self._handle = None
            raise MemcapError("the actor that keeps the shards and the metrics is not answering") from None
