"""The workers behind a bank job: those that turn images into entries, and those that merge entries into segments."""

import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import ray.data

from memcap_ray.cluster.pool import ACTORS_PER_NODE, as_dataset, pack, quiet_ray_data, results, run_on_pool, unpack
from memcap_ray.cluster.resources import plan
from memcap_ray.cluster.runtime import cluster
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import Progress, log
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.images import load_image
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.store import Address, read_features
from memcap_ray.memory.bank import merging
from memcap_ray.memory.bank.manifest import SegmentRecord
from memcap_ray.memory.bank.records import BankImage
from memcap_ray.memory.bank.segments import Segment, Slice, Unsaved, bank_images, read_upload
from memcap_ray.memory.encoding import encode_entries
from memcap_ray.memory.keys import KeyTransform
from memcap_ray.models.store import Model

# The driver finishes less work than this sooner than workers could start.
SPREAD_FROM_IMAGES = 256
SPREAD_FROM_KEYS = 1 << 19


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


class BatchReader:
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
        data = kept = read_upload(bank, image.upload) if bank and image.upload else image.pixels
        if data is None and image.location and Location(image.location).exists():
            data = Location(image.location).read_bytes()
        if data is None or (kept is None and digest(data) != image.hash):
            raise InputError(
                f"cannot encode image {image.id!r} from {image.source!r} again: it is no longer in the dataset "
                f"{image.dataset or '(none)'} or the file {image.location or '(none)'}. Name a dataset that has it "
                "with --data, or remove it from the bank"
            )
        return self.model.encode([load_image(data, image.id)])[0]


def cluster_for(images: int) -> AbstractContextManager[None]:
    """One cluster for all the stages of a large job. In a small one, only extraction starts one, if it must."""
    return cluster() if images >= SPREAD_FROM_IMAGES else nullcontext()


def encode_batches(model: Model, transform: KeyTransform, batches: Sequence[Batch], folder: Location) -> list[Segment]:
    """Leave each batch's entries in `folder`. They come back in the batches' order, however the work was shared."""
    jobs, images = list(enumerate(batches)), sum(len(batch.stored) for batch in batches)
    worker = partial(_start_writer, model.source, model.fingerprint, transform, folder)
    here = images < SPREAD_FROM_IMAGES
    progress, parts = Progress("Remembered", images), {}
    for number, part in map(_EntryWriter(model, transform, folder), jobs) if here else run_on_pool(worker, jobs):
        parts[number] = part
        progress.advance(len(batches[number].stored))
    return [parts[number] for number in range(len(batches))]


def _start_writer(
    where: str, fingerprint: str, transform: KeyTransform, folder: Location, device: str
) -> "_EntryWriter":
    model = Model.load(where, device)
    if model.fingerprint != fingerprint:
        raise InputError(f"the model at {where} was replaced while the job ran")
    return _EntryWriter(model, transform, folder)


class _EntryWriter:
    def __init__(self, model: Model, transform: KeyTransform, folder: Location) -> None:
        self.model, self.transform, self.folder, self.read = model, transform, folder, BatchReader(model)

    def __call__(self, job: tuple[int, Batch]) -> tuple[int, Segment]:
        number, batch = job
        entries = encode_entries(self.model, self.transform, *self.read(batch))
        if not self.folder.exists():
            raise InputError(f"a worker cannot see {self.folder}: a bank must be on storage that every node shares")
        part = Segment(self.folder, uuid.uuid4().hex)
        try:
            part.write([Slice.of(Unsaved(entries))])
        except OSError as error:
            raise MemcapError(f"cannot write to {self.folder}: {error}. The bank is as it was") from None
        return number, part


def run_merges(merges: Sequence[merging.Merge]) -> list[SegmentRecord]:
    keys = sum(part.size for merge in merges for part in merge.slices)
    log.info("Writing %d keys; new segments: %d", keys, len(merges))
    unsaved = any(isinstance(part.segment, Unsaved) for merge in merges for part in merge.slices)
    if keys < SPREAD_FROM_KEYS or len(merges) == 1 or unsaved:
        return merging.run_here(merges)
    with cluster():
        quiet_ray_data()
        resources = plan(per_node=ACTORS_PER_NODE, at_most=len(merges), gpu=False)
        done = as_dataset(merges).map_batches(
            _merge,
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=resources.workers),
            num_cpus=resources.cpus,
        )
        records = {record.name: record for record in results(done)}
    return [records[merge.target.name] for merge in merges]


def _merge(block: pa.Table) -> pa.Table:
    merge = unpack(block)
    try:
        return pack(merge())
    except (OSError, MemcapError) as error:
        return pack(MemcapError(f"cannot write to {merge.target.folder}: {error}. The bank is as it was"))
