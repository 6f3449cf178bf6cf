"""Proving that two images are one picture: the same pixels, or a resized or recompressed copy.

They are compared at the size of the smaller, in every 8 x 8 tile. Resizing and compression leave their marks all over a
picture, so a tile may differ only about as much as the others do. An image with one changed digit on a label is
therefore no copy, though neither its vector nor its thumbnail would show that.

Shapes: H x W pixels, Y x X tiles, C channels (brightness, and two of colour).
"""

import io
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import scipy
from PIL import Image, ImageChops, ImageFilter, JpegImagePlugin

from memcap_ray.core.storage import digest
from memcap_ray.data.images import ImageInput, load_image, read_image_file
from memcap_ray.data.pixels import USUAL_RULE, PixelRule
from memcap_ray.memory.stripping import JPEG_START

SMALLEST_SCALE, SMALLEST_SIDE = 0.25, 400
"""An image under both limits is a thumbnail. It has lost the small print, so it cannot be proved a copy."""

_FILTERS = (
    Image.Resampling.LANCZOS,
    Image.Resampling.BICUBIC,
    Image.Resampling.BILINEAR,
    Image.Resampling.BOX,
    Image.Resampling.HAMMING,
    Image.Resampling.NEAREST,
)
_TILE, _STRIP_ROWS = 8, 512
_SMOOTHING_C = (1.0, 2.0, 2.0)
"""In pixels. JPEG keeps colour at half the resolution."""
_BUSY_CONTRAST = 20
"""A tile with this much contrast, out of 255, shows how noisy the copy is. A flat one has no noise to show."""
_MOST_NOISE = 4.0
_PLAIN_DIFFERENCE = 48
"""No copy differs by this much in smoothed brightness. Most lookalikes do, which spares them the full comparison."""
_MOST_BLUR = 0.7
_MARGIN, _ROOM_C = 2.5, np.array([3.5, 8.0, 8.0])
"""A tile may differ by `_MARGIN` levels of 255, plus `_ROOM_C` times the usual noise of a tile like it."""

Pair = tuple[Image.Image, Image.Image]


class Picture:
    """An image at full size. It is read when first needed, which may raise `InputError`."""

    def __init__(self, source: ImageInput, rule: PixelRule = USUAL_RULE) -> None:
        self._source, self._rule = source, rule

    @cached_property
    def _loaded(self) -> bytes | Image.Image:
        return self._source if isinstance(self._source, bytes | Image.Image) else read_image_file(self._source)

    @cached_property
    def file_hash(self) -> str | None:
        return digest(self._loaded) if isinstance(self._loaded, bytes) else None

    @cached_property
    def pixels(self) -> Image.Image:
        return load_image(self._loaded, full_size=True, rule=self._rule)

    @property
    def area(self) -> int:
        return self.pixels.width * self.pixels.height

    @cached_property
    def jpeg_settings(self) -> dict[str, Any] | None:
        """The options with which Pillow compresses an image as this one was, if it is a colour JPEG file."""
        original = self._loaded
        if isinstance(original, bytes) and original.startswith(JPEG_START):
            original = Image.open(io.BytesIO(original))
        if not isinstance(original, JpegImagePlugin.JpegImageFile) or original.mode != "RGB":
            return None
        return {"qtables": original.quantization, "subsampling": JpegImagePlugin.get_sampling(original)}

    def has_same_pixels(self, other: "Picture") -> bool:
        return self.pixels.size == other.pixels.size and self.pixels.tobytes() == other.pixels.tobytes()

    def is_copy_of(self, other: "Picture") -> bool:
        """Return whether either picture is the other, resized or recompressed."""
        smaller, larger = sorted((self, other), key=lambda picture: picture.area)
        if not _sizes_allow_proof(smaller.pixels, larger.pixels) or _differ_plainly(smaller.pixels, larger.pixels):
            return False
        closest, least_error = (smaller.pixels, larger.pixels), np.inf
        for pair in _reconstructions(smaller, larger):
            error = _mean_error(*pair)
            if error == 0:
                return True
            if error < least_error:
                closest, least_error = pair, error
        return _differ_evenly(*closest, resized=smaller.pixels.size != larger.pixels.size)


def _sizes_allow_proof(smaller: Image.Image, larger: Image.Image) -> bool:
    scale = max(smaller.size) / max(larger.size)
    same_shape = abs(smaller.width - scale * larger.width) < 2 and abs(smaller.height - scale * larger.height) < 2
    return same_shape and (scale >= SMALLEST_SCALE or max(smaller.size) >= SMALLEST_SIDE)


def _differ_plainly(smaller: Image.Image, larger: Image.Image) -> bool:
    first, second = smaller.convert("L"), larger.convert("L").resize(smaller.size)
    blur = ImageFilter.GaussianBlur(1)
    return bool(np.asarray(ImageChops.difference(first.filter(blur), second.filter(blur))).max() > _PLAIN_DIFFERENCE)


def _reconstructions(smaller: Picture, larger: Picture) -> Iterator[Pair]:
    """Make each picture from the other in the usual ways, and yield each result with its target.

    Both have the smaller size. The way in which a copy was really made leaves almost no difference, and so gives the
    most exact comparison.
    """
    size = smaller.pixels.size
    filters = _FILTERS if size != larger.pixels.size else _FILTERS[:1]
    for resample in filters:
        reduced = larger.pixels.resize(size, resample)
        yield reduced, smaller.pixels
        if smaller.jpeg_settings:
            yield _compressed(reduced, smaller.jpeg_settings), smaller.pixels
    target = larger.pixels.resize(size, Image.Resampling.BOX)
    for resample in filters:
        enlarged = smaller.pixels.resize(larger.pixels.size, resample)
        if larger.jpeg_settings:
            enlarged = _compressed(enlarged, larger.jpeg_settings)
        yield enlarged.resize(size, Image.Resampling.BOX), target


def _compressed(image: Image.Image, settings: dict[str, Any]) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", **settings)
    return Image.open(file)


def _mean_error(first: Image.Image, second: Image.Image) -> float:
    return float(np.asarray(ImageChops.difference(first, second)).mean(dtype=np.float32))


def _differ_evenly(first: Image.Image, second: Image.Image, resized: bool) -> bool:
    """Return whether no tile differs by much more than the tiles of like contrast do."""
    boxes = [(0, top, first.width, min(top + _STRIP_ROWS, first.height)) for top in range(0, first.height, _STRIP_ROWS)]
    strips = [_measure_tiles(first.crop(box), second.crop(box), resized) for box in boxes]
    differences_CYX, contrasts_CYX = (np.concatenate(parts, axis=1) for parts in zip(*strips, strict=True))
    contrasts_CYX = scipy.ndimage.maximum_filter(contrasts_CYX, (1, 3, 3))  # an edge rings into the tiles beside it

    # Compression noise levels off as contrast grows. Errors of resizing, and of colour's lower resolution, do not.
    contrast_YX, colour_contrast_YX = contrasts_CYX.max(0), contrasts_CYX[1:].max(0)
    proneness_CYX = 0.2 + contrast_YX / (contrast_YX + _BUSY_CONTRAST) + contrasts_CYX / 400 + colour_contrast_YX / 100
    busy_YX = contrast_YX >= min(_BUSY_CONTRAST, contrast_YX.max())
    noise_C = np.minimum(np.median((differences_CYX / proneness_CYX)[:, busy_YX], axis=1), _MOST_NOISE)
    margin = _MARGIN + min(noise_C[0], 1.5)
    return bool((differences_CYX <= margin + (_ROOM_C * noise_C)[:, None, None] * proneness_CYX).all())


def _measure_tiles(first: Image.Image, second: Image.Image, resized: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each tile's largest smoothed difference, and the contrast that it has in both images."""
    differences, contrasts = [], []
    channels = zip(first.convert("YCbCr").split(), second.convert("YCbCr").split(), _SMOOTHING_C, strict=True)
    for first_channel, second_channel, sigma in channels:
        first_HW = np.asarray(first_channel, np.float32)
        second_HW = np.asarray(second_channel, np.float32)
        difference_HW = scipy.ndimage.gaussian_filter(second_HW - first_HW, sigma, truncate=2.5)
        if resized:
            # Another program's filter blurs or sharpens every edge alike, which adds a multiple of the Laplacian.
            edges_HW = scipy.ndimage.laplace(
                scipy.ndimage.gaussian_filter((first_HW + second_HW) / 2, sigma, truncate=2.5)
            )
            blur = np.vdot(difference_HW, edges_HW) / (np.vdot(edges_HW, edges_HW) + 1)
            difference_HW -= np.clip(blur, -_MOST_BLUR, _MOST_BLUR) * edges_HW
        differences.append(_tile_maxima(np.abs(difference_HW)))
        contrasts.append(np.minimum(_tile_contrasts(first_HW), _tile_contrasts(second_HW)))
    return np.stack(differences), np.stack(contrasts)


def _tile_contrasts(values_HW: np.ndarray) -> np.ndarray:
    """Return the range of the values in each tile and the pixels that border it."""
    highest_YX = _tile_maxima(scipy.ndimage.maximum_filter(values_HW, 3))
    lowest_YX = -_tile_maxima(-scipy.ndimage.minimum_filter(values_HW, 3))
    return highest_YX - lowest_YX


def _tile_maxima(values_HW: np.ndarray) -> np.ndarray:
    rows, columns = (np.arange(0, side, _TILE) for side in values_HW.shape)
    return np.maximum.reduceat(np.maximum.reduceat(values_HW, rows, axis=0), columns, axis=1)
