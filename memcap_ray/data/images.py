"""The one path from a file or bytes to the RGB pixels that a person would see."""

import base64
import io
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageCms, ImageOps

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.data.alpha import without_false_alpha
from memcap_ray.data.pixels import SCALING, USUAL_RULE, Bands, PixelRule
from memcap_ray.data.rasters import Raster, open_raster

MAX_PIXELS = 80_000_000
HALVED_ABOVE = 25_000_000
"""Stored features were made from an image's exact pixels, so lowering this would change them for more images."""
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Those that Pillow itself reads."""
MAX_BYTES = 1_000_000_000
TOO_MANY_BYTES = f"it has more than {MAX_BYTES:,} bytes"
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".hif", ".dcm", ".dicom"),
)

_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_LARGE_PIXELS, _ONE_LARGE = 16_000_000, threading.Lock()
_AVERAGED_MODES = ("L", "LA", "RGB", "RGBA", "CMYK")
"""Those in which the mean of some pixels is their mean colour."""

ImageInput = Where | bytes | Image.Image


class NamedBytes(bytes):
    """An uploaded file that has a name, by which its record in a bank can be found."""

    name: str | None

    def __new__(cls, data: bytes, name: str | None = None) -> Self:
        named = super().__new__(cls, data)
        named.name = name
        return named


class Verified(NamedTuple):
    format: str
    scaling: str
    """How its values became 8 bits. Empty for an ordinary picture."""


def read_image_file(file: Where) -> bytes:
    """Return an image file's bytes. One that is past the limit is refused unread."""
    return Location(file).read_bytes(MAX_BYTES)


def load_image(
    source: ImageInput,
    name: str | None = None,
    full_size: bool = False,
    min_side: int | None = None,
    rule: PixelRule = USUAL_RULE,
) -> Image.Image:
    """Return an image's RGB pixels, as a viewer would show them.

    An image of more than `HALVED_ABOVE` pixels comes at half its width and height, unless `full_size` is set. Given
    `min_side`, a JPEG file is decoded at a half, a quarter or an eighth if both its sides stay that long. `name` is
    what an error message calls the image; by default, its path. Only one thread at a time decodes a large image.
    """
    if isinstance(source, Image.Image):
        try:
            return _as_seen(_eight_bits(source, rule), halve=not full_size and _is_huge(source))
        except (OSError, ValueError) as error:  # Pillow reads a file's pixels only now
            raise InputError(f"cannot read {name or 'the image'}: {error}") from None
    data = source if isinstance(source, bytes) else read_image_file(source)
    name = name or ("the image" if isinstance(source, bytes) else str(source))
    with _opened(data, name, rule) as image, _turn_at(image):
        if isinstance(image, Image.Image) and min_side and min(image.size) >= 2 * min_side:
            image.draft(None, (min_side, min_side))
        elif isinstance(image, Image.Image) and not full_size and _is_huge(image):
            image.draft(None, (max(1, image.width // 2), max(1, image.height // 2)))  # a JPEG is never decoded whole
        return _as_seen(_eight_bits(image, rule), halve=not full_size and _is_huge(image))


def check_image(data: bytes, name: str, rule: PixelRule = USUAL_RULE) -> None:
    """Check an image's header as `load_image` would. Damage further into the file is not noticed."""
    with _opened(data, name, rule):
        pass


def verify_image(data: bytes, name: str, rule: PixelRule = USUAL_RULE) -> Verified:
    """Decode an image to check that `load_image` can read it, and return its format and scaling."""
    with _opened(data, name, rule) as image:
        if isinstance(image, Image.Image):
            image.draft(None, (1, 1))  # a JPEG is still read to its end, but makes a 64th of the pixels
        with _turn_at(image):
            _as_seen(picture := _eight_bits(image, rule), halve=_is_huge(image))
        format = "JPEG" if image.format == "MPO" else str(image.format)
        return Verified(format, picture.info.get(SCALING, ""))


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def pillow_formats(start: bytes) -> tuple[str, ...]:
    """Return the formats that Pillow may try on a file that starts so."""
    return (_heic_format(), *FORMATS) if _is_heic(start) else FORMATS


def _is_heic(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in _HEIC_BRANDS


@cache
def _heic_format() -> str:
    import pillow_heif

    pillow_heif.register_heif_opener()
    return "HEIF"


@contextmanager
def _opened(data: bytes, name: str, rule: PixelRule) -> Iterator[Image.Image | Raster]:
    if not data:
        raise InputError(f"cannot read {name}: the file is empty")
    if len(data) > MAX_BYTES:
        raise InputError(f"cannot read {name}: {TOO_MANY_BYTES}")
    too_large = InputError(f"cannot read {name}: it has more than {MAX_PIXELS:,} pixels")
    try:
        if raster := open_raster(data, rule):
            if raster.width * raster.height > MAX_PIXELS:
                raise too_large
            if raster.size > MAX_BYTES:
                raise InputError(f"cannot read {name}: once decoded, {TOO_MANY_BYTES}")
            yield raster
            return
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=pillow_formats(data))
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        with closing(image):  # or an error's traceback would keep its pixels
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        problem = f"it is not an image ({', '.join(FORMATS)}, HEIC, DICOM)"
        if _is_heic(data):
            problem = "it is a HEIC file that is damaged or cut short: copy it again, or convert it to JPEG or PNG"
        raise InputError(f"cannot read {name}: {problem}") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error) as error:
        raise InputError(f"cannot read {name}: {' '.join(str(error).split())}") from None


def _is_huge(image: Image.Image | Raster) -> bool:
    return image.width * image.height > HALVED_ABOVE


def _turn_at(image: Image.Image | Raster) -> AbstractContextManager:
    """Return the lock to hold while decoding. Large images share one, which bounds the memory that threads use."""
    return _ONE_LARGE if image.width * image.height > _LARGE_PIXELS else nullcontext()


def _as_seen(image: Image.Image, halve: bool = False) -> Image.Image:
    image.load()
    if halve:  # first, where the mode allows it, since each step below makes a copy
        averages = image.mode in _AVERAGED_MODES and "transparency" not in image.info
        return _as_seen(image.reduce(2)) if averages else _as_seen(image).reduce(2)
    # A viewer shows a photo whose EXIF is damaged as it is stored.
    with suppress(SyntaxError, ValueError, TypeError, struct.error):
        image = ImageOps.exif_transpose(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Inks mean little without their profile: the plain formula gives colours that no press prints.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bits(image: Image.Image | Raster, rule: PixelRule) -> Image.Image:
    """Apply the pixel rule. An ordinary picture passes as it is."""
    if isinstance(image, Raster):
        return without_false_alpha(image.read().picture(rule), image.format)
    if not image.mode.startswith(("I", "F")):
        return without_false_alpha(image, image.format)
    with suppress(SyntaxError, ValueError, TypeError, struct.error):
        image = ImageOps.exif_transpose(image)
    values_HW, clear = np.asarray(image), image.info.get("transparency")
    if not isinstance(clear, int):
        return Bands(values_HW[..., None]).picture(rule)
    return Bands(values_HW[..., None], (values_HW != clear) * np.uint8(255), no_data=clear).picture(rule)


def thumbnail(source: str | bytes, content_hash: str, side: int, rule: PixelRule) -> bytes | None:
    """Return a preview of a record's image, or None if it has no file, or its file has moved or changed."""
    if not source:
        return None
    with suppress(InputError):
        data = source if isinstance(source, bytes) else read_image_file(source)
        if digest(data) == content_hash:
            return preview(data, side, rule)
    return None


def preview(data: bytes, side: int, rule: PixelRule = USUAL_RULE) -> bytes:
    """Return a JPEG of the image as a model sees it, at most `side` pixels on a side."""
    image, file = load_image(data, min_side=side, rule=rule), io.BytesIO()
    image.thumbnail((side, side))
    image.info.clear()  # or Pillow would copy the original's comment
    image.save(file, "JPEG", quality=85)
    return file.getvalue()


def data_uri(data: bytes, kind: str = "jpeg") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
