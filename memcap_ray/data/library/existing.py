"""The one rule for the caption that an image already has. Import takes it, and writing sidecars protects it.

It is looked for in text files, then in XMP sidecars, then in Google Takeout's JSON, and last inside the image file.
"""

import json
import posixpath
import unicodedata
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.library.embedded import embedded_texts
from memcap_ray.data.library.names import FolderListing
from memcap_ray.data.library.written import Part, Written
from memcap_ray.data.library.xmp import DESCRIPTION, EXIF_DESCRIPTION, Packet
from memcap_ray.data.placeholders import is_caption, is_description

TEXT = "text"
"""The one field of a text file."""


class ExistingText(NamedTuple):
    file: str
    """Its path within the library."""
    field: str
    text: str
    part: Part | None = None
    """What memcap wrote of it, if nobody has changed the text since."""

    @property
    def theirs(self) -> str:
        """What a person wrote of it. Empty if that is no caption."""
        text = self.part.cut_from(self.text) if self.part else self.text
        is_real = is_description if self.field == DESCRIPTION else is_caption
        return text if is_real(text) else ""


class UnreadableSidecar(InputError):
    pass


class Library:
    """Some of the files under a folder. `read_text` decodes a text file."""

    def __init__(self, folder: Location, listing: FolderListing, read_text: Callable[[Location], str]) -> None:
        self.folder, self.listing, self._read_text = folder, listing, read_text
        self._records: dict[str, Written] = {}
        self._embedded = lru_cache(1)(embedded_texts)  # an image's fields are asked for one after another

    def written_in(self, subfolder: str) -> Written:
        if subfolder not in self._records:
            self._records[subfolder] = Written(self.folder / subfolder)
        return self._records[subfolder]

    def captions(self, image: str) -> list[ExistingText]:
        """Return the image's text files that a person wrote or, failing those, the first description by a person.

        If there is neither, return what memcap wrote.
        """
        texts = [self.text_file(path) for path in self.listing.texts(image)]
        if theirs := [stored for stored in texts if stored.theirs]:
            return theirs
        ours = [stored for stored in texts if stored.part]
        for stored in self.metadata(image, DESCRIPTION):
            if stored.theirs:
                return [stored]
            if stored.part:
                ours.append(stored)
        return ours[:1]

    def metadata(self, image: str, field: str) -> Iterator[ExistingText]:
        """Yield what each of the image's XMP sidecars, and then each other place, has for one of XMP's fields."""
        for path in self.listing.xmps(image):
            packet = self.packet(path)
            yield self.existing_text(path, field, packet.get(field))
            if field == DESCRIPTION:
                yield ExistingText(path, field, packet.get(EXIF_DESCRIPTION))
        for path in self.listing.takeout_files(image) if field == DESCRIPTION else ():
            if (description := _takeout_description(self.folder / path, posixpath.basename(image))) is not None:
                yield ExistingText(path, field, description)
                break
        yield from (
            ExistingText(image, field, text) for name, text in self._embedded(self.folder / image) if name == field
        )

    def text_file(self, path: str) -> ExistingText:
        return self.existing_text(path, TEXT, "\n".join(self._read_text(self.folder / path).rstrip().splitlines()))

    def packet(self, path: str) -> Packet:
        try:
            return Packet((self.folder / path).read_bytes())
        except InputError as error:
            raise UnreadableSidecar(f"cannot use {self.folder / path}: {error}") from None

    def existing_text(self, path: str, field: str, text: str) -> ExistingText:
        subfolder, name = posixpath.split(path)
        return ExistingText(path, field, text, self.written_in(subfolder).part_of(name, field, text))


def _takeout_description(file: Location, image: str) -> str | None:
    """Return a Takeout file's description, or None if it is another program's JSON or another photo's."""
    try:
        fields = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        if ".suppl" in file.name:
            raise UnreadableSidecar(f"cannot use {file}: it is not valid JSON ({error})") from None
        return None
    if not isinstance(fields, dict) or fields.keys().isdisjoint({"photoTakenTime", "creationTime"}):
        return None
    title, stem = (_letters(posixpath.splitext(str(name))[0]) for name in (fields.get("title", ""), image))
    # Takeout cuts long file names. If it cut into the photo's name, only the title can show whose file this is.
    is_cut_into_name = not _letters(file.name).startswith(min(title, stem, key=len))
    if is_cut_into_name and not (title.startswith(stem) or stem.startswith(title)):
        return None
    return str(fields.get("description") or "")


def _letters(name: str) -> str:
    """Keep only letters and digits, since Takeout replaces the punctuation that a file's name cannot have."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFC", name)))
