"""Deciding whether an image is a corrected one, or a copy of it.

The whole-image vector finds the candidates, the sketch rules most of them out, and the pixels decide. No vector could:
two tiles of one forest are nearer to each other than either is to its own JPEG copy.

Shapes: S a miniature's side, C its channels.
"""

import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.images import ImageInput, load_image
from memcap_ray.data.pixels import USUAL_RULE, PixelRule
from memcap_ray.encoders.base import Features, same_pixels, sketches_match
from memcap_ray.memory.retrieval.neighbours import SimilarImage

LEAST_SIMILARITY = 0.5
"""A new pin's threshold. It only has to let every copy through to the comparison of pixels."""
_LUMA_SIDE, _CHROMA_SIDE = 48, 24
"""Banks hold miniatures of these sizes. JPEG keeps colour at half the resolution too."""
_COPIES = ((0.5, 50), (0.75, 30))
"""(scale, JPEG quality): about the worst that sharing a picture does to it."""
_LONGEST_SIDE = 448
"""Larger images are degraded from this size, since a copy of a 20-megapixel photo is often a hundredth of it."""
_ROOM, _MARGIN = 1.25, 4
"""A tolerance is this multiple of what degrading the image did, plus this many levels of 255."""
_HEADER = struct.Struct("<HHH")


def _miniature(image: Image.Image) -> np.ndarray:
    """Return the brightness cells and then the colour cells, in one row."""
    small = image.resize((_LUMA_SIDE, _LUMA_SIDE), Image.Resampling.BILINEAR).convert("YCbCr")
    chroma_SSC = np.asarray(small.reduce(_LUMA_SIDE // _CHROMA_SIDE))[..., 1:]
    return np.append(np.asarray(small)[..., 0], chroma_SSC)


def _largest_gaps(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the largest difference of a cell in brightness, and in colour. A mean would hide a small object."""
    return np.maximum.reduceat(np.abs(one.astype(np.int16) - other), [0, _LUMA_SIDE**2])


@dataclass(frozen=True)
class Detail:
    """A corrected image in miniature, with how far its copies may differ from that."""

    cells: np.ndarray
    luma_tolerance: int
    chroma_tolerance: int
    side: int
    """The longest side of the smallest copy that the tolerances were measured on."""

    @classmethod
    def of(cls, image: Image.Image) -> Self:
        cells, factor = _miniature(image), min(1, _LONGEST_SIDE / max(image.size))
        copies = [_degraded(image, factor * scale, quality) for scale, quality in _COPIES]
        worst = np.max([_largest_gaps(cells, _miniature(copy)) for copy in copies], 0)
        luma, chroma = (_ROOM * worst + _MARGIN).astype(int).tolist()
        return cls(cells, luma, chroma, min(max(copy.size) for copy in copies))

    def to_bytes(self) -> bytes:
        return _HEADER.pack(self.luma_tolerance, self.chroma_tolerance, self.side) + self.cells.tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(np.frombuffer(data[_HEADER.size :], np.uint8), *_HEADER.unpack_from(data))

    def passes(self, image: Image.Image) -> bool:
        """Return whether the image is a copy. One that is smaller than those measured gets more room in proportion."""
        allowed = max(1, self.side / max(image.size)) * np.array([self.luma_tolerance, self.chroma_tolerance])
        return bool((_largest_gaps(self.cells, _miniature(image)) <= allowed).all())


def _degraded(image: Image.Image, scale: float, quality: int) -> Image.Image:
    file, size = io.BytesIO(), (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    image.resize(size, Image.Resampling.BILINEAR).save(file, "JPEG", quality=quality)
    return load_image(file.getvalue())


class Pixels:
    """What is compared of an image. Each part is read when it is first needed, and may raise `InputError`."""

    def __init__(self, source: ImageInput, rule: PixelRule) -> None:
        self._source, self._rule = source, rule

    @cached_property
    def _loaded(self) -> bytes | Image.Image:
        return self._source if isinstance(self._source, bytes | Image.Image) else Location(self._source).read_bytes()

    @cached_property
    def file_hash(self) -> str | None:
        return digest(self._loaded) if isinstance(self._loaded, bytes) else None

    @cached_property
    def small(self) -> Image.Image:
        return load_image(self._loaded, min_side=_LONGEST_SIDE, rule=self._rule)

    @cached_property
    def exact(self) -> str:
        """A hash of every pixel, which stays the same in another lossless format or with other metadata."""
        whole = load_image(self._loaded, full_size=True, rule=self._rule)
        return digest(str(whole.size), whole.tobytes())


def find_pin(image: Features, corrections: Sequence[SimilarImage], rule: PixelRule = USUAL_RULE) -> SimilarImage | None:
    """Return the image's own correction, or else the most similar one that it is a copy of."""
    candidates = [one for one in corrections if sketches_match(one.sketch, image.sketch)]
    identical = [one for one in candidates if same_pixels(one.similarity, one.sketch, image.sketch)]
    candidates = identical + [one for one in candidates if one.similarity >= (one.pin or 0) and one not in identical]
    if candidates and image.source is not None:
        try:
            return _by_pixels(Pixels(image.source, rule), candidates)
        except InputError:  # stored features can outlive their file
            pass
    return next((one for one in candidates if one in identical or not (one.detail or one.exact)), None)


def _by_pixels(pixels: Pixels, candidates: Sequence[SimilarImage]) -> SimilarImage | None:
    own = next((one for one in candidates if one.hash == pixels.file_hash), None)
    own = own or next((one for one in candidates if one.exact and one.exact == pixels.exact), None)
    # A correction with no detail is from an older format, in which the vector and the sketch decided.
    loose = (one for one in candidates if not one.exact)
    return own or next(
        (one for one in loose if not one.detail or Detail.from_bytes(one.detail).passes(pixels.small)), None
    )
