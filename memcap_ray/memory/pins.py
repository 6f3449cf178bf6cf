"""Calibrating a correction: how similar must an image be, to count as a copy of the corrected one?"""

import io
from collections.abc import Sequence

from PIL import Image

from memcap_ray.data.images import load_image

SOURCE = "corrections"
"""The source name under which a bank holds corrections."""
IDENTICAL = 0.99999
"""The similarity from which two images count as the same pixels."""

_COPIES = ((0.5, 50), (0.75, 30))
"""(scale, JPEG quality): about the worst that sharing a picture does to it."""
_LONGEST_SIDE = 448
"""Larger images are degraded from this size, since a copy of a 20-megapixel photo is often a hundredth of it."""


def degraded_copies(image: Image.Image) -> list[Image.Image]:
    copies = []
    for scale, quality in _COPIES:
        factor = scale * min(1, _LONGEST_SIDE / max(image.size))
        file = io.BytesIO()
        size = max(1, round(image.width * factor)), max(1, round(image.height * factor))
        image.resize(size, Image.Resampling.BILINEAR).save(file, "JPEG", quality=quality)
        copies.append(load_image(file.getvalue()))
    return copies


def pin_threshold(copies: Sequence[float], others: Sequence[float]) -> float:
    """From the image's similarity to its degraded copies, and to the bank's nearest images.

    Every one of those copies passes, with room for worse ones, but no further than half-way to the next image.
    An image that is more similar than a copy cannot be told from one, and passes too.
    """
    worst = min(copies)
    next_image = max((other for other in others if other < worst), default=-1.0)
    return worst - min(max((1 - worst) / 2, 0.005), (worst - next_image) / 2)
