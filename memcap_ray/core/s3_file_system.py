"""S3 as a pyarrow file system, for the libraries that want one: Parquet's readers and Ray Train.

pyarrow's own S3 file system is a second client, which ignores a profile's endpoint. This one sends every request
through `s3.py`. It holds no settings, so a pickled copy uses those of the node that it arrives on.
"""

import errno
import io
import os
from typing import NoReturn

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystemHandler, FileType

from memcap_ray.core import s3

_READ_AHEAD_BYTES = 1 << 18


class S3Handler(FileSystemHandler):
    """A path is `bucket/key`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, S3Handler)

    def get_type_name(self) -> str:
        return "memcap-s3"

    def normalize_path(self, path: str) -> str:
        return path.rstrip("/")

    def _uri(self, path: str) -> str:
        return f"s3://{self.normalize_path(path)}"

    def get_file_info(self, paths: list[str]) -> list[FileInfo]:
        return [self._info(path) for path in paths]

    def _info(self, path: str) -> FileInfo:
        if head := s3.head(self._uri(path)):
            return FileInfo(path, FileType.File, size=head.size, mtime=head.modified)
        return FileInfo(path, FileType.Directory if s3.is_folder(self._uri(path)) else FileType.NotFound)

    def get_file_info_selector(self, selector: FileSelector) -> list[FileInfo]:
        root = self.normalize_path(selector.base_dir)
        entries = list(s3.list_folder(self._uri(root), selector.recursive))
        if not (entries or selector.allow_not_found or s3.is_folder(self._uri(root))):
            raise _not_found(self._uri(root))
        files = [
            FileInfo(f"{root}/{entry.name}", FileType.File, size=entry.size, mtime=entry.modified)
            for entry in entries
            if not entry.is_folder
        ]
        # A doubled slash in a key makes a folder with no name, which is left out.
        folders = {folder.strip("/") for entry in entries for folder in s3.folders_above(entry.name)} - {""}
        return files + [FileInfo(f"{root}/{folder}", FileType.Directory) for folder in sorted(folders)]

    def open_input_file(self, path: str) -> pa.NativeFile:
        if not (head := s3.head(self._uri(path))):
            raise _not_found(self._uri(path))
        return pa.PythonFile(_Reader(self._uri(path), head), "r")

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: object) -> pa.NativeFile:
        return pa.PythonFile(_Writer(self._uri(path)), "w")

    def create_dir(self, path: str, recursive: bool) -> None:
        """A folder exists as soon as an object is in it."""

    def delete_file(self, path: str) -> None:
        s3.delete(self._uri(path))

    def delete_dir(self, path: str) -> None:
        s3.delete_folder(self._uri(path))

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("memcap's S3 file system does not move, copy, append or empty a folder")

    # pyarrow requires these of a handler. Neither memcap nor Ray Train calls them.
    move = copy_file = open_append_stream = delete_dir_contents = delete_root_dir_contents = _refuse


class _Reader(io.RawIOBase):
    """Reads any part of one version of an object. It reads ahead, so that small reads do not each cost a request."""

    def __init__(self, uri: str, head: s3.Head) -> None:
        self._uri, self._head = uri, head
        self._position = 0
        self._block, self._block_start = b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._head.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._head.size if size < 0 else min(start + size, self._head.size)
        if stop <= start:
            return b""
        if start < self._block_start or stop > self._block_start + len(self._block):
            block_stop = min(max(stop, start + _READ_AHEAD_BYTES), self._head.size)
            self._block, self._block_start = self._fetch(range(start, block_stop)), start
        self._position = stop
        return self._block[start - self._block_start : stop - self._block_start]

    def _fetch(self, byte_range: range) -> bytes:
        stored = s3.get(self._uri, byte_range)
        if not stored or stored.etag != self._head.etag:
            raise OSError(f"{self._uri} was replaced or deleted while it was being read")
        return stored.data


class _Writer(io.BytesIO):
    """Stores a small object when it is closed."""

    def __init__(self, uri: str) -> None:
        super().__init__()
        self._uri = uri

    def close(self) -> None:
        if not self.closed:
            data = self.getvalue()
            super().close()
            s3.put(self._uri, data)


def _not_found(uri: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), uri)
