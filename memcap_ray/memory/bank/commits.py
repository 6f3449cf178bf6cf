"""How an edit becomes a version: one writer at a time, new files first, and `manifest.json` last.

Every file's name starts with the version that wrote it. So whatever bears a number above the manifest's is the
leftover of a writer that died.
"""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, digest
from memcap_ray.memory.bank.manifest import BankManifest, version_file

NUMBERED_FOLDERS = ("segments", "transforms", "ledgers", "versions")
STAGING = "staging"
PATIENCE_SECONDS = 3600

_QUIET_SECONDS = 2
_patience: ContextVar[float] = ContextVar("patience", default=PATIENCE_SECONDS)


class BankBusy(MemcapError):
    """Another writer kept the bank for longer than this one would wait."""


def writer_lock(location: Location) -> FileLock:
    return FileLock(location.path / ".lock")


@contextmanager
def impatient(seconds: float) -> Iterator[None]:
    """Inside the block, this thread's edits wait only so long for another writer, and then raise `BankBusy`."""
    before = _patience.set(seconds)
    try:
        yield
    finally:
        _patience.reset(before)


def check_vacant(location: Location) -> None:
    """A new bank needs a folder that holds nothing, or only what an interrupted build left."""
    if (location.path / MANIFEST).exists():
        BankManifest.read(location)
        raise InputError(f"there is already a bank at {location}: use `memory add` or `memory rebuild`, or delete it")
    ours = {*NUMBERED_FOLDERS, STAGING}
    if location.exists() and (not location.is_folder() or {child.name for child in location.children()} - ours):
        raise InputError(f"cannot build a bank at {location}: it exists, and is not an empty folder")


@contextmanager
def writing(location: Location, new: bool = False) -> Iterator[None]:
    """Be the bank's only writer. Leftovers are cleared before the edit, and after it however it ends."""
    check = check_vacant if new else BankManifest.read
    lock, patience = writer_lock(location), _patience.get()
    check(location)
    try:
        location.path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=min(patience, _QUIET_SECONDS), poll_interval=0.01)
        except Timeout:
            if patience <= _QUIET_SECONDS:
                raise
            log.info("Waiting for another writer to finish with %s", location)
            lock.acquire(timeout=patience - _QUIET_SECONDS)
        try:
            check(location)
            _sweep(location)
            try:
                yield
            finally:
                _sweep(location)
        finally:
            lock.release()
    except Timeout:
        raise BankBusy(f"another writer has held the bank at {location} for {patience:g} s") from None
    except OSError as error:
        raise MemcapError(f"cannot write to the bank at {location}: {error}. Its last version is intact") from error


def publish(location: Location, manifest: BankManifest, action: str) -> None:
    """Make `manifest`, which bears the next number, the newest version. Call this inside `writing`."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    manifest = manifest.model_copy(update={"action": action, "time": now})
    manifest.write(location, version_file(manifest.version))
    manifest.write(location)


def write_transform(location: Location, version: int, data: bytes) -> str:
    name = f"transforms/{version:06d}-{digest(data)}.safetensors"
    (location / name).write_bytes(data)
    return name


@contextmanager
def staging(location: Location) -> Iterator[Location]:
    """A folder where a job's workers leave entries without keeping other writers out. Its lock shows that it lives."""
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


def _sweep(location: Location) -> None:
    root = location.path
    head = BankManifest.read(location) if (root / MANIFEST).exists() else None
    files = [file for folder in NUMBERED_FOLDERS for file in (root / folder).glob("*")]
    numbers = {file: int(found[0]) for file in files if (found := re.match(r"\d{6,}(?=[-.])", file.name))}
    doomed = [file for file in [*root.glob(".*.draft"), *files] if file.name.endswith(".draft")]
    doomed += [file for file, number in numbers.items() if number > (head.version if head else 0)]
    if head:
        doomed += [file for file in (root / "ledgers").glob("*") if head.ledger != f"ledgers/{file.name}"]
    if head and any(file.parent.name == "versions" and number < head.oldest for file, number in numbers.items()):
        # The dropped versions' manifests go last: while one is left, the next writer knows to finish the job.
        base = BankManifest.read(location, version_file(head.oldest))
        kept = {Path(name).name.partition(".")[0] for name in (base.transform, head.ledger or "")}
        kept |= {segment.name for segment in base.segments}
        doomed += [
            file for file, number in numbers.items() if number < head.oldest and file.name.partition(".")[0] not in kept
        ]
    for file in doomed:
        file.unlink(missing_ok=True)
    for folder in (root / STAGING).glob("*"):
        with suppress(Timeout, FileNotFoundError), FileLock(folder / ".lock", timeout=0, is_singleton=False):
            shutil.rmtree(folder, ignore_errors=True)
