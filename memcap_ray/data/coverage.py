"""Checking a caption against what a generated scene really holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby, repeat
from typing import Any

from memcap_ray.data.scenes import COLOURS, PLACES, SHAPES, SIZES, SceneObject
from memcap_ray.text.words import sentences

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
