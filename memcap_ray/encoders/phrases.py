"""A short phrase for a box, such as "large brown couch on the left", from its label, pixels and geometry."""

import numpy as np
from PIL import Image

VERSION = 1
"""Part of the detector's fingerprint: raise it when a change here gives any box another phrase."""

UNNAMED = "area"
SMALL, LARGE = 0.03, 0.25  # shares of the image's area
COLOURS = ("black", "white", "gray", "brown", "pink", "red", "orange", "yellow", "green", "blue", "purple")
PLACES = (
    ("at the top left", "at the top", "at the top right"),
    ("on the left", "in the middle", "on the right"),
    ("at the bottom left", "at the bottom", "at the bottom right"),
)
_SIDE = 96


def describe_boxes(image: Image.Image, boxes_M4: np.ndarray, labels: list[str | None]) -> list[str]:
    """Boxes are fractions of the image. A box with no label is called an area."""
    colours_HW = _colours(image)
    phrases = []
    for (left, top, right, bottom), label in zip(boxes_M4.tolist(), labels, strict=True):
        area = (right - left) * (bottom - top)
        size = "small" if area < SMALL else "large" if area > LARGE else None
        # Before "person" a colour would be read as skin, while the pixels are mostly clothes.
        colour = None if label == "person" else _main_colour(colours_HW[_middle(top, bottom), _middle(left, right)])
        place = PLACES[_third(top, bottom)][_third(left, right)]
        phrases.append(" ".join(filter(None, [size, colour, label or UNNAMED, place])))
    return phrases


def _colours(image: Image.Image) -> np.ndarray:
    """Each pixel of a thumbnail, as an index into `COLOURS`."""
    thumbnail = image.resize((_SIDE, _SIDE), Image.Resampling.BOX).convert("HSV")
    turn, saturation, value = np.moveaxis(np.asarray(thumbnail) / 255, -1, 0)
    hue = 360 * turn
    reddish = (hue < 12) | (hue >= 330)
    rules = {  # the first that holds
        "black": value < 0.18,
        "white": (saturation < 0.18) & (value > 0.75),
        "gray": saturation < 0.18,
        "brown": ~reddish & (hue < 50) & ((value < 0.7) | (saturation < 0.55)),
        "pink": (reddish & (saturation < 0.45) | (hue >= 305) & (hue < 345)) & (value > 0.7),
        "red": reddish,
        "orange": hue < 42,
        "yellow": hue < 68,
        "green": hue < 170,
        "blue": hue < 260,
    }
    return np.select(list(rules.values()), [COLOURS.index(name) for name in rules], COLOURS.index("purple"))


def _middle(start: float, end: float) -> slice:
    """A box's rim is mostly background, so its colour is read from the middle."""
    margin = (end - start) / 5
    first = min(int((start + margin) * _SIDE), _SIDE - 1)
    return slice(first, max(round((end - margin) * _SIDE), first + 1))


def _main_colour(colours_HW: np.ndarray) -> str | None:
    counts = np.bincount(colours_HW.ravel())
    return COLOURS[counts.argmax()] if counts.max() > colours_HW.size / 2 else None


def _third(start: float, end: float) -> int:
    return min(int(3 * (start + end) / 2), 2)
