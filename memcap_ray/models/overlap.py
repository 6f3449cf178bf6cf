"""Keeping an endpoint busy: while one group of images waits for its answers, the next is encoded and sent.

Each group has a thread, but only one of them runs at a time. It hands over only while it waits for answers. So no
encoder or bank is used by two threads at once.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar
from typing import TypeVar

from memcap_ray.models.connection import requests_in_flight

T = TypeVar("T")
R = TypeVar("R")


class Turns:
    """A lock on a model, which its holder gives up while it waits for answers. Its holders share one request limit."""

    def __init__(self) -> None:
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._senders = ThreadPoolExecutor(requests_in_flight(), "memcap-endpoint")

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._stop.is_set():
            self._lock.release()
            raise CancelledError
        _held.set(self)

    def __exit__(self, *_: object) -> None:
        _held.set(None)
        self._lock.release()

    def locked(self) -> bool:
        return self._lock.locked()

    def send_all(self, send: Callable[[T, threading.Event], R], prompts: Sequence[T]) -> list[R]:
        answers = self._senders.map(send, prompts, [self._stop] * len(prompts))
        self._lock.release()
        try:
            return list(answers)
        finally:
            self._lock.acquire()

    def close(self) -> None:
        """Start nothing more, and wait for nothing."""
        self._stop.set()
        self._senders.shutdown(wait=False, cancel_futures=True)


_held = ContextVar[Turns | None]("turns", default=None)


class JobTurns(Turns):
    """The turns of one job. Once the endpoint has failed as a whole, no further request of the job is sent."""

    _failure: Exception | None = None

    def send_all(self, send: Callable[[T, threading.Event], R], prompts: Sequence[T]) -> list[R]:
        def send_unless_failed(prompt: T, stop: threading.Event) -> R:
            if self._failure:
                raise self._failure
            try:
                return send(prompt, stop)
            except Exception as error:
                self._failure = error
                raise

        return super().send_all(send_unless_failed, prompts)


def overlapping(work: Callable[[T], R], groups: Sequence[T]) -> list[R]:
    """Return the work's result for each group. A failure or an interrupt stops them all."""

    def in_turn(group: T) -> R:
        with turns:
            return work(group)

    workers = ThreadPoolExecutor(2 * requests_in_flight(), "memcap-group")
    try:
        with closing(JobTurns()) as turns:
            return list(workers.map(in_turn, groups))
    finally:
        workers.shutdown(wait=False, cancel_futures=True)


def send_all(send: Callable[[T, threading.Event], R], prompts: Sequence[T]) -> list[R]:
    """Return each prompt's answer. `send` also gets an event that is set once no answer is wanted any more."""
    if turns := _held.get():
        return turns.send_all(send, prompts)
    return overlapping(lambda group: send_all(send, group), [prompts])[0]
