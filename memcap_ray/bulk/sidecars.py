"""Writing each caption beside its image, for image-model trainers or photo libraries, around what people wrote there.

Each run renews memcap's own text, unless someone has edited it. `--existing` applies to everyone else's text.
"""

import errno
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from memcap_ray.bulk.appending import appended, with_keywords
from memcap_ray.bulk.folders import ImageFile
from memcap_ray.bulk.formats import Row
from memcap_ray.bulk.sidecar_files import SidecarFile, TextFile, XmpFile, read_text
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.library.existing import Library
from memcap_ray.data.library.names import FolderListing
from memcap_ray.data.library.written import Part, Written, WrittenText
from memcap_ray.data.library.xmp import KEYWORDS

SIDECARS: dict[str, Callable[[Library, str], SidecarFile]] = {
    "txt": TextFile,
    "xmp": XmpFile,
    "xmp-short": partial(XmpFile, short=True),
}
EXISTING = ("skip", "overwrite", "append")
_OPEN_FOLDERS = 64
_LISTING_SECONDS = 60.0
"""A folder is listed again after this long, since people go on captioning while a job runs."""

Outcome = tuple[ImageFile, Row]


class _Edit(NamedTuple):
    file: SidecarFile
    texts: dict[str, tuple[str, Part | None]]
    """Each field's new text, and memcap's part of it."""
    contents: bytes | None
    """None if the file stays as it is."""

    @property
    def record(self) -> Written:
        return self.file.library.written_in("")


class Sidecars:
    """One job's sidecar files.

    `settings` is a digest of all that a caption depends on apart from its image. `tag_separator` is the bank's, if its
    captions are lists. `table` lists the images, and is never taken for a sidecar.
    """

    def __init__(
        self, format: str, existing: str, settings: str, tag_separator: str | None, table: Location | None = None
    ) -> None:
        self._open_file, self._existing, self._settings = SIDECARS[format], existing, settings
        self._tag_separator, self._table = tag_separator, table
        self._libraries: dict[Location, tuple[Library, float]] = {}

    def is_done(self, image: ImageFile) -> bool:
        """Return whether no caption would change the image's sidecar, so that it needs none."""
        try:
            file = self._file(image.location)
            if self._existing == "skip" and self._sharers(file):
                return bool(file.existing(self._fields(file)[0]))  # it has its caption, and no more can be added
            return all(self._is_settled(file, field, self._origin(image)) for field in self._fields(file))
        except (InputError, OSError):  # `store` reports it
            return False

    def target(self, image: str) -> str:
        """Return the file that the image's caption would go to, with every link followed."""
        try:
            return self._file(image).location.real.uri
        except (InputError, OSError):
            return image

    def store(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Write a batch's captions. Return its outcomes, with an error for each that could not be written."""
        rows, edits = dict(outcomes), {}
        for image, row in outcomes:
            try:
                if "error" not in row:
                    edits[image] = self._edit(image, row["caption"])
            except (InputError, OSError) as error:
                rows[image] = {"error": str(error)}
        by_record: dict[Written, dict[ImageFile, _Edit]] = {}
        for image, edit in edits.items():
            by_record.setdefault(edit.record, {})[image] = edit
        for record, folders_edits in by_record.items():
            rows |= _apply(record, folders_edits)
        return list(rows.items())

    def close(self) -> None:
        for library, _ in self._libraries.values():
            library.written_in("").close()

    def _file(self, image: str) -> SidecarFile:
        location = Location(image)
        return self._open_file(self._library(location.parent), location.name)

    def _library(self, folder: Location) -> Library:
        library, listed_at = self._libraries.pop(folder, (None, 0.0))
        if library is None:
            folder.clear_drafts()
            library, listed_at = Library(folder, _listing(folder), read_text), time.monotonic()
        elif time.monotonic() - listed_at > _LISTING_SECONDS:
            library.listing, listed_at = _listing(folder), time.monotonic()
        self._libraries[folder] = library, listed_at
        if len(self._libraries) > _OPEN_FOLDERS:
            least_recent, _ = self._libraries.pop(next(iter(self._libraries)))
            least_recent.written_in("").close()
        return library

    def _fields(self, file: SidecarFile) -> tuple[str, ...]:
        return file.fields(for_tags=self._tag_separator is not None)

    def _origin(self, image: ImageFile) -> str:
        """Return a digest of all that the image's caption depends on. A rerun skips text with the same origin."""
        return digest(self._settings, self._existing, image.stamp)[:16]

    def _sharers(self, file: SidecarFile) -> list[str]:
        """Return the other images that this sidecar belongs to, as a.txt belongs to a.jpg and a.png."""
        return [image for image in file.library.listing.owners(file.name) if image != file.image]

    def _is_settled(self, file: SidecarFile, field: str, origin: str) -> bool:
        """Return whether a new caption would leave this field as it is."""
        stored = file.read(field)
        if self._existing == "skip" and file.existing(field):
            return bool(stored.theirs) or not stored.part  # otherwise memcap's text hides theirs, and must go
        return stored.part is not None and stored.part.origin == origin

    def _edit(self, image: ImageFile, caption: str) -> _Edit:
        """Work out the sidecar's new contents. With no caption, memcap's earlier text is taken out."""
        file = self._file(image.location)
        texts = {
            field: self._merged(file, field, file.storable(caption), self._origin(image))
            for field in self._fields(file)
        }
        if not (changed := {field: text for field, (text, _) in texts.items() if text != file.read(field).text}):
            return _Edit(file, texts, None)
        if sharers := self._sharers(file):
            raise InputError(f"cannot write {file.location}: it would be the caption of {sharers[0]} too; rename one")
        for protected, what in ((Location(image.location), "image"), (self._table, "table")):
            if protected and file.location.is_same_file(protected):
                raise InputError(f"cannot write {file.location}: it is the {what} itself")
        file.location.check_writable()
        return _Edit(file, texts, file.contents(changed))

    def _merged(self, file: SidecarFile, field: str, caption: str, origin: str) -> tuple[str, Part | None]:
        """Return the field's new text, and memcap's part of it."""
        stored = file.read(field)
        replaces = self._existing == "overwrite" and field != KEYWORDS  # a person's keywords are only ever added to
        theirs = "" if replaces else file.existing(field)
        if self._existing == "skip" and stored.theirs:
            return stored.text, stored.part
        if not caption or (self._existing == "skip" and theirs):
            return (stored.theirs if stored.part else stored.text), None
        add = with_keywords if field == KEYWORDS else appended
        text, start, end = add(theirs, caption, self._tag_separator)
        return text, Part(start, end, origin)


def _listing(folder: Location) -> FolderListing:
    """List a folder. A local one is listed with `os`, because pyarrow fails on a name that is not UTF-8."""
    names = os.listdir(folder.path) if folder.is_local else folder.names()  # noqa: PTH208
    return FolderListing(sorted(name for name in names if not name.startswith(".")))


def _apply(record: Written, edits: dict[ImageFile, _Edit]) -> dict[ImageFile, Row]:
    """Make the edits of one folder, and return the errors."""
    entries = [
        WrittenText(edit.file.name, field, text, part)
        for edit in edits.values()
        for field, (text, part) in edit.texts.items()
        if part
    ]
    try:
        record.announce(entries)
    except OSError as error:
        return {image: _failure(edit, error) for image, edit in edits.items()}
    errors = {}
    for image, edit in edits.items():
        try:
            _write(edit.file.location, edit.contents)
        except OSError as error:
            errors[image] = _failure(edit, error)
            continue
        for field, (text, _) in edit.texts.items():
            record.confirm(edit.file.name, field, text)
    return errors


def _write(file: Location, contents: bytes | None) -> None:
    if contents is None:
        return
    if contents or (file.is_local and file.path.is_symlink()):
        file.write_bytes(contents)
    else:
        file.unlink()


def _failure(edit: _Edit, error: OSError) -> Row:
    if error.errno == errno.ENOSPC:  # a full disk would fail every other image too
        raise error
    return {"error": f"cannot write {edit.file.location}: {error.strerror or error}"}
