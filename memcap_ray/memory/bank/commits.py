"""The bank's commit protocol: take the writer's lock, write the new files, then `manifest.json`, then its copy.

Every file's name, but for an upload's, starts with the version that wrote it. Clean-up deletes a file only when the
verified manifests prove that no kept version needs it, and does nothing to a bank that may be damaged.
"""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.manifest import MANIFEST, now
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, digest
from memcap_ray.memory.bank.manifest import (
    BankManifest,
    Damaged,
    SegmentRecord,
    copied_versions,
    file_version,
    read_head,
    read_kept,
    version_file,
)
from memcap_ray.memory.bank.segments import IMAGES, PIXELS, Segment

NUMBERED_FOLDERS = ("segments", "transforms", "ledgers", "versions")
LOST_AND_FOUND = "lost+found"
"""Where a repair keeps whatever it takes out of the bank, until the next compaction."""
STAGING = "staging"
LOCK_TIMEOUT_SECONDS = 3600

_QUIET_SECONDS = 2
_lock_timeout: ContextVar[float] = ContextVar("lock_timeout", default=LOCK_TIMEOUT_SECONDS)


class BankBusy(MemcapError):
    """Another writer held the lock for longer than the timeout."""


def writer_lock(location: Location) -> FileLock:
    return FileLock(location.path / ".lock")


@contextmanager
def lock_timeout(seconds: float) -> Iterator[None]:
    """Inside the block, this thread's edits wait only so long for another writer, and then raise `BankBusy`."""
    before = _lock_timeout.set(seconds)
    try:
        yield
    finally:
        _lock_timeout.reset(before)


def check_vacant(location: Location) -> None:
    """Refuse to build a bank in a folder that holds anything but an interrupted build's leftovers."""
    if (location.path / MANIFEST).exists() or copied_versions(location):
        read_head(location)
        raise InputError(f"there is already a bank at {location}: use `memory add` or `memory rebuild`, or delete it")
    if not location.exists():
        return
    ours = location.is_folder() and set(location.names()) <= {*NUMBERED_FOLDERS, STAGING, PIXELS}
    if not ours or set(numbered_files(location).values()) - {1} or location.names() == [PIXELS]:
        raise InputError(f"cannot build a bank at {location}: it exists, and is not an empty folder")


@contextmanager
def locked(location: Location) -> Iterator[None]:
    """Hold the writer's lock."""
    lock, seconds = writer_lock(location), _lock_timeout.get()
    try:
        location.path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=min(seconds, _QUIET_SECONDS), poll_interval=0.01)
        except Timeout:
            if seconds <= _QUIET_SECONDS:
                raise
            log.info("Waiting for another writer to finish with %s", location)
            lock.acquire(timeout=seconds - _QUIET_SECONDS)
        try:
            yield
        finally:
            lock.release()
    except Timeout:
        raise BankBusy(f"another writer has held the bank at {location} for {seconds:g} s") from None
    except OSError as error:
        where, cause = error.filename or location, error.strerror or error
        raise MemcapError(f"cannot write to the bank, at {where}: {cause}. Its last version is intact") from error


@contextmanager
def writing(location: Location, new: bool = False, repairing: bool = False) -> Iterator[None]:
    """Hold the writer's lock for an edit. Leftover files are deleted before the edit, and after it however it ends."""
    check = check_vacant if new else read_head
    location.path  # noqa: B018  # object storage is refused
    check(location)
    with locked(location):
        check(location)
        with suppress(Damaged) if repairing else nullcontext():
            _clean_up(location)
        try:
            yield
        finally:
            try:
                _clean_up(location)
            except (Damaged, OSError) as error:  # the edit stands or falls without it, and the next tries again
                log.warning("Warning: the bank's old files were not cleared: %s", error)


def publish(location: Location, manifest: BankManifest, action: str) -> None:
    """Make `manifest`, which bears the next number, the newest version. Call this inside `writing`."""
    manifest, copy = manifest.model_copy(update={"action": action, "time": now()}), version_file(manifest.version)
    # The copy takes its room on the disk before the commit, and its name after.
    manifest.write(location, unnamed := f"versions/.{manifest.version}.draft")
    (location / MANIFEST).write_bytes((location / unnamed).read_bytes())
    (location.path / unnamed).replace(location.path / copy)


def write_transform(location: Location, version: int, data: bytes) -> str:
    name = f"transforms/{version:06d}-{digest(data)}.safetensors"
    (location / name).write_bytes(data)
    return name


@contextmanager
def staging(location: Location) -> Iterator[Location]:
    """Yield a scratch folder for a job's workers, without blocking other writers. Its own lock keeps clean-up away."""
    with writing(location, new=not (location / MANIFEST).exists()):
        (location.path / STAGING).mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=location.path / STAGING))
        shutil.copymode(location.path, folder)
        lock = FileLock(folder / ".lock")
        lock.acquire()
    try:
        yield Location(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def numbered_files(location: Location) -> dict[str, int]:
    """Each file's path within the bank, and the version that wrote it."""
    names = ((folder, name) for folder in NUMBERED_FOLDERS for name in (location / folder).names())
    return {f"{folder}/{name}": version for folder, name in names if (version := file_version(name))}


def segment_records(versions: Sequence[BankManifest]) -> dict[str, SegmentRecord]:
    """The segments that any of the versions uses, by name, the newest version's first."""
    return {record.name: record for manifest in reversed(versions) for record in manifest.segments}


def unused_files(files: dict[str, int], versions: Sequence[BankManifest]) -> list[str]:
    """Those of `numbered_files` that none of the versions uses. The last version is the newest."""
    named = {name for one in versions for name in (one.transform, version_file(one.version))} | {versions[-1].ledger}
    segments = {f"segments/{name}" for name in segment_records(versions)}
    return [file for file in files if file not in named and file.partition(".")[0] not in segments]


def _clean_up(location: Location) -> None:
    """Finish the last commit if its writer died, and delete the files that no kept version needs."""
    root, files = location.path, numbered_files(location)
    head = read_head(location) if (root / MANIFEST).exists() else None
    newest = head.version if head else 0
    if later := [file for file, version in files.items() if version > newest + 1]:
        raise Damaged(f"{root / MANIFEST} is at version {newest}, yet a later version wrote {root / later[0]}")
    unpublished = [file for file, version in files.items() if version > newest]
    if head is None:
        shutil.rmtree(root / PIXELS, ignore_errors=True)
    elif version_file(newest) not in files:
        (location / version_file(newest)).write_bytes((root / MANIFEST).read_bytes())
    doomed = _unneeded(location, head, files) if head else unpublished

    drafts = [draft for folder in (".", *NUMBERED_FOLDERS) for draft in (root / folder).glob(".*.draft")]
    if unpublished:  # this folder can be long
        drafts += (root / PIXELS).glob(".*.draft")
    for file in [*drafts, *(root / file for file in doomed)]:
        file.unlink(missing_ok=True)
    for folder in (root / STAGING).glob("*"):
        with suppress(Timeout, FileNotFoundError), FileLock(folder / ".lock", timeout=0, is_singleton=False):
            shutil.rmtree(folder, ignore_errors=True)


def _unneeded(location: Location, head: BankManifest, files: dict[str, int]) -> list[str]:
    """List what to delete, in order. The dropped versions' copies go last: one that is left resumes the job."""
    kept = set(head.kept)
    dropped = any(file.startswith("versions/") and version not in kept for file, version in files.items())
    if dropped:
        versions = read_kept(location, head)
        # Formats 1 and 2 have no checksum to show that a segment's name was damaged, only the missing file.
        for name in segment_records([one for one in versions if one.checksum is None]):
            if f"segments/{name}.{IMAGES}" not in files:
                raise Damaged(f"{location}/segments/{name}.{IMAGES} is missing")
        doomed = unused_files(files, versions)
    else:
        ledgers = [file for file in files if file.startswith("ledgers/")]
        doomed = [file for file, version in files.items() if version > head.version and file not in ledgers]
        if head.ledger is None or head.ledger in files:
            doomed += [file for file in ledgers if file != head.ledger]
    erasing = dropped and head.action == "compact"
    uploads = unused_uploads(location, head, doomed, erasing) if doomed else ()
    if erasing:
        (location / LOST_AND_FOUND).delete()
    return [*(f"{PIXELS}/{upload}" for upload in uploads), *doomed]


def unused_uploads(location: Location, head: BankManifest, doomed: Sequence[str], every: bool) -> set[str]:
    """Return the uploads that no kept segment names, among those of the `doomed` segments or, with `every`, all."""
    unused = set((location / PIXELS).names() if every else ())
    for name in (Path(file).name.partition(".")[0] for file in doomed if file.endswith(IMAGES)):
        with suppress(Damaged):  # its uploads wait for a compaction
            unused |= Segment(location / "segments", name).uploads()
    for record in segment_records(read_kept(location, head)).values() if unused else ():
        if unused and record.uploads:
            unused -= Segment(location / "segments", record.name, record.checksums).uploads()
    return unused
