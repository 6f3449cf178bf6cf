"""The bank's commit protocol: take the writer's lock, write the new files, then `manifest.json`, then its copy.

Every file's name, but for an upload's, starts with the version that wrote it, and is never used twice. Clean-up deletes
a file only when the verified manifests prove that no kept version needs it, and does nothing to a bank that may be
damaged.

In S3 the lock is a lease, which a stalled writer may lose. So there the manifest is replaced only if it is still the
one that the edit began with. Whoever deletes unpublished files first changes it, so that their writer cannot commit.
"""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from memcap_ray.core import s3
from memcap_ray.core.errors import InputError, MemcapError, StorageError
from memcap_ray.core.locks import Lease, lock_at
from memcap_ray.core.manifest import MANIFEST, now
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, digest
from memcap_ray.memory.bank.manifest import (
    BankManifest,
    Damaged,
    EditKind,
    Provenance,
    SegmentRecord,
    VersionGone,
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
_base_etag: ContextVar[str | None] = ContextVar("base_etag")
"""In S3, the ETag of the manifest that this thread's edit began with."""


class BankBusy(MemcapError):
    """Another writer held the lock for longer than the timeout, or took it over. The edit was not stored."""


def writer_lock(location: Location) -> FileLock | Lease:
    return lock_at(location / ".lock")


def can_write(location: Location) -> bool:
    """Whether an edit is worth trying. Only a write would tell whether S3 allows it."""
    return location.is_s3 or (location.is_local and os.access(location.path, os.W_OK))


def check_editable(location: Location) -> None:
    location.check_supported()
    if not (location.is_local or location.is_s3):
        raise InputError(
            f"a bank at {location} can be read but not written: of object stores, only s3:// has the conditional "
            "write that an edit needs. Use a folder or an S3 bucket, and copy the bank there afterwards"
        )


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
    check_editable(location)
    if (location / MANIFEST).exists() or copied_versions(location):
        read_head(location)
        raise InputError(f"there is already a bank at {location}: use `memory add` or `memory rebuild`, or delete it")
    if not location.exists():
        return
    if not _holds_only_an_interrupted_build(location):
        raise InputError(f"cannot build a bank at {location}: it exists, and is not an empty folder")


def _holds_only_an_interrupted_build(location: Location) -> bool:
    if not location.is_folder() or not set(location.names()) <= {*NUMBERED_FOLDERS, STAGING, PIXELS}:
        return False
    has_later_versions = bool(set(numbered_files(location).values()) - {1})
    is_users_own = location.names() == [PIXELS]  # a build never leaves only that folder
    return not (has_later_versions or is_users_own)


@contextmanager
def locked(location: Location) -> Iterator[FileLock | Lease]:
    """Hold the writer's lock."""
    check_editable(location)
    lock, seconds = writer_lock(location), _lock_timeout.get()
    try:
        if location.is_local:
            location.path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=min(seconds, _QUIET_SECONDS), poll_interval=0.01)
        except Timeout:
            if seconds <= _QUIET_SECONDS:
                raise
            log.info("Waiting for another writer to finish with %s", location)
            lock.acquire(timeout=seconds - _QUIET_SECONDS)
        try:
            yield lock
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
    check_editable(location)
    check(location)
    with locked(location) as lock:
        check(location)
        with suppress(Damaged) if repairing else nullcontext():
            _clean_up(location, lock)
        before = _base_etag.set(None if new else _etag(location))
        try:
            yield
        except (Damaged, VersionGone):
            if _etag(location) != _base_etag.get():  # whoever took over has deleted files that this edit was using
                raise _overtaken(location) from None
            raise
        finally:
            _base_etag.reset(before)
            try:
                _clean_up(location, lock)
            except (Damaged, OSError) as error:  # the edit stands or falls without it, and the next tries again
                log.warning("Warning: the bank's old files were not cleared: %s", error)
            except (BankBusy, StorageError):
                pass


def _etag(location: Location) -> str | None:
    manifest = s3.get((location / MANIFEST).object_uri) if location.is_s3 else None
    return manifest.etag if manifest else None


def publish(location: Location, manifest: BankManifest, kind: EditKind, action: str | None = None) -> None:
    """Make `manifest` the newest version. It must have the next number. Call this inside `writing`."""
    homes = list(dict.fromkeys([*manifest.homes, location.uri]))
    edit = {"kind_of_edit": kind, "action": action or kind, "time": now(), "homes": homes}
    data = manifest.model_copy(update=edit).to_bytes()
    copy = location / version_file(manifest.version)
    if location.is_s3:
        _commit_conditionally(location, data, copy)
        return
    # The copy is written before the commit and renamed after it, so a full disk cannot leave a version with no copy.
    (unnamed := location / f"versions/.{manifest.version}.draft").write_bytes(data)
    (location / MANIFEST).write_bytes(data)
    unnamed.path.replace(copy.path)


def _commit_conditionally(location: Location, data: bytes, copy: Location) -> None:
    uri = (location / MANIFEST).object_uri
    try:
        if not s3.put_if(uri, data, _base_etag.get()):
            # If the first try was stored and its answer lost, the manifest is ours, or the next writer has copied it.
            objects = (s3.get(place) for place in (uri, copy.object_uri))
            if not any(stored and stored.data.strip() == data.strip() for stored in objects):
                raise _overtaken(location)
    except StorageError as error:
        raise StorageError(f"{error}. The edit may have been stored: `memcap memory log` shows whether") from None
    with suppress(StorageError):  # the next writer makes the copy
        copy.write_bytes(data)


def _overtaken(location: Location) -> BankBusy:
    return BankBusy(f"this edit stalled, and another writer took over the bank at {location}: it was not stored")


def file_name(version: int, data: bytes | str) -> str:
    """Name a transform or a ledger: its version, a random part that sets retries apart, and its checksum."""
    return f"{version:06d}-{uuid.uuid4().hex[:8]}-{digest(data)}"


def write_transform(location: Location, version: int, provenance: Provenance, data: bytes | None) -> Provenance:
    """Store the word index's key transform, if there is one. Return the provenance that names its file."""
    if not (provenance.word_index and data):
        return provenance
    name = f"transforms/{file_name(version, data)}.safetensors"
    (location / name).write_bytes(data)
    return provenance.model_copy(update={"word_index": provenance.word_index.model_copy(update={"transform": name})})


@contextmanager
def staging(location: Location) -> Iterator[Location]:
    """Yield a scratch folder for a job's workers, without blocking other writers. Its own lock keeps clean-up away."""
    folder = location / STAGING / uuid.uuid4().hex[:12]
    with writing(location, new=not (location / MANIFEST).exists()):
        if location.is_local:
            folder.path.mkdir(parents=True)
            folder.path.chmod(location.path.stat().st_mode)
        (lock := lock_at(folder / ".lock")).acquire(timeout=0)
    try:
        yield folder
    finally:
        lock.release()
        _delete_staging(folder)


def _delete_staging(folder: Location) -> None:
    """A job's staged files hold captions, so failing to delete them is reported. The next edit tries again."""
    try:
        folder.delete()
    except (OSError, StorageError) as error:
        log.warning("Warning: %s holds a job's captions, and could not be deleted: %s", folder, error)


def numbered_files(location: Location) -> dict[str, int]:
    """Each file's path within the bank, and the version that wrote it."""
    names = ((folder, name) for folder in NUMBERED_FOLDERS for name in (location / folder).names())
    return {f"{folder}/{name}": version for folder, name in names if (version := file_version(name))}


def segment_records(versions: Sequence[BankManifest]) -> dict[str, SegmentRecord]:
    """The segments that any of the versions uses, by name, the newest version's first."""
    return {record.name: record for manifest in reversed(versions) for record in manifest.segments}


def unused_files(files: dict[str, int], versions: Sequence[BankManifest]) -> list[str]:
    """Those of `numbered_files` that none of the versions uses. The last version is the newest."""
    named = {name for version in versions for name in (*version.transforms, version_file(version.version))} | {
        versions[-1].ledger
    }
    segments = {f"segments/{name}" for name in segment_records(versions)}
    return [file for file in files if file not in named and file.partition(".")[0] not in segments]


def _clean_up(location: Location, lock: FileLock | Lease) -> None:
    """Finish the last commit if its writer died, and delete the files that no kept version needs."""
    files, manifest = numbered_files(location), location / MANIFEST
    # This is read before the head. If `_fence` later finds it unchanged, then it is the same manifest as the head.
    fenced = s3.get(manifest.object_uri) if location.is_s3 else None
    head = read_head(location) if fenced or manifest.exists() else None
    newest = head.version if head else 0
    if later := [file for file, version in files.items() if version > newest + 1]:
        raise Damaged(f"{manifest} is at version {newest}, yet a later version wrote {location / later[0]}")
    unpublished = [file for file, version in files.items() if version > newest]
    if head and version_file(newest) not in files:
        data = manifest.read_bytes()
        if BankManifest.parse(data, manifest) == head:
            (location / version_file(newest)).write_bytes(data)

    if head:
        doomed = _unneeded(location, head, files)
    elif location.is_local:
        (location / PIXELS).delete()
        doomed = unpublished
    else:
        doomed = []  # with no manifest to fence, they wait until a version is dropped
    if location.is_local:
        # `pixels/` can be slow to list, so it is searched for drafts only after an edit that failed.
        folders = (".", *NUMBERED_FOLDERS, PIXELS) if unpublished else (".", *NUMBERED_FOLDERS)
        drafts = [f"{folder}/{draft.name}" for folder in folders for draft in (location.path / folder).glob(".*.draft")]
        doomed = drafts + doomed
    elif doomed and (unpublished or doomed[0].startswith(PIXELS)):  # a stalled writer may still count on these files
        _fence(location, fenced)
    for file in doomed:
        if not lock.is_locked:  # a later writer could be storing the same upload again
            raise _overtaken(location)
        (location / file).unlink()
    for folder in (location / STAGING).children():
        if not is_in_use(folder):
            _delete_staging(folder)


def is_in_use(staged: Location) -> bool:
    """Return whether the job that made this staging folder is still running."""
    try:
        (lock := lock_at(staged / ".lock")).acquire(timeout=0)
    except Timeout:
        return True
    except OSError:  # the folder is being deleted, or is another user's
        return False
    lock.release()
    return False


def _fence(location: Location, manifest: s3.StoredObject | None) -> None:
    """Change the manifest's ETag, and not its meaning, so that no edit which is under way can commit."""
    if not (manifest and s3.put_if((location / MANIFEST).object_uri, manifest.data + b"\n", manifest.etag)):
        raise _overtaken(location)


def _unneeded(location: Location, head: BankManifest, files: dict[str, int]) -> list[str]:
    """List the files to delete, in order.

    The copies of dropped versions come last. If the clean-up is interrupted, one that is left makes the next writer
    finish it.
    """
    kept = set(head.kept)
    dropped = any(file.startswith("versions/") and version not in kept for file, version in files.items())
    if dropped:
        versions = read_kept(location, head)
        # Formats 1 and 2 have no checksum to show that a segment's name was damaged, only the missing file.
        for name in segment_records([version for version in versions if version.checksum is None]):
            if f"segments/{name}.{IMAGES}" not in files:
                raise Damaged(f"{location}/segments/{name}.{IMAGES} is missing")
        doomed = unused_files(files, versions)
    else:
        ledgers = [file for file in files if file.startswith("ledgers/")]
        doomed = [file for file, version in files.items() if version > head.version and file not in ledgers]
        if head.ledger is None or head.ledger in files:
            doomed += [file for file in ledgers if file != head.ledger]
    erasing = dropped and head.kind_of_edit == "compact"
    uploads = unused_uploads(location, head, doomed, erasing) if doomed else ()
    if erasing:
        (location / LOST_AND_FOUND).delete()
    return [*(f"{PIXELS}/{upload}" for upload in uploads), *doomed]


def unused_uploads(location: Location, head: BankManifest, doomed: Sequence[str], every: bool) -> set[str]:
    """Return the uploads that no kept segment names.

    Only the uploads of the `doomed` segments are considered or, with `every`, all the files in `pixels/`.
    """
    unused = set((location / PIXELS).names() if every else ())
    for name in (Path(file).name.partition(".")[0] for file in doomed if file.endswith(IMAGES)):
        with suppress(Damaged):  # its uploads wait for a compaction
            unused |= Segment(location / "segments", name).uploads()
    for record in segment_records(read_kept(location, head)).values() if unused else ():
        if unused and record.uploads:
            unused -= Segment.of(location, record).uploads()
    return unused
