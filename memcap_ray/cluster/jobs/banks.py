"""Building, growing, rebuilding and repairing a bank on Ray Data."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from dataclasses import replace as changed
from functools import cache

import numpy as np

from memcap_ray.cluster.estimates import announce_bank
from memcap_ray.cluster.jobs.bank_workers import (
    NO_VECTOR,
    Batch,
    BatchReader,
    Stored,
    encode_batches,
    run_merges,
    spread_from,
)
from memcap_ray.cluster.jobs.extraction import extract
from memcap_ray.cluster.pool import cluster_for
from memcap_ray.cluster.sharing import require_shared
from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST, now
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.memory.bank import commits
from memcap_ray.memory.bank.adding import STORED, Added, Candidate, add_segments, fill, triage
from memcap_ray.memory.bank.examples import BankImage
from memcap_ray.memory.bank.manifest import BankManifest, Damaged, KeySpace
from memcap_ray.memory.bank.removing import Ledger
from memcap_ray.memory.bank.repair import Repaired, repair, restore_manifest
from memcap_ray.memory.bank.segments import BufferedSegment, Entries, Segment, read_upload, write_upload
from memcap_ray.memory.bank.store import Bank, check_shards
from memcap_ray.memory.bank.transaction import Transaction, editing
from memcap_ray.memory.keys import KeyTransform, encode_entries, read_captions
from memcap_ray.memory.reader import model_of
from memcap_ray.memory.records import TEXT_SOURCE, bank_text, text_identity
from memcap_ray.memory.settings import KeyRecipe, Mixing, mixing_for
from memcap_ray.models.store import Model

SAMPLE_IMAGES = 500
"""The key transform is fitted on this many: those with the lowest content hashes."""
BATCH_IMAGES = (256, 2048)
"""The least and most images in a worker's batch. A large job wants few files."""


def build_bank(
    where: Where,
    model: Where,
    dataset: Dataset,
    split: str = "train",
    shards: int = 2,
    recipe: KeyRecipe = KeyRecipe(),  # noqa: B008
    mixing: Mixing = Mixing(),  # noqa: B008
    limit: int | None = None,
    exact: bool = False,
) -> Bank:
    """Build a bank from a dataset's split. It appears whole or not at all, and never replaces another."""
    location = Location(where)
    check_shards(shards)
    commits.check_vacant(location)
    loaded, examples = Model.load(model, None), _captioned(dataset, split, limit)
    mixing = mixing_for(mixing, loaded.is_ngram)
    with _workspace(location, loaded, len(examples), [dataset]) as folder:
        announce_bank(location, loaded, recipe, examples, _batch_size(len(examples)))
        stored = _features(loaded, dataset, examples)
        sample = heapq.nsmallest(SAMPLE_IMAGES, examples, key=lambda example: (example.hash, example.id))
        batches = _batches(dataset, sample, stored), _batches(dataset, examples, stored)
        transform, parts = _keys(loaded, recipe, *batches, folder)
        with commits.writing(location, new=True):
            key_space = key_space_of(loaded, transform)
            txn = Transaction(location, BankManifest(**vars(key_space), shards=shards, mixing=mixing, exact=exact))
            fill(txn, key_space, transform.to_bytes(), parts, run_merges)
            return txn.publish("build")


def add_dataset(
    where: Where, model: Where, dataset: Dataset, split: str = "train", replace: bool = False, limit: int | None = None
) -> Added:
    """Add a split's new and changed images to a bank. With none, nothing is encoded and no cluster is started."""
    bank, loaded = Bank(where), Model.load(model, None)
    bank.check_model(loaded.fingerprint, model)
    examples = _captioned(dataset, split, limit)
    verdicts = triage(bank, [Candidate(dataset.name, one.id, one.hash, one.captions) for one in examples], replace)
    wanted = [example for example, verdict in zip(examples, verdicts, strict=True) if verdict in STORED]
    tally, result = Counter(verdicts), Added(bank.version)
    if wanted:
        transform = KeyTransform.from_bytes(bank.transform_bytes())
        with _workspace(bank.location, loaded, len(wanted), [dataset]) as folder:
            announce_bank(bank.location, loaded, bank.manifest.key, wanted, _batch_size(len(wanted)))
            batches = _batches(dataset, wanted, _features(loaded, dataset, wanted))
            result = add_segments(bank, encode_batches(loaded, transform, batches, folder), replace, run_merges)
    return changed(result, unchanged=result.unchanged + tally["unchanged"], skipped=result.skipped + tally["skipped"])


def add_texts(where: Where, model: Where, captions: Sequence[str], replace: bool = False) -> Added:
    """Add captions that have no image. Where there is no bank yet, they make one."""
    location, loaded, captions = Location(where), Model.load(model, None), list(dict.fromkeys(captions))
    if (location / MANIFEST).exists():
        (bank := Bank(location)).check_model(loaded.fingerprint, model)
        verdicts = triage(bank, [Candidate(TEXT_SOURCE, *text_identity(one), [one]) for one in captions], replace)
    else:
        commits.check_vacant(location)
        bank, verdicts = None, ["added"] * len(captions)
    parts, tally = [], Counter(verdicts)
    for texts in batched((one for one, verdict in zip(captions, verdicts, strict=True) if verdict in STORED), 2048):
        features = loaded.text_features(texts)
        reading = read_captions(loaded, [[text] for text in texts], features)
        if bank is None:
            fitted, mixing = reading.fit(KeyRecipe()), mixing_for(Mixing(), loaded.is_ngram)
            bank = Bank.create(location, key_space_of(loaded, fitted), fitted.to_bytes(), mixing=mixing)
        records = list(map(bank_text, texts, features))
        parts.append(BufferedSegment(reading.entries(KeyTransform.from_bytes(bank.transform_bytes()), records)))
    assert bank
    result = add_segments(bank, parts, replace) if parts else Added(bank.version)
    return changed(result, unchanged=result.unchanged + tally["unchanged"], skipped=result.skipped + tally["skipped"])


def rebuild_bank(
    where: Where,
    model: Where,
    recipe: KeyRecipe | None = None,
    out: Where | None = None,
    datasets: Sequence[Dataset] = (),
    adding: int = 0,
) -> Bank:
    """Make every live image's keys again, as the bank's next version or as a new bank at `out`.

    `datasets` are searched for the images before those that the bank remembers, which may have moved. With `adding`,
    that many of the first one's training images join the bank, and the sample that the transform is fitted on.
    """
    source = Bank(where)
    location = Location(out or where)
    in_place = location == source.location
    if not in_place:
        commits.check_vacant(location)
    loaded = Model.load(model, None)
    joining = _captioned(datasets[0], "train", adding) if adding else []
    stored = _features(loaded, datasets[0], joining) if adding else {}  # before other writers have to wait
    with ExitStack() as stack:
        folder = stack.enter_context(_workspace(location, loaded, source.manifest.counts.images, datasets, source))
        if in_place:
            # Other writers wait throughout: keys that they made meanwhile would be the old model's.
            source, txn = stack.enter_context(editing(location))
        else:
            stack.enter_context(commits.writing(location, new=True))
            txn = Transaction(location, source.manifest.model_copy(update={"version": 0, "oldest": 1, "removed": {}}))
            Ledger.read(source).write(txn)
        if not source.manifest.counts.images:
            raise InputError(f"the bank at {source.location} has no images to rebuild from")
        sample, batches = _live_batches(source, loaded, datasets)
        if adding:
            verdicts = triage(source, [Candidate(datasets[0].name, one.id, one.hash, one.captions) for one in joining])
            new = [one for one, verdict in zip(joining, verdicts, strict=True) if verdict == "added"]
            sample, batches = (some + _batches(datasets[0], new, stored) for some in (sample, batches))
        transform, parts = _keys(loaded, recipe or source.manifest.key, sample, batches, folder)
        txn.manifest.mixing = mixing_for(txn.manifest.mixing, loaded.is_ngram)
        fill(txn, key_space_of(loaded, transform), transform.to_bytes(), parts, run_merges)
        for image in () if in_place else source.images():
            if image.upload:
                write_upload(location, read_upload(source.location, image.upload))
        txn.manifest.tuning = txn.manifest.calibration = None
        return txn.publish("rebuild")


def sample_bank(
    bank: Bank, model: Model, count: int, datasets: Sequence[Dataset] = ()
) -> tuple[list[BankImage], list[Features]]:
    """The `count` live images with the lowest content hashes, and their features."""
    return _read(model, _live_batches(bank, model, datasets, count)[0])


@contextmanager
def _workspace(
    bank: Location, model: Model, images: int, datasets: Sequence[Dataset], source: Bank | None = None
) -> Iterator[Location]:
    """Yield a job's staging folder. If it needs a cluster, join that, and check that it shares the job's storage."""
    with cluster_for(images, spread_from(model)) as on_ray:
        if on_ray:
            require_shared(bank, writes=True)
            require_shared(
                model.source, source.location if source else None, *(dataset.location for dataset in datasets)
            )
        with commits.staging(bank) as folder:
            yield folder


def _captioned(dataset: Dataset, split: str, limit: int | None) -> list[Example]:
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be at least 1 image, not {limit}")
    examples = dataset.sample(split, limit)
    captioned = [example for example in examples if example.captions]
    if not captioned:
        raise InputError(f"the {split!r} split of {dataset.location} has no captions to remember")
    if len(captioned) < len(examples):
        log.info("Leaving out %d images that have no caption", len(examples) - len(captioned))
    return captioned


def _features(model: Model, dataset: Dataset, examples: Sequence[Example]) -> dict[str, Stored]:
    """Return where the examples' features lie, by content hash, after extracting those that are missing."""
    store = extract(dataset, model.manifest.encoder, model.manifest.encoder_fingerprint, examples)
    hashes = [example.hash for example in examples]
    places = (Stored(str(dataset.location), store.location, address) for address in store.locate(hashes))
    return dict(zip(hashes, places, strict=True))


def _batch_size(images: int) -> int:
    return min(max(images // 256, BATCH_IMAGES[0]), BATCH_IMAGES[1])


def _batches(dataset: Dataset, examples: Sequence[Example], stored: dict[str, Stored]) -> list[Batch]:
    """Cut the examples into batches in the order of their features' files, so that each row group is read once."""
    ordered, added = sorted(examples, key=lambda example: stored[example.hash].address), now()
    return [
        Batch(
            [
                BankImage(dataset.name, one.id, one.hash, one.captions, one.image, "", NO_VECTOR, added=added)
                for one in group
            ],
            [stored[one.hash] for one in group],
        )
        for group in batched(ordered, _batch_size(len(ordered)))
    ]


def _live_batches(
    bank: Bank, model: Model, datasets: Sequence[Dataset], count: int = SAMPLE_IMAGES
) -> tuple[list[Batch], list[Batch]]:
    """Return two lists of batches: the sample for fitting the key transform, and all of a bank's live images."""
    slices = [bank.live(record) for record in bank.manifest.segments]
    hashes = [part.images(["hash"])["hash"].to_numpy() for part in slices]
    missing = {one for hashes_I in hashes for one in hashes_I}
    sampled = heapq.nsmallest(count, missing)
    remembered = {one for part in slices for one in part.images(["dataset"])["dataset"].unique().to_pylist() if one}
    stored: dict[str, Stored] = {}
    for dataset in [*datasets, *(Dataset(one) for one in sorted(remembered) if (Location(one) / MANIFEST).exists())]:
        ready = FeatureStore(dataset, model.manifest.encoder_fingerprint).addresses
        examples = [
            one
            for one in dataset.examples()
            if one.hash in missing and (one.hash in ready or (one.image and Location(one.image).exists()))
        ]
        stored |= _features(model, dataset, examples)
        missing -= stored.keys()

    sample, batches, size = [], [], _batch_size(bank.manifest.counts.images)
    for part, hashes_I in zip(slices, hashes, strict=True):
        groups = [np.flatnonzero(np.isin(hashes_I, sampled)), *map(np.array, batched(range(len(hashes_I)), size))]
        first, *rest = (Batch(part.where(rows), [stored.get(one) for one in hashes_I[rows]]) for rows in groups)
        sample.append(first)
        batches += rest
    return sample, batches


def _read(model: Model, sample: Sequence[Batch]) -> tuple[list[BankImage], list[Features]]:
    read = BatchReader(model)
    pairs = [pair for batch in sample for pair in zip(*read(batch), strict=True)]
    pairs.sort(key=lambda pair: (pair[0].hash, pair[0].id))
    return [image for image, _ in pairs], [features for _, features in pairs]


def _keys(
    model: Model, recipe: KeyRecipe, sample: Sequence[Batch], batches: Sequence[Batch], folder: Location
) -> tuple[KeyTransform, list[Segment]]:
    """Fit the transform on the sample, and make all the batches' entries. A sample that is the whole is read once."""
    images, features = _read(model, sample)
    reading = read_captions(model, [image.captions for image in images], features)
    transform = reading.fit(KeyRecipe() if model.is_ngram else recipe)
    if len(images) == sum(len(batch.stored) for batch in batches):
        return transform, [BufferedSegment(reading.entries(transform, images))]
    return transform, encode_batches(model, transform, batches, folder)


def key_space_of(model: Model, transform: KeyTransform) -> KeySpace:
    return KeySpace(
        model=model.source,
        model_fingerprint=model.fingerprint,
        encoder_fingerprint=model.manifest.encoder_fingerprint,
        pixel_rule=model.manifest.encoder.pixels,
        key=transform.recipe,
        key_width=transform.width,
        scale=transform.scale,
    )


def repair_bank(where: Where, model: str | None = None, datasets: Sequence[Dataset] = ()) -> Repaired:
    """Repair a bank. The model, by default the bank's own, is loaded only if keys must be made again."""
    location = Location(where)
    report, bank = restore_manifest(location), Bank(location)

    @cache
    def loaded() -> Model:
        found = Model.load(model or model_of(bank), None)
        bank.check_model(found.fingerprint, found.source)
        return found

    def encode(bank: Bank, images: list[BankImage]) -> Iterator[Entries]:
        transform, reader = KeyTransform.from_bytes(bank.transform_bytes()), BatchReader(loaded())
        known = [
            Dataset(one) for one in {image.dataset for image in images} if one and (Location(one) / MANIFEST).exists()
        ]
        stores = [FeatureStore(dataset, loaded().manifest.encoder_fingerprint) for dataset in [*datasets, *known]]
        for batch in batched(images, 256):
            found: list[tuple[BankImage, Features]] = []
            for image in batch:
                store = next((store for store in stores if image.hash in store.addresses), None)
                with suppress(InputError):
                    features = store.read([image.hash])[0] if store else reader.from_pixels(image, location)
                    found.append((replace(image, vector=features.image_G, sketch=features.sketch), features))
            if found:
                yield encode_entries(loaded(), transform, *zip(*found, strict=True))

    try:
        bank.transform_bytes()
    except Damaged as error:
        report.version = rebuild_bank(location, loaded().source, datasets=datasets).version
        report.mended.append(f"{error.args[0]}: fitted the key transform and made every key again")
    return repair(location, encode, report)
