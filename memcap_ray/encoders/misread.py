"""Finding stored features that an earlier release made from the wrong pixels, such as a 12-bit scan read as black.

Feature stores and banks keep a sketch of the pixels that were encoded. If the file gives another sketch today, it was
misread.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.images import load_image
from memcap_ray.data.pixels import USUAL_RULE
from memcap_ray.data.rasters import TIFF_STARTS, is_deep_png, open_raster
from memcap_ray.encoders.base import sketch, sketches_match


def was_misread(source: str | bytes, stored_sketch: bytes | None) -> bool:
    """Return whether the file now gives other pixels than were stored. One that has gone cannot be judged."""
    if isinstance(source, str):
        try:
            with Location(source).open() as file:
                start = file.read(32)
                source = start + file.read() if _is_suspect(start) else b""
        except InputError:
            return False
    if not _is_suspect(source):
        return False
    try:
        if source.startswith(TIFF_STARTS) and not open_raster(source, USUAL_RULE):
            return False
        return stored_sketch is None or not sketches_match(stored_sketch, sketch(load_image(source)))
    except (InputError, ValueError):
        return True


def _is_suspect(start: bytes) -> bool:
    """Return whether a file starts as a format that could be misread: TIFF, PGM, PPM, or a 16-bit PNG."""
    return start.startswith((*TIFF_STARTS, b"P2", b"P5", b"P6")) or is_deep_png(start)


def misread_among(stored: Mapping[str, tuple[str | bytes, bytes | None]]) -> list[str]:
    """Return the keys of the misread images, given each one's file and stored sketch."""
    with ThreadPoolExecutor(8) as pool:
        batches = (pool.map(lambda key: was_misread(*stored[key]), keys) for keys in batched(stored, 1024))
        return [key for key, misread in zip(stored, chain.from_iterable(batches), strict=True) if misread]
