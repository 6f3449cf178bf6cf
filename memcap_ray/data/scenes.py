"""Generated scenes of coloured shapes, which need no download, and checking a caption against their known contents."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, repeat
from random import Random
from typing import Any, Literal, NamedTuple, Self

from PIL import Image, ImageDraw
from pydantic import Field, model_validator

from memcap_ray.core.config import Section
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.data.dataset import SPLITS, Dataset, Example, hashed_split
from memcap_ray.text.words import sentences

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
    """Draw each object inside its cell. `random` varies the background, and each object's size and offset."""
    side = SIDE * _SUPERSAMPLING
    cell = side / 3
    background = tuple(random.randint(242, 252) for _ in "RGB")
    image = Image.new("RGB", (side, side), background)
    pen = ImageDraw.Draw(image)
    for size, colour, shape, place in objects:
        radius = cell * SIZES[size] * random.uniform(0.95, 1.05)
        jitter = 0.49 * cell - 1.12 * radius
        row, column = divmod(PLACES.index(place), 3)
        x, y = ((index + 0.5) * cell + random.uniform(-jitter, jitter) for index in (column, row))
        if shape in _POLYGONS:
            pen.polygon(_corners(shape, x, y, radius), COLOURS[colour])
        else:
            pen.circle((x, y), 0.92 * radius, COLOURS[colour])
            if shape == "ring":
                pen.circle((x, y), 0.52 * radius, background)
    return image.reduce(_SUPERSAMPLING)


def _corners(shape: str, x: float, y: float, radius: float) -> list[tuple[float, float]]:
    radii, start = _POLYGONS[shape]
    polar = [(radius * distance, start + math.tau * index / len(radii)) for index, distance in enumerate(radii)]
    return [(x + distance * math.sin(angle), y - distance * math.cos(angle)) for distance, angle in polar]


# A one-sentence caption is an opening, then a list with one clause for each object.
_SENTENCES = (
    ("", "a {size} {colour} {shape} {at} the {place}"),
    ("there is ", "a {size} {colour} {shape} {at} the {place}"),
    ("we see ", "a {size} {colour} {shape} {at} the {place}"),
    ("", "the {place} has a {size} {colour} {shape}"),
    ("", "{at} the {place} is a {size} {colour} {shape}"),
)
_PARAGRAPH_SENTENCES = (
    "A {size} {colour} {shape} occupies the {place}.",
    "The {place} has a {size} {colour} {shape}.",
    "The {place} shows a {size} {colour} {shape}.",
)


class ScenesConfig(Section):
    train: int = Field(600, ge=0, le=1_000_000)
    val: int = Field(60, ge=0, le=1_000_000)
    test: int = Field(60, ge=0, le=1_000_000)
    seed: int = 0
    min_objects: int = Field(1, ge=1, le=len(PLACES))
    max_objects: int = Field(3, ge=1, le=len(PLACES))
    style: Literal["sentence", "paragraph"] = "sentence"
    """Several one-sentence captions for each image, or one paragraph with a sentence for each object."""
    captions: int = Field(3, ge=1, le=len(_SENTENCES))
    """How many captions an image has in the sentence style."""
    shapes: tuple[str, ...] = Field(COMMON_SHAPES, min_length=1)
    required_shape: str | None = None
    """Every scene has at least one of these. It need not be among `shapes`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_objects > self.max_objects:
            raise ValueError(f"min_objects ({self.min_objects}) is more than max_objects ({self.max_objects})")
        for shape in (*self.shapes, self.required_shape):
            if shape is not None and shape not in SHAPES:
                raise ValueError(f"there is no shape {shape!r}; the shapes are {', '.join(SHAPES)}")
        return self


def generate_scenes(config: ScenesConfig, out: Where, name: str = "scenes") -> Dataset:
    """Draw and store a dataset of scenes. It is deterministic, and each split is independent of the others' sizes."""
    # Each config draws into its own folder, so an interrupted run cannot spoil the dataset that it is replacing.
    folder = Location(out) / f"images-{digest(config.model_dump_json())[:8]}"
    return Dataset.write(out, name, (example for split in SPLITS for example in _examples(config, split, folder)))


def _examples(config: ScenesConfig, split: str, folder: Location) -> Iterator[Example]:
    random = Random(f"{config.seed} {split}")
    used: set[tuple[SceneObject, ...]] = set()
    for index in range(getattr(config, split)):
        objects = _choose(config, split, used, random)
        used.add(objects)
        png = io.BytesIO()
        draw_scene(objects, random).save(png, "PNG", compress_level=3)
        file = folder / f"{split}-{index:05}.png"
        file.write_bytes(png.getvalue())
        truth = {"objects": [thing._asdict() for thing in objects]}
        yield Example(file.name, str(file), digest(png.getvalue()), _describe(config, objects, random), split, truth)


def _choose(
    config: ScenesConfig, split: str, used: set[tuple[SceneObject, ...]], random: Random
) -> tuple[SceneObject, ...]:
    """Draw random objects until they hash to this split, so that no config or seed trains on a test scene."""
    count = random.randint(config.min_objects, config.max_objects)
    repeats = 0
    while True:
        shapes = random.choices(config.shapes, k=count)
        if config.required_shape:
            shapes[random.randrange(count)] = config.required_shape
        cells = sorted(random.sample(range(len(PLACES)), count))
        objects = tuple(
            SceneObject(random.choice(list(SIZES)), random.choice(list(COLOURS)), shape, PLACES[cell])
            for shape, cell in zip(shapes, cells, strict=True)
        )
        if hashed_split(" ".join(map(" ".join, objects))) == split:
            # There are only a few hundred one-object scenes, so a large split has to draw some of them twice.
            if objects not in used or repeats == 10:
                return objects
            repeats += 1


def _describe(config: ScenesConfig, objects: tuple[SceneObject, ...], random: Random) -> list[str]:
    if config.style == "paragraph":
        return [" ".join(_fill(random.choice(_PARAGRAPH_SENTENCES), thing) for thing in objects)]
    captions = []
    for opening, clause in random.sample(_SENTENCES, config.captions):
        *others, last = (_fill(clause, thing) for thing in objects)
        listed = f"{', '.join(others)} and {last}" if others else last
        captions.append(f"{opening}{listed}.".capitalize())
    return captions


def _fill(template: str, thing: SceneObject) -> str:
    preposition = {"centre": "in", "left": "on", "right": "on"}.get(thing.place, "at")
    return template.format(at=preposition, **thing._asdict())


_PLACE_WORDS = {word for place in PLACES for word in place.split()}


@dataclass(frozen=True)
class Coverage:
    """Counts for one caption. Saying the same thing twice counts once."""

    objects: int
    covered: int
    """Objects mentioned with the right shape, colour and place, whatever the size."""
    invented: int
    """Mentions whose shape, colour and place fit no object. One that omits the colour or place is among them."""
    wrong_size: int
    """Covered objects that the caption gives the other size."""


def mentioned_objects(caption: str) -> list[SceneObject]:
    """Return an object for each shape word, in order. An attribute that is not stated is an empty string."""
    return [thing for clause in _clauses(caption) for thing in _mentions(clause)]


def coverage(caption: str, truth: dict[str, Any]) -> Coverage:
    """Compare a caption with a scene's `Example.truth`."""
    sizes = {(thing["colour"], thing["shape"], thing["place"]): thing["size"] for thing in truth["objects"]}
    mentions = [((thing.colour, thing.shape, thing.place), thing.size) for thing in mentioned_objects(caption)]
    said = {key for key, _ in mentions}
    wrong_size = {key for key, size in mentions if size and key in sizes and size != sizes[key]}
    return Coverage(len(sizes), len(said & sizes.keys()), len(said - sizes.keys()), len(wrong_size))


def _clauses(caption: str) -> Iterator[list[str]]:
    for sentence in sentences(caption.lower()):
        yield from (list(run) for between, run in groupby(sentence, lambda word: word in (",", "and")) if not between)


def _mentions(clause: list[str]) -> Iterator[SceneObject]:
    places = [" ".join(run) for is_place, run in groupby(clause, _PLACE_WORDS.__contains__) if is_place]
    things, size, colour = [], "", ""
    for word in clause:
        if word in SIZES:
            size = word
        elif word in COLOURS:
            colour = word
        elif word in SHAPES:
            things.append((size, colour, word))
            size = colour = ""
    for (size, colour, shape), place in zip(things, chain(places, repeat("")), strict=False):
        yield SceneObject(size, colour, shape, place)
