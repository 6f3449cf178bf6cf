"""Turning a user's images and captions into the records that a bank stores, and validating their text."""

import io

from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import now
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.images import ImageInput, NamedBytes, load_image
from memcap_ray.data.pixels import USUAL_RULE, PixelRule
from memcap_ray.data.readers.annotations import MAX_CAPTION, MAX_NAME, NOT_TEXT
from memcap_ray.encoders.base import Features
from memcap_ray.memory.bank.segments import BankImage
from memcap_ray.text.words import sentences

TEXT_SOURCE = "text"
"""The source name under which a bank holds captions with no image."""


def checked_text(what: str, text: str, limit: int = MAX_NAME) -> str:
    if len(text) > limit:
        raise InputError(f"{what} has at most {limit:,} characters, and this has {len(text):,}")
    if found := NOT_TEXT.search(text):
        raise InputError(f"{what} cannot hold {found[0]!r}, which is not a character of UTF-8 text")
    return text.strip()


def checked_caption(caption: str) -> str:
    if not sentences(text := checked_text("a caption", caption, MAX_CAPTION)):
        raise InputError(f"a caption needs at least one word, and {caption!r} has none")
    return text


def file_bytes(image: ImageInput, rule: PixelRule) -> bytes:
    if isinstance(image, Image.Image):
        file = io.BytesIO()
        load_image(image, full_size=True, rule=rule).save(file, "PNG")
        return file.getvalue()
    return image if isinstance(image, bytes) else Location(image).read_bytes()


def bank_image(
    image: ImageInput,
    source: str,
    id: str | None,
    captions: list[str],
    features: Features,
    rule: PixelRule = USUAL_RULE,
) -> BankImage:
    data = file_bytes(image, rule)
    location = "" if isinstance(image, bytes | Image.Image) else str(Location(image))
    pixels = None if location else data  # the bank keeps those that a rebuild could find nowhere else
    content, name = digest(data), image.name if isinstance(image, NamedBytes) else location.rpartition("/")[2]
    name = NOT_TEXT.sub("", name or "")[:MAX_NAME] or None
    identity = checked_text("a source", source), checked_text("an id", id or content[:16])
    return BankImage(
        *identity,
        content,
        captions,
        location,
        "",
        features.image_G,
        None,
        pixels,
        features.sketch,
        added=now(),
        name=name,
    )


def text_identity(caption: str) -> tuple[str, str]:
    """Return the id and the content hash of a caption with no image."""
    return digest(caption)[:16], digest(caption)


def bank_text(caption: str, features: Features) -> BankImage:
    identity = text_identity(caption)
    return BankImage(TEXT_SOURCE, *identity, [caption], "", "", features.image_G, text_only=True, added=now())
