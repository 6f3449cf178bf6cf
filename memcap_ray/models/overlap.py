"""Keeping an endpoint busy: while one group of images waits for its answers, the next is encoded and sent.

Each group has a thread, but only one of them runs at a time. It hands over only while it waits for answers. So no
encoder or bank is used by two threads at once.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from memcap_ray.models.connection import requests_in_flight

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class _Requests:
    """What the groups share."""

    pool: ThreadPoolExecutor
    stop: threading.Event = field(default_factory=threading.Event)
    turn: threading.Semaphore = field(default_factory=threading.Semaphore)


_shared = ContextVar[_Requests | None]("requests", default=None)


@contextmanager
def _pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """After a failure or an interrupt, nothing more is started, and nothing is waited for."""
    pool = ThreadPoolExecutor(threads, "memcap-endpoint")
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def overlapping(work: Callable[[T], R], groups: Sequence[T]) -> list[R]:
    """Return the work's result for each group. Their requests share one limit."""
    in_flight = requests_in_flight()

    def in_turn(group: T) -> R:
        _shared.set(requests)
        with requests.turn:
            if requests.stop.is_set():
                raise CancelledError
            return work(group)

    with _pool(in_flight) as pool, _pool(2 * in_flight) as workers:
        requests = _Requests(pool)
        try:
            return list(workers.map(in_turn, groups))
        finally:
            requests.stop.set()


def send_all(send: Callable[[T, threading.Event], R], prompts: Sequence[T]) -> list[R]:
    """Return each prompt's answer. `send` also gets an event that is set once no answer is wanted any more."""
    if (requests := _shared.get()) is None:
        return overlapping(lambda group: send_all(send, group), [prompts])[0]
    answers = requests.pool.map(send, prompts, [requests.stop] * len(prompts))
    requests.turn.release()
    try:
        return list(answers)
    finally:
        requests.turn.acquire()
