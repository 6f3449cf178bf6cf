"""Prometheus metrics. Replicas send their observations to one registry, so a scrape of any of them covers them all."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

Observation = tuple[str, float, tuple[object, ...]]
"""A metric's name, a value, and the values of its labels."""

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_HISTOGRAMS = {
    "request_seconds": ("From a request's arrival at a replica to its answer.", ["route", "status"], _SECONDS),
    "batch_size": ("Requests that were captioned together.", [], (1, 2, 4, 8, 16, 32, 64, 128)),
    "batch_seconds": ("To encode and caption one batch.", [], _SECONDS),
    "fan_out_seconds": ("One call to the shards, as the captioner waited for it.", [], _SECONDS),
    "shard_seconds": ("One shard's own work on a call.", ["shard"], _SECONDS),
}
_COUNTERS = {
    "shard_failures": ("Calls to a shard's actor that got no answer.", ["shard"]),
    "degraded_answers": ("Captions that were made without a lost shard.", []),
}
_MOST_UNSENT = 100_000


class Sink(Protocol):
    def record(self, observations: Sequence[Observation]) -> None: ...

    def exposition(self) -> bytes: ...


class Registry:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        shared: dict[str, Any] = {"namespace": "memcap", "registry": self._registry}
        self._metrics: dict[str, Any] = {
            name: Histogram(name, text, labels, buckets=buckets, **shared)
            for name, (text, labels, buckets) in _HISTOGRAMS.items()
        } | {name: Counter(name, text, labels, **shared) for name, (text, labels) in _COUNTERS.items()}

    def record(self, observations: Sequence[Observation]) -> None:
        for name, value, labels in observations:
            metric = self._metrics[name].labels(*labels) if labels else self._metrics[name]
            (metric.inc if name in _COUNTERS else metric.observe)(value)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)


class Metrics:
    """Buffers a replica's observations until they are sent to the registry. Observing is a thread-safe append."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._unsent: deque[Observation] = deque(maxlen=_MOST_UNSENT)
        self._sending = threading.Lock()

    def observe(self, name: str, value: float, *labels: object) -> None:
        self._unsent.append((name, value, labels))

    def send(self) -> None:
        with self._sending:
            if observations := [self._unsent.popleft() for _ in range(len(self._unsent))]:
                self._sink.record(observations)

    def exposition(self) -> bytes:
        self.send()
        return self._sink.exposition()


class TimeRequests:
    """ASGI middleware that times requests. They are labelled by route name, so that no client can add labels."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        def observe(status: int) -> None:
            route = getattr(scope.get("route"), "name", "other")
            self.metrics.observe("request_seconds", time.perf_counter() - started, route, status)

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                observe(message["status"])
            await send(message)

        try:
            await self.app(scope, receive, timed)
        except Exception:  # the handler that answers 500 lies outside this
            observe(500)
            raise
