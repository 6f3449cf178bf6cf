"""The steps that building, adding and rebuilding share: cutting records into batches, and encoding those."""

import heapq
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from memcap_ray.building.bank_workers import Encoding, FeaturesPlace, ImageBatch, encode_batches, entry_work, run_merges
from memcap_ray.building.extraction import extract
from memcap_ray.core.batches import batched
from memcap_ray.core.disk import require_room
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import now
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.memory.bank.adding import fill
from memcap_ray.memory.bank.examples import BankImage, Kind, of_kinds
from memcap_ray.memory.bank.manifest import Provenance, WordIndex
from memcap_ray.memory.bank.segments import (
    BufferedSegment,
    Entries,
    Segment,
    Slice,
    unit_vectors,
)
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.bank.transaction import Transaction
from memcap_ray.memory.confidence import own_familiarity_threshold
from memcap_ray.memory.entries import encode_words
from memcap_ray.memory.keys import KeyTransform, read_captions
from memcap_ray.memory.settings import Calibration, KeyRecipe, MethodSettings
from memcap_ray.memory.sources import recorded_datasets
from memcap_ray.methods import method_named
from memcap_ray.models.store import Model
from memcap_ray.runtime import Runtime
from memcap_ray.text.tags import STYLE_SAMPLE, tag_separator

SAMPLE_IMAGES = 500
"""The key transform is fitted on this many images: those with the lowest content hashes."""
BATCH_IMAGES = (256, 2048)
"""The least and most images in a worker's batch. A large job wants few files."""
_NO_VECTOR_YET = np.zeros(0, np.float16)


def provenance_of(
    model: Model, settings: MethodSettings, transform: KeyTransform | None, captions: Sequence[str]
) -> Provenance:
    """Describe what a bank's entries are made with. The captions show whether they are lists of tags."""
    return Provenance(
        model=model.source,
        model_fingerprint=model.fingerprint,
        encoder_fingerprint=model.manifest.encoder_fingerprint,
        image_fingerprint=model.image_fingerprint,
        pixel_rule=model.manifest.encoder.pixels,
        tag_separator=tag_separator(captions[:STYLE_SAMPLE]),
        has_word_vectors=method_named(settings.METHOD).READS_WORD_VECTORS,
        word_index=WordIndex(key=transform.recipe, key_width=transform.width, scale=transform.scale)
        if transform
        else None,
    )


def locate_features(
    model: Model, dataset: Dataset, examples: Sequence[Example], runtime: Runtime
) -> dict[str, FeaturesPlace]:
    """Return where the examples' features lie, by content hash, after extracting those that are missing."""
    store = extract(dataset, model.manifest.encoder, model.manifest.encoder_fingerprint, examples, runtime)
    hashes = [example.hash for example in examples]
    places = (FeaturesPlace(str(dataset.location), store.location, address) for address in store.locate(hashes))
    return dict(zip(hashes, places, strict=True))


def sample_examples(examples: Sequence[Example]) -> list[Example]:
    """Return the examples that the key transform is fitted on. They do not depend on the examples' order."""
    return heapq.nsmallest(SAMPLE_IMAGES, examples, key=lambda example: (example.hash, example.id))


def _batch_size(images: int) -> int:
    return min(max(images // 256, BATCH_IMAGES[0]), BATCH_IMAGES[1])


def example_batches(
    dataset: Dataset, examples: Sequence[Example], places: dict[str, FeaturesPlace], owned: bool
) -> list[ImageBatch]:
    """Cut the examples into batches in the order of their features' files, so that each row group is read once."""
    added, table = now(), dataset.name if owned else None

    def record(example: Example) -> BankImage:
        given = dataset.name, example.id, example.hash, example.captions, example.image, str(dataset.location)
        return BankImage(*given, _NO_VECTOR_YET, added=added, facts=example.facts, table=table)

    ordered = sorted(examples, key=lambda example: places[example.hash].address)
    return [
        ImageBatch(list(map(record, batch)), [places[example.hash] for example in batch])
        for batch in batched(ordered, _batch_size(len(ordered)))
    ]


def live_batches(
    bank: Bank, model: Model, datasets: Sequence[Dataset] | None, runtime: Runtime
) -> tuple[list[ImageBatch], list[ImageBatch]]:
    """Return two lists of batches: one of a sample of the bank's live images, and one of them all.

    Features are looked for in `datasets`, and then in the datasets that the bank recorded. If `datasets` is None, the
    batches have no features, and the records keep their own vectors.
    """
    slices = [bank.live(record) for record in bank.manifest.segments]
    hashes = [part.images(["hash"])["hash"].to_numpy() for part in slices]
    missing = {content_hash for hashes_I in hashes for content_hash in hashes_I}
    sampled, places = heapq.nsmallest(SAMPLE_IMAGES, missing), dict[str, FeaturesPlace]()
    recorded = (folder for part in slices for folder in part.images(["dataset"])["dataset"].unique().to_pylist())
    for dataset in () if datasets is None else [*datasets, *recorded_datasets(bank, recorded)]:
        ready = FeatureStore(dataset, model.manifest.encoder_fingerprint).addresses
        examples = [
            example
            for example in dataset.examples()
            if example.hash in missing
            and (example.hash in ready or (example.image and Location(example.image).exists()))
        ]
        places |= locate_features(model, dataset, examples, runtime)
        missing -= places.keys()

    def batch(part: Slice, hashes_I: np.ndarray, rows: np.ndarray) -> ImageBatch:
        return ImageBatch(part.where(rows), None if datasets is None else [places.get(key) for key in hashes_I[rows]])

    sample, batches, size = [], [], _batch_size(bank.manifest.counts.images)
    for part, hashes_I in zip(slices, hashes, strict=True):
        sample.append(batch(part, hashes_I, np.flatnonzero(np.isin(hashes_I, sampled))))
        batches += [batch(part, hashes_I, np.array(rows)) for rows in batched(range(len(hashes_I)), size)]
    return sample, batches


def encode_all(
    model: Model,
    settings: MethodSettings,
    recipe: KeyRecipe,
    sample: Sequence[ImageBatch],
    batches: Sequence[ImageBatch],
    source: Bank | None,
    folder: Location,
    runtime: Runtime,
    datasets: Sequence[Dataset],
    omits_unsure: bool,
) -> tuple[Encoding, list[Segment]]:
    """Fit the key transform and the provenance on the sample, and then make the entries of all the batches."""
    method, count = method_named(settings.METHOD), sum(map(len, batches))
    if lack := method.why_not(model):
        raise InputError(f"the method {settings.METHOD} cannot run on {model.source}: {lack}")
    parts = [batch.read(model, source) for batch in sample]
    images = [image for batch_images, _ in parts for image in batch_images]
    features = [image for _, batch_features in parts for image in batch_features]
    transform = contexts = None
    if method.READS_WORD_INDEX:
        order = sorted(range(len(images)), key=lambda row: (images[row].hash, images[row].id))
        images, features = [images[row] for row in order], [features[row] for row in order]
        contexts = read_captions(model, [image.captions for image in images], features)
        transform = contexts.fit(recipe)
        # The keys are written twice: once by the workers, and again as they are merged.
        require_room(folder, 2 * 2 * transform.width * len(contexts.tokens_N) * count / len(images), "the bank's keys")
    provenance = provenance_of(model, settings, transform, [text for image in images for text in image.captions])
    provenance.has_word_vectors |= omits_unsure and model.has_text_tower  # the ratings of words use them
    encoding = Encoding(provenance, transform, source)
    if contexts and transform and len(images) == count:  # the sample is the whole, and has been read
        vectors = encode_words(model, provenance, images, encoding.known_words(model))
        return encoding, [BufferedSegment(Entries(images, contexts.word_keys(transform), vectors))]
    work = entry_work(provenance, count, model, folder.parent.parent, *(dataset.location for dataset in datasets))
    return encoding, encode_batches(model, encoding, batches, folder, runtime, work)


def fill_bank(txn: Transaction, encoding: Encoding, parts: Sequence[Segment], runtime: Runtime) -> None:
    """Make these parts the whole content of the transaction's version."""
    transform = encoding.transform.to_bytes() if encoding.transform else None
    fill(txn, encoding.provenance, transform, parts, partial(run_merges, runtime))


def own_calibration(parts: Sequence[Segment]) -> Calibration | None:
    """Estimate the familiarity threshold from a sample of the bank's own images. Tuning replaces the estimate."""
    table = pa.concat_tables(part.images(["kind", "vector"]) for part in parts[:4])
    vectors = table["vector"].filter(~of_kinds(table, [Kind.TEXT]))[: 2 * SAMPLE_IMAGES]
    return Calibration(familiar_from=own_familiarity_threshold(unit_vectors(vectors))) if len(vectors) else None
