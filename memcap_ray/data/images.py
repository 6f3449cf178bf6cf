"""The one path from a file or bytes to the RGB pixels that a person would see."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, Where

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")

ImageInput = Where | bytes | Image.Image


def load_image(source: ImageInput, name: str | None = None) -> Image.Image:
    """`name` is what an error message calls the image; by default, its path."""
    if isinstance(source, Image.Image):
        try:
            return _as_seen(source)
        except OSError as error:  # Pillow reads a file's pixels only now
            raise InputError(f"cannot read {name or 'the image'}: {error}") from None
    data = source if isinstance(source, bytes) else Location(source).read_bytes()
    name = name or ("the image" if isinstance(source, bytes) else str(source))
    with _opened(data, name) as image:
        return _as_seen(image)


def check_image(data: bytes, name: str) -> None:
    """Refuse what the header alone shows `load_image` would refuse. Damage further into the file passes."""
    with _opened(data, name):
        pass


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
        yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise InputError(f"cannot read {name}: it is not an image ({', '.join(FORMATS)})") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"cannot read {name}: {error}") from None


def _as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
