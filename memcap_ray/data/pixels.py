"""The pixel rule: which bands of an image the model sees, and how values of any depth become 8 bits.

Shapes: H height, W width, C one grey band or three of colour.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from PIL import ExifTags, Image
from pydantic import AfterValidator, BeforeValidator, Field

from memcap_ray.core.config import Section

DEPTHS = (8, 10, 12, 14, 16)
"""The bits that sensors fill, of the 16 that they save."""
NO_DATA, NO_DATA_BEYOND = -9999, 1e38
"""What marks a missing pixel even in a file that does not say so."""
_DARKEST = 32
"""Floats whose maximum is between 1 and this are not on a scale of 0 to 255, but are reflectances or measurements."""
_STRAY_PIXELS = 0.01
"""The share of an image that rounding or compression may have pushed out of range."""
SCALING = "memcap scaling"
"""The key in a picture's `info` that says how its values were scaled."""


def _parted(value: Any) -> Any:
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int) else value


def _one_or_three(bands: tuple[int, ...] | None) -> tuple[int, ...] | None:
    if bands is not None and len(bands) not in (1, 3):
        raise ValueError("give one band, or three for red, green and blue, such as 4,3,2")
    return bands


def _rising(limits: tuple[float, ...] | None) -> tuple[float, ...] | None:
    if limits is not None and (len(limits) != 2 or limits[0] >= limits[1]):
        raise ValueError("give the value that is black and then a higher one that is white, such as 0,3000")
    return limits


class PixelRule(Section):
    bands: Annotated[
        tuple[Annotated[int, Field(ge=1)], ...] | None, BeforeValidator(_parted), AfterValidator(_one_or_three)
    ] = None
    """A TIFF's red, green and blue bands, or its one grey band, counted from 1. By default those that it marks so."""
    range: Annotated[tuple[float, ...] | None, BeforeValidator(_parted), AfterValidator(_rising)] = None
    """The values that are black and white in an image of more than 8 bits. By default each image's own."""

    def describe(self) -> str:
        bands = f"bands {','.join(map(str, self.bands))}" if self.bands else "the bands that each file marks as colour"
        scale = "{:g} is black and {:g} is white".format(*self.range) if self.range else "each image's own range"
        return f"{bands}; beyond 8 bits, {scale}"


USUAL_RULE = PixelRule()


@dataclass(frozen=True)
class Bands:
    """An image's chosen bands as they are stored, with what its file says about them."""

    values_HWC: np.ndarray
    alpha_HW: np.ndarray | None = None
    premultiplied: bool = False
    no_data: float | None = None
    window: tuple[float, float] | None = None
    """The file's own black and white."""
    inverted: bool = False
    """Whether the least value is white."""
    orientation: int = 1
    """As EXIF numbers it."""

    def picture(self, rule: PixelRule) -> Image.Image:
        """Scale the bands to 8 bits, all by one range so that colours keep their balance. Missing pixels are black."""
        values_HWC = self.values_HWC
        deep = values_HWC.dtype != np.uint8
        valid_HWC = _valid(values_HWC, self.no_data) if deep else np.True_
        pixels_HWC, scaling = _eight_bits(values_HWC, valid_HWC, (rule.range if deep else None) or self.window)
        pixels_HWC = (255 - pixels_HWC if self.inverted else pixels_HWC) * valid_HWC
        pixels_HWC, mode = np.broadcast_to(pixels_HWC, (*pixels_HWC.shape[:2], 3)), "RGB"
        if self.alpha_HW is not None:
            alpha_HW, _ = _eight_bits(self.alpha_HW, _valid(self.alpha_HW, None), None)
            # A colour that was multiplied by its alpha is no greater than it, whatever the file claims.
            multiplied = self.premultiplied and (pixels_HWC.max(axis=2) > alpha_HW).mean() < _STRAY_PIXELS
            pixels_HWC, mode = np.dstack([pixels_HWC, alpha_HW]), "RGBa" if multiplied else "RGBA"
        image = Image.frombytes(mode, pixels_HWC.shape[1::-1], pixels_HWC.tobytes())
        image = image.convert("RGBA") if mode == "RGBa" else image
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        image.info[SCALING] = scaling if deep or self.window else ""
        return image


def _valid(values: np.ndarray, no_data: float | None) -> np.ndarray:
    valid = values != NO_DATA
    if no_data is not None:
        with np.errstate(over="ignore"):  # the lowest double, named in a file of floats
            valid &= values != no_data
    # NaN fails this too.
    return valid & (np.abs(values) < np.float32(NO_DATA_BEYOND)) if values.dtype.kind == "f" else valid


def _eight_bits(values: np.ndarray, valid: Any, limits: tuple[float, ...] | None) -> tuple[np.ndarray, str]:
    """Return the values from 0 to 255, and how they were scaled."""
    if limits:
        (low, high), scaling = limits, "scaled from a given range"
    else:
        valid_values = values if np.all(valid) else values[valid]
        low, high = (float(valid_values.min()), float(valid_values.max())) if valid_values.size else (0, 0)
        if values.dtype.kind != "f" and low >= 0 and high < 2 ** DEPTHS[-1]:
            bits = next(bits for bits in DEPTHS if high < 2**bits)
            return (values >> (bits - 8)).astype(np.uint8), f"taken as {bits}-bit"
        top = 1 if high <= 1 else 255
        fits = low >= 0 and high <= top and not 1 < high < _DARKEST
        scaling = f"scaled from 0 to {top}" if fits else "stretched from their least to their greatest value"
        low, high = (0, top) if fits else (low, high)
    scaled = np.where(valid, values, low).astype(np.result_type(values, np.float32), copy=False)
    scaled -= low
    scaled *= 255 / (high - low or 1)
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8), scaling
