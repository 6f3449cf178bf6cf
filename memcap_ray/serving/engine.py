"""Captioning a batch of requests: one version of the bank for all of them, and a fate of its own for each."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from PIL import Image

from memcap_ray.cluster.shards import RemoteSearch, ShardActors, VersionGone
from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import log
from memcap_ray.data.images import MAX_PIXELS, load_image
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.base import Features
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.captioning import caption_features
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.schemas import CaptionOptions

Result = TypeVar("Result")
Outcome = dict[str, Any] | Exception

_ATTEMPTS = 5


class Unavailable(MemcapError):
    """The request is sound, but the memory cannot answer it now."""


@dataclass(frozen=True)
class Job:
    data: bytes
    name: str | None
    options: CaptionOptions


def check_servable(model: str, memory: str | None) -> None:
    """Everything that can be known to be wrong without a cluster."""
    loaded = Model.load(model)
    if memory is not None:
        Bank(memory).check_model(loaded.fingerprint, loaded.source)
    loaded.encoder  # noqa: B018


class Engine:
    """One thread at a time may call `caption`, while any number call the rest."""

    def __init__(self, config: ServeConfig) -> None:
        self.model = Model.load(config.model, device=None)
        self.model.encoder  # noqa: B018
        self._actors = ShardActors(config.memory, config.shard_timeout) if config.memory else None
        self._memory: Memory | None = None
        self._refreshing = threading.Lock()

    def caption(self, jobs: Sequence[Job]) -> list[Outcome]:
        """For each job its answer, or the error to tell its client."""
        try:
            return self._caption_together(jobs)
        except Unavailable as error:
            return [Unavailable(str(error)) for _ in jobs]
        except Exception as error:
            if len(jobs) > 1:  # find whose fault it was
                return [self.caption([job])[0] for job in jobs]
            log.exception("Could not caption an image")
            return [error]

    def bank(self) -> Bank | None:
        return self._with_memory(lambda memory: memory.bank if memory else None)

    def ready(self, timeout: float) -> int | None:
        """The newest version, once every shard has answered for it."""

        def probe(memory: Memory | None) -> int | None:
            if memory is None:
                return None
            assert isinstance(memory.search, RemoteSearch)
            memory.search.wait_until_loaded(timeout)
            return memory.bank.version

        return self._with_memory(probe)

    def _caption_together(self, jobs: Sequence[Job]) -> list[Outcome]:
        refused: dict[int, Outcome] = {}
        features: dict[int, Features] = {}
        for images in _decoded(jobs, refused):
            features |= zip(images, self.model.encode(list(images.values())), strict=True)
        answers = self._with_memory(lambda memory: self._answers(jobs, features, memory)) if features else {}
        return [refused.get(row) or answers[row] for row in range(len(jobs))]

    def _answers(self, jobs: Sequence[Job], features: dict[int, Features], memory: Memory | None) -> dict[int, Outcome]:
        groups: dict[tuple[DecodeConfig, int | None], list[int]] = defaultdict(list)
        for row in features:
            config = validate(DecodeConfig, self.model.manifest.decode | jobs[row].options.decoding())
            # What a seed draws depends on the rest of the batch, so such a request is decoded alone.
            groups[config, row if config.sample and config.seed is not None else None].append(row)

        origin = {"model": self.model.fingerprint, "bank_version": memory and memory.bank.version, "degraded": False}
        answers: dict[int, Outcome] = {}
        for (config, _), rows in groups.items():
            evidence = any(jobs[row].options.evidence for row in rows)
            captions = caption_features(self.model, [features[row] for row in rows], config, memory, evidence)
            for row, caption in zip(rows, captions, strict=True):
                answers[row] = {"image": jobs[row].name, **caption.to_dict(jobs[row].options.evidence), **origin}
        return answers

    def _with_memory(self, work: Callable[[Memory | None], Result]) -> Result:
        """Do all of `work` with the newest version. Whatever is wrong with the bank is not the client's fault."""
        for _ in range(_ATTEMPTS):
            try:
                return work(self._newest())
            except VersionGone:
                continue
            except MemcapError as error:
                raise Unavailable(str(error)) from None
        raise Unavailable("the bank is changing faster than its shards can load it")

    def _newest(self) -> Memory | None:
        if self._actors is None:
            return None
        with self._refreshing:
            search = self._actors.latest()
            if self._memory is None or self._memory.search is not search:
                self._memory = Memory.of(self.model, search.bank, search)
            return self._memory


def _decoded(jobs: Sequence[Job], refused: dict[int, Outcome]) -> Iterator[dict[int, Image.Image]]:
    """The readable images by row, in lots of bounded size: a few small files can hold gigabytes of pixels."""
    lot: dict[int, Image.Image] = {}
    for row, job in enumerate(jobs):
        try:
            lot[row] = load_image(job.data, job.name)
        except InputError as error:
            refused[row] = error
        if sum(image.width * image.height for image in lot.values()) > MAX_PIXELS // 2:
            yield lot
            lot.clear()
    if lot:
        yield lot
