"""Finding the images under a path, one at a time, so that a folder of millions costs no memory."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath

import pyarrow.fs as pafs

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.images import SUFFIXES
from memcap_ray.data.library.names import PassedOver, is_mask, is_system_folder

_Entry = tuple[str, str, str | None]
"""A path within the folder, its stamp, and its problem."""


@dataclass(frozen=True)
class ImageFile:
    name: str
    """The path that the user gave, followed by the file's path within that folder."""
    location: str
    stamp: str = ""
    """Its size and modification time. Another stamp means another image."""
    problem: str | None = None
    """Why it cannot be read, if the listing alone shows that."""
    constraints: str = ""
    """Its own prefix, required words and banned words, as JSON. They are part of its stamp."""
    facts_json: str = ""
    """Its row's values for the bank's facts, as JSON so that they can be hashed. They are part of its stamp too."""

    @property
    def facts(self) -> dict[str, str]:
        return json.loads(self.facts_json) if self.facts_json else {}


def image_file(name: str, location: Location) -> ImageFile:
    system, inner = location.resolve()
    info = system.get_file_info(inner)
    return ImageFile(name, location.uri, f"{info.size} {info.mtime_ns}")


def image_files(path: str, deep: bool = True) -> Iterator[ImageFile]:
    """Yield a folder's images, unordered, or the file at `path` whatever its name.

    Within the folder, hidden files, masks, and a system's folders of thumbnails or deleted files are left out.
    """
    root = Location(path)
    if _printable(root.uri) != root.uri:
        raise InputError(f"the path {_printable(root.uri)} is not UTF-8: rename it")
    system, inner = root.resolve()
    if system.get_file_info(inner).type != pafs.FileType.Directory:
        yield image_file(path, root)
        return
    passed_over, has_images = PassedOver(), False

    def enters(folder: str) -> bool:
        if deep and is_system_folder(folder):
            passed_over.folders.add(folder)
            return False
        return deep

    entries = _walk(inner, "", (), enters) if root.is_local else _list(system, inner, "", enters)
    for below, stamp, problem in entries:
        if not problem and not below.lower().endswith(SUFFIXES):
            passed_over.files[_printable(PurePath(below).suffix.lower()) or "with no suffix"] += 1
            continue
        if is_mask(PurePath(below).name):
            passed_over.files["mask"] += 1
            continue
        has_images = True
        shown = _printable(below)
        location = f"{root.uri.rstrip('/')}/{shown}"
        if not problem and shown != below:
            problem = "its name is not UTF-8; rename it"
        message = f"cannot read {location}: {problem}" if problem else None
        yield ImageFile(f"{path.rstrip('/')}/{shown}", location, stamp, message)
    if not has_images:
        hint = "" if deep else "; with --out, its subfolders are searched too"
        raise InputError(f"the folder {path} has no images ({', '.join(SUFFIXES)}){hint}")
    passed_over.report(path)


def _walk(root: str, below: str, parents: tuple[str, ...], enters: Callable[[str], bool]) -> Iterator[_Entry]:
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
                status = entry.stat()
            except OSError as error:  # a broken link, say
                yield below + entry.name, "", error.strerror if entry.name.lower().endswith(SUFFIXES) else None
                continue
            if entry.is_dir() and enters(entry.name):
                yield from _walk(root, f"{below}{entry.name}/", (*parents, here), enters)
            elif entry.is_file():
                yield below + entry.name, f"{status.st_size} {status.st_mtime_ns}", None


def _list(system: pafs.FileSystem, root: str, below: str, enters: Callable[[str], bool]) -> Iterator[_Entry]:
    for info in system.get_file_info(pafs.FileSelector(f"{root}/{below}")):
        if info.base_name.startswith("."):
            continue
        if info.type != pafs.FileType.Directory:
            yield below + info.base_name, f"{info.size} {info.mtime_ns}", None
        elif enters(info.base_name):
            yield from _list(system, root, f"{below}{info.base_name}/", enters)


def _printable(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
