"""A lock that a killed holder gives up: the system's on a disk, and a lease in S3."""

import random
import threading
import time
import uuid
from contextlib import suppress
from typing import Self

from filelock import FileLock, Timeout

from memcap_ray.core import s3
from memcap_ray.core.errors import InputError, StorageError
from memcap_ray.core.storage import Location

LEASE_SECONDS = 15.0
"""A lease that has not been renewed for this long may be taken over."""

_FREE = b"free"
_conditional: set[str] = set()
"""The leases at which this process has seen the server honour conditional writes."""


def lock_at(file: Location) -> "FileLock | Lease":
    """Return a lock that is not yet held. Its `acquire` raises `filelock.Timeout`."""
    return Lease(file.uri) if file.is_s3 else FileLock(file.path)


class Lease:
    """An object that names its holder, and that only a conditional write replaces. A thread renews it.

    A holder that stalls loses it without knowing. So it only spares writers from wasting work: what they write has to
    be safe without it.
    """

    def __init__(self, uri: str) -> None:
        self.uri = uri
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
            found = s3.get(self.uri)
            vacant = found is None or found.data == _FREE or found.age > LEASE_SECONDS
            if vacant and self._write(found.etag if found else None):
                break
            if time.monotonic() >= deadline:
                raise Timeout(self.uri)
            time.sleep(random.uniform(0.05, 0.05 + poll_interval))
        self._check_server()
        self._released.clear()
        self._renewal = threading.Thread(target=self._renew, name="memcap-lease", daemon=True)
        self._renewal.start()
        return self

    def release(self) -> None:
        self._released.set()
        self._renewal.join()
        if self._etag:
            with suppress(StorageError):  # it lapses
                s3.put_if(self.uri, _FREE, self._etag)
        self._etag = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def _write(self, etag: str | None) -> bool:
        sent = time.monotonic()
        self._etag, self._renewed = s3.swap(self.uri, uuid.uuid4().hex.encode(), etag), sent
        return self._etag is not None

    def _renew(self) -> None:
        while self._etag and not self._released.wait(LEASE_SECONDS / 5):
            with suppress(StorageError):
                self._write(self._etag)

    def _check_server(self) -> None:
        """Refuse a server that ignores the conditions of a write, as some do without a word."""
        if self.uri not in _conditional and any(s3.put_if(self.uri, _FREE, etag) for etag in (None, f'"{"0" * 32}"')):
            raise InputError(
                f"the server of {self.uri} ignores conditional writes (If-Match and If-None-Match), so two writers "
                "could lose each other's edits: upgrade it, or edit on a file system and copy the result there"
            )
        _conditional.add(self.uri)
