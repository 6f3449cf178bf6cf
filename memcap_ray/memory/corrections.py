"""Storing corrections: choosing their ids against what the bank holds, and committing any number as one version."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.encoders.base import Features, same_pixels, sketch, sketches_match
from memcap_ray.memory.bank import adding
from memcap_ray.memory.bank.segments import BankImage, Entries, read_upload, serial
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.keys import CaptionContexts, read_captions
from memcap_ray.memory.pins import LEAST_SIMILARITY, Detail, Pixels
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.records import bank_image, checked_text
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.models.store import Model

SOURCE = "corrections"
"""The source name under which a bank holds corrections."""
MAX_CORRECTIONS = 10_000
"""The most in one version, since all their entries are held in memory."""
_PLANNED_TOGETHER, _LOOKALIKES = 256, 16


@dataclass(frozen=True)
class Corrections:
    """The outcome of storing corrections. Each list has an item for each image."""

    bank_version: int
    ids: list[str]
    lookalikes: list[list[str]]
    """The ids of other images in the bank that pass for copies, and so would get the caption too."""
    overlaps: list[str | None]
    """An earlier correction that the image passed for. It stays, for the images that are nearer to it."""


@dataclass(frozen=True)
class Drafts:
    """Corrections whose images are encoded and whose captions are read. Nothing in them depends on the bank."""

    records: list[BankImage]
    """Each id is still the default."""
    features: list[Features]
    contexts: CaptionContexts


def draft(model: Model, features: Sequence[Features], captions: Sequence[str], teach: bool, exact: bool) -> Drafts:
    records = []
    for one, caption in zip(features, captions, strict=True):
        assert one.source is not None
        record = bank_image(one.source, SOURCE, None, [caption], one, rule := model.manifest.encoder.pixels)
        pixels = Pixels(one.source, rule)
        match: dict[str, Any] = {"exact": pixels.exact} if exact else {"detail": Detail.of(pixels.small).to_bytes()}
        kept = record.pixels or Location(record.location)
        records.append(replace(record, pin=LEAST_SIMILARITY, pixels=kept, untaught=None if teach else True, **match))
    contexts = read_captions(model, [record.captions for record in records], features)
    return Drafts(records, [replace(one, vectors_MD=one.vectors_MD[:0].copy()) for one in features], contexts)


class _StalePlan(Exception):
    """Another writer changed the bank in a way that alters the plan, so it must be made again."""


def store(
    newest: Callable[[], Memory],
    drafts: Sequence[Drafts],
    id: str | None = None,
    add: Callable[..., adding.Added] = adding.add,
) -> Corrections:
    """Store the corrections as one version, in a bank that still gives the same ids. `id` is for a single one."""
    records = [record for some in drafts for record in some.records]
    features = [one for some in drafts for one in some.features]
    places: dict[str, int] = {}
    for place, record in enumerate(records, 1):
        if (first := places.setdefault(record.hash, place)) != place:
            raise InputError(f"images {first} and {place} are the same file, which can have one correction")

    def check(bank: Bank) -> None:
        if bank.digest != memory.bank.digest and (
            not bank.shares_keys_with(memory.bank) or _plan(newest(), records, features, id) != (ids, overlaps)
        ):
            raise _StalePlan

    while True:
        memory = newest()
        (ids, overlaps), alike = _plan(memory, records, features, id), _lookalikes(memory, records, features)
        entries = Entries.joined([some.contexts.entries(memory.transform, some.records) for some in drafts])
        entries = replace(entries, images=[replace(record, id=one) for record, one in zip(records, ids, strict=True)])
        with suppress(_StalePlan):
            return Corrections(add(memory.bank, entries, True, check).version, ids, alike, overlaps)


def _plan(
    memory: Memory, records: Sequence[BankImage], features: Sequence[Features], id: str | None
) -> tuple[list[str], list[str | None]]:
    """Return each correction's id, and the earlier correction that it overlaps and does not replace."""
    earlier = [pin for some in batched(features, _PLANNED_TOGETHER) for pin in memory.pins(some)]
    given = {record.hash for record in records}
    tables = memory.bank.locate([serial(SOURCE, record.id) for record in records], ["id", "hash"])
    held = {row["id"]: row["hash"] for *_, table in tables for row in table.to_pylist()}
    ids: dict[str, None] = {}
    for record, pin in zip(records, earlier, strict=True):
        if held.get(record.id, record.hash) != record.hash:  # a copy's correction has taken over this file's id
            record = replace(record, id=record.hash)
        # When the earlier one's own file is corrected too, or another copy has taken its place, this is a new one.
        taken = pin and pin.hash != record.hash and (pin.hash in given or pin.image_id in ids)
        ids[_id_for(record, id, None if taken else pin, memory.bank)] = None
    return list(ids), [pin.image_id if pin and pin.image_id not in ids else None for pin in earlier]


def _id_for(record: BankImage, id: str | None, earlier: SimilarImage | None, bank: Bank) -> str:
    """Choose the id to store a correction under. `earlier` is the correction that answers for the image now.

    A mere lookalike must not replace it unasked. The same pixels must: of two corrections, neither is sure to win.
    """
    if earlier:
        alike = same_pixels(earlier.similarity, earlier.sketch, record.sketch) and not record.exact
        if id == earlier.image_id or alike or earlier.exact or earlier.hash == record.hash:
            if id not in (None, earlier.image_id):
                raise InputError(f"this image already has the correction {earlier.image_id!r}: give that id, or none")
            return earlier.image_id
    if id and bank.image(SOURCE, checked_text("an id", id)):
        raise InputError(f"the id {id!r} belongs to another image's correction: choose another, or remove that one")
    return checked_text("an id", id or record.id)


def _lookalikes(memory: Memory, records: Sequence[BankImage], features: Sequence[Features]) -> list[list[str]]:
    """For each correction, the ids of the bank's examples that are other pictures and would pass for copies."""
    similar = [
        near for some in batched(features, _PLANNED_TOGETHER) for near in memory.similar_images(some, _LOOKALIKES)
    ]
    near = [{serial(one.source, one.image_id): one.similarity for one in some if one.pin is None} for some in similar]
    columns = ["serial", "id", "sketch", "location", "upload"]
    tables = memory.bank.locate(list({number for some in near for number in some}), columns)
    rows = {row["serial"]: row for *_, table in tables for row in table.to_pylist()}

    def passes(record: BankImage, row: dict[str, Any], similarity: float) -> bool:
        if not (record.detail and sketches_match(row["sketch"], record.sketch)):
            return False
        if similarity < LEAST_SIMILARITY or same_pixels(similarity, row["sketch"], record.sketch):
            return False
        try:
            source = read_upload(memory.bank.location, row["upload"]) if row["upload"] else row["location"]
            pixels = Pixels(source, memory.bank.manifest.pixel_rule).small
        except InputError:
            return row["sketch"] is not None
        itself = row["sketch"] is None and same_pixels(similarity, sketch(pixels), record.sketch)
        return not itself and Detail.from_bytes(record.detail).passes(pixels)

    return [
        [rows[number]["id"] for number in some if number in rows and passes(record, rows[number], some[number])]
        for record, some in zip(records, near, strict=True)
    ]
