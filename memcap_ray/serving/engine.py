"""Captioning a batch of requests: one version of the bank for all of them, and a fate of its own for each."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.data.images import MAX_PIXELS, load_image
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.base import Features
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.captioning import caption_features
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.errors import Unavailable
from memcap_ray.serving.memory import ServedMemory
from memcap_ray.serving.redaction import redacted
from memcap_ray.serving.schemas import CaptionOptions

Outcome = dict[str, Any] | Exception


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
    def __init__(self, config: ServeConfig) -> None:
        self.config, self.model = config, Model.load(config.model, device=None)
        self.model.encoder  # noqa: B018
        self.model_lock = threading.Lock()
        """Batches and edits take turns with the model."""
        self.memory = ServedMemory(self.model, config) if config.memory else None

    def caption(self, jobs: Sequence[Job]) -> list[Outcome]:
        """For each job its answer, or the error to tell its client."""
        try:
            with self.model_lock:
                return self._caption_together(jobs)
        except Exception as error:
            if len(jobs) > 1:  # find whose fault it was
                return [self.caption([job])[0] for job in jobs]
            log.exception("Could not caption an image")
            return [error]

    def ready(self, timeout: float) -> int | None:
        """The newest version, once every shard has answered for it."""
        return self.memory.ready(timeout) if self.memory else None

    def _caption_together(self, jobs: Sequence[Job]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        features: dict[int, Features] = {}
        for images in _decoded(jobs, outcomes):
            features |= zip(images, self.model.encode(list(images.values())), strict=True)
        remembered = {row: one for row, one in features.items() if self.memory and jobs[row].options.memory}
        outcomes |= self._answers(jobs, {row: features[row] for row in features if row not in remembered}, None)
        if self.memory and remembered:
            try:
                outcomes |= self.memory.use(lambda memory: self._answers(jobs, remembered, memory))
            except Unavailable as error:
                outcomes |= {row: Unavailable(str(error)) for row in remembered}
        return [outcomes[row] for row in range(len(jobs))]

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
                said = caption.to_dict(jobs[row].options.evidence)
                answers[row] = {"image": jobs[row].name, **(redacted(said) if self.config.redact else said), **origin}
        return answers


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
