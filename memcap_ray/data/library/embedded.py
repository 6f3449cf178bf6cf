"""The description, alt text and keywords that an image file holds itself, in XMP, IPTC or EXIF."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from PIL import ExifTags, Image, IptcImagePlugin

from memcap_ray.core.storage import Location
from memcap_ray.data.images import MAX_BYTES, MAX_PIXELS, pillow_formats
from memcap_ray.data.library.xmp import ALT_TEXT, DESCRIPTION, EXIF_DESCRIPTION, KEYWORDS, Packet

_IPTC_CAPTION, _IPTC_KEYWORDS = (2, 120), (2, 25)
_PNG_TEXT = re.compile(rb"iTXt|tEXt|zTXt|eXIf")
_PNG_TAIL = 1 << 18


def embedded_texts(file: Location) -> list[tuple[str, str]]:
    """Return each text with its field's name in XMP, in the order that libraries prefer: XMP, IPTC, then EXIF.

    Pillow raises nearly anything at a damaged file or block. That is no error here: a viewer shows no text either, and
    reading the pixels reports a damaged image.
    """
    texts: list[tuple[str, str]] = []
    with suppress(Exception), warnings.catch_warnings(action="ignore"), file.open() as opened:
        if opened.size() > MAX_BYTES:
            return []
        stream = io.BufferedReader(opened)
        image = Image.open(stream, formats=pillow_formats(stream.peek(16)))
        if image.format == "PNG" and image.width * image.height <= MAX_PIXELS and _has_late_text(stream):
            image.load()
        for read in (_xmp, _iptc, _exif):
            with suppress(Exception):
                texts += read(image)
    return texts


def _has_late_text(png: IO[bytes]) -> bool:
    """Return whether a PNG may have text after its pixels, where Pillow finds it only by decoding them."""
    png.seek(max(0, png.seek(0, os.SEEK_END) - _PNG_TAIL))
    return bool(_PNG_TEXT.search(png.read()))


def _xmp(image: Image.Image) -> Iterator[tuple[str, str]]:
    packet = Packet((image.info.get("xmp") or b"").rstrip(b"\0"))
    yield from ((field, packet.get(field)) for field in (DESCRIPTION, ALT_TEXT, KEYWORDS))
    yield DESCRIPTION, packet.get(EXIF_DESCRIPTION)


def _iptc(image: Image.Image) -> Iterator[tuple[str, str]]:
    records = IptcImagePlugin.getiptcinfo(image) or {}  # type: ignore[arg-type]
    for field, tag in ((DESCRIPTION, _IPTC_CAPTION), (KEYWORDS, _IPTC_KEYWORDS)):
        value = records.get(tag) or b""
        yield field, "\n".join(map(_decoded, value if isinstance(value, list) else [value]))


def _exif(image: Image.Image) -> Iterator[tuple[str, str]]:
    yield DESCRIPTION, image.info.get("Description", "")  # a PNG's own field
    exif = Image.Image.getexif(image)  # a PNG's own method would decode its pixels
    value = exif.get(ExifTags.Base.ImageDescription, b"")
    yield DESCRIPTION, _decoded(value.encode("latin-1") if isinstance(value, str) else value)  # as Pillow decoded it


def _decoded(value: bytes) -> str:
    """Decode EXIF or IPTC text, which seldom names its encoding, as photo software does: UTF-8, or else Latin."""
    value = value.partition(b"\0")[0]
    try:
        return value.decode().strip()
    except UnicodeDecodeError:
        return value.decode("cp1252", "replace").strip()
