"""Bulk captioning on Ray Data. Workers only read: the driver keeps the journal and writes the output."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from memcap_ray.bulk.files import caption_files
from memcap_ray.bulk.folders import ImageFile
from memcap_ray.bulk.formats import Row
from memcap_ray.bulk.journal import Settings, open_journal
from memcap_ray.cluster.bank_workers import SPREAD_FROM_IMAGES
from memcap_ray.cluster.pool import run_on_pool
from memcap_ray.cluster.runtime import cluster, shared_address
from memcap_ray.core.batches import batched
from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import Progress, log
from memcap_ray.core.storage import Location, Where, lasting
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model

JOB_IMAGES = (16, 256)
"""The least and most images in a job. A kill loses the jobs under way; a large folder wants few of them."""
WAVE_JOBS = 1024
"""Ray Data is handed this many jobs at a time, which bounds the driver's memory. Each wave loads the model afresh."""
SHOWN_ERRORS = 10


@dataclass(frozen=True)
class Summary:
    out: str
    images: int
    captioned: int
    """By this run."""
    kept: int
    """From an earlier run."""
    errors: int


def caption_in_bulk(
    paths: Sequence[str],
    out: Where,
    source: str,
    memory: Where | None,
    decode: dict[str, Any],
    evidence: bool = False,
    overwrite: bool = False,
) -> Summary:
    """Leave one row in `out` for each image under `paths`, doing only what earlier runs have not."""
    target, bank = lasting(out), Bank(memory) if memory else None
    model = Model.load(source)  # on the CPU: the GPUs are for the workers
    source, settings = model.source, _settings(model, bank, decode, evidence)
    del model
    with open_journal(paths, target, settings, overwrite) as journal:
        images, kept, _ = journal.count()
        left, shown = images - kept, 0
        log.info("Captioning %d images%s", left, f"; {kept} more are already done" if kept else "")
        size = min(max(left // WAVE_JOBS, JOB_IMAGES[0]), JOB_IMAGES[1])
        spread = left >= (1 if shared_address() else SPREAD_FROM_IMAGES)
        worker = partial(_Worker, source, bank.location if bank else None, settings)
        progress = Progress("Captioned", left)
        with cluster() if spread else nullcontext():
            for wave in journal.pending(size * WAVE_JOBS):
                jobs = list(batched(wave, size))
                for outcomes in run_on_pool(worker, jobs) if spread else map(worker(None), jobs):
                    journal.record(outcomes)
                    progress.advance(len(outcomes))
                    for error in [one["error"] for _, one in outcomes if "error" in one][: SHOWN_ERRORS - shown]:
                        log.warning("%s", error)
                        shown += 1
        journal.finish()
        errors = journal.count()[2]
    return Summary(str(target), images, left - errors, kept, errors)


def _settings(model: Model, bank: Bank | None, decode: dict[str, Any], evidence: bool) -> Settings:
    if bank:
        bank.check_model(model.fingerprint, model.source)
    return Settings(
        model=model.fingerprint,
        bank_version=bank.version if bank else None,
        bank=bank.digest if bank else None,
        decode=validate(DecodeConfig, model.manifest.decode | decode).model_dump(mode="json"),
        evidence=evidence,
    )


class _Worker:
    """It keeps to the bank's version at the job's start. Only a removal or a compaction can change that version."""

    def __init__(self, source: str, memory: Location | None, settings: Settings, device: str | None) -> None:
        model, bank = Model.load(source, device), Bank(memory, settings.bank_version) if memory else None
        if changes := _settings(model, bank, settings.decode, settings.evidence).differences(settings):
            raise InputError(f"the model or the bank changed while the job ran ({'; '.join(changes)})")
        self.model, self.memory = model, Memory.of(model, bank) if bank else None
        self.config, self.evidence = DecodeConfig(**settings.decode), settings.evidence

    def __call__(self, files: list[ImageFile]) -> list[tuple[ImageFile, Row]]:
        # What a seed draws depends on the rest of the batch, and a resumed job would have other batches.
        seeded = self.config.sample and self.config.seed is not None
        return [
            (file, {"error": one} if isinstance(one, str) else one.to_dict(self.evidence))
            for batch in batched(files, 1 if seeded else len(files))
            for file, one in zip(
                batch, caption_files(self.model, self.memory, batch, self.config, self.evidence), strict=True
            )
        ]
