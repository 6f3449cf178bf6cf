"""Telling transparency from a fourth measurement, such as infrared, that a file calls alpha.

Many writers mark any fourth band as alpha. Laying such a picture on white would wash it out.
"""

from PIL import Image

_FEW = 0.05


def without_false_alpha(picture: Image.Image, format: str | None) -> Image.Image:
    """Return the picture without its alpha band if that is a measurement. A TIFF that could be either is a ValueError.

    A cut-out is opaque in most of the places where it is not clear, and a faded picture is faded evenly. A measurement
    varies, and is hardly ever at either end of its range.
    """
    if picture.mode != "RGBA":
        return picture
    clear, *partial, opaque = picture.getchannel("A").histogram()
    is_cut_out = opaque >= sum(partial)
    is_even = max(partial) == sum(partial) + opaque  # every visible pixel has the same alpha
    if is_cut_out or is_even:
        return picture
    colours = picture.convert("RGB")
    if colours.getcolors(2):  # a shadow or a drawing, whose shape is all in the alpha band
        return picture
    if clear + opaque < _FEW * picture.width * picture.height:
        return colours
    if format == "TIFF":
        raise ValueError(
            "it is a TIFF whose fourth band is marked as transparency, but may be a measurement such as infrared. "
            "If it is one, save the file without it, or import it with --bands 1,2,3 (in a run, data.bands); "
            "if not, save it as PNG"
        )
    return picture
