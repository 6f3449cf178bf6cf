"""An image's pixels in miniature. Resizing and recompressing hardly change them, and another photograph does.

A whole-image vector does the opposite of this: two tiles of one forest are nearer to each other than either is to its
own JPEG copy.
"""

from PIL import Image

SIDE = 16


def sketch(image: Image.Image) -> bytes:
    """Feature stores keep these bytes, so they can never change."""
    return image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).tobytes()
