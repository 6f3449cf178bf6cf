"""Bulk captioning on Ray Data. Workers only read: the driver keeps the journal and writes the output."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from memcap_ray.bulk.files import caption_files, checksum_of
from memcap_ray.bulk.folders import ImageFile
from memcap_ray.bulk.formats import Row, Writer
from memcap_ray.bulk.journal import Journal, Settings, open_journal
from memcap_ray.bulk.sidecars import Sidecars
from memcap_ray.bulk.tables import Table
from memcap_ray.cluster.pool import SPREAD_FROM_IMAGES, cluster_for, run_on_pool
from memcap_ray.cluster.shards.datastore import job_datastore, shards_for_job
from memcap_ray.cluster.shards.pool import Pool
from memcap_ray.cluster.sharing import require_shared
from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import Progress, log
from memcap_ray.core.storage import Location, Where, digest, durable
from memcap_ray.decoding.config import CONSTRAINTS, DecodeConfig
from memcap_ray.inference import decode_config, warn_of_settings
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model

BATCH_IMAGES = (16, 256)
"""The least and most images in a batch. A kill loses the batches under way; a large folder wants few of them."""
WAVE_BATCHES = 1024
"""Ray Data gets this many batches at a time, which bounds the driver's memory. Each wave loads the model afresh."""
SHOWN_ERRORS = 10
_FILES = pa.schema([(name, pa.string()) for name in ("name", "location", "stamp", "problem", "constraints")])


@dataclass(frozen=True)
class Summary:
    out: str
    images: int
    captioned: int
    """By this run."""
    kept: int
    """From an earlier run or, for sidecar files, there already."""
    errors: int


def caption_to_file(
    paths: Sequence[str] | Table,
    out: Where,
    write: Writer,
    source: str,
    memory: Where | None,
    decode: dict[str, Any],
    evidence: bool = False,
    overwrite: bool = False,
) -> Summary:
    """Write the caption of each image under `paths` to `out`, doing only what earlier runs have not."""
    job = _Job(source, memory, decode, evidence)
    with open_journal(paths, durable(out), job.settings, overwrite) as journal:
        summary = job.run(journal, str(journal.out), lambda _, row: row)
        journal.finish(write)
    return summary


def caption_to_sidecars(
    paths: Sequence[str] | Table, sidecars: Sidecars, source: str, memory: Where | None, decode: dict[str, Any]
) -> Summary:
    """Write each image's caption beside it. The journal lasts until the job ends, so that a killed one resumes."""
    job = _Job(source, memory, decode, evidence=False)
    given = [Location(one) for one in ([paths.path] if isinstance(paths, Table) else paths)]
    first, name = given[0], f".memcap-{digest(json.dumps([sidecars.format, sidecars.existing, *map(str, given)]))[:12]}"
    home = first if first.is_folder() else first.parent
    if not home.is_folder():
        raise InputError(f"{first} does not exist")
    with open_journal(paths, home / name, job.settings, overwrite=True) as journal:
        journal.leave_out(sidecars.is_skipped)
        journal.refuse_sharing(sidecars.target)
        summary = job.run(journal, f".{sidecars.format} files", sidecars.store)
        journal.folder.delete()
    return summary


class _Job:
    def __init__(self, source: str, memory: Where | None, decode: dict[str, Any], evidence: bool) -> None:
        self.bank = Bank(memory) if memory else None
        model = Model.load(source)  # on the CPU: the GPUs are for the workers
        self.source, self.settings = model.source, _settings(model, self.bank, decode, evidence)
        warn_of_settings(model, decode, self.bank.manifest.mixing if self.bank else None)

    def run(self, journal: Journal, out: str, store: Callable[[ImageFile, Row], Row]) -> Summary:
        """Caption the journal's pending images. `store` gets each outcome first, and may turn it into an error."""
        images, kept, _ = journal.count()
        left, shown, memory = images - kept, 0, self.bank.location if self.bank else None
        log.info("Captioning %d image%s%s", left, "s" * (left != 1), f"; {kept} more are already done" if kept else "")
        size = min(max(left // WAVE_BATCHES, BATCH_IMAGES[0]), BATCH_IMAGES[1])
        progress = Progress("Captioned", left)
        with (
            cluster_for(left, SPREAD_FROM_IMAGES, encodes_pixels=True) as on_ray,
            shards_for_job(self.bank if left else None) as shards,
        ):
            worker = partial(_Worker, self.source, memory, shards, self.settings)
            for wave in journal.pending(size * WAVE_BATCHES):
                batches = [pa.Table.from_pylist(batch, _FILES) for batch in batched(map(vars, wave), size)]
                if on_ray:
                    require_shared(self.source, memory, next((one.location for one in wave if not one.problem), None))
                for done in run_on_pool(worker, batches, on_ray):
                    results = zip(_files(done), done["result"].to_pylist(), strict=True)
                    outcomes = [(file, store(file, json.loads(result))) for file, result in results]
                    journal.record(outcomes)
                    progress.advance(len(outcomes))
                    for error in [one["error"] for _, one in outcomes if "error" in one][: SHOWN_ERRORS - shown]:
                        log.warning("%s", error)
                        shown += 1
        errors = journal.count()[2]
        return Summary(out, images, left - errors, kept, errors)


def _settings(model: Model, bank: Bank | None, decode: dict[str, Any], evidence: bool) -> Settings:
    if bank:
        bank.check_model(model.fingerprint, model.source)
    config = decode_config(model, decode)
    unused = {name for name in CONSTRAINTS if not getattr(config, name)}  # so that older journals still match
    return Settings(
        model=model.fingerprint,
        bank_version=bank.version if bank else None,
        bank=bank.digest if bank else None,
        decode=config.model_dump(mode="json", exclude=unused),
        evidence=evidence,
    )


def _files(batch: pa.Table) -> list[ImageFile]:
    return [ImageFile(**row) for row in batch.select(_FILES.names).to_pylist()]


class _Worker:
    """Captions files with the bank's version at the job's start, which only a removal or a compaction can change."""

    def __init__(
        self, source: str, memory: Location | None, shards: Pool | None, settings: Settings, device: str | None
    ) -> None:
        model, bank = Model.load(source, device), Bank(memory, settings.bank_version) if memory else None
        if changes := _settings(model, bank, settings.decode, settings.evidence).differences(settings):
            raise InputError(f"the model or the bank changed while the job ran ({'; '.join(changes)})")
        self.model, self.memory = model, Memory.of(model, bank, job_datastore(bank, shards)) if bank else None
        self.config, self.evidence = DecodeConfig(**settings.decode), settings.evidence

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Add each file's result, as the JSON that the journal stores."""
        files = _files(batch)
        groups = batched(files, 1 if self.config.depends_on_batch else len(files))
        return batch.append_column("result", pa.array(json.dumps(row) for group in groups for row in self._rows(group)))

    def _rows(self, files: list[ImageFile]) -> list[Row]:
        # The checksums come first, so that a photo which is replaced meanwhile fails the check and does not pass it.
        checksums = [checksum_of(file) for file in files]
        results = caption_files(self.model, files, self.config, self.memory, self.evidence)
        return [
            {"error": result}
            if isinstance(result, str)
            else result.to_dict(self.evidence) | {"image_checksum": checksum}
            for result, checksum in zip(results, checksums, strict=True)
        ]
