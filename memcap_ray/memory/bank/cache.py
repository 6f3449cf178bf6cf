"""This machine's copies of the segments that lie in object storage, which are mapped as a local bank's files are.

A segment's files never change and their names are never used twice, so a copy cannot be out of date.
"""

import tempfile
from collections.abc import Collection
from contextlib import suppress

import pyarrow as pa

from memcap_ray.core.cache import cache_root
from memcap_ray.core.storage import Location, digest
from memcap_ray.memory.bank.manifest import file_version


def _folder(segments: Location) -> Location:
    return Location(cache_root()) / "segments" / digest(segments.uri)


def mapped(file: Location, keep: bool = True) -> pa.Buffer:
    """Map a file, or else this machine's copy of it. Without `keep`, the copy lasts only as long as the mapping."""
    if file.is_local:
        with pa.memory_map(file.uri) as mapping:
            return mapping.read_buffer()
    copy = _folder(file.parent) / file.name
    with suppress(FileNotFoundError):
        return mapped(copy)
    # It is mapped before it takes its name, since another process may prune it at once.
    folder = copy.parent.path if keep else copy.parent.parent.path
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=f"{file.name}.", ignore_cleanup_errors=True) as scratch:
        file.copy_to(draft := Location(scratch) / "draft")
        data = mapped(draft)
        if keep:
            with suppress(FileNotFoundError):
                draft.path.replace(copy.path)
    return data


def evict(file: Location) -> None:
    if not file.is_local:
        (_folder(file.parent) / file.name).unlink()


def prune(segments: Location, used: Collection[str], newest: int) -> None:
    """Delete this machine's copies of the segments that are not in `used`, so that erasing an image reaches them.

    Copies from a version after `newest` stay, since they belong to an edit that is under way.
    """
    for copy in _folder(segments).children():
        if copy.name.partition(".")[0] not in used and (file_version(copy.name) or 0) <= newest:
            with suppress(OSError):
                copy.delete()
