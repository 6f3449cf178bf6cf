"""Turning a user's images and captions into the records that a bank stores, and validating their text."""

from dataclasses import replace
from functools import partial

from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import now
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.images import ImageInput, NamedBytes, load_image, read_image_file
from memcap_ray.data.pixels import USUAL_RULE, PixelRule
from memcap_ray.data.placeholders import GAP_MARK
from memcap_ray.data.readers.annotations import MAX_CAPTION, MAX_NAME, NOT_TEXT
from memcap_ray.encoders.base import Features
from memcap_ray.memory.bank.examples import BankImage, Kind, default_id
from memcap_ray.memory.stripping import as_png, without_metadata
from memcap_ray.text.words import sentences

TEXT_SOURCE = "text"
"""The source name under which a bank holds captions with no image."""


def checked_text(what: str, text: str, limit: int = MAX_NAME) -> str:
    if len(text) > limit:
        raise InputError(f"{what} has at most {limit:,} characters, and this has {len(text):,}")
    if invalid := NOT_TEXT.search(text):
        raise InputError(f"{what} cannot hold {invalid[0]!r}, which is not a character of UTF-8 text")
    return text.strip()


def checked_caption(caption: str) -> str:
    if not sentences(text := checked_text("a caption", caption, MAX_CAPTION)):
        raise InputError(f"a caption needs at least one word, and {caption!r} has none")
    if GAP_MARK in text:
        raise InputError(f"{caption!r} still has a gap: fill in or delete each {GAP_MARK}")
    return text


def file_bytes(image: ImageInput, rule: PixelRule) -> bytes:
    if isinstance(image, Image.Image):
        return as_png(load_image(image, full_size=True, rule=rule))
    return image if isinstance(image, bytes) else read_image_file(image)


def bank_image(
    image: ImageInput,
    source: str,
    id: str | None,
    captions: list[str],
    features: Features,
    rule: PixelRule = USUAL_RULE,
    keep_pixels: bool = False,
) -> BankImage:
    """Make an image's record.

    The bank keeps the image's file if it has no path, or if `keep_pixels` is set. Metadata is taken out of it first.
    """
    data = file_bytes(image, rule)
    location = "" if isinstance(image, bytes | Image.Image) else str(Location(image))
    content_hash = digest(data)
    name = image.name if isinstance(image, NamedBytes) else location.rpartition("/")[2]
    record = BankImage(
        source=checked_text("a source", source),
        id=checked_text("an id", id or default_id(content_hash)),
        hash=content_hash,
        captions=captions,
        location=location,
        dataset="",
        vector=features.image_G,
        sketch=features.sketch,
        added=now(),
        facts=dict(features.facts),
        name=NOT_TEXT.sub("", name or "")[:MAX_NAME] or None,
    )
    if not location:
        return replace(record, pixels=without_metadata(data, rule))
    if keep_pixels:  # read again as it is stored, so that thousands of files are not held in memory
        return replace(record, pixels=partial(_kept_file, location, rule), upload=digest(without_metadata(data, rule)))
    return record


def _kept_file(location: str, rule: PixelRule) -> bytes:
    return without_metadata(read_image_file(location), rule)


def text_identity(caption: str) -> tuple[str, str]:
    """Return the id and the content hash of a caption with no image."""
    return default_id(digest(caption)), digest(caption)


def bank_text(caption: str, features: Features) -> BankImage:
    identity = text_identity(caption)
    return BankImage(TEXT_SOURCE, *identity, [caption], "", "", features.image_G, Kind.TEXT, added=now())
