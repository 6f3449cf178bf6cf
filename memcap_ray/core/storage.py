"""Files and folders, local or in object storage, published atomically."""

import hashlib
import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from memcap_ray.core.errors import InputError


class Location:
    """An absolute local path, or a URI that pyarrow's file systems understand, such as `s3://bucket/key`."""

    def __init__(self, where: "Where") -> None:
        text = str(where).removeprefix("file://")
        self.is_local = "://" not in text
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

    def resolve(self) -> tuple[pafs.FileSystem, str]:
        """Return the pyarrow file system and the path within it."""
        if self.is_local:
            return pafs.LocalFileSystem(), self.uri
        scheme, _, path = self.uri.partition("://")
        return _file_system(f"{scheme}://{path.partition('/')[0]}"), posixpath.normpath(path)

    def _info(self) -> pafs.FileInfo:
        fs, path = self.resolve()
        return fs.get_file_info(path)

    def exists(self) -> bool:
        return bool(self._info().type != pafs.FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self._info().type == pafs.FileType.Directory)

    def size(self) -> int:
        return int(self._info().size)

    def children(self) -> list["Location"]:
        """List the folder, sorted by name and without hidden files. A missing folder is empty."""
        return [self / name for name in self.names()]

    def names(self) -> list[str]:
        return [name for name, _ in self._list(recursive=False)]

    def walk(self) -> list[str]:
        """List the relative paths of the files at any depth, without hidden files and folders."""
        return [path for path, is_file in self._list(recursive=True) if is_file]

    def _list(self, recursive: bool) -> list[tuple[str, bool]]:
        fs, path = self.resolve()
        try:
            found = fs.get_file_info(pafs.FileSelector(path, allow_not_found=True, recursive=recursive))
            entries = sorted((one.path[len(path) :].lstrip("/"), one.is_file) for one in found)
        except UnicodeDecodeError as error:
            raise InputError(f"{self} holds a file whose name is not UTF-8, {error.object!r}: rename it") from None
        return [(name, is_file) for name, is_file in entries if "/." not in f"/{name}"]

    def delete(self) -> None:
        fs, path = self.resolve()
        if self.is_folder():
            fs.delete_dir(path)
        elif self.exists():
            fs.delete_file(path)

    def open(self) -> pa.NativeFile:
        """Open for random-access reading."""
        fs, path = self.resolve()
        try:
            return fs.open_input_file(path)
        except FileNotFoundError:
            raise InputError(f"{self} does not exist") from None
        except OSError as error:
            raise InputError(f"cannot read {self}: {error}") from None

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def read_table(self, columns: list[str] | None = None) -> pa.Table:
        with self.open() as file:
            try:
                return pq.ParquetFile(file, page_checksum_verification=True).read(columns=columns)
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"{self} is damaged, or is not a Parquet file: {error}") from None

    @contextmanager
    def publish(self) -> Iterator[pa.NativeFile]:
        """Write a file atomically: readers see all of it or none, and it is on disk once the block ends."""
        draft = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.draft"
        fs, draft_path = draft.resolve()
        try:
            if self.is_local:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with fs.open_output_stream(draft_path, compression=None) as file:
                yield file
            draft._sync()
            fs.move(draft_path, self.resolve()[1])
            self.parent._sync()
        except BaseException as error:
            draft.delete()
            if isinstance(error, OSError) and error.errno and not error.filename:  # as for a full disk
                raise OSError(error.errno, os.strerror(error.errno), self.uri) from error
            raise

    def _sync(self) -> None:
        if self.is_local:
            descriptor = os.open(self.uri, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def write_bytes(self, data: bytes) -> None:
        with self.publish() as file:
            file.write(data)

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def write_table(self, table: pa.Table, **options: object) -> None:
        with self.publish() as file:
            pq.write_table(table, file, **options)


Where = str | os.PathLike | Location


@lru_cache
def _file_system(root: str) -> pafs.FileSystem:
    try:
        return pafs.FileSystem.from_uri(root)[0]
    except (pa.ArrowInvalid, OSError) as error:
        raise InputError(f"cannot open {root}: {error}") from None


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
