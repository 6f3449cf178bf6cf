"""Whether one shard actor answers, and when to have it replaced. Nothing here waits for the actor."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayError, RayTaskError

from memcap_ray.cluster.shard_host import Stamp
from memcap_ray.cluster.shard_pool import Handle, Place, Pool
from memcap_ray.core.errors import MemcapError
from memcap_ray.core.progress import log

HUNG_SECONDS = 30
"""An actor that has started, and then answers no ping for this long, is replaced."""


class _Probe(NamedTuple):
    sent: float
    ping: Any
    load: Any


class WatchedActor:
    """Any number of threads may use it."""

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

    def check(self, stamp: Stamp, numbers: Sequence[int]) -> None:
        """Read the probe's answer if it has come. With none under way, send one, which loads these shards."""
        with self._lock:
            if (probe := self._probe) is None:
                self._probe = _Probe(
                    time.monotonic(), self.handle.ping.remote(), self.handle.load.remote(stamp, numbers)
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

    def _replace(self, fate: str) -> None:
        self.lose(time.monotonic())
        with suppress(MemcapError):  # the pool is out of reach: a later check asks again
            self.handle = self.pool.replace(self.place, self.handle)
            self._probe, self._started = None, False
            log.warning("An actor of shard %d %s, and a new one is loading", self.place.slot, fate)
