"""Finding the images under a path, one at a time, so that a folder of millions costs no memory."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

import pyarrow.fs as pafs

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.images import SUFFIXES

_Entry = tuple[str, str, str | None]
"""A path within the folder, its stamp, and its problem."""


@dataclass(frozen=True)
class ImageFile:
    name: str
    """The path as the user gave it, then the way down from there."""
    location: str
    stamp: str = ""
    """Its size and modification time. Another stamp means another image."""
    problem: str | None = None
    """Why it cannot be read, if the listing alone shows that."""
    constraints: str = ""
    """Its own prefix, required words and banned words, as JSON. They are part of its stamp."""


def image_file(name: str, location: Location) -> ImageFile:
    system, inner = location.resolve()
    info = system.get_file_info(inner)
    return ImageFile(name, location.uri, f"{info.size} {info.mtime_ns}")


def image_files(path: str, deep: bool = True) -> Iterator[ImageFile]:
    """Yield a folder's images, unordered and without hidden ones, or the file at `path` whatever its suffix."""
    root = Location(path)
    if _printable(root.uri) != root.uri:
        raise InputError(f"the path {_printable(root.uri)} is not UTF-8: rename it")
    system, inner = root.resolve()
    if system.get_file_info(inner).type != pafs.FileType.Directory:
        yield image_file(path, root)
        return
    skipped: Counter[str] = Counter()
    found = False
    for below, stamp, problem in _walk(inner, "", (), deep) if root.is_local else _list(system, inner, "", deep):
        if not problem and not below.lower().endswith(SUFFIXES):
            skipped[_printable(PurePath(below).suffix.lower()) or "no suffix"] += 1
            continue
        found, shown = True, _printable(below)
        location = f"{root.uri.rstrip('/')}/{shown}"
        problem = problem or (None if shown == below else "its name is not UTF-8; rename it")
        yield ImageFile(
            f"{path.rstrip('/')}/{shown}", location, stamp, problem and f"cannot read {location}: {problem}"
        )
    if not found:
        hint = "" if deep else "; with --out, its subfolders are searched too"
        raise InputError(f"the folder {path} has no images ({', '.join(SUFFIXES)}){hint}")
    if skipped:
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in skipped.most_common(5))
        log.info("Passed over the files in %s that are not named as images: %s", path, kinds)


def _walk(root: str, below: str, parents: tuple[str, ...], deep: bool) -> Iterator[_Entry]:
    """Walk a local folder lazily. pyarrow would hold the whole listing, and fail all of it for one bad entry."""
    here = os.path.realpath(f"{root}/{below}")
    if here in parents:  # a link to a folder above
        return
    try:
        entries = os.scandir(here)
    except OSError as error:
        yield below, "", error.strerror
        return
    with entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            try:
                facts = entry.stat()
            except OSError as error:  # a broken link, say
                yield below + entry.name, "", error.strerror if entry.name.lower().endswith(SUFFIXES) else None
                continue
            if entry.is_dir() and deep:
                yield from _walk(root, f"{below}{entry.name}/", (*parents, here), deep)
            elif entry.is_file():
                yield below + entry.name, f"{facts.st_size} {facts.st_mtime_ns}", None


def _list(system: pafs.FileSystem, root: str, below: str, deep: bool) -> Iterator[_Entry]:
    for info in system.get_file_info(pafs.FileSelector(f"{root}/{below}")):
        if info.base_name.startswith("."):
            continue
        if info.type != pafs.FileType.Directory:
            yield below + info.base_name, f"{info.size} {info.mtime_ns}", None
        elif deep:
            yield from _list(system, root, f"{below}{info.base_name}/", deep)


def _printable(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
