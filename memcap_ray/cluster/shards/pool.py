"""Starting shard actors, choosing their nodes, checking their health, and replacing those that fail.

A slot holds one shard, or several when there are more shards than room. Each slot has one actor for each replica.
The banks of one server share the slots, so a further bank costs no process.
"""

import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memcap_ray.cluster.shards.actor import ShardActor, VersionId
from memcap_ray.core.errors import MemcapError
from memcap_ray.core.progress import log

ACTORS_PER_NODE = 4
"""The most actors on a node, or one a core if that is more. Further shards share actors, to save memory."""
HUNG_SECONDS = 30
"""An actor that has started, and then answers no ping for this long, is replaced."""

Handle = Any

# They reserve no CPU, so they never wait for one, however many they are and whatever else runs. Ray does not restart
# them: the pool does, on the node that suits best by then.
_RemoteShardActor = ray.remote(num_cpus=0, concurrency_groups={"ping": 1, "preload": 1}, enable_task_events=False)(
    ShardActor
)


class Place(NamedTuple):
    slot: int
    replica: int


class Pool(Protocol):
    def hosts(self, bank: str, shards: int) -> list[list[Handle]]:
        """Return each slot's actors for a bank with this many shards, starting any that are missing."""
        ...

    def replace(self, place: Place, lost: Handle) -> Handle:
        """Kill this actor and return its replacement. Callers that report the same actor get the same replacement."""
        ...


class ShardPool:
    """Starts and owns the shard actors, which end with the process that holds the pool."""

    def __init__(self, replicas: int = 1, gpus: float = 0) -> None:
        self.replicas, self.gpus = replicas, gpus
        self._shards: dict[str, int] = {}
        self._slots: dict[str, int] = {}
        self._handles: dict[Place, Handle] = {}
        self._nodes: dict[Place, str] = {}

    def hosts(self, bank: str, shards: int) -> list[list[Handle]]:
        if shards != self._shards.get(bank):
            self._shards[bank], self._slots[bank] = shards, _slot_count(shards, self.replicas)
            # Actors that a reshard has made spare end when the last search that uses them is dropped.
            for place in [place for place in self._handles if place.slot >= max(self._slots.values())]:
                del self._handles[place], self._nodes[place]
        return [
            [self._host(Place(slot, replica)) for replica in range(self.replicas)] for slot in range(self._slots[bank])
        ]

    def replace(self, place: Place, lost: Handle) -> Handle:
        ray.kill(lost)
        if self._handles.get(place) == lost:
            del self._handles[place], self._nodes[place]
        return self._host(place)

    def rebalance(self) -> None:
        """End one actor that shares a node with another replica of its slot, if some other node could take it.

        That happens after a node's loss. The other replica answers meanwhile, and the next health check has the
        actor replaced on the better node.
        """
        nodes = [node["NodeID"] for node in _usable_nodes()]
        if not self.gpus and (place := misplaced(nodes, self._nodes)):
            ray.kill(self._handles[place])

    def _host(self, place: Place) -> Handle:
        if place not in self._handles:
            node = best_node([node["NodeID"] for node in _usable_nodes()], self._nodes, place.slot)
            # Only Ray knows which GPUs have room.
            strategy = "SPREAD" if self.gpus else NodeAffinitySchedulingStrategy(node, soft=False)
            host = _RemoteShardActor.options(num_gpus=self.gpus, scheduling_strategy=strategy)
            self._handles[place], self._nodes[place] = host.remote(self.gpus > 0), node
        return self._handles[place]


class SharedPool:
    """A `ShardPool` in an actor of its own. Every worker that is handed this object uses the same shard actors."""

    def __init__(self) -> None:
        self._owner = ray.remote(num_cpus=0)(ShardPool).remote()

    def hosts(self, bank: str, shards: int) -> list[list[Handle]]:
        return list(ray.get(self._owner.hosts.remote(bank, shards)))

    def replace(self, place: Place, lost: Handle) -> Handle:
        return ray.get(self._owner.replace.remote(place, lost))

    def close(self) -> None:
        """End the owner, and the shard actors with it."""
        ray.kill(self._owner)


def best_node(nodes: Sequence[str], taken: Mapping[Place, str], slot: int) -> str:
    """Choose the node with the fewest replicas of this slot, and then with the fewest actors.

    Ray's own SPREAD places an actor that reserves nothing at random.
    """
    siblings, all_actors = Counter(node for place, node in taken.items() if place.slot == slot), Counter(taken.values())
    return min(nodes, key=lambda node: (siblings[node], all_actors[node], node))


def misplaced(nodes: Sequence[str], taken: Mapping[Place, str]) -> Place | None:
    """Return the newest actor whose node has at least two more replicas of its slot than some other node has.

    Nothing is misplaced while an actor is on a lost node, since that actor must be replaced first.
    """
    if not set(taken.values()) <= set(nodes):
        return None
    replicas = Counter((place.slot, node) for place, node in taken.items())
    for place in reversed(list(taken)):
        fewest = min(replicas[place.slot, node] for node in nodes)
        if replicas[place.slot, taken[place]] > fewest + 1:
            return place
    return None


def actor_count(shards: int, replicas: int) -> int:
    return _slot_count(shards, replicas) * replicas


def _usable_nodes() -> list[dict[str, Any]]:
    """List the live nodes, preferring those with CPUs: a node with none, as a head often is, is meant to stay idle."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    return [node for node in nodes if node["Resources"].get("CPU")] or nodes


def _room() -> int:
    return sum(max(ACTORS_PER_NODE, int(node["Resources"].get("CPU", 0))) for node in _usable_nodes())


def _slot_count(shards: int, replicas: int) -> int:
    return max(1, min(shards, _room() // replicas))


class _Probe(NamedTuple):
    sent: float
    ping: Any
    load: Any


class MonitoredActor:
    """An actor's handle with its health check, which replaces the actor if it dies or hangs. Thread-safe."""

    def __init__(self, pool: Pool, place: Place, handle: Handle, timeout: float) -> None:
        self.pool, self.place, self.handle, self.timeout = pool, place, handle, timeout
        self.lost_since: float | None = None
        """A lost actor gets no calls until it has answered a probe."""
        self.report: tuple[float, MemcapError | None] = (-1.0, None)
        """When the last answered probe was sent, and why it could not load, if it could not."""
        self._probe: _Probe | None = None
        self._started = False
        self._lock = threading.RLock()

    def lose(self, since: float) -> None:
        with self._lock:
            if self.lost_since is None:
                self.lost_since, self._probe = since, None  # a probe from before proves nothing

    def check(self, version_id: VersionId, numbers: Sequence[int]) -> None:
        """Read the probe's answer if it has come. With none under way, send one, which loads these shards."""
        with self._lock:
            if (probe := self._probe) is None:
                self._probe = _Probe(
                    time.monotonic(), self.handle.ping.remote(), self.handle.load.remote(version_id, numbers)
                )
                return
            try:
                if self._is_silent(probe):
                    return
                problem = ray.get(probe.load, timeout=0)
            except GetTimeoutError:
                return  # it is loading
            except RayTaskError as error:
                problem = MemcapError(f"shard {self.place.slot} of the memory failed to load: {error.cause!r}")
            except ActorUnavailableError:
                self.lose(time.monotonic())
                self._probe = None
                return
            except RayError:
                self._replace("died")
                return
            self.lost_since, self.report, self._probe = None, (probe.sent, problem), None

    def _is_silent(self, probe: _Probe) -> bool:
        try:
            ray.get(probe.ping, timeout=0)
        except GetTimeoutError:
            waited = time.monotonic() - probe.sent
            if waited > self.timeout and self.lost_since is None:
                self.lost_since = probe.sent
            if self._started and waited > max(HUNG_SECONDS, self.timeout):
                self._replace("hangs")
            return True
        self._started = True
        return False

    def _replace(self, reason: str) -> None:
        self.lose(time.monotonic())
        with suppress(MemcapError):  # the pool is out of reach: a later check asks again
            self.handle = self.pool.replace(self.place, self.handle)
            self._probe, self._started = None, False
            log.warning("An actor of shard %d %s, and a new one is loading", self.place.slot, reason)
