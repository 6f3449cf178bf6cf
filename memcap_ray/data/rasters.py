"""The files whose values Pillow would misread: deep or many-banded TIFFs, 16-bit colour PNGs and PPMs, and DICOM.

Shapes: H height, W width, S a file's bands, C the chosen ones.
"""

import io
import logging
import math
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from memcap_ray.data.pixels import Bands, PixelRule

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
DEEP_PPM = re.compile(rb"P6\s++(?:#.*+\s++)*+([1-9]\d{0,8})\s++([1-9]\d{0,8})\s++65535\s")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _YCBCR = 0, 1, 2, 6
_PREMULTIPLIED, _ALPHA = 1, 2
_NO_DATA_TAG = 42113
_PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)
_DEFLATED_DICOM = b"1.2.840.10008.1.2.1.99"

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it would print its remarks on odd tags


class Raster(NamedTuple):
    """A file whose header has been read."""

    format: str
    width: int
    height: int
    size: int
    """How many bytes decoding it takes."""
    read: Callable[[], Bands]


def is_deep_png(data: bytes) -> bool:
    return data.startswith(b"\x89PNG") and data[24:25] == b"\x10"


def open_raster(data: bytes, rule: PixelRule) -> Raster | None:
    """Return None for an ordinary picture, which Pillow reads. A fault is a ValueError, now or on reading."""
    if data[128:132] == b"DICM":  # first, since its preamble may be a TIFF's header
        return _open_dicom(data)
    if data.startswith(TIFF_STARTS):
        return _open_tiff(data, rule)
    if is_deep_png(data) and data[25:26] != b"\0":
        width, height = struct.unpack_from(">II", data, 16)
        return Raster("PNG", width, height, 8 * width * height, lambda: _read_png(data))
    if header := DEEP_PPM.match(data):
        width, height = int(header[1]), int(header[2])
        values = partial(np.frombuffer, data, ">u2", 3 * width * height, header.end())
        return Raster("PPM", width, height, 6 * width * height, lambda: Bands(values().reshape(height, width, 3)))
    return None


@contextmanager
def _decoding(format: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # these libraries raise nearly anything at a damaged file
        reason = " ".join(str(error).split())
        raise ValueError(f"it is a {format} file that cannot be decoded ({reason:.300})") from None


def _read_png(data: bytes) -> Bands:
    import imagecodecs

    with _decoding("PNG"), Image.open(io.BytesIO(data)) as header:
        values_HWS, exif = imagecodecs.png_decode(data), Image.Exif()
    with suppress(SyntaxError, ValueError, TypeError, struct.error):
        exif.load(header.info.get("exif", b""))
    colours = 3 if values_HWS.shape[2] >= 3 else 1
    alpha_HW = values_HWS[..., colours] if values_HWS.shape[2] > colours else None
    return Bands(values_HWS[..., :colours], alpha_HW, orientation=exif.get(ExifTags.Base.Orientation, 1))


def _open_tiff(data: bytes, rule: PixelRule) -> Raster | None:
    import tifffile

    with _decoding("TIFF"):
        pages = tifffile.TiffFile(io.BytesIO(data)).pages
        page = pages.first
        count, extras, bits = page.samplesperpixel, list(page.extrasamples), page.bitspersample
        # Microscopes save each channel as a page. A smaller page is an overview.
        stack = [other for other in islice(pages, max(rule.bands)) if other.shape == page.shape] if rule.bands else []
        stack = stack if count == 1 and len(stack) > 1 else [page]
        count, size = count * len(stack), sum(max(layer.nbytes, math.prod(layer.chunks)) for layer in stack)
    colours = 1 if page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO) else 3
    alphas = [band for band, kind in enumerate(extras, count - len(extras)) if kind in (_PREMULTIPLIED, _ALPHA)]
    pillow_reads = page.dtype in (np.uint8, np.bool_) and (page.compression in _PILLOW_COMPRESSIONS or bits != 8)
    pillow_reads &= not (colours == 3 and _PREMULTIPLIED in extras)  # it would divide by a band that may be no alpha
    ordinary = pillow_reads and count == colours + len(alphas) and not (rule.bands and count > 1)
    readable_kinds = (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, *([_YCBCR] if rule.bands else []))
    if ordinary or page.photometric not in readable_kinds:
        return None
    if page.dtype is None or page.dtype.kind not in "uif":
        raise ValueError("it is a TIFF whose values are not real numbers: save their magnitude")
    chosen = _chosen_bands(rule, count, count - len(alphas), colours)

    def read() -> Bands:
        with _decoding("TIFF"):
            planes = [layer.asarray(squeeze=False, maxworkers=1)[:, 0] for layer in stack]
        values = planes[0] if len(planes) == 1 else np.concatenate(planes)
        values_HWS = np.moveaxis(values, 0, -1).reshape(page.imagelength, page.imagewidth, count)
        clear = alphas[0] if alphas and not rule.bands else None
        return Bands(
            values_HWS[..., chosen],
            None if clear is None else values_HWS[..., clear],
            _PREMULTIPLIED in extras,
            _number(page.tags.valueof(_NO_DATA_TAG)),
            (0, 2**bits - 1) if page.dtype == np.uint16 and bits < 16 else None,
            page.photometric == _WHITE_IS_ZERO,
            int(page.tags.valueof(ExifTags.Base.Orientation, 1)),
        )

    return Raster("TIFF", page.imagewidth, page.imagelength, size, read)


def _chosen_bands(rule: PixelRule, count: int, opaque: int, colours: int) -> list[int]:
    """Return the bands to show. `opaque` of the `count` are not alpha, and the first `colours` are marked as colour."""
    if rule.bands and count > 1:
        if max(rule.bands) > count:
            raise ValueError(f"it is a TIFF with {count} bands, and the pixel rule asks for band {max(rule.bands)}")
        return [band - 1 for band in rule.bands]
    # GDAL marks three bands of more than 8 bits as grey.
    if colours == 3 or opaque in (1, 3):
        return list(range(min(opaque, 3)))
    raise ValueError(
        f"it is a TIFF with {count} bands, and does not say which are red, green and blue. Save three of them as RGB, "
        "or import it with --bands, such as --bands 4,3,2 (in a run, data.bands)"
    )


def _number(value: Any) -> float | None:
    """Return a tag's first number, or None if it has none."""
    try:
        return float(value if isinstance(value, str | int | float) else value[0])
    except (TypeError, ValueError, IndexError):
        return None


def _open_dicom(data: bytes) -> Raster:
    try:
        import pydicom
        from pydicom import pixels
    except ImportError:
        raise ValueError(
            "it is a DICOM file, which needs memcap's extra `dicom`: pip install pydicom, or convert it to JPEG or PNG"
        ) from None
    if _DEFLATED_DICOM in data[:2048]:  # pydicom would inflate it whole, whatever its size
        raise ValueError("it is a deflated DICOM file: save it uncompressed, or convert it to JPEG or PNG")
    with _decoding("DICOM"):
        scan = pydicom.dcmread(io.BytesIO(data))
        width, height, kind = int(scan.Columns), int(scan.Rows), scan.PhotometricInterpretation

    def read() -> Bands:
        with _decoding("DICOM"):
            stored = pixels.pixel_array(scan, index=0)
            if not kind.startswith("MONOCHROME"):
                return Bands(pixels.apply_color_lut(stored, scan) if kind == "PALETTE COLOR" else stored)
            values = pixels.apply_modality_lut(stored, scan)
            centre, span = _number(scan.get("WindowCenter")), _number(scan.get("WindowWidth"))
            window = (centre - span / 2, centre + span / 2 - 1) if centre is not None and span and span > 1 else None
            if values.dtype != np.uint8:  # a viewer stretches a scan that names no window
                values = np.where(stored == scan.get("PixelPaddingValue"), np.nan, values).astype(np.float32)
                window = window or (float(np.nanmin(values)), float(np.nanmax(values)))
        return Bands(values[..., None], window=window, inverted=kind == "MONOCHROME1")

    return Raster("DICOM", width, height, 8 * width * height, read)
