"""Finding an image's own caption: that of its correction, or of the example that it is.

The whole-image vector finds the candidates, the sketch rules most of them out, and the pixels decide. The vector alone
is not enough: two tiles of one forest can be nearer to each other than either is to its own JPEG copy.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from memcap_ray.core.errors import InputError
from memcap_ray.encoders.base import Features, sketches_match
from memcap_ray.memory.bank.examples import Kind
from memcap_ray.memory.bank.segments import read_upload
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.copies import Picture
from memcap_ray.memory.retrieval.neighbours import SimilarImage

CORRECTIONS_CHECKED = 64
"""A poor copy can be nearer to many lookalikes than to its own correction."""
EXAMPLES_CHECKED = 8
_SAME_FILE_FROM, _SAME_PIXELS_FROM = 0.9, 0.99
"""The least similarities at which files, and pixels, are compared. Another precision moves a vector a little."""


class Match(NamedTuple):
    record: SimilarImage
    same_pixels: bool
    """False for a resized or recompressed copy."""


def find_correction(image: Features, corrections: Sequence[SimilarImage], bank: Bank) -> Match | None:
    """Return the correction of this file, or else of these pixels, or else of a picture that this is a copy of.

    An image that passes for a copy of two pictures with different captions is too poor to tell, and gets neither.
    """
    picture = _picture_of(image, bank)
    if own := _same_file(image, picture, corrections):
        return Match(own, same_pixels=True)
    if picture is None:
        return None
    alike = [record for record in corrections if sketches_match(record.sketch, image.sketch)]
    copies = []
    with suppress(InputError):  # stored features can outlive their file
        for record, stored in _pictures(alike, bank):
            if picture.has_same_pixels(stored):
                return Match(record, same_pixels=True)
            if not record.kind.is_exact and picture.is_copy_of(stored):
                copies.append(record)
    return Match(copies[0], same_pixels=False) if len({record.captions[0] for record in copies}) == 1 else None


def find_example(image: Features, similar: Sequence[SimilarImage], bank: Bank) -> SimilarImage | None:
    """Return the example that is this file, or else one that has these very pixels."""
    picture = _picture_of(image, bank)
    near = [
        record
        for record in similar[:EXAMPLES_CHECKED]
        if record.kind == Kind.EXAMPLE and record.similarity >= _SAME_FILE_FROM
    ]
    if own := _same_file(image, picture, near):
        return own
    if picture is None:
        return None
    nearest = [record for record in near[:2] if record.similarity >= _SAME_PIXELS_FROM]
    with suppress(InputError):
        return next((record for record, stored in _pictures(nearest, bank) if picture.has_same_pixels(stored)), None)
    return None


def stored_file(record: SimilarImage, bank: Bank) -> bytes | None:
    """Return a record's image file, or None if it is lost."""
    with suppress(InputError):
        if record.upload:
            return read_upload(bank.location, record.upload)
        if record.location and record.kind == Kind.EXAMPLE:  # this spares reading the bank's whole table of images
            return bank.original_file(record.location, record.hash)
        return next((data for _, data in bank.files([(record.source, record.image_id)])), None)
    return None


def _picture_of(image: Features, bank: Bank) -> Picture | None:
    return None if image.source is None else Picture(image.source, bank.manifest.pixel_rule)


def _same_file(image: Features, picture: Picture | None, records: Sequence[SimilarImage]) -> SimilarImage | None:
    if not records:
        return None
    with suppress(InputError):
        content_hash = image.hash or (picture and picture.file_hash)
        return next((record for record in records if record.hash == content_hash), None)
    return None


def _pictures(records: Sequence[SimilarImage], bank: Bank) -> Iterator[tuple[SimilarImage, Picture]]:
    """Yield each record whose file can be read, with its picture. Any other can be matched only by its hash."""
    for record in records:
        if data := stored_file(record, bank):
            picture = Picture(data, bank.manifest.pixel_rule)
            try:
                picture.pixels  # noqa: B018
            except InputError:
                continue
            yield record, picture
