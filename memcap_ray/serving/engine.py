"""Captioning a batch of requests with one version of the bank. A request that fails does not fail the others."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.base import Features
from memcap_ray.inference import caption_features, decode_config, encode_images
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.errors import Unavailable
from memcap_ray.serving.memory import ServedMemory
from memcap_ray.serving.metrics import Metrics, Registry
from memcap_ray.serving.schemas import CaptionOptions, Health
from memcap_ray.serving.supervisor import RemoteSupervisor

Outcome = dict[str, Any] | Exception


@dataclass(frozen=True)
class Job:
    data: bytes
    name: str | None
    options: CaptionOptions


def check_servable(model: str, memory: str | None) -> None:
    """Check the model, its encoder and the bank, which needs no cluster."""
    loaded = Model.load(model)
    if memory is not None:
        Bank(memory).check_model(loaded.fingerprint, loaded.source)
    loaded.encoder  # noqa: B018


class Engine:
    """Holds a replica's model, memory and metrics, and captions batches of jobs. Thread-safe."""

    def __init__(
        self, config: ServeConfig, supervisor: RemoteSupervisor | None = None, device: str | None = None
    ) -> None:
        """Load the model. Without a supervisor, the engine has its own shard actors and metrics registry."""
        self.config, self.model = config, Model.load(config.model, device, config.precision)
        self.model.encoder  # noqa: B018
        self.model_lock = threading.Lock()
        """Batches and edits take turns with the model."""
        self.metrics = Metrics(supervisor or Registry())
        self.memory = ServedMemory(self.model, config, supervisor, self.metrics.observe) if config.memory else None

    def caption(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Return each job's answer, or the error to send to its client."""
        with self.model_lock:
            started = time.perf_counter()
            outcomes = self._caption_or_isolate(jobs)
        self.metrics.observe("batch_size", len(jobs))
        self.metrics.observe("batch_seconds", time.perf_counter() - started)
        self.metrics.observe("degraded_answers", sum(isinstance(one, dict) and one["degraded"] for one in outcomes))
        return outcomes

    def ready(self, timeout: float) -> Health:
        """Return the replica's health, or raise `Unavailable` if a request would."""
        version, degraded = self.memory.ready(timeout) if self.memory else (None, False)
        return Health(status="degraded" if degraded else "ok", model=self.model.fingerprint, bank_version=version)

    def _caption_or_isolate(self, jobs: Sequence[Job]) -> list[Outcome]:
        try:
            return self._caption_together(jobs)
        except Exception as error:
            if len(jobs) > 1:  # find whose fault it was
                return [self._caption_or_isolate([job])[0] for job in jobs]
            if not isinstance(error, InputError):
                log.exception("Could not caption an image")
            return [error]

    def _caption_together(self, jobs: Sequence[Job]) -> list[Outcome]:
        remembered = {row: job for row, job in enumerate(jobs) if self.memory and job.options.memory}
        alone = {row: job for row, job in enumerate(jobs) if row not in remembered}
        outcomes: dict[int, Outcome] = {}
        outcomes |= self._answers(alone, self._encode(alone, outcomes), None, False)
        if self.memory and remembered:
            # Not before the memory is known to answer, so that a refusal is quick; and once, if the work is repeated.
            features = cache(lambda: self._encode(remembered, outcomes))
            try:
                outcomes |= self.memory.use(lambda *memory: self._answers(remembered, features(), *memory))
            except Unavailable as error:
                outcomes = {row: Unavailable(str(error)) for row in remembered} | outcomes
        return [outcomes[row] for row in range(len(jobs))]

    def _encode(self, jobs: dict[int, Job], refused: dict[int, Outcome]) -> dict[int, Features]:
        found = encode_images(self.model, [job.data for job in jobs.values()], [job.name for job in jobs.values()])
        encoded = dict(zip(jobs, found, strict=True))
        for row, error in encoded.items():
            if isinstance(error, Exception):
                refused[row] = error
                if not isinstance(error, InputError):
                    log.error("Could not encode an image", exc_info=error)
        return {row: one for row, one in encoded.items() if isinstance(one, Features)}

    def _answers(
        self, jobs: dict[int, Job], features: dict[int, Features], memory: Memory | None, degraded: bool
    ) -> dict[int, Outcome]:
        groups: dict[tuple[DecodeConfig, int | None], list[int]] = defaultdict(list)
        for row in features:
            config = decode_config(self.model, jobs[row].options.decoding())
            groups[config, row if config.depends_on_batch else None].append(row)

        origin = {"model": self.model.fingerprint, "bank_version": memory and memory.bank.version, "degraded": degraded}
        answers: dict[int, Outcome] = {}
        for (config, _), rows in groups.items():
            evidence = any(jobs[row].options.evidence for row in rows)
            captions = caption_features(self.model, [features[row] for row in rows], config, memory, evidence)
            for row, caption in zip(rows, captions, strict=True):
                said = caption.to_dict(jobs[row].options.evidence)
                answers[row] = {"image": jobs[row].name, **(redacted(said) if self.config.redact else said), **origin}
        return answers


def redacted(caption: dict[str, Any]) -> dict[str, Any]:
    """Remove the bank's ids and captions from the result of `Caption.to_dict`."""
    shown = _only(caption, "caption", "confidence", "unfamiliar")
    for key in ("words", "ends"):
        if key in caption:
            shown[key] = [_word(word) for word in caption[key]]
    if "pinned" in caption:
        shown["pinned"] = {"id": None, **_only(caption["pinned"], "similarity", "threshold")}
    return shown


def _word(word: dict[str, Any]) -> dict[str, Any]:
    # Even a neighbour's next word is a piece of someone's caption, so none of a neighbour stays.
    tokens = [
        {**_only(token, "token", "p", "p_model", "p_memory", "weight", "temperature"), "neighbours": []}
        for token in word["tokens"]
    ]
    return {**_only(word, "word", "sentence", "regions"), "tokens": tokens}


def _only(fields: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: fields[key] for key in keys}
