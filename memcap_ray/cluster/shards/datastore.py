"""Searching a bank whose shards are Ray actors: one call to all of them at once, with timeouts and retries."""

import itertools
import pickle
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from memcap_ray.cluster.runtime import cluster
from memcap_ray.cluster.shards.actor import VersionId, serialize_call
from memcap_ray.cluster.shards.pool import MonitoredActor, Place, Pool, ShardPool, SharedPool
from memcap_ray.core.errors import MemcapError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import Datastore, LocalDatastore

TIMEOUT_SECONDS = 10.0
JOB_TIMEOUT_SECONDS = 3600.0
"""A job can wait for a shard to load, or to make an index, where a request cannot."""

Observe = Callable[..., None]
"""Takes a metric's name, a value, and the values of its labels."""

_PAUSE_SECONDS = 0.05
_turns = itertools.count()


class ShardUnavailable(MemcapError):
    """Some shards gave no answer in time. The other shards' answers are discarded."""

    def __init__(self, shards: Collection[int], timeout: float) -> None:
        others = f" (and {len(shards) - 1} more)" if len(shards) > 1 else ""
        super().__init__(f"shard {min(shards)}{others} of the memory gave no answer in {timeout:g} s")
        self.shards = frozenset(shards)


class ShardActors:
    def __init__(
        self,
        where: Where,
        timeout: float = TIMEOUT_SECONDS,
        pool: Pool | None = None,
        observe: Observe = lambda *_: None,
    ) -> None:
        """Connect to a bank's actors. Processes given the same `pool` share them; by default it makes its own."""
        self.location, self.timeout = Location(where), timeout
        self.pool, self._observe = pool or ShardPool(), observe
        self._search: RemoteDatastore | None = None

    def latest(self) -> "RemoteDatastore":
        """Return a datastore of the newest version: the same object as last time, unless the bank has changed."""
        last = self._search
        if last and last.bank.is_latest():
            return last
        return self.of(Bank(self.location))

    def of(self, bank: Bank) -> "RemoteDatastore":
        """Return a datastore of this version."""
        last, shards = self._search, bank.manifest.shards
        slots = last.slots if last and last.bank.manifest.shards == shards else self._slots(shards)
        self._search = RemoteDatastore(
            self, bank, _FanOut(slots, shards, VersionId.of(bank), self.timeout, self._observe)
        )
        return self._search

    def _slots(self, shards: int) -> list[list[MonitoredActor]]:
        return [
            [
                MonitoredActor(self.pool, Place(slot, replica), handle, self.timeout)
                for replica, handle in enumerate(handles)
            ]
            for slot, handles in enumerate(self.pool.hosts(self.location.uri, shards))
        ]


@contextmanager
def shards_for_job(bank: Bank | None) -> Iterator[Pool | None]:
    """For a huge bank, run shard actors that all of a job's workers share. For any other bank, yield None."""
    if not (bank and bank.manifest.is_huge):
        yield None
        return
    with cluster(), closing(SharedPool()) as pool:
        log.info("Loading the bank's %d shards in actors", bank.manifest.shards)
        job_datastore(bank, pool).wait_until_loaded(JOB_TIMEOUT_SECONDS)
        yield pool


def job_datastore(bank: Bank, pool: Pool | None) -> Datastore:
    """Open a bank through the pool that `shards_for_job` gave or, with no pool, in this process."""
    return ShardActors(bank.location, JOB_TIMEOUT_SECONDS, pool).of(bank) if pool else LocalDatastore(bank)


class RemoteDatastore(Datastore):
    """Searches one version over actors. It raises `ShardUnavailable` or `VersionGone` rather than skip a shard."""

    def __init__(self, actors: ShardActors, bank: Bank, fan_out: "_FanOut") -> None:
        super().__init__(bank.manifest.shards, fan_out)
        self.actors, self.bank, self.slots, self._fan_out = actors, bank, fan_out.slots, fan_out

    def latest(self) -> "RemoteDatastore":
        return self.actors.latest()

    def without(self, shards: frozenset[int]) -> "RemoteDatastore":
        """Return a datastore that skips these shards. If it loses another, it raises at once instead of waiting."""
        return RemoteDatastore(self.actors, self.bank, replace(self._fan_out, left_out=shards, waits=False))

    def lost(self) -> frozenset[int]:
        """The shards that are known to have no actor that answers."""
        return frozenset(number for number in range(self._fan_out.shards) if not self._fan_out.answering(number))

    def require(self) -> None:
        """Wait for the lost shards to return, and raise `ShardUnavailable` when a search would."""
        self._fan_out.choose(range(self._fan_out.shards), time.monotonic() + self._fan_out.timeout)

    def check_health(self) -> None:
        """Probe every actor. Called periodically, it replaces idle actors that died, and loads edits early."""
        for actor in itertools.chain(*self.slots):
            self._fan_out.check(actor)

    def preload(self) -> None:
        """Have the actors load this version beside their other work, and wait for that for at most the timeout."""
        fan_out = self._fan_out
        actors = [actor for actor in itertools.chain(*self.slots) if actor.lost_since is None]
        loads = [actor.handle.preload.remote(fan_out.version_id, fan_out.numbers(actor)) for actor in actors]
        if loads:
            ray.wait(loads, num_returns=len(loads), timeout=fan_out.timeout)

    def wait_until_loaded(self, timeout: float) -> None:
        """Wait until an actor of every shard confirms, to a new probe, that it has loaded this version."""
        started, waiting = time.monotonic(), dict(enumerate(self.slots))
        while True:
            for slot, actors in list(waiting.items()):
                for actor in actors:
                    self._fan_out.check(actor)
                if reports := [problem for sent, problem in (actor.report for actor in actors) if sent >= started]:
                    if reports[0]:
                        raise reports[0]
                    del waiting[slot]
            if not waiting:
                return
            if (waited := time.monotonic() - started) >= timeout:
                raise ShardUnavailable(waiting, timeout)
            time.sleep(min(_PAUSE_SECONDS, waited + 0.002))


@dataclass(frozen=True)
class _FanOut:
    slots: list[list[MonitoredActor]]
    shards: int
    version_id: VersionId
    timeout: float
    observe: Observe
    left_out: frozenset[int] = frozenset()
    waits: bool = True

    def __call__(self, method: str, calls: Mapping[int, tuple]) -> dict[int, Any]:
        """Call all the shards at once, and retry those that fail until the timeout."""
        started, wanted = time.monotonic(), [number for number in calls if number not in self.left_out]
        deadline = started + self.timeout
        answers: dict[int, Any] = {}
        while missing := [number for number in wanted if number not in answers]:
            if time.monotonic() >= deadline:
                raise ShardUnavailable(missing, self.timeout)
            answers |= self._attempt(method, calls, self.choose(missing, deadline), deadline)
        self.observe("fan_out_seconds", time.monotonic() - started)
        return {number: answers[number] for number in wanted}

    def _attempt(
        self, method: str, calls: Mapping[int, tuple], actors: dict[int, MonitoredActor], deadline: float
    ) -> dict[int, Any]:
        sent, answers = time.monotonic(), {}
        until = min(deadline, sent + self.timeout / len(self.slots[0]))  # this leaves time to try each replica
        distinct = {id(calls[number]): calls[number] for number in actors}  # a search asks every shard the same
        pieces = {key: serialize_call(self.version_id, method, arguments) for key, arguments in distinct.items()}
        asked = {
            number: actor.handle.ask.remote(number, *pieces[id(calls[number])]) for number, actor in actors.items()
        }
        for number, promise in asked.items():
            try:
                answer, seconds = pickle.loads(ray.get(promise, timeout=max(0, until - time.monotonic())))
            except RayTaskError:
                raise
            except RayError:  # it has died, hangs, is loading, or is out of reach
                actors[number].lose(sent)
                self.observe("shard_failures", 1, number)
                continue
            if isinstance(answer, MemcapError):
                raise answer
            answers[number] = answer
            self.observe("shard_seconds", seconds, number)
        return answers

    def choose(self, numbers: Iterable[int], deadline: float) -> dict[int, MonitoredActor]:
        """Choose an actor for each shard, round robin over its replicas.

        A lost shard is waited for until it has been lost for `timeout`, so later calls do not each wait that long.
        """
        turn = next(_turns)
        while True:
            candidates = {number: self.answering(number) for number in numbers}
            if not (lost := [number for number, actors in candidates.items() if not actors]):
                return {number: actors[turn % len(actors)] for number, actors in candidates.items()}
            now = time.monotonic()
            since = min(max(actor.lost_since or now for actor in self._actors(number)) for number in lost)
            if not self.waits or now >= min(deadline, since + self.timeout):
                raise ShardUnavailable(lost, self.timeout)
            time.sleep(_PAUSE_SECONDS)

    def answering(self, number: int) -> list[MonitoredActor]:
        for actor in self._actors(number):
            if actor.lost_since is not None:
                self.check(actor)
        return [actor for actor in self._actors(number) if actor.lost_since is None]

    def check(self, actor: MonitoredActor) -> None:
        actor.check(self.version_id, self.numbers(actor))

    def numbers(self, actor: MonitoredActor) -> range:
        """The shards that an actor holds."""
        return range(actor.place.slot, self.shards, len(self.slots))

    def _actors(self, number: int) -> list[MonitoredActor]:
        return self.slots[number % len(self.slots)]
