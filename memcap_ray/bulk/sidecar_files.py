"""The two kinds of sidecar file: which one an image's caption goes to, and how its fields are read and written."""

import posixpath
from abc import ABC, abstractmethod

from memcap_ray.bulk.formats import NOT_XML
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.library.existing import TEXT, ExistingText, Library
from memcap_ray.data.library.xmp import ALT_TEXT, DESCRIPTION, KEYWORDS, Packet

_UNDECODED = "\ufffd"


class SidecarFile(ABC):
    """An image's sidecar as it is now, whether or not the file exists."""

    def __init__(self, library: Library, image: str, name: str) -> None:
        self.library, self.image, self.name = library, image, name
        self.location = library.folder / name

    @abstractmethod
    def fields(self, for_tags: bool) -> tuple[str, ...]:
        """Return the fields that a caption goes to, given whether it is a list of tags."""

    @abstractmethod
    def read(self, field: str) -> ExistingText: ...

    @abstractmethod
    def storable(self, caption: str) -> str:
        """Return the caption as this kind of file can hold it."""

    @abstractmethod
    def contents(self, texts: dict[str, str]) -> bytes:
        """Return the file with these fields changed. Empty if nothing is left in it."""

    def existing(self, field: str) -> str:
        """Return what a person wrote for this field, here or in any other place that holds it."""
        is_caption = field in (TEXT, DESCRIPTION)
        elsewhere = self.library.captions(self.image) if is_caption else self.library.metadata(self.image, field)
        return self.read(field).theirs or next((stored.theirs for stored in elsewhere if stored.theirs), "")


class TextFile(SidecarFile):
    """a.txt, or the text file that the image has under another name. Its one field is its whole text."""

    def __init__(self, library: Library, image: str) -> None:
        usual = f"{posixpath.splitext(image)[0]}.txt"
        if usual == image:
            raise InputError(f"cannot write {library.folder / usual}: it is the image itself")
        files = [library.text_file(name) for name in library.listing.texts(image)]
        # A file that memcap wrote to comes first, then one with a person's text, then one that ends in .txt.
        files.sort(key=lambda stored: (not stored.part, not stored.theirs, not stored.file.lower().endswith(".txt")))
        super().__init__(library, image, files[0].file if files else usual)
        if not files and self.location.exists():  # it is newer than the listing
            files = [library.text_file(usual)]
        self._stored = files[0] if files else ExistingText(usual, TEXT, "")

    def fields(self, for_tags: bool) -> tuple[str, ...]:
        return (TEXT,)

    def read(self, field: str) -> ExistingText:
        return self._stored

    def storable(self, caption: str) -> str:
        return " ".join(caption.split())  # trainers read only the first line

    def contents(self, texts: dict[str, str]) -> bytes:
        if _UNDECODED in self._stored.text and _UNDECODED in texts[TEXT]:
            raise InputError(f"cannot add to {self.location}: it is not UTF-8 text; save it as UTF-8")
        return f"{texts[TEXT]}\n".encode() if texts[TEXT] else b""


def read_text(file: Location) -> str:
    """Decode a file leniently. One in another encoding still counts as a caption, and fails only when added to."""
    return file.read_bytes().decode("utf-8-sig", "replace")


class XmpFile(SidecarFile):
    """The XMP file that the image has, or else a.jpg.xmp or, with `short`, a.xmp."""

    def __init__(self, library: Library, image: str, short: bool = False) -> None:
        usual = f"{posixpath.splitext(image)[0] if short else image}.xmp"
        super().__init__(library, image, next(iter(library.listing.xmps(image)), usual))
        self._packet = library.packet(self.name) if self.location.exists() else Packet(b"")

    def fields(self, for_tags: bool) -> tuple[str, ...]:
        return DESCRIPTION, KEYWORDS if for_tags else ALT_TEXT

    def read(self, field: str) -> ExistingText:
        return self.library.existing_text(self.name, field, self._packet.get(field))

    def storable(self, caption: str) -> str:
        return NOT_XML.sub(_UNDECODED, caption).strip()

    def contents(self, texts: dict[str, str]) -> bytes:
        for field, text in texts.items():
            self._packet.set(field, NOT_XML.sub(_UNDECODED, text))
        return b"" if self._packet.is_empty else self._packet.to_bytes()
