"""Running Pillow's and the runtimes' work in threads. They release the interpreter's lock, so it runs in parallel."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from memcap_ray.core.cpu import thread_count

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 8
"""Each may hold a decoded image."""


def map_ahead(function: Callable[[T], R], items: Sequence[T], threads: int = MOST_THREADS) -> Iterator[R]:
    """Yield the results in order, while threads work on the next items. Unlike `Executor.map`, it runs only that far.

    A process that may use one thread starts no other.
    """
    if thread_count() == 1 or len(items) <= 1:
        yield from map(function, items)
        return
    threads, pending = min(threads, thread_count()), deque[Future[R]]()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
