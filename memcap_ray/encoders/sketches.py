"""Tiny thumbnails, for near-duplicate detection.

Resizing and recompressing hardly change one. A whole-image vector cannot do this job: two tiles of one forest are
nearer to each other than either is to its own JPEG copy.
"""

import numpy as np
from PIL import Image

SIDE = 16
TOLERANCE = 6.0
"""The largest root-mean-square difference, out of 255, between copies. Half size at JPEG 15 gives about 4."""


def sketch(image: Image.Image) -> bytes:
    """Return the thumbnail's RGB bytes. Feature stores and banks hold these, so the method must not change."""
    return image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).tobytes()


def could_be_copies(one: bytes | None, other: bytes | None) -> bool:
    """Return whether two thumbnails match. A missing one matches anything."""
    if one is None or other is None:
        return True
    difference = np.frombuffer(one, np.uint8).astype(np.float32) - np.frombuffer(other, np.uint8)
    return bool(np.square(difference).mean() <= TOLERANCE**2)
