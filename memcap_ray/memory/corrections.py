"""Validating a user's examples and corrections, and choosing the similarity threshold of a correction's pin."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.images import ImageInput, load_image
from memcap_ray.data.readers.annotations import MAX_CAPTION, MAX_NAME, NOT_TEXT
from memcap_ray.encoders.base import Features, same_pixels, sketches_match
from memcap_ray.memory.bank.segments import BankImage, serial
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.text.words import sentences

SOURCE = "corrections"
"""The source name under which a bank holds corrections."""
TEXT_SOURCE = "text"
"""The same for captions with no image."""

_COPIES = ((0.5, 50), (0.75, 30))
"""(scale, JPEG quality): about the worst that sharing a picture does to it."""
_LONGEST_SIDE = 448
"""Larger images are degraded from this size, since a copy of a 20-megapixel photo is often a hundredth of it."""


def degraded_copies(image: Image.Image) -> list[Image.Image]:
    copies = []
    for scale, quality in _COPIES:
        factor = scale * min(1, _LONGEST_SIDE / max(image.size))
        file = io.BytesIO()
        size = max(1, round(image.width * factor)), max(1, round(image.height * factor))
        image.resize(size, Image.Resampling.BILINEAR).save(file, "JPEG", quality=quality)
        copies.append(load_image(file.getvalue()))
    return copies


def pin_threshold(copies: Sequence[float], others: Sequence[float]) -> float:
    """Choose a pin's threshold from the image's similarity to its degraded copies and to the bank's nearest images.

    Every one of those copies passes, with room for worse ones, but no further than half-way to the next image.
    An image that is more similar than a copy cannot be told from one, and passes too.
    """
    worst = min(copies)
    next_image = max((other for other in others if other < worst), default=-1.0)
    return worst - min(max((1 - worst) / 2, 0.005), (worst - next_image) / 2)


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


@dataclass(frozen=True)
class CorrectionPlan:
    """The parts of a correction that depend on the bank. It is stored only in a version that gives the same plan."""

    id: str
    threshold: float
    earlier: SimilarImage | None
    """The correction that answers for the image now."""
    lookalikes: list[str]


def plan_correction(
    memory: Memory, features: Features, of_copies: Sequence[float], content_hash: str, id: str | None
) -> CorrectionPlan:
    """Choose a correction's id and threshold. `of_copies` is the image's similarity to each of its degraded copies."""
    [similar], [earlier] = memory.similar_images([features], 16), memory.pins([features])
    threshold = pin_threshold(of_copies, [other.similarity for other in similar])
    alike = lookalikes(memory.bank, similar, threshold, features.sketch)
    return CorrectionPlan(
        correction_id(id, content_hash, features.sketch, earlier, memory.bank), threshold, earlier, alike
    )


def correction_id(
    id: str | None, content_hash: str, sketch: bytes | None, earlier: SimilarImage | None, bank: Bank
) -> str:
    """The id to store a correction under. `earlier` is the correction that answers for the image now.

    A mere lookalike must not replace it unasked. The same pixels must: of two corrections, neither is sure to win.
    """
    if earlier:
        # A huge file's correction may have been made from its full size, and so have a slightly different vector.
        held = bank.image(SOURCE, earlier.image_id)
        same = same_pixels(earlier.similarity, earlier.sketch, sketch) or (held and held.hash == content_hash)
        if id == earlier.image_id or same:
            if id not in (None, earlier.image_id):
                raise InputError(f"this image already has the correction {earlier.image_id!r}: give that id, or none")
            return earlier.image_id
    if id and bank.image(SOURCE, checked_text("an id", id)):
        raise InputError(f"the id {id!r} belongs to another image's correction: choose another, or remove that one")
    return id or content_hash[:16]


def lookalikes(bank: Bank, similar: Sequence[SimilarImage], threshold: float, sketch: bytes | None) -> list[str]:
    """The ids of the bank's other images that would pass for copies of a correction."""
    near = {serial(one.source, one.image_id): one.similarity for one in similar if one.pin is None}
    tables = bank.locate([number for number in near if near[number] >= threshold], ["id", "serial", "sketch"])
    return [
        row["id"]
        for *_, table in tables
        for row in table.to_pylist()
        if sketches_match(row["sketch"], sketch) and not same_pixels(near[row["serial"]], row["sketch"], sketch)
    ]


def file_bytes(image: ImageInput) -> bytes:
    if isinstance(image, Image.Image):
        file = io.BytesIO()
        load_image(image, full_size=True).save(file, "PNG")
        return file.getvalue()
    return image if isinstance(image, bytes) else Location(image).read_bytes()


def bank_image(
    image: ImageInput, source: str, id: str | None, captions: list[str], features: Features, pin: float | None = None
) -> BankImage:
    data = file_bytes(image)
    location = "" if isinstance(image, bytes | Image.Image) else str(Location(image))
    # The bank keeps the pixels that a rebuild could find nowhere else, and always a correction's.
    pixels = data if pin is not None or not location else None
    content = digest(data)
    identity = checked_text("a source", source), checked_text("an id", id or content[:16])
    return BankImage(*identity, content, captions, location, "", features.image_G, pin, pixels, sketch=features.sketch)


def text_identity(caption: str) -> tuple[str, str]:
    """Return the id and the content hash of a caption with no image."""
    return digest(caption)[:16], digest(caption)


def bank_text(caption: str, features: Features) -> BankImage:
    return BankImage(TEXT_SOURCE, *text_identity(caption), [caption], "", "", features.image_G, text_only=True)
