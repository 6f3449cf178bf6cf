"""The encoder interface: images in, region vectors out.

Features also hold a tiny thumbnail, which rules out most near-duplicates without reading any pixels.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from PIL import Image

from memcap_ray.core.precision import Precision
from memcap_ray.core.threads import map_ahead
from memcap_ray.data.images import ImageInput, load_image
from memcap_ray.data.pixels import USUAL_RULE


@dataclass(frozen=True)
class Features:
    """One image's regions. Vectors are fp16 whether fresh or stored, so that both give the same caption.

    Shapes: M regions, D region width, G whole-image width.
    """

    vectors_MD: np.ndarray
    image_G: np.ndarray
    """The whole-image vector. It finds similar images, and recognises corrected ones."""
    boxes_M4: np.ndarray | None = None
    """float32 (left, top, right, bottom), as fractions of the image's width and height."""
    phrases: list[str] | None = None
    sketch: bytes | None = None
    """A 16 x 16 thumbnail, which tells a copy of an image from a similar one. None for imported features."""
    source: ImageInput | None = field(default=None, compare=False, repr=False)
    """Where the pixels can be read again, by a pin or by a fallback model's encoder. It is not stored."""
    hash: str | None = field(default=None, compare=False, repr=False)
    """That file's content hash, for features that come from a dataset."""
    facts: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """What the user knows of the image, such as its brand. It is not stored."""

    @classmethod
    def of(
        cls,
        vectors_MD: np.ndarray,
        image_G: np.ndarray | None = None,
        boxes_M4: np.ndarray | None = None,
        phrases: list[str] | None = None,
    ) -> "Features":
        """Round to the stored types. The whole-image vector defaults to the regions' mean."""
        whole_G = vectors_MD.mean(0, dtype=np.float32) if image_G is None else image_G
        boxes = None if boxes_M4 is None else np.asarray(boxes_M4, np.float32)
        return cls(vectors_MD.astype(np.float16), whole_G.astype(np.float16), boxes, phrases)


class Encoder(Protocol):
    fingerprint: str
    """A hash of the weights and the preprocessing. The device, precision and weights' location are no part of it."""

    @abstractmethod
    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        """Encode RGB images from `load_image`. An image's features must not depend on the others in its batch."""
        ...


def encode_images(encoder: Encoder, images: Sequence[Image.Image]) -> list[Features]:
    """Encode the images, and attach each one's thumbnail."""
    encoded, sketches = encoder.encode(images) if images else [], map_ahead(sketch, images)
    return [replace(features, sketch=thumbnail) for features, thumbnail in zip(encoded, sketches, strict=True)]


def load_for(encoder: object, source: ImageInput, name: str | None = None, full_size: bool = False) -> Image.Image:
    """Load an image by the encoder's pixel rule. A large JPEG is decoded no larger than its `min_side` needs."""
    return load_image(
        source, name, full_size, getattr(encoder, "min_side", None), getattr(encoder, "pixel_rule", USUAL_RULE)
    )


def draft_side(precision: Precision, image_size: int) -> int | None:
    """Return the `min_side` to load images with, for a model that sees this size.

    It lets a large JPEG be decoded at a reduced size. fp32 is the reference, so it reads every pixel.
    """
    return None if precision == "fp32" else 2 * image_size


def probe_images() -> list[Image.Image]:
    """Return pictures on which to compare runtimes: shapes on white, as in a shop, and textures at several scales."""
    random, size = np.random.RandomState(0), (256, 256)
    coarse, *finer = (
        Image.fromarray(random.randint(0, 256, (side, side, 3), np.uint8)).resize(size) for side in (4, 16, 64)
    )
    shape = Image.effect_mandelbrot(size, (-2.5, -2, 1.5, 2), 50).point(lambda level: 255 * (level == 0))
    return [Image.composite(coarse, Image.new("RGB", size, "white"), shape), *finer]


def cell_spans(side: int, cells: int) -> list[slice]:
    """Split one side of a feature map into cells, as adaptive pooling does. Neighbours may share a row."""
    return [slice(cell * side // cells, math.ceil((cell + 1) * side / cells)) for cell in range(cells)]


def grid_boxes(side: int) -> np.ndarray:
    """Return the boxes of a square grid's cells, in reading order."""
    cells = [(column, row, column + 1, row + 1) for row in range(side) for column in range(side)]
    return np.array(cells, np.float32) / side


SKETCH_SIDE = 16
SKETCH_TOLERANCE = 6.0
"""The largest root-mean-square difference, out of 255, between copies. Half size at JPEG 15 gives about 4."""


def sketch(image: Image.Image) -> bytes:
    """Return the thumbnail's RGB bytes. Feature stores and banks hold these, so the method must not change."""
    return image.resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BILINEAR).tobytes()


IDENTICAL = 0.99999
"""Two vectors of the same precision are taken for the same image if their cosine is at least this."""


def sketches_match(first: bytes | None, second: bytes | None) -> bool:
    """Return whether two thumbnails match. A missing one matches anything."""
    if first is None or second is None:
        return True
    difference = np.frombuffer(first, np.uint8).astype(np.float32) - np.frombuffer(second, np.uint8)
    return bool(np.square(difference).mean() <= SKETCH_TOLERANCE**2)
