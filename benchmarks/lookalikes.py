"""Pairs of pictures that differ in one word, digit or small logo, and the copies that people make of a picture."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from memcap_ray import Captioner
from memcap_ray.data.images import load_image

CHANGES = ("word", "digit", "logo")
TYPE_SIZES = (12, 14, 18, 24, 36, 72)
"""In pixels. A logo is as high as the type."""
SMALLEST_SCALE, LOWEST_QUALITY = 0.5, 75
_WORDS = (("Left", "Lift"), ("Men", "Man"), ("Mint", "Mild"), ("Red", "Rod"), ("Size M", "Size L"), ("Oat", "Oak"))
_DIGITS = (("200 mg", "400 mg"), ("UK 6", "UK 8"), ("5 kg", "6 kg"), ("No. 3", "No. 8"), ("10 ml", "18 ml"))
_FILTERS = (Image.Resampling.LANCZOS, Image.Resampling.BICUBIC, Image.Resampling.BILINEAR, Image.Resampling.BOX)
_PACKET_SIZES = ((384, 512), (640, 480), (1080, 1440))

Colour = tuple[int, int, int]


class Pair(NamedTuple):
    """Two image files that differ only in their label."""

    first: bytes
    second: bytes
    description: str


class Outcome(NamedTuple):
    copies_missed: int
    """How many copies of the corrected picture did not get its caption."""
    wrong_answers: int
    """How many of the other picture and its copies did."""
    replaced: bool
    """Whether correcting the other picture took the first one's correction away."""


def drawn_packet(random: Random) -> Image.Image:
    width, height = random.choice(_PACKET_SIZES)
    image = Image.new("RGB", (width, height), _colour(random, 225, 255))
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((0.2 * width, 0.1 * height, 0.8 * width, 0.9 * height), width / 20, _colour(random, 0, 255))
    draw.rectangle((0.2 * width, 0.3 * height, 0.8 * width, 0.45 * height), _colour(random, 0, 255))
    draw.text((0.25 * width, 0.15 * height), "ACME", _colour(random, 0, 255), ImageFont.load_default(height / 12))
    return image


def labelled_pair(background: Image.Image, change: str, random: Random) -> Pair:
    """Print two labels that differ by `change` at the same place on a picture, and save both alike."""
    size = random.choice([size for size in TYPE_SIZES if 5 * size < background.width])
    left, top = random.randrange(background.width - 5 * size), random.randrange(background.height - 2 * size)
    ink, paper = random.sample([_colour(random, 0, 70), _colour(random, 190, 255)], 2)
    texts = random.sample(random.choice(_WORDS if change == "word" else _DIGITS), 2)
    logo_sides, quality = random.sample([3, 4, 6], 2), random.choice([None, 85, 95])
    files = []
    for text, sides in zip(texts, logo_sides, strict=True):
        image = background.copy()
        draw = ImageDraw.Draw(image)
        draw.rectangle((left, top, left + 5 * size, top + 2 * size), paper)
        if change == "logo":
            draw.regular_polygon((left + size, top + size, size / 2), sides, fill=ink)
        else:
            draw.text((left + size / 2, top + size / 3), text, ink, ImageFont.load_default(size))
        files.append(_saved(image, quality))
    marks = logo_sides if change == "logo" else texts
    return Pair(*files, f"{change} {marks} at {size} px on {background.size}, JPEG quality {quality}")


def pairs(photos: Sequence[str | Path], count: int, random: Random) -> Iterator[Pair]:
    """Yield labels on these photos or, with none, on drawn packets."""
    for number in range(count):
        background = load_image(random.choice(photos), full_size=True) if photos else drawn_packet(random)
        yield labelled_pair(background, CHANGES[number % len(CHANGES)], random)


def copies(file: bytes, random: Random) -> list[bytes]:
    """Return the poorest copy that must be recognised, and a better one."""
    image = Image.open(io.BytesIO(file)).convert("RGB")
    better = random.uniform(SMALLEST_SCALE, 1), random.randint(LOWEST_QUALITY, 95)
    files = []
    for scale, quality in ((SMALLEST_SCALE, LOWEST_QUALITY), better):
        size = round(image.width * scale), round(image.height * scale)
        files.append(_saved(image.resize(size, random.choice(_FILTERS)), quality))
    return files


def try_pair(captioner: Captioner, pair: Pair, random: Random) -> Outcome:
    """Correct the first picture and caption both, then correct the second too. Both corrections are withdrawn."""
    first = captioner.correct(pair.first, "The first label")
    copies_missed = sum(caption != first.after for caption in captioner.caption(copies(pair.first, random)))
    wrong_answers = captioner.caption([pair.second, *copies(pair.second, random)]).count(first.after)
    second = captioner.correct(pair.second, "The second label")
    replaced = captioner.caption([pair.first, pair.second]) != ["The first label", "The second label"]
    captioner.remove(sorted({first.id, second.id}))
    return Outcome(copies_missed, wrong_answers, replaced)


def _colour(random: Random, lowest: int, highest: int) -> Colour:
    return random.randint(lowest, highest), random.randint(lowest, highest), random.randint(lowest, highest)


def _saved(image: Image.Image, quality: int | None) -> bytes:
    """Return a JPEG file or, with no `quality`, a PNG."""
    file = io.BytesIO()
    if quality:
        image.save(file, "JPEG", quality=quality)
    else:
        image.save(file, "PNG")
    return file.getvalue()
