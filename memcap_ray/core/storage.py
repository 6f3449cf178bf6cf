"""Files and folders, local or in object storage, published atomically."""

import hashlib
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from memcap_ray.core import drafts, s3
from memcap_ray.core.errors import InputError, StorageError
from memcap_ray.core.s3_file_system import S3Handler

_ONE_REQUEST_BYTES = 1 << 23
_GOOGLE_OUTAGE = re.compile(r"google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL|RESOURCE_EXHAUSTED)")
"""Matches pyarrow's message when the fault is the server's. It raises the same class for every I/O error."""
_UNSUPPORTED_STORES = {
    **dict.fromkeys(("az", "azure", "abfs", "abfss", "adl", "wasb", "wasbs"), "Azure storage"),
    **dict.fromkeys(("hdfs", "viewfs", "webhdfs"), "HDFS"),
}


class Location:
    """An absolute local path, or a URI in object storage: `s3://bucket/key` or `gs://bucket/key`."""

    def __init__(self, where: "Where") -> None:
        text = str(where).removeprefix("file://")
        self.is_local, self.is_s3 = "://" not in text, text.startswith("s3://")
        self.uri = os.path.abspath(os.path.expanduser(text)) if self.is_local else text.rstrip("/")  # noqa: PTH100, PTH111

    def __str__(self) -> str:
        return self.uri

    def __repr__(self) -> str:
        return f"Location({self.uri!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and other.uri == self.uri

    def __hash__(self) -> int:
        return hash(self.uri)

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri}/{name}")

    @property
    def name(self) -> str:
        return Path(self.uri).name

    @property
    def parent(self) -> "Location":
        return Location(self.uri.rpartition("/")[0] or "/")

    @property
    def path(self) -> Path:
        """The local path, for work that needs a POSIX file system."""
        if not self.is_local:
            raise InputError(
                f"{self} is in object storage, but this needs a local or network file system: copy it to one"
            )
        return Path(self.uri)

    @property
    def real(self) -> "Location":
        """The same place, with every symbolic link followed."""
        return Location(os.path.realpath(self.uri) if self.is_local else self.object_uri)

    def is_same_file(self, other: "Location") -> bool:
        """Return whether both lead to one file: through a link, another mount or another letter case too."""
        if self.is_local and other.is_local and self.exists() and other.exists():
            return self.path.samefile(other.path)
        return self.real == other.real

    def resolve(self) -> tuple[pafs.FileSystem, str]:
        """Return the pyarrow file system and the path within it."""
        if self.is_local:
            return pafs.LocalFileSystem(), self.uri
        self.check_supported()
        scheme, _, path = self.object_uri.partition("://")
        return _file_system(scheme, path.partition("/")[0]), path

    def check_supported(self) -> None:
        """Refuse, by its name, a well-known kind of storage that memcap has no client for."""
        scheme = self.uri.partition("://")[0]
        if store := _UNSUPPORTED_STORES.get(scheme):
            raise InputError(
                f"cannot use {self}: memcap does not support {store}. Mount it as a file system, or copy the files "
                "to a disk, s3:// or gs://"
            )

    @property
    def object_uri(self) -> str:
        """The URI without `..` or `.`, which an object's key would take literally."""
        scheme, _, path = self.uri.partition("://")
        return f"{scheme}://{posixpath.normpath(path)}"

    @contextmanager
    def naming_outages(self) -> Iterator[None]:
        """Raise `StorageError` where pyarrow reports that Google's storage is not answering, as S3's client does."""
        try:
            yield
        except OSError as error:
            if not _GOOGLE_OUTAGE.search(str(error)):
                raise
            raise StorageError(
                f"Google Cloud Storage is not answering for {self}: try again when it is back ({error})"
            ) from None

    def _info(self) -> pafs.FileInfo:
        fs, path = self.resolve()
        with self.naming_outages():
            return fs.get_file_info(path)

    def exists(self) -> bool:
        return bool(self._info().type != pafs.FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self._info().type == pafs.FileType.Directory)

    def is_versioned(self) -> bool:
        """Return whether the storage keeps this file's old contents, even once it is deleted."""
        head = s3.head(self.object_uri) if self.is_s3 else None
        return head is not None and head.is_versioned

    def size(self) -> int:
        return int(self._info().size)

    def children(self) -> list["Location"]:
        """List the folder, sorted by name and without hidden files. A missing folder is empty."""
        return [self / name for name in self.names()]

    def names(self) -> list[str]:
        return [name for name, _ in self._list(recursive=False)]

    def walk(self) -> list[str]:
        """List the relative paths of the files at any depth, without hidden files and folders."""
        return [path for path, info in self._list(recursive=True) if info.is_file]

    def bytes_inside(self) -> int:
        """Return the size of the folder's own files, from one listing."""
        return sum(info.size or 0 for _, info in self._list(recursive=False))

    def _list(self, recursive: bool) -> list[tuple[str, pafs.FileInfo]]:
        fs, path = self.resolve()
        try:
            with self.naming_outages():
                infos = fs.get_file_info(pafs.FileSelector(path, allow_not_found=True, recursive=recursive))
            entries = {info.path[len(path) :].lstrip("/"): info for info in infos}
        except UnicodeDecodeError as error:
            raise InputError(f"{self} holds a file whose name is not UTF-8, {error.object!r}: rename it") from None
        return [(name, entries[name]) for name in sorted(entries) if "/." not in f"/{name}"]

    def delete(self) -> None:
        """Delete the file, or the folder with all that it holds, if it exists."""
        if not self.is_folder():
            self.unlink()
            return
        fs, path = self.resolve()
        with self.naming_outages(), suppress(FileNotFoundError):
            fs.delete_dir(path)

    def unlink(self) -> None:
        """Delete the file, if it exists."""
        if self.is_s3:
            s3.delete(self.object_uri)
        elif self.is_local:
            if os.path.lexists(self.uri):
                self.path.unlink(missing_ok=True)
        elif self.exists():
            fs, path = self.resolve()
            fs.delete_file(path)

    def open(self) -> pa.NativeFile:
        """Open for random-access reading."""
        fs, path = self.resolve()
        with self._reading():
            return fs.open_input_file(path)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with self.naming_outages():
                yield
        except FileNotFoundError:
            raise InputError(f"{self} does not exist") from None
        except OSError as error:
            raise InputError(f"cannot read {self}: {error}") from None

    def read_bytes(self, limit: int | None = None) -> bytes:
        """Read the whole file. One of more than `limit` bytes is refused before any of it is read."""
        with self._reading():
            if not self.is_s3:
                with self.open() as file:
                    if limit is not None and file.size() > limit:
                        raise InputError(f"cannot read {self}: it has more than {limit:,} bytes")
                    return bytes(file.read())
            if stored := s3.get(self.object_uri, limit=limit):
                return stored.data
            raise FileNotFoundError

    def copy_to(self, target: "Location") -> None:
        """Publish a copy, which is streamed and so may be of any size."""
        with target.publish() as copy, self.naming_outages():
            if not self.is_s3:
                with self.open() as source:
                    shutil.copyfileobj(source, copy, 1 << 22)
            elif not s3.download(self.object_uri, copy):
                raise InputError(f"{self} does not exist")

    def read_table(self, columns: list[str] | None = None) -> pa.Table:
        with self.open() as file:
            try:
                with self.naming_outages():
                    return pq.ParquetFile(file, page_checksum_verification=True).read(columns=columns)
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"{self} is damaged, or is not a Parquet file: {error}") from None

    def publish(self, mode: int = 0o666) -> AbstractContextManager[pa.NativeFile]:
        """Write a file atomically: readers see all of it or none, and it is stored once the block ends.

        A local file that is there already keeps its owner, its mode and its access list, and a symbolic link is
        followed. Another hard link to it keeps the old contents, as a backup made of such links must. A new file gets
        `mode`, less the umask.
        """
        if self.is_s3:
            return self._uploading()
        return self._renaming(mode) if self.is_local else self._moving()

    @contextmanager
    def _uploading(self) -> Iterator[pa.NativeFile]:
        """Draft the file on this machine. S3 has no rename, and the copy that stands in for one stops at 5 GB."""
        with tempfile.NamedTemporaryFile(prefix="memcap-") as draft:
            with pa.OSFile(draft.name, "wb") as file:
                yield file
            s3.upload(self.object_uri, Path(draft.name))

    @contextmanager
    def _renaming(self, mode: int) -> Iterator[pa.NativeFile]:
        target = self.real
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with drafts.draft_of(target.path, mode) as draft:
                with pa.OSFile(str(draft), "wb") as file:
                    yield file
                drafts.copy_protection(target.path, draft)
                Location(draft)._sync()
                draft.replace(target.path)
            target.parent._sync()
        except OSError as error:
            if error.errno and not error.filename:  # as for a full disk
                raise OSError(error.errno, os.strerror(error.errno), self.uri) from error
            raise

    @contextmanager
    def _moving(self) -> Iterator[pa.NativeFile]:
        draft = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.draft"
        fs, draft_path = draft.resolve()
        try:
            with fs.open_output_stream(draft_path, compression=None) as file:
                yield file
            fs.move(draft_path, self.resolve()[1])
        except BaseException:
            draft.delete()
            raise

    def _sync(self) -> None:
        descriptor = os.open(self.uri, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def clear_drafts(self, deep: bool = False) -> None:
        """Delete the drafts that killed writers left in this folder. Writing a file clears only that file's own."""
        if self.is_local:
            drafts.clear_drafts(self.path, deep)

    def check_writable(self) -> None:
        """Refuse a file that is protected against this user's writing, which a rename would get around."""
        if self.is_local and self.path.exists() and not os.access(self.uri, os.W_OK):
            raise InputError(f"{self} is read-only")

    def write_bytes(self, data: bytes) -> None:
        if self.is_s3 and len(data) < _ONE_REQUEST_BYTES:
            s3.put(self.object_uri, data)
            return
        with self.publish() as file:
            file.write(data)

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def write_table(self, table: pa.Table, **options: object) -> None:
        with self.publish() as file:
            pq.write_table(table, file, **options)


Where = str | os.PathLike | Location


@lru_cache
def _file_system(scheme: str, bucket: str) -> pafs.FileSystem:
    if scheme == "s3":
        return pafs.PyFileSystem(S3Handler())
    if scheme not in ("gs", "gcs"):
        raise InputError(f"cannot open {scheme}://{bucket}: give a path, or a URI that starts with s3:// or gs://")
    try:
        return pafs.FileSystem.from_uri(f"{scheme}://{bucket}")[0]
    except (pa.ArrowInvalid, OSError) as error:
        raise InputError(f"cannot open {scheme}://{bucket}: {error}") from None


def digest(*parts: bytes | memoryview | str) -> str:
    """The hash behind every content hash and fingerprint: the first 128 bits of SHA-256, in hex."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part.encode() if isinstance(part, str) else part)
    return state.hexdigest()[:32]


def durable(where: Where) -> Location:
    """Redirect a path inside Ray's copy of `ray job submit --working-dir` to ~/memcap, as Ray deletes that copy."""
    location = Location(where)
    _, in_copy, rest = location.uri.partition("/runtime_resources/working_dir_files/")
    return Location(f"~/memcap/{rest.partition('/')[2]}") if in_copy else location
