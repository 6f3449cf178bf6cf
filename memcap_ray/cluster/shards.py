"""A bank's shards as restartable Ray actors, and the fan-out to them.

Every call names the version that it is about, and an actor loads what it lacks. So an actor has no state that a
restart could lose, and an edit needs no announcement. This module does not import torch, so neither do the actors.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError, RayError, RayTaskError

from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import show_progress
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.memory.bank.manifest import BankManifest
from memcap_ray.memory.bank.search import Shard, ShardedSearch
from memcap_ray.memory.bank.store import Bank

NAMESPACE = "memcap"
TIMEOUT_SECONDS = 10.0
ACTORS_PER_NODE = 4
"""Or one for each core, if that is more. Past that, shards share actors: more processes would only cost memory."""

_PAUSE_SECONDS = 0.2
_KEPT_VERSIONS, _KEPT_SECONDS = 3, 30


class ShardUnavailable(MemcapError):
    """A shard gave no answer in time. Nothing is made of the other shards' answers."""


class VersionGone(MemcapError):
    """A removal or a compaction came before a shard had loaded this version. Begin again with the newest."""


class ShardActors:
    """Processes that serve the same bank share its actors, by name. The actors end with the process that started
    them, and whoever needs one next starts it again.
    """

    def __init__(self, where: Where, timeout: float = TIMEOUT_SECONDS) -> None:
        self.location, self.timeout = Location(where), timeout
        self._search: RemoteSearch | None = None

    def latest(self) -> "RemoteSearch":
        """A search of the newest version: the same object as last time, unless the bank has changed."""
        last = self._search
        # Numbers alone would miss a bank that was deleted and built again.
        if last and BankManifest.read(self.location) == last.bank.manifest:
            return last
        bank = Bank(self.location)
        count, running = min(bank.manifest.shards, _room()), last.actors if last else []
        actors = running[:count] + [_Actor(self.location, slot) for slot in range(len(running), count)]
        # Actors that a reshard has made spare end when the last search that uses them is dropped.
        self._search = search = RemoteSearch(bank, _FanOut(actors, bank.version, _stamp(bank), self.timeout))
        return search


class RemoteSearch(ShardedSearch):
    """One whole version of a bank. It raises `ShardUnavailable` or `VersionGone` rather than answer in part."""

    def __init__(self, bank: Bank, fan_out: "_FanOut") -> None:
        super().__init__(bank.manifest.shards, fan_out)
        self.bank, self.actors, self._fan_out = bank, fan_out.actors, fan_out

    def wait_until_loaded(self, timeout: float) -> None:
        self._fan_out("holds", dict.fromkeys(range(self.bank.manifest.shards), ((),)), timeout)


def actor_name(where: Where, slot: int) -> str:
    return f"shard-{slot}-{digest(str(Location(where)))[:12]}"


@dataclass(frozen=True)
class _FanOut:
    actors: list["_Actor"]
    version: int
    stamp: str
    timeout: float

    def __call__(self, method: str, calls: Mapping[int, tuple], timeout: float | None = None) -> dict[int, Any]:
        """Ask all the shards at once, and those that fail again, until the time is up."""
        timeout = timeout or self.timeout
        deadline = time.monotonic() + timeout
        answers: dict[int, Any] = {}
        while True:
            handles = {number: self._actor(number).handle for number in calls if number not in answers}
            asked = {
                number: handle.ask.remote(self.version, self.stamp, number, method, calls[number])
                for number, handle in handles.items()
            }
            for number, promise in asked.items():
                try:
                    answers[number] = ray.get(promise, timeout=max(0, deadline - time.monotonic()))
                except RayTaskError:
                    raise
                except ActorDiedError:
                    self._actor(number).replace(handles[number])
                except (GetTimeoutError, RayError):
                    pass  # it is restarting, loading, or out of reach
                if isinstance(answers.get(number), MemcapError):
                    raise answers[number]
            if not (missing := sorted(calls.keys() - answers.keys())):
                return {number: answers[number] for number in calls}
            if time.monotonic() + _PAUSE_SECONDS >= deadline:
                others = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
                raise ShardUnavailable(f"shard {missing[0]}{others} of the memory gave no answer in {timeout:g} s")
            time.sleep(_PAUSE_SECONDS)

    def _actor(self, number: int) -> "_Actor":
        return self.actors[number % len(self.actors)]


class _Actor:
    def __init__(self, location: Location, slot: int) -> None:
        self.location, self.slot = location, slot
        self.handle = self._find_or_start()

    def replace(self, dead: Any) -> None:
        """Ray restarts an actor that crashed, but not one whose owner has gone."""
        if self.handle is dead:
            self.handle = self._find_or_start()

    def _find_or_start(self) -> Any:
        name = actor_name(self.location, self.slot)
        return _Host.options(name=name, namespace=NAMESPACE, get_if_exists=True).remote(self.location, self.slot)


@dataclass
class _Version:
    bank: Bank
    shards: dict[int, Shard] = field(default_factory=dict)
    used: float = 0.0


class ShardHost:
    """What runs in an actor. It keeps the last few versions, so that requests under way can finish."""

    def __init__(self, location: Location, slot: int) -> None:
        show_progress()
        self.location = location
        self.versions: dict[str, _Version] = {}
        """By stamp, the least recently used first."""
        with suppress(MemcapError):  # the first call meets the same error, and reports it
            bank = Bank(location)
            self._shard(bank.version, _stamp(bank), slot)

    def ask(self, version: int, stamp: str, number: int, method: str, arguments: tuple) -> Any:
        # Our errors travel as values: raised here, Ray would bury the message under its tracebacks.
        try:
            return getattr(self._shard(version, stamp, number), method)(*arguments)
        except MemcapError as error:
            return error

    def _shard(self, version: int, stamp: str, number: int) -> Shard:
        held = self.versions.pop(stamp, None) or _Version(self._open(version, stamp))
        others = list(self.versions.items())
        self.versions[stamp] = held
        if number not in held.shards:
            previous = next((one.shards[number] for _, one in reversed(others) if number in one.shards), None)
            held.shards[number] = Shard(held.bank, number, previous)
        held.used = time.monotonic()
        for age, (key, one) in enumerate(reversed(others), 1):
            if age >= _KEPT_VERSIONS or held.used - one.used > _KEPT_SECONDS:
                del self.versions[key]
        return held.shards[number]

    def _open(self, version: int, stamp: str) -> Bank:
        bank = Bank(self.location)
        if bank.version != version:
            with suppress(InputError):
                bank = Bank(self.location, version)
        if _stamp(bank) != stamp:
            raise VersionGone(f"the bank changed while version {version} was being loaded")
        return bank


# They reserve no CPU, so they never wait for one, however many they are and whatever else runs.
_Host = ray.remote(num_cpus=0, max_restarts=-1, scheduling_strategy="SPREAD")(ShardHost)


def _stamp(bank: Bank) -> str:
    """A later removal applies to old versions too, and renumbers their entries. Then the stamp differs."""
    return digest(bank.manifest.model_dump_json())


def _room() -> int:
    return sum(max(ACTORS_PER_NODE, int(node["Resources"].get("CPU", 0))) for node in ray.nodes() if node["Alive"])
