"""The workers behind a bank job: those that turn images into entries, and those that merge entries into segments."""

import pickle
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from memcap_ray.building.extraction import CLUSTER_FROM_IMAGES
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import Progress, log
from memcap_ray.core.storage import Location
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.store import Address, read_features
from memcap_ray.memory.bank import transaction
from memcap_ray.memory.bank.examples import BankImage, bank_images
from memcap_ray.memory.bank.manifest import Provenance, SegmentRecord
from memcap_ray.memory.bank.segments import BufferedSegment, Segment, Slice
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.entries import encode_entries
from memcap_ray.memory.keys import KeyTransform
from memcap_ray.memory.reader import shares_image_encoder
from memcap_ray.memory.sources import features_from_pixels, with_source
from memcap_ray.models.store import Model
from memcap_ray.runtime import Runtime, Work

SPREAD_FROM_IMAGES = 256
"""Fewer images than this are encoded in this process, which is done before workers could start."""
SPREAD_FROM_KEYS = 1 << 19
"""Fewer keys than this are merged in this process, for the same reason."""
_SPREAD_WORDS_FROM_IMAGES = 50_000
"""Replaces `SPREAD_FROM_IMAGES` with no word index. It is higher, as each worker encodes the common words again."""


@dataclass(frozen=True)
class FeaturesPlace:
    """Where one image's features are stored: its dataset, the feature store's folder, and the row in that."""

    dataset: str
    folder: Location
    address: Address


@dataclass(frozen=True)
class ImageBatch:
    images: list[BankImage] | Slice
    """A slice is read by the worker, so that a rebuild's driver holds no captions."""
    places: list[FeaturesPlace | None] | None
    """Where each image's features are, or None for an image that must be encoded from its pixels.

    The whole field is None if no features are needed, because the records' own vectors are enough.
    """

    def __len__(self) -> int:
        return len(self.images.rows_I if isinstance(self.images, Slice) else self.images)

    def read(self, model: Model, bank: Bank | None) -> tuple[list[BankImage], list[Features]]:
        """Return the images with their new vectors, and their features. `bank` is the one that has their pixels."""
        images = list(bank_images(self.images.images())) if isinstance(self.images, Slice) else self.images
        if self.places is None:
            return images, []
        stored: dict[FeaturesPlace, Features] = {}
        for folder in {place.folder for place in self.places if place}:
            places = [place for place in self.places if place and place.folder == folder]
            stored.update(zip(places, read_features(folder, [place.address for place in places]), strict=True))
        renewed, features = [], []
        for image, place in zip(images, self.places, strict=True):
            if place:
                features.append(stored[place])
            else:
                assert bank
                features.append(features_from_pixels(model, bank, image))
            dataset = place.dataset if place and image.dataset else image.dataset
            sketch = features[-1].sketch or image.sketch
            renewed.append(replace(image, vector=features[-1].image_G, sketch=sketch, dataset=dataset))
        return renewed, [with_source(model, bank, *pair) for pair in zip(images, features, strict=True)]


@dataclass(frozen=True)
class Encoding:
    """What every worker needs to make a batch's entries."""

    provenance: Provenance
    transform: KeyTransform | None
    bank: Bank | None
    """The bank as it is now, for its pixels and the word vectors that it has already."""

    def known_words(self, model: Model) -> Bank | None:
        """Return the bank, if its words' vectors are those that this model would make."""
        if self.bank and self.bank.manifest.has_word_vectors and shares_image_encoder(model, self.bank):
            return self.bank
        return None


def entry_work(provenance: Provenance, images: int, model: Model, bank: Location, *reads: Location) -> Work:
    """Describe the encoding of this many images, so that the runtime can decide where it runs."""
    spread_from = SPREAD_FROM_IMAGES if provenance.word_index else _SPREAD_WORDS_FROM_IMAGES
    return Work(images, spread_from, max(spread_from, CLUSTER_FROM_IMAGES), [model.source, *reads], [bank])


def encode_batches(
    model: Model, encoding: Encoding, batches: Sequence[ImageBatch], folder: Location, runtime: Runtime, work: Work
) -> list[Segment]:
    """Write each batch's entries as a segment in `folder`. Return them in the batches' order, whoever wrote them."""
    tables = [pa.table({"number": [number], "batch": [pickle.dumps(batch)]}) for number, batch in enumerate(batches)]
    progress, segments = Progress("Remembered", sum(map(len, batches))), {}
    with runtime.mapper(work) as mapper:
        source = (model.source, model.precision) if mapper.is_remote else model  # a worker loads its own copy
        for done in mapper.map(partial(_EntryWriter, source, encoding, folder), tables):
            [row] = done.to_pylist()
            segments[row["number"]] = pickle.loads(row["segment"])
            progress.advance(len(batches[row["number"]]))
    return [segments[number] for number in range(len(batches))]


class _EntryWriter:
    """Writes one segment for each batch of images, and returns it."""

    def __init__(
        self, model: Model | tuple[str, str], encoding: Encoding, folder: Location, device: str | None
    ) -> None:
        self.model = model if isinstance(model, Model) else Model.load(model[0], device, model[1])
        if self.model.fingerprint != encoding.provenance.model_fingerprint:
            raise InputError(f"the model at {self.model.source} was replaced while the job ran")
        self.encoding, self.folder = encoding, folder
        self.known_words = encoding.known_words(self.model)

    def __call__(self, task: pa.Table) -> pa.Table:
        provenance, batch = self.encoding.provenance, pickle.loads(task["batch"][0].as_py())
        images, features = batch.read(self.model, self.encoding.bank)
        entries = encode_entries(self.model, provenance, self.encoding.transform, images, features, self.known_words)
        if not self.folder.exists():  # on a node that joined after the job's check
            raise InputError(f"a worker cannot see {self.folder}: a bank must be on storage that every node shares")
        part = Segment(self.folder, uuid.uuid4().hex)
        try:
            part.write([Slice.of(BufferedSegment(entries))], provenance)
        except OSError as error:
            raise MemcapError(f"cannot write to {self.folder}: {error}. The bank is as it was") from None
        return pa.table({"number": task["number"], "segment": [pickle.dumps(part)]})


def run_merges(runtime: Runtime, merges: Sequence[transaction.Merge]) -> list[SegmentRecord]:
    """Write the merges' segments, side by side if they are large, and return their records in order."""
    if not merges:
        return []
    entries = sum(part.size for merge in merges for part in merge.slices)
    if entries >= SPREAD_FROM_KEYS:
        log.info("Writing %d entries; new segments: %d", entries, len(merges))
    # One merge cannot be shared out, and workers cannot read entries that are only in this process's memory.
    in_memory = any(isinstance(part.segment, BufferedSegment) for merge in merges for part in merge.slices)
    amount = 0 if len(merges) == 1 or in_memory else entries
    bank = merges[0].target.folder.parent
    by_name = {merge.target.name: merge for merge in merges}
    with runtime.mapper(Work(amount, SPREAD_FROM_KEYS, SPREAD_FROM_KEYS, writes=[bank], gpu=False)) as mapper:
        done = mapper.map(partial(_Merger, by_name), [pa.table({"segment": [name]}) for name in by_name])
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
