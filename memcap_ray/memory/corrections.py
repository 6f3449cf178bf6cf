"""Storing corrections: deciding which earlier ones they replace, and committing any number as one version."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.encoders.base import Features, sketches_match
from memcap_ray.memory.bank import adding
from memcap_ray.memory.bank.examples import BankImage, Kind, serial
from memcap_ray.memory.bank.removing import Ledger
from memcap_ray.memory.bank.segments import Entries
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.copies import Picture
from memcap_ray.memory.entries import encode_entries, transform_of
from memcap_ray.memory.keys import CaptionContexts, KeyTransform, read_captions
from memcap_ray.memory.pins import Match, stored_file
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.records import bank_image, checked_text
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.memory.stripping import without_metadata
from memcap_ray.models.store import Model

SOURCE = "corrections"
"""The source name under which a bank holds corrections."""
MAX_CORRECTIONS = 10_000
"""The most in one version, since all their entries are held in memory."""
_PLANNED_TOGETHER, _LOOKALIKES = 256, 16


@dataclass(frozen=True)
class Corrections:
    """The outcome of storing corrections. The first three lists have an item for each image."""

    bank_version: int
    ids: list[str | None]
    """None for an image that was skipped."""
    lookalikes: list[list[str]]
    """The ids of the bank's examples that are copies of the image, and so get the caption too."""
    overlaps: list[str | None]
    """The id of an earlier correction of the same picture, if that stays. It stays when the new one is exact."""
    skipped: list[int]
    """The places of the images that were left out, because they had been removed from the bank."""


@dataclass(frozen=True)
class Request:
    """How corrections are to be stored. Where `teach` or `exact` is None, an earlier correction's choice stands."""

    teach: bool | None = None
    exact: bool | None = None
    id: str | None = None
    """The id to store it under. It can be given only for a single correction."""
    restore: bool = False
    """Whether to take images that were removed from the bank."""


@dataclass(frozen=True)
class Drafts:
    """Corrections whose images are encoded and whose captions are read. Nothing in them depends on a version."""

    records: list[BankImage]
    """Each still has its default id."""
    features: list[Features]
    contexts: CaptionContexts | None
    """What a word index needs of the captions. None for a model with no decoder."""
    word_vectors: Mapping[int, np.ndarray]

    def entries(self, transform: KeyTransform | None) -> Entries:
        keys = self.contexts.word_keys(transform) if self.contexts and transform else None
        return Entries(self.records, keys, self.word_vectors)


class _Plan(NamedTuple):
    """How one correction is to be stored: its id, its kind, and what it replaces."""

    id: str
    kind: Kind
    replaces_original: SimilarImage | None
    """The earlier correction that it replaces, if its image is a copy of that one's."""
    overlaps: str | None
    earlier_facts: dict[str, str]


class _StalePlan(Exception):
    """Another writer changed the bank in a way that alters the plan, so it must be made again."""


def draft(model: Model, bank: Bank, features: Sequence[Features], captions: Sequence[str]) -> Drafts:
    """Do the slow part of correcting, which needs no lock: read the captions, and encode their words."""
    records, rule = [], model.manifest.encoder.pixels
    for image, caption in zip(features, captions, strict=True):
        assert image.source is not None
        records.append(bank_image(image.source, SOURCE, None, [caption], image, rule, keep_pixels=True))
    contexts = read_captions(model, [[caption] for caption in captions], features) if model.has_decoder else None
    vectors = encode_entries(model, bank.manifest, None, records, (), bank).word_vectors
    without_regions = [replace(image, vectors_MD=image.vectors_MD[:0].copy()) for image in features]
    return Drafts(records, without_regions, contexts, vectors)


def store(
    model: Model,
    newest: Callable[[], Memory],
    drafts: Sequence[Drafts],
    request: Request,
    add: Callable[..., adding.Added] = adding.add,
) -> Corrections:
    """Store the corrections as one version, planning again if another writer changes what they would replace."""
    records = [record for batch in drafts for record in batch.records]
    features = [image for batch in drafts for image in batch.features]
    first_places = _first_places(records)
    distinct = sorted(set(first_places))
    images = {place: (records[place], features[place]) for place in distinct}

    def check(bank: Bank) -> None:
        if bank.digest == memory.bank.digest:
            return
        if not bank.shares_keys_with(memory.bank) or _plan(newest(), images, request) != plans:
            raise _StalePlan

    while True:
        memory = newest()
        memory.bank.check_model(model.fingerprint, model.source)  # it may have been rebuilt for another
        plans, version = _plan(memory, images, request), memory.bank.version
        planned = {place: _record_for(plan, *images[place], memory.bank) for place, plan in plans.items()}
        lookalikes = _lookalikes(memory, {place: images[place] for place in plans if not plans[place].kind.is_exact})
        entries = Entries.joined([batch.entries(transform_of(memory.bank)) for batch in drafts])
        with suppress(_StalePlan):
            if planned:
                entries = replace(entries.of_images(list(planned)), images=list(planned.values()))
                version = add(memory.bank, entries, True, check).version
            return Corrections(
                bank_version=version,
                ids=[plans[place].id if place in plans else None for place in first_places],
                lookalikes=[lookalikes.get(place, []) for place in first_places],
                overlaps=[plans[place].overlaps if place in plans else None for place in first_places],
                skipped=[place for place, first in enumerate(first_places) if first not in plans],
            )


def _first_places(records: Sequence[BankImage]) -> list[int]:
    """Return, for each record, the place of the first one of the same file."""
    firsts: dict[str, int] = {}
    for place, record in enumerate(records):
        first = firsts.setdefault(record.hash, place)
        if records[first].captions != record.captions:
            raise InputError(f"images {first + 1} and {place + 1} are the same file, with different captions")
    return [firsts[record.hash] for record in records]


DistinctImages = dict[int, tuple[BankImage, Features]]
"""Distinct files, by their places in the request."""


def _plan(memory: Memory, images: DistinctImages, request: Request) -> dict[int, _Plan]:
    """Plan each correction that is to be stored."""
    batches = batched((features for _, features in images.values()), _PLANNED_TOGETHER)
    matches = [match for batch in batches for match in memory.corrections(batch)]
    given_hashes = {record.hash for record, _ in images.values()}
    ledger = Ledger.read(memory.bank)
    tables = memory.bank.locate([serial(SOURCE, record.id) for record, _ in images.values()], ["id"])
    held_ids = {image_id for *_, table in tables for image_id in table["id"].to_pylist()}
    plans: dict[int, _Plan] = {}
    planned_ids: set[str] = set()
    for (place, (record, _)), match in zip(images.items(), matches, strict=True):
        earlier = match.record if match and _replaces(record, match, request, given_hashes, planned_ids) else None
        if not (earlier or request.restore) and ledger.bars(SOURCE, record.id, record.hash):
            continue
        if earlier and request.id not in (None, earlier.image_id):
            raise InputError(f"this image already has the correction {earlier.image_id!r}: give that id, or none")
        if earlier:
            image_id, before = earlier.image_id, earlier.kind
        else:
            # Another picture may have taken over this file's usual id, by naming it.
            image_id = request.id or (record.hash if record.id in held_ids else record.id)
            named = memory.bank.image(SOURCE, image_id) if request.id else None
            if named and not sketches_match(named.sketch, record.sketch):
                raise InputError(
                    f"the id {image_id!r} belongs to another image's correction: choose another, or remove that one"
                )
            before = named.kind if named else Kind.CORRECTION
        kind = Kind.correction(
            teaches=before.teaches if request.teach is None else request.teach,
            exact=before.is_exact if request.exact is None else request.exact,
        )
        original = earlier if match and not match.same_pixels else None
        overlaps = match.record.image_id if match and not earlier else None
        plans[place] = _Plan(
            checked_text("an id", image_id), kind, original, overlaps, earlier.facts if earlier else {}
        )
        planned_ids.add(image_id)
    return plans


def _replaces(record: BankImage, match: Match, request: Request, given_hashes: set[str], planned_ids: set[str]) -> bool:
    """Return whether a correction replaces the earlier one that gives its image's caption now."""
    earlier = match.record
    if earlier.hash == record.hash:
        return True
    if earlier.hash in given_hashes or earlier.image_id in planned_ids:
        return False  # another image of this request replaces it
    return match.same_pixels or not request.exact or request.id == earlier.image_id


def _record_for(plan: _Plan, record: BankImage, features: Features, bank: Bank) -> BankImage:
    """Return the record to store for a plan.

    If it replaces the correction of a copy, the larger of the two files is kept. Only that one has the small print that
    tells a later lookalike from a copy.
    """
    record = replace(record, id=plan.id, kind=plan.kind, facts=record.facts or plan.earlier_facts)
    original, rule = plan.replaces_original, bank.manifest.pixel_rule
    if original and not plan.kind.is_exact and (data := stored_file(original, bank)):
        assert features.source is not None
        if Picture(data, rule).area > Picture(features.source, rule).area:
            kept = bank.image(SOURCE, original.image_id)
            assert kept
            file = {"hash": kept.hash, "location": kept.location, "name": kept.name, "sketch": kept.sketch}
            return replace(record, pixels=without_metadata(data, rule), upload=None, **file)  # type: ignore[arg-type]
    return record


def _lookalikes(memory: Memory, images: DistinctImages) -> dict[int, list[str]]:
    """For each correction, the ids of the bank's examples that are resized or recompressed copies of its image."""
    bank, rule = memory.bank, memory.bank.manifest.pixel_rule
    batches = batched((features for _, features in images.values()), _PLANNED_TOGETHER)
    similar = [near for batch in batches for near in memory.similar_images(batch, _LOOKALIKES)]
    serials = {serial(example.source, example.image_id) for near in similar for example in near}
    tables = bank.locate(list(serials), ["source", "id", "sketch"])
    sketches = {(row["source"], row["id"]): row["sketch"] for *_, table in tables for row in table.to_pylist()}

    def is_copy(example: SimilarImage, record: BankImage, picture: Picture) -> bool:
        if example.kind != Kind.EXAMPLE or example.hash == record.hash:
            return False
        if not sketches_match(sketches.get((example.source, example.image_id)), record.sketch):
            return False
        with suppress(InputError):
            other = Picture(stored_file(example, bank) or b"", rule)
            return not picture.has_same_pixels(other) and picture.is_copy_of(other)
        return False

    copies = {}
    for (place, (record, features)), near in zip(images.items(), similar, strict=True):
        assert features.source is not None
        picture = Picture(features.source, rule)
        copies[place] = [example.image_id for example in near if is_copy(example, record, picture)]
    return copies
