"""What a generated scene can hold, and how it is drawn."""

import math
from collections.abc import Iterable
from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw

COMMON_SHAPES = ("circle", "square", "triangle", "diamond", "ring")
RESERVED_SHAPE = "star"
"""Drawn only when a config asks for it, so that a model trained on the default scenes has never seen one."""
SHAPES = (*COMMON_SHAPES, RESERVED_SHAPE)
COLOURS = {
    "red": (220, 50, 50),
    "orange": (245, 135, 30),
    "yellow": (240, 205, 35),
    "green": (45, 165, 85),
    "blue": (45, 110, 220),
    "purple": (145, 70, 190),
}
SIZES = {"small": 0.23, "large": 0.39}
"""The radius, as a fraction of a cell's side."""
PLACES = ("top left", "top", "top right", "left", "centre", "right", "bottom left", "bottom", "bottom right")
"""The cells of a 3x3 grid, in reading order."""

SIDE = 144
_SUPERSAMPLING = 3
# The corners' distances from the centre, in radii, and the first corner's angle from straight up.
_POLYGONS = {
    "square": ([1.13] * 4, math.pi / 4),
    "triangle": ([1.1] * 3, 0.0),
    "diamond": ([1.08] * 4, 0.0),
    "star": ([1.12, 0.5] * 5, 0.0),
}


class SceneObject(NamedTuple):
    size: str
    colour: str
    shape: str
    place: str


def draw_scene(objects: Iterable[SceneObject], random: Random) -> Image.Image:
    """Each object lies wholly inside its cell. `random` varies the paper's tint, and each object's size and offset."""
    side = SIDE * _SUPERSAMPLING
    cell = side / 3
    paper = tuple(random.randint(242, 252) for _ in "RGB")
    image = Image.new("RGB", (side, side), paper)
    pen = ImageDraw.Draw(image)
    for size, colour, shape, place in objects:
        radius = cell * SIZES[size] * random.uniform(0.95, 1.05)
        play = 0.49 * cell - 1.12 * radius
        row, column = divmod(PLACES.index(place), 3)
        x, y = ((index + 0.5) * cell + random.uniform(-play, play) for index in (column, row))
        if shape in _POLYGONS:
            pen.polygon(_corners(shape, x, y, radius), COLOURS[colour])
        else:
            pen.circle((x, y), 0.92 * radius, COLOURS[colour])
            if shape == "ring":
                pen.circle((x, y), 0.52 * radius, paper)
    return image.reduce(_SUPERSAMPLING)


def _corners(shape: str, x: float, y: float, radius: float) -> list[tuple[float, float]]:
    reaches, start = _POLYGONS[shape]
    polar = [(radius * reach, start + math.tau * index / len(reaches)) for index, reach in enumerate(reaches)]
    return [(x + reach * math.sin(angle), y - reach * math.cos(angle)) for reach, angle in polar]
