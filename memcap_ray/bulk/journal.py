"""A bulk job's journal of finished captions, kept beside its output so that the same command resumes after a kill.

    OUT.progress/manifest.json         what the captions were made with, and the checksum of OUT as we wrote it
    OUT.progress/SETTINGS-*.parquet    location, stamp, result (JSON); errors are left out, so they are tried again

The folder is for the output's owner alone, since it holds every caption.
"""

import hashlib
import json
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from memcap_ray.bulk.folders import ImageFile
from memcap_ray.bulk.formats import COLUMNS, ImageResult, Row, Writer, group_rows
from memcap_ray.bulk.tables import Table
from memcap_ray.bulk.worklist import Worklist, open_worklist
from memcap_ray.core.batches import batched
from memcap_ray.core.drafts import copy_owner
from memcap_ray.core.errors import InputError
from memcap_ray.core.locks import job_lock
from memcap_ray.core.manifest import Manifest
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, digest

_PART = pa.schema(dict.fromkeys(("location", "stamp", "result"), pa.string()))


class JobSettings(BaseModel):
    """Everything that a caption depends on, apart from its image."""

    model: str
    """The fingerprint."""
    bank_version: int | None
    bank: str | None
    """A digest of that version's manifest, since numbers alone would not tell two banks apart."""
    decode: dict[str, Any]
    evidence: bool
    facts: dict[str, str] = {}
    """The facts that were given for every image."""

    @property
    def digest(self) -> str:
        return digest(json.dumps(self.model_dump(), sort_keys=True))

    def differences(self, earlier: "JobSettings") -> list[str]:
        def shown(settings: JobSettings) -> dict[str, Any]:
            bank = f"version {settings.bank_version} ({settings.bank[:8]})" if settings.bank else "none"
            given = {"evidence": settings.evidence, "facts": settings.facts or None, **settings.decode}
            return {"model": settings.model[:12], "bank": bank, **given}

        old, new = shown(earlier), shown(self)
        return [f"{key} was {old.get(key)}, is {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]


class JournalManifest(Manifest):
    KIND = "caption journal"

    settings: JobSettings
    paths: list[str]
    replaceable: list[str] = []  # noqa: RUF012
    """SHA-256 of each file that may be replaced at OUT: ours, or the one that `--overwrite` gave up."""


@contextmanager
def open_journal(
    paths: Sequence[str] | Table, out: Location, settings: JobSettings, overwrite: bool
) -> Iterator["Journal"]:
    """Check the output, list the images, lock the journal and load earlier results. A refusal changes nothing."""
    with ExitStack() as stack:
        journal = Journal(paths, out, settings)
        journal.check(overwrite)
        journal.images = stack.enter_context(open_worklist(paths))
        if out.is_local:
            _make_private(journal.folder, out)
        stack.enter_context(job_lock(journal.folder / ".lock", out))
        journal.folder.clear_drafts()
        journal.resume()
        yield journal


def _make_private(folder: Location, out: Location) -> None:
    """Make the journal's folder private. A readable output is no excuse, since it may be made private later."""
    folder.path.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(PermissionError):  # a FAT disk has no modes
        folder.path.chmod(0o700)
    if out.exists():
        copy_owner(out.path.stat(), folder.path)


class Journal:
    images: Worklist
    """Listed only once the output has been checked, since that can take minutes."""

    def __init__(self, paths: Sequence[str] | Table, out: Location, settings: JobSettings) -> None:
        self.paths, self.out, self.settings = paths, out, settings
        paths = [paths.path] if isinstance(paths, Table) else paths
        self.folder = Location(f"{out}.progress")
        self.manifest = JournalManifest(settings=settings, paths=[Location(path).uri for path in paths])
        # Each part's name starts with this, so that a resumed job never takes results that were made with other
        # settings or other columns, even after a kill or beside a rival job.
        self.prefix = digest(settings.digest, *COLUMNS.names)[:16]

    def check(self, overwrite: bool) -> None:
        if self.out.is_folder():
            raise InputError(f"--out names a file, and {self.out} is a folder")
        if isinstance(self.paths, Table) and self.out.is_same_file(Location(self.paths.path)):
            raise InputError(f"--out would replace the table itself, {self.out}: choose another file")
        self.out.check_writable()
        earlier = JournalManifest.read(self.folder) if self.folder.children() else None
        checksum = _checksum(self.out)
        self.manifest.replaceable = [checksum] if checksum else []
        if overwrite:
            return
        is_ours = earlier is not None and checksum in earlier.replaceable
        if checksum and not is_ours:
            reason = "has been edited since memcap wrote it" if earlier else "already exists"
            raise InputError(f"{self.out} {reason}: choose another --out, or replace it with --overwrite")
        if earlier and self._parts():
            given = set(self.manifest.paths)
            left_out = [path for path in earlier.paths if given.isdisjoint(_path_and_parents(path))]
            changes = self.settings.differences(earlier.settings) + [f"{path} is not given" for path in left_out[:1]]
            if changes:
                raise InputError(
                    f"{self.out} was begun with other settings ({'; '.join(changes)}): choose another --out, or "
                    "replace it with --overwrite"
                )

    def resume(self) -> None:
        self.manifest.write(self.folder)
        for part in self._parts():
            if not part.name.startswith(self.prefix):
                part.delete()
                continue
            try:
                with part.open() as file, part.naming_outages():
                    for batch in pq.ParquetFile(file).iter_batches(group_rows(self.settings.evidence)):
                        self.images.restore(batch.to_pylist())
            except (pa.ArrowInvalid, OSError):
                log.warning("%s is damaged, so its images are captioned again", part)

    def record(self, outcomes: Sequence[tuple[ImageFile, Row]]) -> Sequence[tuple[ImageFile, Row]]:
        """Store the captions among these outcomes, and return them all. They are on disk when this returns."""
        if captioned := [(file, row) for file, row in outcomes if "error" not in row]:
            self._write_part(
                (file.location, file.stamp, json.dumps(row, ensure_ascii=False)) for file, row in captioned
            )
        return outcomes

    def results(self) -> Iterator[ImageResult]:
        origin = self.settings.model_dump(include={"model", "bank_version"})
        if not isinstance(self.paths, Table):
            for name, location, outcome in self.images.outcomes():
                yield ImageResult({"image": name, **outcome, **origin}, location)
            return
        for row in self.paths.rows:
            if row.file is None:
                yield ImageResult({}, "", row)
            else:
                outcome = self.images.outcome(row.file.location)
                yield ImageResult({"image": row.file.name, **outcome, **origin}, row.file.location, row)

    def finish(self, write: Writer) -> None:
        """Publish the output, and merge the journal's parts into one, without the images that no longer exist."""
        with tempfile.TemporaryFile() as draft:
            write(self.results(), draft)
            if (checksum := _checksum(self.out)) and checksum not in self.manifest.replaceable:
                raise InputError(
                    f"{self.out} was changed while the job ran. The captions are kept: move that file away, or add "
                    "--overwrite, and run the command again"
                )
            # The checksum goes first, so that a kill between the two writes leaves a file that we still know.
            draft.seek(0)
            self.manifest.replaceable.append(hashlib.file_digest(draft, "sha256").hexdigest())
            self.manifest.write(self.folder)
            draft.seek(0)
            with self.out.publish(self._new_mode()) as file:
                shutil.copyfileobj(draft, file)
        del self.manifest.replaceable[:-1]
        self.manifest.write(self.folder)
        parts = self._parts()
        total, _, failed = self.images.count()
        if failed < total:
            self._write_part(self.images.successes())
        for part in parts:
            part.delete()

    def _new_mode(self) -> int:
        """An output that holds a table's cells is as private as that table."""
        if isinstance(self.paths, Table) and (table := Location(self.paths.path)).is_local and table.exists():
            return 0o600 | (table.path.stat().st_mode & 0o066)
        return 0o666

    def _parts(self) -> list[Location]:
        return [file for file in self.folder.children() if file.name.endswith(".parquet")]

    def _write_part(self, rows: Iterable[tuple[str, str, str]]) -> None:
        part = self.folder / f"{self.prefix}-{uuid.uuid4().hex}.parquet"
        with part.publish() as file, pq.ParquetWriter(file, _PART, compression="zstd") as writer:
            for group in batched(rows, group_rows(self.settings.evidence)):
                writer.write_table(pa.table(list(zip(*group, strict=True)), schema=_PART))


def _checksum(file: Location) -> str | None:
    if not file.exists():
        return None
    state = hashlib.sha256()
    with file.open() as opened:
        while chunk := opened.read(1 << 20):
            state.update(chunk)
    return state.hexdigest()


def _path_and_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]
