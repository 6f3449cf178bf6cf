"""The workers behind a bank job: those that turn images into entries, and those that merge entries into segments."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from memcap_ray.cluster.pool import SPREAD_FROM_IMAGES, cluster_for, run_on_pool
from memcap_ray.cluster.sharing import require_shared
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import Progress, log
from memcap_ray.core.storage import Location, digest
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.store import Address, read_features
from memcap_ray.memory.bank import transaction
from memcap_ray.memory.bank.examples import BankImage, Kind, bank_images
from memcap_ray.memory.bank.manifest import SegmentRecord
from memcap_ray.memory.bank.segments import BufferedSegment, Segment, Slice, read_upload
from memcap_ray.memory.keys import KeyTransform, encode_entries
from memcap_ray.models.store import Model

SPREAD_FROM_KEYS = 1 << 19
"""This process merges fewer keys than this sooner than actors could start."""
NO_VECTOR = np.zeros(0, np.float16)

_IMAGE_FIELDS = ("source", "id", "hash", "captions", "location", "added")
# An image is given by its own fields or, in a rebuild, by its row in a segment. The last three locate its features.
_BATCH_SCHEMA = pa.schema(
    {
        "batch": pa.int32(),
        **{name: pa.list_(pa.string()) if name == "captions" else pa.string() for name in _IMAGE_FIELDS},
        "segment": pa.string(),
        "segment_row": pa.int64(),
        "dataset": pa.string(),
        "features_folder": pa.string(),
        "features_address": pa.struct({"file": pa.string(), "row": pa.int64()}),
    }
)


@dataclass(frozen=True)
class Stored:
    """Where an image's features lie."""

    dataset: str
    folder: Location
    address: Address


@dataclass(frozen=True)
class Batch:
    images: list[BankImage] | Slice
    """Their vectors are ignored. A slice is read by the worker, so that a rebuild's driver holds no captions."""
    stored: list[Stored | None]
    """For each image; None when its features must be made from its pixels."""

    def to_table(self, number: int) -> pa.Table:
        rows: list[dict[str, Any]]
        if isinstance(self.images, Slice):
            rows = [{"segment": self.images.segment.name, "segment_row": row} for row in self.images.rows_I.tolist()]
        else:
            rows = [{name: getattr(image, name) for name in _IMAGE_FIELDS} for image in self.images]
        for row, place in zip(rows, self.stored, strict=True):
            row["batch"] = number
            if place:
                row.update(dataset=place.dataset, features_folder=place.folder.uri, features_address=place.address)
        return pa.Table.from_pylist(rows, _BATCH_SCHEMA)

    @classmethod
    def from_table(cls, table: pa.Table, segments: Mapping[str, Segment]) -> Self:
        rows = table.to_pylist()
        stored = [
            Stored(row["dataset"], Location(row["features_folder"]), Address(**row["features_address"]))
            if row["features_folder"]
            else None
            for row in rows
        ]
        if segment := rows[0]["segment"]:
            return cls(Slice.of(segments[segment]).where(table["segment_row"].to_numpy()), stored)
        images = table.select(_IMAGE_FIELDS).to_pylist()
        return cls([BankImage(**fields, dataset="", vector=NO_VECTOR) for fields in images], stored)


class BatchReader:
    """Reads a batch's images and their features."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def __call__(self, batch: Batch) -> tuple[list[BankImage], list[Features]]:
        images = list(bank_images(batch.images.images())) if isinstance(batch.images, Slice) else batch.images
        bank = batch.images.segment.folder.parent if isinstance(batch.images, Slice) else None
        found: dict[Stored, Features] = {}
        for folder in {place.folder for place in batch.stored if place}:
            places = [place for place in batch.stored if place and place.folder == folder]
            found.update(zip(places, read_features(folder, [place.address for place in places]), strict=True))
        pairs = list(zip(images, batch.stored, strict=True))
        features = [found[place] if place else self.from_pixels(image, bank) for image, place in pairs]
        return [
            replace(
                image,
                vector=one.image_G,
                sketch=one.sketch or image.sketch,
                dataset=place.dataset if place else image.dataset,
            )
            for (image, place), one in zip(pairs, features, strict=True)
        ], features

    def from_pixels(self, image: BankImage, bank: Location | None) -> Features:
        if image.kind == Kind.TEXT:
            return self.model.text_features(image.captions)[0]
        data = kept = read_upload(bank, image.upload) if bank and image.upload else image.pixels
        assert not callable(data)
        if data is None and image.location and Location(image.location).exists():
            data = Location(image.location).read_bytes()
        if data is None or (kept is None and digest(data) != image.hash):
            raise InputError(
                f"cannot encode image {image.id!r} from {image.source!r} again: it is no longer in the dataset "
                f"{image.dataset or '(none)'} or the file {image.location or '(none)'}. Name a dataset that has it "
                "with --data, or remove it from the bank"
            )
        return self.model.encode([self.model.load_image(data, image.id)])[0]


def spread_from(model: Model) -> int:
    """Return the fewest images for a cluster. Each worker would encode an n-gram model's words again."""
    return 50_000 if model.is_ngram else SPREAD_FROM_IMAGES


def encode_batches(model: Model, transform: KeyTransform, batches: Sequence[Batch], folder: Location) -> list[Segment]:
    """Write each batch's entries as a segment in `folder`. Return them in the batches' order, whoever wrote them."""
    images = sum(len(batch.stored) for batch in batches)
    segments = {one.images.segment.name: one.images.segment for one in batches if isinstance(one.images, Slice)}
    tables, progress, names = [one.to_table(n) for n, one in enumerate(batches)], Progress("Remembered", images), {}
    with cluster_for(images, spread_from(model)) as on_ray:
        # An actor loads its own copy of the model.
        worker = partial(
            _EntryWriter, model.source if on_ray else model, model.fingerprint, transform, segments, folder
        )
        for done in run_on_pool(worker, tables, on_ray):
            [row] = done.to_pylist()
            names[row["batch"]] = row["segment"]
            progress.advance(len(batches[row["batch"]].stored))
    return [Segment(folder, names[number]) for number in range(len(batches))]


class _EntryWriter:
    """Writes one segment for each batch of images, and returns its name."""

    def __init__(
        self,
        model: Model | str,
        fingerprint: str,
        transform: KeyTransform,
        segments: Mapping[str, Segment],
        folder: Location,
        device: str | None,
    ) -> None:
        self.model = Model.load(model, device) if isinstance(model, str) else model
        if self.model.fingerprint != fingerprint:
            raise InputError(f"the model at {self.model.source} was replaced while the job ran")
        self.transform, self.segments, self.folder, self.read = transform, segments, folder, BatchReader(self.model)

    def __call__(self, images: pa.Table) -> pa.Table:
        entries = encode_entries(self.model, self.transform, *self.read(Batch.from_table(images, self.segments)))
        if not self.folder.exists():  # on a node that joined after the job's check
            raise InputError(f"a worker cannot see {self.folder}: a bank must be on storage that every node shares")
        part = Segment(self.folder, uuid.uuid4().hex)
        try:
            part.write([Slice.of(BufferedSegment(entries))])
        except OSError as error:
            raise MemcapError(f"cannot write to {self.folder}: {error}. The bank is as it was") from None
        return pa.table({"batch": images["batch"][:1], "segment": [part.name]})


def run_merges(merges: Sequence[transaction.Merge]) -> list[SegmentRecord]:
    """Write the merges' segments, side by side if they are large, and return their records in order."""
    keys = sum(part.size for merge in merges for part in merge.slices)
    log.info("Writing %d keys; new segments: %d", keys, len(merges))
    # One merge cannot be shared out, and actors cannot read entries that are only in this process's memory.
    shareable = len(merges) > 1 and not any(
        isinstance(part.segment, BufferedSegment) for one in merges for part in one.slices
    )
    by_name = {merge.target.name: merge for merge in merges}
    with cluster_for(keys if shareable else 0, SPREAD_FROM_KEYS) as on_ray:
        if on_ray:
            require_shared(merges[0].target.folder.parent, writes=True)
        done = run_on_pool(
            partial(_Merger, by_name), [pa.table({"segment": [name]}) for name in by_name], on_ray, False
        )
        records = {row["segment"]: row["record"] for table in done for row in table.to_pylist()}
    return [SegmentRecord.model_validate_json(records[name]) for name in by_name]


class _Merger:
    """Writes the segment that each row names, and adds its record as JSON."""

    def __init__(self, merges: Mapping[str, transaction.Merge], device: str | None) -> None:
        self.merges = merges

    def __call__(self, batch: pa.Table) -> pa.Table:
        records = []
        for merge in (self.merges[name] for name in batch["segment"].to_pylist()):
            try:
                records.append(merge().model_dump_json())
            except OSError as error:
                raise MemcapError(f"cannot write to {merge.target.folder}: {error}. The bank is as it was") from None
        return batch.append_column("record", pa.array(records))
