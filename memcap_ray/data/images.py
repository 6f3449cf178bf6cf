"""The one path from a file or bytes to the RGB pixels that a person would see."""

import base64
import io
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from typing import Self

import numpy as np
from PIL import Image, ImageCms, ImageOps

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, Where, digest

MAX_PIXELS = 80_000_000
HALVED_ABOVE = 25_000_000
"""Stored features were made from an image's exact pixels, so lowering this would change them for more images."""
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
MAX_BYTES = 1_000_000_000
TOO_MANY_BYTES = f"it has more than {MAX_BYTES:,} bytes"
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm")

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


def load_image(
    source: ImageInput, name: str | None = None, full_size: bool = False, min_side: int | None = None
) -> Image.Image:
    """An image of more than `HALVED_ABOVE` pixels comes at half its width and height, unless `full_size` is set.

    `name` is what an error message calls the image; by default, its path. Threads take turns at large images.
    Given `min_side`, a JPEG file is decoded at a half, a quarter or an eighth if both its sides stay that long.
    """
    if isinstance(source, Image.Image):
        try:
            return _as_seen(source, halve=not full_size and _is_huge(source))
        except OSError as error:  # Pillow reads a file's pixels only now
            raise InputError(f"cannot read {name or 'the image'}: {error}") from None
    data = source if isinstance(source, bytes) else Location(source).read_bytes()
    name = name or ("the image" if isinstance(source, bytes) else str(source))
    with _opened(data, name) as image, _turn_at(image):
        if min_side and min(image.size) >= 2 * min_side:
            image.draft(None, (min_side, min_side))
        elif not full_size and _is_huge(image):  # a JPEG is then never decoded at full size
            image.draft(None, (max(1, image.width // 2), max(1, image.height // 2)))
        return _as_seen(image, halve=not full_size and _is_huge(image))


def check_image(data: bytes, name: str) -> None:
    """Refuse what the header alone shows `load_image` would refuse. Damage further into the file passes."""
    with _opened(data, name):
        pass


def verify_image(data: bytes, name: str) -> str:
    """Refuse all that `load_image` would, and return the format's name. Threads take turns at large images."""
    with _opened(data, name) as image:
        image.draft(None, (1, 1))  # a JPEG is still read to its end, but makes a 64th of the pixels
        with _turn_at(image):
            _as_seen(image, halve=_is_huge(image))
        return "JPEG" if image.format == "MPO" else str(image.format)


def has_image_suffix(name: str) -> bool:
    # HEIC too, so that a phone's photo is reported as unreadable, and is not overlooked.
    return name.lower().endswith((*SUFFIXES, ".heic"))


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image.Image]:
    if not data:
        raise InputError(f"cannot read {name}: the file is empty")
    too_large = InputError(f"cannot read {name}: it has more than {MAX_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        with closing(image):  # or an error's traceback would keep its pixels
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise InputError(f"cannot read {name}: it is not an image ({', '.join(FORMATS)})") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error) as error:
        raise InputError(f"cannot read {name}: {error}") from None


def _is_huge(image: Image.Image) -> bool:
    return image.width * image.height > HALVED_ABOVE


def _turn_at(image: Image.Image) -> AbstractContextManager:
    return _ONE_LARGE if image.width * image.height > _LARGE_PIXELS else nullcontext()


def _as_seen(image: Image.Image, halve: bool = False) -> Image.Image:
    image.load()
    if halve:  # first, where the mode allows it, since each step below makes a copy
        averages = image.mode in _AVERAGED_MODES and "transparency" not in image.info
        return _as_seen(image.reduce(2)) if averages else _as_seen(image).reduce(2)
    # A viewer shows a photo whose EXIF is damaged as it is stored.
    with suppress(SyntaxError, ValueError, TypeError, struct.error):
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Inks mean little without their profile: the plain formula gives colours that no press prints.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys to white. 32-bit files state no range, so the usual one that fits is taken."""
    values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if image.mode.startswith("I;16") or (image.mode == "I" and low >= 0 and 255 < high < 65_536):
        grey = values >> 8
    else:
        top = 1 if image.mode == "F" and high <= 1 else 255
        low, high = (0, top) if low >= 0 and high <= top else (low, high)
        grey = np.rint((values - low) * (255 / (high - low or 1)))
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey.astype(np.uint8))


def thumbnail(source: str | bytes, content_hash: str, side: int) -> bytes | None:
    """None for a record with no file, or a file that has moved or is now another picture."""
    with suppress(InputError):
        data = source if isinstance(source, bytes) else source and Location(source).read_bytes()
        if data and digest(data) == content_hash:
            return preview(data, side)
    return None


def preview(data: bytes, side: int) -> bytes:
    """Return a JPEG of the image as a model sees it, at most `side` pixels on a side."""
    image, file = load_image(data, min_side=side), io.BytesIO()
    image.thumbnail((side, side))
    image.info.clear()  # or Pillow would copy the original's comment
    image.save(file, "JPEG", quality=85)
    return file.getvalue()


def data_uri(data: bytes, kind: str = "jpeg") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
