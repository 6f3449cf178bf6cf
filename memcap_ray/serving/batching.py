"""Gathering requests into batches.

Serve's own batcher counts its wait from a request's arrival, so it never waits when requests have queued. The clients
that were just answered then miss the next batch, and two groups take turns for ever, in batches of half the size.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

WAIT_SHARE = 0.1
"""After a batch, the next one waits for the answered clients to return, for at most this share of the batch's time."""
MOST_SECONDS = 0.25
_POLL_SECONDS = 0.005


class Batcher(Generic[Job, Outcome]):
    def __init__(self, work: Callable[[list[Job]], Awaitable[list[Outcome]]], size: int) -> None:
        self._work, self._size = work, size
        self._waiting: list[tuple[Job, asyncio.Future[Outcome]]] = []
        self._running: asyncio.Task[None] | None = None

    async def submit(self, job: Job) -> Outcome:
        answer: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._waiting.append((job, answer))
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run())
        return await answer

    async def _run(self) -> None:
        await asyncio.sleep(_POLL_SECONDS)
        while wanted := [(job, answer) for job, answer in self._waiting if not answer.cancelled()]:
            batch, self._waiting = wanted[: self._size], wanted[self._size :]
            started = time.monotonic()
            await self._answer(batch)
            expected = min(len(self._waiting) + len(batch), self._size)
            deadline = time.monotonic() + min((time.monotonic() - started) * WAIT_SHARE, MOST_SECONDS)
            while len(self._waiting) < expected and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
        self._waiting.clear()

    async def _answer(self, batch: list[tuple[Job, asyncio.Future[Outcome]]]) -> None:
        try:
            outcomes = await self._work([job for job, _ in batch])
        except Exception as error:
            for _, answer in batch:
                if not answer.cancelled():
                    answer.set_exception(error)
            return
        for (_, answer), outcome in zip(batch, outcomes, strict=True):
            if not answer.cancelled():
                answer.set_result(outcome)
