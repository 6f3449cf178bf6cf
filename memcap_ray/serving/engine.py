"""Captioning a batch of requests with one version of each bank. A request that fails does not fail the others."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from memcap_ray.core.errors import EndpointDown, EndpointRefused, InputError
from memcap_ray.core.progress import log
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.base import Features
from memcap_ray.inference import caption_features, decode_config, encode_images, settings_without_effect
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.facts import checked_facts, parsed_facts
from memcap_ray.memory.reader import Memory, check_usable, load_model
from memcap_ray.models.overlap import Turns
from memcap_ray.models.store import Model
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.errors import NO_BANK, NoSuchBank, Unavailable
from memcap_ray.serving.memory import ServedMemory
from memcap_ray.serving.metrics import Metrics, Registry
from memcap_ray.serving.schemas import CaptionOptions, Health
from memcap_ray.serving.tokens import DEFAULT_BANK

Outcome = dict[str, Any] | Exception

_LEAST_PROBE_SECONDS = 0.2


@dataclass(frozen=True)
class CaptionJob:
    data: bytes
    name: str | None
    options: CaptionOptions
    bank: str | None = None
    """A bank that the caller may use. With None the model answers alone."""
    redact: bool = False


def load_servable(config: ServeConfig, device: str | None) -> Model:
    """Load the model and all that it may need for a request, once every bank is known to be that model's."""
    banks = [Bank(folder) for folder in config.all_banks.values()]
    model = load_model(config.model, next(iter(banks), None), device, config.precision)
    for bank in banks:
        check_usable(model, bank)
    model.load_parts()
    return model


class Engine:
    """Holds a process's model, banks and metrics, and captions batches of jobs. Thread-safe."""

    def __init__(
        self,
        config: ServeConfig,
        device: str | None = None,
        metrics: Metrics | None = None,
        open_memory: Callable[[Model, ServeConfig, str], ServedMemory] = ServedMemory,
    ) -> None:
        """Load the model. By default the engine keeps its own metrics, and searches its banks in this process."""
        self.config, self.model = config, load_servable(config, device)
        self.model_lock = Turns() if self.model.endpoint else threading.Lock()
        """Batches and edits take turns with the model."""
        self.metrics = metrics or Metrics(Registry())
        self.memories = {name: open_memory(self.model, config, name) for name in config.all_banks}

    def memory(self, bank: str = DEFAULT_BANK) -> ServedMemory:
        if not self.memories:
            raise NoSuchBank(NO_BANK)
        return self.memories[bank]

    def close(self) -> None:
        """Give up on any requests to an endpoint, so that their retries do not keep the process alive."""
        if isinstance(self.model_lock, Turns):
            self.model_lock.close()

    def caption(self, jobs: Sequence[CaptionJob]) -> list[Outcome]:
        """Return each job's answer, or the error to send to its client."""
        with self.model_lock:
            started = time.perf_counter()
            outcomes = self._caption_together(jobs)
        self.metrics.observe("batch_size", len(jobs))
        self.metrics.observe("batch_seconds", time.perf_counter() - started)
        self.metrics.observe(
            "degraded_answers", sum(isinstance(outcome, dict) and outcome["degraded"] for outcome in outcomes)
        )
        return outcomes

    def ready(self, timeout: float, bank: str | None = None, known: Container[str] | None = None) -> Health:
        """Return the health of one bank, or of them all. Raise `Unavailable` if none of those can answer.

        If `known` is given, nothing is told of any other bank: neither its version nor its fault.
        """
        states = self.probe(timeout, [memory for name, memory in self.memories.items() if bank in (None, name)])
        working = {name: state for name, state in states.items() if not isinstance(state, Unavailable)}
        told = [name for name in states if known is None or name in known]
        if states and not working:
            raise Unavailable(str(states[told[0]]) if told else "no bank can answer; send a bank's token to learn why")
        degraded = len(working) < len(states) or any(degraded for _, degraded in working.values())
        subject = bank or DEFAULT_BANK
        version = working[subject][0] if subject in working and subject in told else None
        return Health(status="degraded" if degraded else "ok", model=self.model.fingerprint, bank_version=version)

    @staticmethod
    def probe(timeout: float, memories: Iterable[ServedMemory]) -> dict[str, tuple[int, bool] | Unavailable]:
        """Ask each bank whether it is ready, all within about one timeout."""
        states: dict[str, tuple[int, bool] | Unavailable] = {}
        deadline = time.monotonic() + timeout
        for memory in memories:
            try:
                states[memory.name] = memory.ready(max(deadline - time.monotonic(), min(timeout, _LEAST_PROBE_SECONDS)))
            except Unavailable as error:
                states[memory.name] = error
        return states

    def _caption_together(self, jobs: Sequence[CaptionJob]) -> list[Outcome]:
        """Encode all the images together, and decode each bank's apart."""
        by_bank: dict[str | None, dict[int, CaptionJob]] = defaultdict(dict)
        for row, job in enumerate(jobs):
            by_bank[job.bank][row] = job
        outcomes: dict[int, Outcome] = {}

        @cache
        def features() -> dict[int, Features]:
            """Encode on demand, so that a bank which cannot answer refuses quickly, and once, since work is retried."""
            return self._encode({row: job for row, job in enumerate(jobs) if row not in outcomes}, outcomes)

        for bank, banks_jobs in by_bank.items():
            served = None if bank is None else self.memories[bank]
            work = partial(self._answers, banks_jobs, features, served.FAULTS if served else ())
            try:
                outcomes |= served.use(work) if served else work(None, False)
            except Exception as error:
                if not isinstance(error, Unavailable):
                    log.exception("Could not caption a batch")
                outcomes |= {row: error for row in banks_jobs if row not in outcomes}
        return [outcomes[row] for row in range(len(jobs))]

    def _encode(self, jobs: dict[int, CaptionJob], refused: dict[int, Outcome]) -> dict[int, Features]:
        results = encode_images(self.model, [job.data for job in jobs.values()], [job.name for job in jobs.values()])
        encoded = dict(zip(jobs, results, strict=True))
        for row, error in encoded.items():
            if isinstance(error, Exception):
                refused[row] = error
                if not isinstance(error, InputError):
                    log.error("Could not encode an image", exc_info=error)
        return {row: result for row, result in encoded.items() if isinstance(result, Features)}

    def _answers(
        self,
        jobs: dict[int, CaptionJob],
        encoded: Callable[[], dict[int, Features]],
        bank_faults: tuple[type[Exception], ...],
        memory: Memory | None,
        degraded: bool,
    ) -> dict[int, Outcome]:
        features, known = dict(encoded()), memory.bank.manifest.facts if memory else []
        answers: dict[int, Outcome] = {}
        groups: dict[tuple[DecodeConfig, int | None], list[int]] = defaultdict(list)
        for row in (row for row in jobs if row in features):
            try:
                config = decode_config(self.model, jobs[row].options.decoding())
                facts = checked_facts(parsed_facts(jobs[row].options.fact or ()), known)
                features[row] = replace(features[row], facts=facts)
            except InputError as error:  # the options clash with the model's own, or the bank has no such fact
                answers[row] = error
            else:
                groups[config, row if config.depends_on_batch else None].append(row)

        for (config, _), rows in groups.items():
            evidence = any(jobs[row].options.evidence for row in rows)
            decode = partial(caption_features, self.model, config=config, memory=memory, evidence=evidence)
            captions = _each_or_its_error(decode, [features[row] for row in rows], bank_faults)
            for row, caption in zip(rows, captions, strict=True):
                if isinstance(caption, Exception):
                    answers[row] = caption
                else:
                    answers[row] = self._answer(jobs[row], caption, memory, degraded)
        return answers

    def _answer(self, job: CaptionJob, caption: Caption, memory: Memory | None, degraded: bool) -> dict[str, Any]:
        fields = caption.to_dict(job.options.evidence)
        answer = {
            "image": job.name,
            **(redacted(fields) if job.redact else fields),
            "model": self.model.fingerprint,
            "bank_version": memory and memory.bank.version,
            "degraded": degraded,
        }
        if warnings := settings_without_effect(self.model, job.options.decoding(), memory.bank if memory else None):
            answer["warnings"] = warnings
        return answer


def _each_or_its_error(
    decode: Callable[[Sequence[Features]], list[Caption]],
    features: Sequence[Features],
    bank_faults: tuple[type[Exception], ...],
) -> Sequence[Caption | Exception]:
    """Return each image's caption, or the error that it or its options caused. The bank's faults are raised."""
    try:
        return [caption.as_error() or caption for caption in decode(features)]
    except bank_faults:
        raise
    except (EndpointDown, EndpointRefused) as error:  # its address is for the log, and not for a client
        log.error("%s", error)
        return [Unavailable("the model's endpoint is not answering; the server's log says why")] * len(features)
    except Exception as error:
        if len(features) > 1:  # find whose fault it was
            return [_each_or_its_error(decode, [image], bank_faults)[0] for image in features]
        if not isinstance(error, InputError):
            log.exception("Could not caption an image")
        return [error]


def redacted(caption: dict[str, Any]) -> dict[str, Any]:
    """Remove the bank's ids and captions from the result of `Caption.to_dict`."""
    shown = _only(caption, "caption", "confidence", "unfamiliar", "truncated")
    for key in ("words", "ends"):
        if key in caption:
            shown[key] = [_word(word) for word in caption[key]]
    if "unsure" in caption:  # fillers are pieces of other captions
        shown["unsure"] = [{**gap, "fillers": []} for gap in caption["unsure"]]
    if "pinned" in caption:
        shown["pinned"] = {"id": None, **_only(caption["pinned"], "similarity", "kind")}
    return shown


def _word(word: dict[str, Any]) -> dict[str, Any]:
    # Even a neighbour's next word is a piece of someone's caption, so none of a neighbour stays.
    tokens = [
        {**_only(token, "token", "p", "p_model", "p_memory", "weight", "temperature"), "neighbours": []}
        for token in word["tokens"]
    ]
    return {**_only(word, "word", "sentence", "regions", "confidence", "reason", "fact"), "tokens": tokens}


def _only(fields: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: fields[key] for key in keys}
