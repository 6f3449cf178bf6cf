"""Taking out of an image file all that its pixels do not need, such as where it was taken and by whom."""

import io
import re
import struct
from collections.abc import Iterator

from PIL import ExifTags, Image

from memcap_ray.data.images import load_image
from memcap_ray.data.pixels import PixelRule

JPEG_START, PNG_START = b"\xff\xd8", b"\x89PNG\r\n\x1a\n"

_JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")
"""The start of a segment, or the image's end. Compressed data holds no such pair of bytes."""
_JPEG_END, _JPEG_SCAN, _JPEG_COMMENT, _JPEG_APPLICATIONS = 0xD9, 0xDA, 0xFE, range(0xE0, 0xF0)
_JPEG_COLOUR_SEGMENTS = (b"JFIF\0", b"ICC_PROFILE\0", b"Adobe")
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"sBIT", b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"IDAT", b"IEND")


def without_metadata(data: bytes, rule: PixelRule) -> bytes:
    """Return a file that `load_image` reads as the same pixels, and that holds nothing else.

    A JPEG or a PNG keeps its compressed data. Any other file becomes a PNG.
    """
    if data.startswith((JPEG_START, PNG_START)):
        with Image.open(io.BytesIO(data)) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if data.startswith(JPEG_START):
            return b"".join([JPEG_START, _orientation_segment(orientation), *_jpeg_pixel_segments(data)])
        if orientation == 1:
            return b"".join([PNG_START, *_png_pixel_chunks(data)])
    return as_png(load_image(data, full_size=True, rule=rule))


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    Image.frombytes("RGB", image.size, image.tobytes()).save(file, "PNG")  # a new image has none of the old one's info
    return file.getvalue()


def _orientation_segment(orientation: int) -> bytes:
    if orientation not in range(2, 9):
        return b""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    body = exif.tobytes()
    return b"\xff\xe1" + struct.pack(">H", 2 + len(body)) + body


def _jpeg_pixel_segments(data: bytes) -> Iterator[bytes]:
    """Yield the segments that the pixels need, up to the end of the first image.

    A phone appends depth maps and video after that, with metadata of their own.
    """
    marker = _JPEG_MARKER.search(data)
    while marker and (kind := marker[1][0]) != _JPEG_END:
        end = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        following = _JPEG_MARKER.search(data, end)
        is_metadata = kind in (_JPEG_COMMENT, *_JPEG_APPLICATIONS)
        if kind == _JPEG_SCAN:
            yield data[marker.start() : following.start() if following else None]
        elif not is_metadata or data.startswith(_JPEG_COLOUR_SEGMENTS, marker.end() + 2):
            yield data[marker.start() : end]
        marker = following
    yield bytes([0xFF, _JPEG_END])


def _png_pixel_chunks(data: bytes) -> Iterator[bytes]:
    start, kind = len(PNG_START), b""
    while start < len(data) and kind != b"IEND":
        kind = data[start + 4 : start + 8]
        end = start + 12 + int.from_bytes(data[start : start + 4])  # its length, kind and checksum take 12 bytes
        if kind in _PNG_PIXEL_CHUNKS:
            yield data[start:end]
        start = end
