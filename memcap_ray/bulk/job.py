"""Bulk captioning. Workers only read: the driver keeps the journal and writes the output."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from memcap_ray.building.extraction import CLUSTER_FROM_IMAGES
from memcap_ray.bulk.files import caption_files, checksum_of
from memcap_ray.bulk.folders import ImageFile
from memcap_ray.bulk.formats import Row, Writer
from memcap_ray.bulk.journal import JobSettings, open_journal
from memcap_ray.bulk.sidecars import Outcome, Sidecars
from memcap_ray.bulk.tables import Table
from memcap_ray.bulk.worklist import FILE_FIELDS, Worklist, open_worklist
from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import Progress, counted, log
from memcap_ray.core.storage import Location, Where, durable
from memcap_ray.data.placeholders import is_unfinished
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.finishing import unsure_mode
from memcap_ray.inference import decode_config, files_together, warn_of_settings
from memcap_ray.memory.bank.outputs import OutputNote, note_output
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory, check_usable, load_model
from memcap_ray.memory.retrieval.datastore import Datastore
from memcap_ray.models.endpoint import announced, metered
from memcap_ray.models.store import Model
from memcap_ray.runtime import Runtime, Work

BATCH_IMAGES = (16, 256)
"""The least and most images in a batch. A kill loses the batches under way; a large folder wants few of them."""
WAVE_BATCHES = 1024
"""Ray Data gets this many batches at a time, which bounds the driver's memory. Each wave loads the model afresh."""
SPREAD_FROM_IMAGES = 256
"""This process finishes fewer images than this sooner than workers could start."""
SHOWN_ERRORS = 10
_FILES = pa.schema(dict.fromkeys(FILE_FIELDS, pa.string()))


@dataclass(frozen=True)
class Summary:
    out: str
    images: int
    captioned: int
    """By this run."""
    kept: int
    """From an earlier run or, for sidecar files, there already."""
    errors: int
    unfamiliar: list[str]
    """The names of the images that are like none in the bank."""
    truncated: list[str]
    """The names of the images whose captions were cut off at `max_tokens`."""
    unsure: list[str]
    """The names of the images of which so little is sure that their captions are empty, or have a gap."""


def caption_to_file(
    paths: Sequence[str] | Table,
    out: Where,
    write: Writer,
    source: str,
    memory: Where | None,
    decode: dict[str, Any],
    evidence: bool = False,
    overwrite: bool = False,
    runtime: Runtime | None = None,
    facts: dict[str, str] | None = None,
) -> Summary:
    """Write the caption of each image under `paths` to `out`, doing only what earlier runs have not."""
    job = _Job(source, memory, decode, evidence, runtime or Runtime(), facts or {})
    with open_journal(paths, durable(out), job.settings, overwrite) as journal:
        job.note(journal.out)
        summary = job.run(journal.images, str(journal.out), journal.record)
        journal.finish(write)
    return summary


def caption_to_sidecars(
    paths: Sequence[str] | Table,
    format: str,
    existing: str,
    source: str,
    memory: Where | None,
    decode: dict[str, Any],
    runtime: Runtime | None = None,
    facts: dict[str, str] | None = None,
) -> Summary:
    """Write each image's caption beside it, doing only what earlier runs have not."""
    job = _Job(source, memory, decode, False, runtime or Runtime(), facts or {})
    table = Location(paths.path) if isinstance(paths, Table) else None
    tag_separator = job.bank.manifest.tag_separator if job.bank else None
    sidecars = Sidecars(format, existing, job.settings.digest, tag_separator, table)

    def store(outcomes: Sequence[Outcome]) -> list[Outcome]:
        return sidecars.store([(file, _for_sidecar(file, row, decode)) for file, row in outcomes])

    with open_worklist(paths) as images:
        for files in images.pending(4096):
            images.record([(file, {}) for file in files if not file.problem and sidecars.is_done(file)])
        images.refuse_sharing(sidecars.target)
        for path in [paths.path] if isinstance(paths, Table) else paths:
            job.note(Location(path))
        summary = job.run(images, f".{format.partition('-')[0]} files", store, shown_errors=None)
    sidecars.close()
    return summary


def _for_sidecar(file: ImageFile, row: Row, decode: dict[str, Any]) -> Row:
    """Return the row to write to a sidecar, which cannot mark a caption as unfamiliar, unsure or cut off.

    Such captions are not written. But one with gaps is written if the user asked to see them, and one that was cut off
    is written if the user set the length.
    """
    if row.get("unfamiliar"):
        return {"caption": "", "unfamiliar": True}
    if row.get("unsure") and is_unfinished(row["caption"], wants_gaps=decode.get("unsure") == "mark"):
        return {"caption": "", "unsure": row["unsure"]}
    if row.get("truncated") and "max_tokens" not in decode:
        return {"error": f"the caption of {file.location} was cut off, so it was not written: give --max-tokens"}
    return row


class _Job:
    def __init__(
        self,
        source: str,
        memory: Where | None,
        decode: dict[str, Any],
        evidence: bool,
        runtime: Runtime,
        facts: dict[str, str],
    ) -> None:
        self.bank, self.runtime = Bank(memory) if memory else None, runtime
        model = load_model(source, self.bank, "cpu", runtime.precision)  # on the CPU: the GPUs are for the workers
        self.endpoint, self.files_together = model.endpoint, files_together(model)
        self.source, self.settings = model.source, _settings(model, self.bank, decode, evidence, facts)
        self.wants_gaps = decode.get("unsure") == "mark"
        warn_of_settings(model, decode, self.bank)

    def note(self, place: Location) -> None:
        if self.bank:
            note_output(self.bank.location, OutputNote("captions", str(place)))

    def run(
        self,
        images: Worklist,
        out: str,
        store: Callable[[Sequence[Outcome]], Sequence[Outcome]],
        shown_errors: int | None = SHOWN_ERRORS,
    ) -> Summary:
        """Caption the pending images. `store` gets each batch's outcomes, and may turn some into errors.

        A job whose output does not list the errors shows them all, with `shown_errors` None.
        """
        total, kept, _ = images.count()
        left, memory = total - kept, self.bank.location if self.bank else None
        log.info("Captioning %s%s", counted(left, "image"), f"; {kept} more are already done" if kept else "")
        smallest, largest = BATCH_IMAGES
        size = min(max(left // WAVE_BATCHES, smallest), largest)
        if self.endpoint:
            size = max(size, self.files_together)
        progress, captioned, errors = Progress("Captioned", left), 0, 0
        first_file = next((file.location for files in images.pending(64) for file in files if not file.problem), None)
        work = Work(
            left, SPREAD_FROM_IMAGES, CLUSTER_FROM_IMAGES, [self.source, memory, first_file], encodes_pixels=True
        )
        with (
            metered(self.endpoint, "Captioning", left),
            self.runtime.mapper(work) as mapper,
            self.runtime.shards(self.bank if left else None) as open_shards,
        ):
            worker = partial(
                _Worker, self.source, self.runtime.precision, memory, open_shards, self.settings, announced
            )
            for wave in images.pending(size * WAVE_BATCHES):
                batches = [pa.Table.from_pylist(batch, _FILES) for batch in batched(map(vars, wave), size)]
                for finished in mapper.map(worker, batches):
                    outcomes = store(
                        list(zip(_files(finished), map(json.loads, finished["result"].to_pylist()), strict=True))
                    )
                    images.record(outcomes)
                    if self.endpoint:
                        self.endpoint.usage.update(json.loads(finished["usage"][0].as_py()))
                    progress.advance(len(outcomes))
                    captioned += sum(not is_unfinished(row.get("caption", ""), self.wants_gaps) for _, row in outcomes)
                    for error in (row["error"] for _, row in outcomes if "error" in row):
                        errors += 1
                        if shown_errors is None or errors <= shown_errors:
                            log.warning("%s", error)
        unfinished = [name for name, caption in images.with_unsure_words() if is_unfinished(caption, self.wants_gaps)]
        flagged = images.flagged("unfamiliar"), images.flagged("truncated"), unfinished
        return Summary(out, total, captioned, kept, errors, *flagged)


def _settings(
    model: Model, bank: Bank | None, decode: dict[str, Any], evidence: bool, facts: dict[str, str]
) -> JobSettings:
    if bank:
        check_usable(model, bank)
    config = decode_config(model, decode)
    unsure_mode(config, bank.manifest if bank else None)
    return JobSettings(
        model=model.fingerprint,
        bank_version=bank.version if bank else None,
        bank=bank.digest if bank else None,
        decode=config.model_dump(mode="json"),
        evidence=evidence,
        facts=facts,
    )


def _files(batch: pa.Table) -> list[ImageFile]:
    return [ImageFile(**row) for row in batch.select(_FILES.names).to_pylist()]


class _Worker:
    """Captions files with the bank as it was when the job started. Only a removal or a compaction can alter that."""

    def __init__(
        self,
        source: str,
        precision: str,
        memory: Location | None,
        open_shards: Callable[[Bank], Datastore],
        settings: JobSettings,
        told: set[tuple[str, str]],
        device: str | None,
    ) -> None:
        """`told` has the endpoints that the driver has announced, so a worker announces only a different address."""
        announced.update(told)
        bank = Bank(memory, settings.bank_version) if memory else None
        model = load_model(source, bank, device, precision)
        if changes := _settings(model, bank, settings.decode, settings.evidence, settings.facts).differences(settings):
            raise InputError(f"the model or the bank changed while the job ran ({'; '.join(changes)})")
        self.model, self.memory = model, Memory.of(model, bank, open_shards(bank)) if bank else None
        self.config, self.evidence, self.facts = DecodeConfig(**settings.decode), settings.evidence, settings.facts

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Add each file's result, as the JSON that the journal stores, and what the batch used of an endpoint."""
        files = _files(batch)
        groups = batched(files, 1 if self.config.depends_on_batch else len(files))
        done = batch.append_column("result", pa.array(json.dumps(row) for group in groups for row in self._rows(group)))
        if endpoint := self.model.endpoint:
            done = done.append_column("usage", pa.array([json.dumps(endpoint.usage)] * len(done)))
            endpoint.usage.clear()
        return done

    def _rows(self, files: list[ImageFile]) -> list[Row]:
        # The checksums are taken first. If a photo is replaced meanwhile, a later fix of its row is then refused.
        checksums = [checksum_of(file) for file in files]
        results = caption_files(self.model, files, self.config, self.memory, self.evidence, self.facts)
        return [
            {"error": result}
            if isinstance(result, str)
            else result.to_dict(self.evidence) | {"image_checksum": checksum}
            for result, checksum in zip(results, checksums, strict=True)
        ]
