"""A bulk job's journal of finished captions, kept beside its output so that the same command resumes after a kill.

    OUT.progress/manifest.json         what the captions were made with, and the checksum of OUT as we wrote it
    OUT.progress/SETTINGS-*.parquet    location, stamp, result (JSON); errors are left out, so they are tried again

The list of images is in a scratch SQLite file, which sorts and joins millions of rows in a few megabytes.
"""

import errno
import hashlib
import json
import shutil
import sqlite3
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import filelock
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from memcap_ray.bulk.folders import ImageFile, image_files
from memcap_ray.bulk.formats import COLUMNS, Result, Row, Writer, group_rows
from memcap_ray.bulk.tables import Table
from memcap_ray.core.batches import batched
from memcap_ray.core.drafts import copy_owner
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.manifest import Manifest
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.images import SUFFIXES

_PART = pa.schema(dict.fromkeys(("location", "stamp", "result"), pa.string()))
_TABLE = """
    CREATE TABLE images (
        location TEXT PRIMARY KEY, argument, name, stamp, problem, constraints, result, failed DEFAULT 0
    );
    CREATE INDEX in_order ON images (argument, name);
"""


class Settings(BaseModel):
    """Everything that a caption depends on, apart from its image."""

    model: str
    """The fingerprint."""
    bank_version: int | None
    bank: str | None
    """A digest of that version's manifest, since numbers alone would not tell two banks apart."""
    decode: dict[str, Any]
    evidence: bool

    def differences(self, earlier: "Settings") -> list[str]:
        def facts(one: Settings) -> dict[str, Any]:
            bank = f"version {one.bank_version} ({one.bank[:8]})" if one.bank else "none"
            return {"model": one.model[:12], "bank": bank, "evidence": one.evidence, **one.decode}

        old, new = facts(earlier), facts(self)
        return [f"{key} was {old.get(key)}, is {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]


class JournalManifest(Manifest):
    KIND = "caption journal"

    settings: Settings
    paths: list[str]
    replaceable: list[str] = []  # noqa: RUF012
    """SHA-256 of each file that may be replaced at OUT: ours, or the one that `--overwrite` gave up."""


@contextmanager
def open_journal(
    paths: Sequence[str] | Table, out: Location, settings: Settings, overwrite: bool
) -> Iterator["Journal"]:
    """Check the output, list the images, lock the journal and load earlier results. A refusal changes nothing."""
    with ExitStack() as stack:
        stack.enter_context(_explain_full_disk())
        journal = Journal(stack.enter_context(closing(sqlite3.connect(""))), paths, out, settings)
        journal.check(overwrite)
        journal.list_images()
        if out.is_local:
            _make_private(journal.folder, out)
            try:
                stack.enter_context(filelock.FileLock(journal.folder.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise InputError(f"another job is writing {out}: wait for it, or choose another --out") from None
        journal.folder.clear_drafts()
        journal.resume()
        yield journal


def _make_private(folder: Location, out: Location) -> None:
    """The journal holds every caption, so it is for the output's owner alone, whatever the output's mode becomes."""
    folder.path.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(PermissionError):  # a FAT disk has no modes
        folder.path.chmod(0o700)
    if out.exists():
        copy_owner(out.path.stat(), folder.path)


@contextmanager
def _explain_full_disk() -> Iterator[None]:
    """Name the scratch folder in a disk-full error. The image list and the output's draft have no file name to show."""
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:
        full = getattr(error, "errno", 0) == errno.ENOSPC or getattr(error, "sqlite_errorname", "") == "SQLITE_FULL"
        if not full or getattr(error, "filename", None):
            raise
        raise MemcapError(
            f"there is no room for scratch files in {tempfile.gettempdir()}: make some, or set TMPDIR, and run the "
            "command again. The captions made so far are kept"
        ) from None


class Journal:
    def __init__(
        self, index: sqlite3.Connection, paths: Sequence[str] | Table, out: Location, settings: Settings
    ) -> None:
        self.index, self.paths, self.out, self.settings = index, paths, out, settings
        paths = [paths.path] if isinstance(paths, Table) else paths
        self.folder = Location(f"{out}.progress")
        self.manifest = JournalManifest(settings=settings, paths=[Location(path).uri for path in paths])
        # In each part's name, so that no kill or rival job can pass off a result as made with other settings.
        # Nor is one kept that lacks some of the output's columns.
        self.prefix = digest(json.dumps(settings.model_dump(), sort_keys=True), *COLUMNS.names)[:16]

    def check(self, overwrite: bool) -> None:
        if self.out.is_folder():
            raise InputError(f"--out names a file, and {self.out} is a folder")
        if isinstance(self.paths, Table) and self.out.is_same_file(Location(self.paths.path)):
            raise InputError(f"--out would replace the table itself, {self.out}: choose another file")
        self.out.check_writable()
        earlier = JournalManifest.read(self.folder) if self.folder.children() else None
        self.manifest.replaceable = [found] if (found := _checksum(self.out)) else []
        if overwrite:
            return
        if found and not (earlier and found in earlier.replaceable):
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

    def list_images(self) -> None:
        self.index.executescript(_TABLE)
        self.index.executemany(
            "INSERT OR IGNORE INTO images (argument, name, location, stamp, problem, constraints) VALUES (?,?,?,?,?,?)",
            ((argument, *vars(file).values()) for argument, file in self._listed()),
        )

    def _listed(self) -> Iterator[tuple[int, ImageFile]]:
        """Yield each image with the place of its argument, or of its row, which orders the output."""
        if isinstance(self.paths, Table):
            yield from enumerate(self.paths.files)
            return
        for argument, path in enumerate(self.paths):
            if not path.lower().endswith(SUFFIXES) and not Location(path).exists():
                raise InputError(f"{Location(path)} does not exist")
            yield from ((argument, file) for file in image_files(path))

    def resume(self) -> None:
        self.manifest.write(self.folder)
        for part in self._parts():
            if not part.name.startswith(self.prefix):
                part.delete()
                continue
            try:
                with part.open() as file, part.naming_outages():
                    for batch in pq.ParquetFile(file).iter_batches(group_rows(self.settings.evidence)):
                        update = "UPDATE images SET result = :result WHERE location = :location AND stamp = :stamp"
                        self.index.executemany(update, batch.to_pylist())
            except (pa.ArrowInvalid, OSError):
                log.warning("%s is damaged, so its images are captioned again", part)

    def count(self) -> tuple[int, int, int]:
        """Count all the images, those that have an outcome, and those whose outcome is an error."""
        return self.index.execute("SELECT count(*), count(result), sum(failed) FROM images").fetchone()

    def pending(self, most: int) -> Iterator[list[ImageFile]]:
        query = (
            "SELECT name, location, stamp, problem, constraints FROM images WHERE result IS NULL AND location > ? "
            "ORDER BY location LIMIT ?"
        )
        last = ""
        while files := [ImageFile(*row) for row in self.index.execute(query, (last, most))]:
            last = files[-1].location
            yield files

    def record(self, outcomes: Sequence[tuple[ImageFile, Row]]) -> None:
        """Store outcomes, each with `caption` or `error`. The captions are on disk when this returns."""
        rows = [(json.dumps(one, ensure_ascii=False), "error" in one, file) for file, one in outcomes]
        if good := [(file.location, file.stamp, result) for result, failed, file in rows if not failed]:
            self._write_part(good)
        update = "UPDATE images SET result = ?, failed = ? WHERE location = ?"
        self.index.executemany(update, [(result, failed, file.location) for result, failed, file in rows])

    def leave_out(self, is_done: Callable[[str], bool]) -> None:
        """Count as done, for this run, each pending image for whose location `is_done` holds."""
        for files in self.pending(4096):
            done = [(file.location,) for file in files if not file.problem and is_done(file.location)]
            self.index.executemany("UPDATE images SET result = '{}' WHERE location = ?", done)

    def refuse_sharing(self, target: Callable[[str], str]) -> None:
        """Fail the images whose captions would go to the same `target` as another's."""
        self.index.create_function("target", 1, target, deterministic=True)
        self.index.execute(
            "UPDATE images SET problem = 'cannot caption ' || location || ': another image has the same name, and "
            "both would write ' || target(location) || '; rename one' WHERE problem IS NULL AND target(location) IN "
            "(SELECT target(location) FROM images GROUP BY 1 HAVING count(*) > 1)"
        )

    def results(self) -> Iterator[Result]:
        origin = self.settings.model_dump(include={"model", "bank_version"})
        if not isinstance(self.paths, Table):
            done = self.index.execute("SELECT name, location, result FROM images ORDER BY argument, name")
            for name, location, result in done:
                yield Result({"image": name, **json.loads(result), **origin}, location, "", {})
            return
        for cells, file, id in self.paths.rows:
            if file is None:
                yield Result({}, "", "", cells)
                continue
            [result] = self.index.execute("SELECT result FROM images WHERE location = ?", (file.location,)).fetchone()
            yield Result({"image": file.name, **json.loads(result), **origin}, file.location, id, cells)

    def finish(self, write: Writer) -> None:
        """Publish the output, and merge the journal's parts into one, without the images that no longer exist."""
        with tempfile.TemporaryFile() as draft:
            write(self.results(), draft)
            if (found := _checksum(self.out)) and found not in self.manifest.replaceable:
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
        if self.index.execute("SELECT 1 FROM images WHERE NOT failed").fetchone():
            self._write_part(self.index.execute("SELECT location, stamp, result FROM images WHERE NOT failed"))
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
