"""A small JPEG of an image in the bank. The only files opened are those that the bank itself recorded."""

import io
from contextlib import suppress

import pyarrow.compute as pc

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.images import load_image
from memcap_ray.memory.bank.records import BankImage
from memcap_ray.memory.bank.store import Bank

LONGEST_SIDE = 256


def sources_of(bank: Bank, image_id: str) -> list[str]:
    """The sources that have a live image with this id."""
    tables = (bank.live(record).images(["source", "id"]) for record in bank.manifest.segments)
    return sorted(one for table in tables for one in table.filter(pc.field("id") == image_id)["source"].to_pylist())


def thumbnail(record: BankImage) -> bytes | None:
    """None when the pixels are nowhere to be had."""
    with suppress(InputError):
        data = record.pixels or (record.location and Location(record.location).read_bytes())
        # Another picture may have been saved under that name since.
        if data and digest(data) == record.hash:
            image, file = load_image(data), io.BytesIO()
            image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            image.info.clear()  # or Pillow would copy the original's comment
            image.save(file, "JPEG", quality=85)
            return file.getvalue()
    return None
