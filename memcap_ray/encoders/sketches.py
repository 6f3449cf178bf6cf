"""An image's pixels in miniature. Resizing and recompressing hardly change them, and another photograph does.

A whole-image vector does the opposite of this: two tiles of one forest are nearer to each other than either is to its
own JPEG copy.
"""

import numpy as np
from PIL import Image

SIDE = 16
TOLERANCE = 6.0
"""The root-mean-square difference, of 255, up to which two may be copies. Half size at JPEG 15 gives about 4."""


def sketch(image: Image.Image) -> bytes:
    """Feature stores keep these bytes, so they can never change."""
    return image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).tobytes()


def could_be_copies(one: bytes | None, other: bytes | None) -> bool:
    """Without a sketch there is nothing to say against it."""
    if one is None or other is None:
        return True
    difference = np.frombuffer(one, np.uint8).astype(np.float32) - np.frombuffer(other, np.uint8)
    return bool(np.square(difference).mean() <= TOLERANCE**2)
