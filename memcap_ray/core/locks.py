"""Locks that a killed holder gives up: the system's on a disk, and a lease in S3."""

import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Self

from filelock import FileLock, Timeout

from memcap_ray.core import s3
from memcap_ray.core.errors import InputError, MemcapError, NoConditionalWrites, StorageError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location

LEASE_SECONDS = 15.0
"""A lease that has not been renewed for this long may be taken over."""

_FREE = b"free"
_conditional: set[str] = set()
"""The leases at which this process has seen the server honour conditional writes."""


class OutputBusy(InputError):
    """Another job holds the lock of an output."""


def lock_at(file: Location) -> "FileLock | Lease":
    """Return a lock that is not yet held. Its `acquire` raises `filelock.Timeout`."""
    return Lease(file.object_uri) if file.is_s3 else FileLock(file.path)


def job_lock(file: Location, output: Location) -> AbstractContextManager[None]:
    """Keep other jobs away from `output` inside the block, or raise `OutputBusy`. The lock's `file` goes afterwards.

    Where the storage cannot lock, the job goes on, with a warning.
    """
    if file.is_local:
        return _job_lock_on_disk(file, output)
    if file.is_s3:
        return _job_lock_in_s3(file, output)
    output.check_supported()
    _warn_unlocked(output)
    return nullcontext()


@contextmanager
def _job_lock_on_disk(file: Location, output: Location) -> Iterator[None]:
    new_folders = [folder for folder in file.path.parents if not folder.exists()]
    try:
        held = FileLock(file.path).acquire(timeout=0)
    except Timeout:
        raise _busy(output) from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # a job that wrote nothing leaves no empty folder
                file.path.unlink()
                for folder in new_folders:
                    folder.rmdir()


@contextmanager
def _job_lock_in_s3(file: Location, output: Location) -> Iterator[None]:
    lease = Lease(file.object_uri)
    try:
        lease.acquire_unless_renewed()
    except Timeout:
        raise _busy(output) from None
    except NoConditionalWrites:
        file.unlink()
        _warn_unlocked(output)
        yield
        return
    try:
        yield
    finally:
        lease.delete()
    if lease.was_lost:
        raise MemcapError(
            f"this job stalled and lost its lock on {output}, so another may have written there too: once no job is "
            "running, run the command again"
        )


def _busy(output: Location) -> OutputBusy:
    return OutputBusy(f"another job is writing to {output}: wait for it, or choose another output")


def _warn_unlocked(output: Location) -> None:
    log.warning("Warning: the storage of %s has no locks, so a second job there would not be refused", output)


class Lease:
    """An object that names its holder, and that only a conditional write replaces. A thread renews it.

    A holder that stalls loses it without knowing. So a bank's writes are made safe without it, and a job checks at its
    end that it still has it.
    """

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.was_lost = False
        """Whether a renewal found that the lease had been taken over or deleted."""
        self._holder = uuid.uuid4().hex
        self._etag: str | None = None
        self._renewed = -LEASE_SECONDS
        self._released = threading.Event()

    @property
    def is_locked(self) -> bool:
        """Whether it is held, with a third of its time to spare."""
        return self._etag is not None and time.monotonic() - self._renewed < LEASE_SECONDS * 2 / 3

    def acquire(self, timeout: float, poll_interval: float = 0.25) -> Self:
        deadline = time.monotonic() + timeout
        while True:
            stored = s3.get(self.uri)
            if _is_vacant(stored) and self._write(stored.etag if stored else None):
                break
            if time.monotonic() >= deadline:
                raise Timeout(self.uri)
            time.sleep(random.uniform(0.05, 0.05 + poll_interval))
        self._check_server()
        self._released.clear()
        self._renewal = threading.Thread(target=self._keep_renewed, name="memcap-lease", daemon=True)
        self._renewal.start()
        return self

    def acquire_unless_renewed(self) -> Self:
        """Wait for the lease of a killed holder to lapse. Raise `Timeout` as soon as a living one renews it."""
        first_seen = stored = s3.get(self.uri)
        if not _is_vacant(stored):
            log.info("Waiting up to %g s to see whether the job that holds %s is running", LEASE_SECONDS, self.uri)
        while stored and first_seen and stored.etag == first_seen.etag and not _is_vacant(stored):
            time.sleep(LEASE_SECONDS / 30)
            stored = s3.get(self.uri)
        return self.acquire(timeout=0)

    def release(self) -> None:
        self._stop_renewing()
        if self._etag:
            with suppress(StorageError):  # it lapses
                s3.put_if(self.uri, _FREE, self._etag)
        self._etag = None

    def delete(self) -> None:
        """Release the lease by deleting it. Few servers have a conditional delete, so it is first renewed."""
        self._stop_renewing()
        with suppress(StorageError, PermissionError):  # it lapses
            self._renew()
            if self.is_locked:
                s3.delete(self.uri)
        self._etag = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def _write(self, etag: str | None) -> bool:
        """Replace the object with this ETag by one that names this holder. Return whether the lease is now ours."""
        sent = time.monotonic()
        # An ETag may be a hash of the contents, so each write has new contents.
        data = f"{self._holder} {uuid.uuid4().hex}".encode()
        if new_etag := s3.put_if(self.uri, data, etag):
            self._etag, self._renewed = new_etag, sent
            return True
        # A write that was stored, but whose answer was lost, makes its own retry and the next renewal fail.
        stored = s3.get(self.uri)
        self._etag = stored.etag if stored and stored.data.startswith(self._holder.encode()) else None
        if stored and stored.data == data:
            self._renewed = sent
        return self._etag is not None

    def _renew(self) -> None:
        if self._etag and not self._write(self._etag):
            self.was_lost = True

    def _keep_renewed(self) -> None:
        while self._etag and not self._released.wait(LEASE_SECONDS / 5):
            with suppress(StorageError, PermissionError):  # the holder's own requests report these
                self._renew()

    def _stop_renewing(self) -> None:
        self._released.set()
        self._renewal.join()

    def _check_server(self) -> None:
        """Refuse a server that ignores the conditions of a write, as some do without a word."""
        if self.uri in _conditional:
            return
        # Both writes must fail: the object exists, and it does not have this ETag.
        if s3.put_if(self.uri, _FREE, None) or s3.put_if(self.uri, _FREE, f'"{"0" * 32}"'):
            raise NoConditionalWrites(
                f"the server of {self.uri} ignores conditional writes (If-Match and If-None-Match), so two writers "
                "could lose each other's edits: upgrade it, or edit on a file system and copy the result there"
            )
        _conditional.add(self.uri)


def _is_vacant(lease: s3.StoredObject | None) -> bool:
    return lease is None or lease.data == _FREE or lease.age > LEASE_SECONDS
