"""A small JPEG of an image that was recorded by its content hash."""

import io
from contextlib import suppress

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.images import load_image


def thumbnail(source: str | bytes, content_hash: str, side: int) -> bytes | None:
    """None for a record with no file, or a file that has moved or is now another picture."""
    with suppress(InputError):
        data = source if isinstance(source, bytes) else source and Location(source).read_bytes()
        if data and digest(data) == content_hash:
            image, file = load_image(data), io.BytesIO()
            image.thumbnail((side, side))
            image.info.clear()  # or Pillow would copy the original's comment
            image.save(file, "JPEG", quality=85)
            return file.getvalue()
    return None
