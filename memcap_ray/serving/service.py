"""What one serving process runs, be it the embedded server or a Ray Serve replica: an engine behind the routes."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from memcap_ray.core.errors import MemcapError
from memcap_ray.core.progress import log
from memcap_ray.encoders.text import load_text_tower
from memcap_ray.serving import heap
from memcap_ray.serving.batching import Batcher
from memcap_ray.serving.captioning import Submit
from memcap_ray.serving.engine import CaptionJob, Engine, Outcome
from memcap_ray.serving.errors import Unavailable
from memcap_ray.serving.routes import create_api
from memcap_ray.serving.tokens import BankTokens

UPKEEP_SECONDS = 2
IDLE_TOWER_ROUNDS = 30
"""After this many rounds of upkeep with no new word to encode, the text tower's memory is given back."""


class Service:
    def __init__(self, engine: Engine, tokens: Mapping[str, BankTokens]) -> None:
        self.engine = engine
        if engine.model.endpoint:  # in a batch, every image would wait for the slowest answer
            self._workers = ThreadPoolExecutor(engine.config.max_requests)
            submit: Submit = self._caption_alone
        else:  # one thread, since each thread that calls torch gets its own OpenMP team and its own heap
            self._workers = ThreadPoolExecutor(1)
            submit = Batcher(self._caption, engine.config.batch_size).submit
        self.api = create_api(engine, submit, tokens)
        self._stopped = threading.Event()
        self._tower_uses, self._idle_rounds = load_text_tower.cache_info(), 0

    def problem(self, timeout: float) -> str | None:
        """Load every bank, and return why one of them cannot caption, or None if all are ready."""
        states = self.engine.probe(timeout, self.engine.memories.values())
        return next((str(state) for state in states.values() if isinstance(state, Unavailable)), None)

    def start_upkeep(self, *chores: Callable[[], None]) -> None:
        """Until `stop`, load other writers' edits early, replace lost shards, send the metrics, and do these chores."""
        health_checks = [memory.check_health for memory in self.engine.memories.values()]
        all_chores = [self.release_idle_tower, self._trim_heap, self.engine.metrics.send, *health_checks, *chores]
        threading.Thread(target=self._keep_up, args=(all_chores,), name="upkeep", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._workers.shutdown(wait=False, cancel_futures=True)
        self.engine.close()

    def release_idle_tower(self) -> None:
        """Unload the text tower if it has long been idle. Only words that the bank has no vector for need it."""
        uses = load_text_tower.cache_info()
        self._idle_rounds = self._idle_rounds + 1 if uses == self._tower_uses else 0
        self._tower_uses = uses
        if self._idle_rounds >= IDLE_TOWER_ROUNDS:
            load_text_tower.cache_clear()

    async def _caption(self, jobs: list[CaptionJob]) -> list[Outcome]:
        return await asyncio.wrap_future(self._workers.submit(self.engine.caption, jobs))

    async def _caption_alone(self, job: CaptionJob) -> Outcome:
        [outcome] = await self._caption([job])
        return outcome

    def _trim_heap(self) -> None:
        if not self.engine.model_lock.locked():
            heap.trim()

    def _keep_up(self, chores: Sequence[Callable[[], None]]) -> None:
        while not self._stopped.wait(UPKEEP_SECONDS):
            for chore in chores:
                try:
                    chore()
                except MemcapError:
                    pass  # requests and /healthz report what is wrong
                except Exception:  # nothing waits for this thread, so it would end unnoticed
                    log.exception("Could not tend the banks or the metrics")
