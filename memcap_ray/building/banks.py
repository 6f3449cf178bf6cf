"""Building a bank, adding to it, making it follow a table, rebuilding it and repairing it."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from memcap_ray.building.bank_workers import Encoding, FeaturesPlace, ImageBatch, encode_batches, entry_work, run_merges
from memcap_ray.building.extraction import extract
from memcap_ray.core.batches import batched
from memcap_ray.core.disk import require_room
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST, now
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.memory.bank import commits, upgrades
from memcap_ray.memory.bank.adding import STORED, Added, Candidate, add_segments, fill, triage
from memcap_ray.memory.bank.examples import BankImage, Kind, facts_cell, of_kinds, serial
from memcap_ray.memory.bank.manifest import BankManifest, Damaged, Provenance, WordIndex
from memcap_ray.memory.bank.outputs import Output, note_output
from memcap_ray.memory.bank.removing import Ledger
from memcap_ray.memory.bank.repair import Repaired, repair, restore_manifest
from memcap_ray.memory.bank.segments import (
    BufferedSegment,
    Entries,
    Segment,
    Slice,
    read_upload,
    unit_vectors,
    write_upload,
)
from memcap_ray.memory.bank.store import Bank, check_shards
from memcap_ray.memory.bank.transaction import Transaction, editing
from memcap_ray.memory.confidence import own_familiarity_threshold
from memcap_ray.memory.entries import encode_entries, encode_words, transform_of, writer_model
from memcap_ray.memory.facts import known_facts
from memcap_ray.memory.keys import KeyTransform, read_captions
from memcap_ray.memory.reader import model_of, shares_image_encoder
from memcap_ray.memory.records import TEXT_SOURCE, bank_text, text_identity
from memcap_ray.memory.settings import Calibration, Fact, KeyRecipe, MethodSettings
from memcap_ray.memory.sources import features_of_records, recorded_datasets
from memcap_ray.methods import default_method, method_named, settings_of
from memcap_ray.methods.prompted import Prompted, Prompting
from memcap_ray.models.store import Model
from memcap_ray.runtime import Runtime
from memcap_ray.text.tags import STYLE_SAMPLE, tag_separator

SAMPLE_IMAGES = 500
"""The key transform is fitted on this many: those with the lowest content hashes."""
BATCH_IMAGES = (256, 2048)
"""The least and most images in a worker's batch. A large job wants few files."""
_NO_VECTOR = np.zeros(0, np.float16)


def build_bank(
    where: Where,
    model: Where | Model,
    dataset: Dataset,
    split: str = "train",
    shards: int = 2,
    recipe: KeyRecipe = KeyRecipe(),  # noqa: B008
    settings: MethodSettings | None = None,
    limit: int | None = None,
    exact: bool = False,
    runtime: Runtime | None = None,
    owned: bool = False,
    facts: Sequence[Fact] = (),
    omits_unsure: bool = False,
) -> Bank:
    """Build a bank from a dataset's split. It appears whole or not at all, and never replaces another.

    `settings` choose its method, by default the model's. `owned` marks the examples as those of a run's table.
    """
    location, runtime = Location(where), runtime or Runtime()
    check_shards(shards)
    commits.check_vacant(location)
    loaded, examples = runtime.load(model), captioned_examples(dataset, split, limit, facts)
    settings = settings or default_method(loaded).Settings()
    with runtime.joined(location, loaded.source, dataset.location), commits.staging(location) as folder:
        places = _features(loaded, dataset, examples, runtime)
        sample = heapq.nsmallest(SAMPLE_IMAGES, examples, key=lambda example: (example.hash, example.id))
        batches = _batches(dataset, sample, places, owned), _batches(dataset, examples, places, owned)
        encoding, parts = _encode_all(
            loaded, settings, recipe, *batches, None, folder, runtime, [dataset], omits_unsure
        )
        with commits.writing(location, new=True):
            txn = Transaction(location, BankManifest(**vars(encoding.provenance), shards=shards, exact=exact))
            txn.manifest.facts, txn.manifest.omits_unsure = list(facts), omits_unsure
            txn.manifest.use(settings)
            if method_named(settings.METHOD).needs_examples(settings):
                txn.manifest.calibration = _familiarity(parts)
            _fill(txn, encoding, parts, runtime)
            return txn.publish("build")


def empty_bank(
    where: Where, model: Model, shards: int = 2, exact: bool = False, nearest_images: int | None = None
) -> Bank:
    """Start a bank with no examples. Its method is prompting, the only one that has something to say without any."""
    if lack := Prompted.why_not(model):
        raise InputError(f"a bank for {model.source} cannot start empty, since {lack}: give --data DATASET")
    commits.check_vacant(Location(where))
    settings = settings_of(Prompting.METHOD, {"nearest_images": nearest_images} if nearest_images else {})
    return Bank.create(where, provenance_of(model, settings, None, ()), None, shards, settings, exact)


def add_dataset(
    where: Where,
    model: Where | Model,
    dataset: Dataset,
    split: str = "train",
    replace: bool = False,
    limit: int | None = None,
    runtime: Runtime | None = None,
) -> Added:
    """Add a split's new and changed images to a bank. With none, nothing is encoded and no cluster is started."""
    bank, runtime = Bank(where), runtime or Runtime()
    loaded = writer_model(bank, runtime.load(model))
    examples = captioned_examples(dataset, split, limit, bank.manifest.facts)
    verdicts = triage(bank, [_candidate(dataset, example) for example in examples], replace)
    wanted = [example for example, verdict in zip(examples, verdicts, strict=True) if verdict in STORED]
    return _with_others(_store(bank, loaded, dataset, wanted, runtime, replace), Counter(verdicts))


@dataclass(frozen=True)
class TableChanges:
    """How a run's table differed from its bank."""

    added: int = 0
    edited: int = 0
    """In its captions or its facts."""
    new_photo: int = 0
    moved: int = 0
    dropped: int = 0
    skipped: int = 0
    """Removed from the bank earlier, and so left out."""


def follow_table(
    bank: Bank, model: Model, dataset: Dataset, split: str, limit: int | None, runtime: Runtime
) -> TableChanges:
    """Make the examples that the run's table owns equal its rows, as one version. Other records stay as they are."""
    bank.check_model(model.fingerprint, model.source)
    held = _held_rows(bank)
    ledger, changes, wanted = Ledger.read(bank), Counter[str](), []
    for example in captioned_examples(dataset, split, limit, bank.manifest.facts):
        row = held.get(serial(dataset.name, example.id))
        if row is None and ledger.bars(dataset.name, example.id, example.hash):
            changes["skipped"] += 1
        elif change := _difference(bank, row, example):
            changes[change] += 1
            wanted.append(example)
    in_table = {serial(dataset.name, example.id) for example in dataset.examples() if example.captions}
    dropping = [number for number, row in held.items() if number not in in_table and _is_owned(row, bank, dataset)]
    _store(bank, model, dataset, wanted, runtime, dropping=dropping)
    return TableChanges(**changes, dropped=len(dropping))


def drop_outdated_rows(bank: Bank, dataset: Dataset) -> None:
    """Drop the table's examples whose rows or photos have gone, which a rebuild could not encode again."""
    hashes = {serial(dataset.name, example.id): example.hash for example in dataset.examples()}
    rows = _held_rows(bank).items()
    outdated = [number for number, row in rows if hashes.get(number) != row["hash"] and _is_owned(row, bank, dataset)]
    if dropped := add_segments(bank, [], dropping=outdated).dropped:
        log.info("Dropped %d examples whose rows or photos are no longer in the table", dropped)


def _held_rows(bank: Bank) -> dict[int, dict[str, Any]]:
    columns = ["serial", "source", "hash", "captions", "facts", "location", "dataset", "table"]
    tables = (bank.live(record).images(columns) for record in bank.manifest.segments)
    return {row["serial"]: row for table in tables for row in table.to_pylist()}


def _is_owned(row: dict[str, Any], bank: Bank, dataset: Dataset) -> bool:
    if row["table"]:
        return True
    from_run = row["dataset"] == str(dataset.location) or upgrades.was_imported_by_run(row["dataset"], bank.head.homes)
    return from_run and row["source"] == dataset.name


def _difference(bank: Bank, row: dict[str, Any] | None, example: Example) -> str | None:
    """Return the field of `TableChanges` under which an example differs from the bank's row for it."""
    if row is None:
        return "added"
    if row["hash"] != example.hash:
        return "new_photo"
    if (row["captions"], row["facts"]) != (example.captions, facts_cell(example.facts)):
        return "edited"
    if row["location"] != example.image and Location(example.image) not in bank.places(row["location"]):
        return "moved"
    return None


def _store(
    bank: Bank,
    model: Model,
    dataset: Dataset,
    examples: Sequence[Example],
    runtime: Runtime,
    replace: bool = False,
    dropping: Sequence[int] | None = None,
) -> Added:
    if not (examples or dropping):
        return Added(bank.version)
    with runtime.joined(bank.location, model.source, dataset.location), commits.staging(bank.location) as folder:
        batches = _batches(dataset, examples, _features(model, dataset, examples, runtime), owned=dropping is not None)
        work = entry_work(bank.manifest, len(examples), model, bank.location, dataset.location)
        provenance = Provenance(**{name: getattr(bank.manifest, name) for name in Provenance.model_fields})
        parts = encode_batches(model, Encoding(provenance, transform_of(bank), bank), batches, folder, runtime, work)
        return add_segments(bank, parts, replace, partial(run_merges, runtime), dropping=dropping)


def add_texts(
    where: Where, model: Where | Model, captions: Sequence[str], replace: bool = False, runtime: Runtime | None = None
) -> Added:
    """Add captions that have no image. Where there is no bank yet, they make one."""
    location, loaded, captions = Location(where), (runtime or Runtime()).load(model), list(dict.fromkeys(captions))
    if not (location / MANIFEST).exists():
        commits.check_vacant(location)
        settings, sample = default_method(loaded).Settings(), captions[:SAMPLE_IMAGES]
        needs_keys = method_named(settings.METHOD).READS_WORD_INDEX
        features = loaded.text_features(
            sample if needs_keys else sample[:1]
        )  # which refuses a model with no text tower
        transform = (
            read_captions(loaded, [[text] for text in sample], features).fit(KeyRecipe()) if needs_keys else None
        )
        provenance = provenance_of(loaded, settings, transform, captions)
        Bank.create(location, provenance, transform.to_bytes() if transform else None, settings=settings)
    bank = Bank(location)
    loaded, parts = writer_model(bank, loaded), []
    verdicts = triage(
        bank, [Candidate(TEXT_SOURCE, *text_identity(text), [text], Kind.TEXT) for text in captions], replace
    )
    for texts in batched((text for text, verdict in zip(captions, verdicts, strict=True) if verdict in STORED), 2048):
        features = loaded.text_features(texts)
        records = list(map(bank_text, texts, features))
        parts.append(
            BufferedSegment(encode_entries(loaded, bank.manifest, transform_of(bank), records, features, bank))
        )
    return _with_others(add_segments(bank, parts, replace) if parts else Added(bank.version), Counter(verdicts))


def rebuild_bank(
    where: Where,
    model: Where | Model,
    recipe: KeyRecipe | None = None,
    out: Where | None = None,
    datasets: Sequence[Dataset] = (),
    settings: MethodSettings | None = None,
    runtime: Runtime | None = None,
) -> Bank:
    """Derive everything again from the live images, as the bank's next version or as a new bank at `out`.

    `datasets` are searched for the images before those that the bank remembers, which may have moved. `settings`
    choose the method: by default the bank's or, for another model, that model's.
    """
    source, location, runtime = Bank(where), Location(out or where), runtime or Runtime()
    in_place, loaded = location == source.location, runtime.load(model)
    if not in_place:
        commits.check_vacant(location)
    with ExitStack() as stack:
        stack.enter_context(runtime.joined(location, loaded.source, source.location))
        folder = stack.enter_context(commits.staging(location))
        if in_place:
            # Other writers wait throughout: keys that they made meanwhile would be the old model's.
            source, txn = stack.enter_context(editing(location))
        else:
            stack.enter_context(commits.writing(location, new=True))
            txn = Transaction(location, source.manifest.model_copy(update={"version": 0, "oldest": 1, "removed": {}}))
            Ledger.read(source).write(txn)
            txn.manifest.erased_up_to = txn.manifest.ledger
        old = source.manifest
        if not old.counts.images:
            raise InputError(f"the bank at {source.location} has no images to rebuild from")
        same_model, same_vectors = loaded.fingerprint == old.model_fingerprint, shares_image_encoder(loaded, source)
        name = old.method if same_model else default_method(loaded).Settings.METHOD
        settings = settings or settings_of(name, old.settings.get(name, {}))
        old_recipe = old.word_index.key if old.word_index else None
        recipe = recipe or old_recipe or KeyRecipe()

        needs_features = method_named(settings.METHOD).READS_WORD_INDEX or not same_vectors or _has_old_records(source)
        sample, batches = _live_batches(source, loaded, datasets if needs_features else None, runtime)
        encoding, parts = _encode_all(
            loaded, settings, recipe, sample, batches, source, folder, runtime, datasets, old.omits_unsure
        )
        _fill(txn, encoding, parts, runtime)
        for image in () if in_place else source.images():
            if image.upload:
                write_upload(location, read_upload(source.location, image.upload))

        txn.manifest.use(settings)
        same_keys = not encoding.transform or recipe == old_recipe
        if not (same_model and same_keys and old.method == settings.METHOD):
            txn.manifest.tuning = None
            if old.calibration and same_vectors:
                txn.manifest.calibration = old.calibration.for_another_method()
            elif old.calibration or method_named(settings.METHOD).needs_examples(settings):
                txn.manifest.calibration = _familiarity(parts)
        rebuilt = txn.publish("rebuild")
    if not in_place:
        note_output(source.location, Output("copy", str(location)))
    return rebuilt


def _has_old_records(bank: Bank) -> bool:
    """Records with no time of adding are from a release that misread some images, so their vectors are made again."""
    return any(bank.live(record).images(["added"])["added"].null_count for record in bank.manifest.segments)


def repair_bank(
    where: Where, model: str | None = None, datasets: Sequence[Dataset] = (), runtime: Runtime | None = None
) -> Repaired:
    """Repair a bank. The model, by default the bank's own, is loaded only if entries must be made again."""
    location, chosen_runtime = Location(where), runtime or Runtime()
    report, bank = restore_manifest(location), Bank(location)

    @cache
    def loaded() -> Model:
        own = chosen_runtime.load(model or model_of(bank))
        bank.check_model(own.fingerprint, own.source)
        return own

    def encode(bank: Bank, images: list[BankImage]) -> Iterator[Entries]:
        own = loaded()
        for batch in batched(images, 256):
            features = {}
            try:
                features = dict(enumerate(features_of_records(own, bank, batch, datasets)))
            except InputError:  # some are lost, so each is tried by itself
                for row, image in enumerate(batch):
                    with suppress(InputError):
                        [features[row]] = features_of_records(own, bank, [image], datasets)
            if features:
                records = [
                    replace(batch[row], vector=image.image_G, sketch=image.sketch) for row, image in features.items()
                ]
                yield encode_entries(own, bank.manifest, transform_of(bank), records, list(features.values()))

    try:
        if bank.manifest.word_index:
            bank.transform_bytes()
    except Damaged as error:
        report.version = rebuild_bank(location, loaded(), datasets=datasets, runtime=runtime).version
        report.mended.append(f"{error.args[0]}: fitted the key transform and made every key again")
    return repair(location, encode, report)


def provenance_of(
    model: Model, settings: MethodSettings, transform: KeyTransform | None, captions: Sequence[str]
) -> Provenance:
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


def captioned_examples(dataset: Dataset, split: str, limit: int | None, facts: Sequence[Fact]) -> list[Example]:
    """Return the examples that have a caption, each with only these of its facts."""
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be at least 1 image, not {limit}")
    examples = dataset.sample(split, limit)
    captioned = [example for example in examples if example.captions]
    if not captioned:
        raise InputError(f"the {split!r} split of {dataset.location} has no captions to remember")
    if len(captioned) < len(examples):
        log.info("Leaving out %d images that have no caption", len(examples) - len(captioned))
    return [
        replace(example, facts=known_facts(example.facts, facts)) if example.facts else example for example in captioned
    ]


def _candidate(dataset: Dataset, example: Example) -> Candidate:
    return Candidate(dataset.name, example.id, example.hash, example.captions, facts=facts_cell(example.facts))


def _with_others(added: Added, verdicts: Counter[Any]) -> Added:
    """Count in the images that were not encoded at all."""
    return replace(
        added, unchanged=added.unchanged + verdicts["unchanged"], skipped=added.skipped + verdicts["skipped"]
    )


def _features(
    model: Model, dataset: Dataset, examples: Sequence[Example], runtime: Runtime
) -> dict[str, FeaturesPlace]:
    """Return where the examples' features lie, by content hash, after extracting those that are missing."""
    store = extract(dataset, model.manifest.encoder, model.manifest.encoder_fingerprint, examples, runtime)
    hashes = [example.hash for example in examples]
    places = (FeaturesPlace(str(dataset.location), store.location, address) for address in store.locate(hashes))
    return dict(zip(hashes, places, strict=True))


def _batch_size(images: int) -> int:
    return min(max(images // 256, BATCH_IMAGES[0]), BATCH_IMAGES[1])


def _batches(
    dataset: Dataset, examples: Sequence[Example], places: dict[str, FeaturesPlace], owned: bool
) -> list[ImageBatch]:
    """Cut the examples into batches in the order of their features' files, so that each row group is read once."""
    added, table = now(), dataset.name if owned else None

    def record(example: Example) -> BankImage:
        given = dataset.name, example.id, example.hash, example.captions, example.image, str(dataset.location)
        return BankImage(*given, _NO_VECTOR, added=added, facts=example.facts, table=table)

    ordered = sorted(examples, key=lambda example: places[example.hash].address)
    return [
        ImageBatch(list(map(record, batch)), [places[example.hash] for example in batch])
        for batch in batched(ordered, _batch_size(len(ordered)))
    ]


def _live_batches(
    bank: Bank, model: Model, datasets: Sequence[Dataset] | None, runtime: Runtime
) -> tuple[list[ImageBatch], list[ImageBatch]]:
    """Return the batches of a sample of a bank's live images, and of them all. With no `datasets`, no features."""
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
        places |= _features(model, dataset, examples, runtime)
        missing -= places.keys()

    def batch(part: Slice, hashes_I: np.ndarray, rows: np.ndarray) -> ImageBatch:
        return ImageBatch(part.where(rows), None if datasets is None else [places.get(key) for key in hashes_I[rows]])

    sample, batches, size = [], [], _batch_size(bank.manifest.counts.images)
    for part, hashes_I in zip(slices, hashes, strict=True):
        sample.append(batch(part, hashes_I, np.flatnonzero(np.isin(hashes_I, sampled))))
        batches += [batch(part, hashes_I, np.array(rows)) for rows in batched(range(len(hashes_I)), size)]
    return sample, batches


def _encode_all(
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
    """Learn from the sample how the bank is to be encoded, and then make all the batches' entries."""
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
    provenance.has_word_vectors |= omits_unsure and model.has_text_tower  # they tell what can be seen
    encoding = Encoding(provenance, transform, source)
    if contexts and transform and len(images) == count:  # the sample is the whole, and has been read
        vectors = encode_words(model, provenance, images, encoding.known_words(model))
        return encoding, [BufferedSegment(Entries(images, contexts.word_keys(transform), vectors))]
    work = entry_work(provenance, count, model, folder.parent.parent, *(dataset.location for dataset in datasets))
    return encoding, encode_batches(model, encoding, batches, folder, runtime, work)


def _fill(txn: Transaction, encoding: Encoding, parts: Sequence[Segment], runtime: Runtime) -> None:
    transform = encoding.transform.to_bytes() if encoding.transform else None
    fill(txn, encoding.provenance, transform, parts, partial(run_merges, runtime))


def _familiarity(parts: Sequence[Segment]) -> Calibration | None:
    """Judge from some of a bank's own images how near a familiar one is. Tuning measures it on held-back ones."""
    table = pa.concat_tables(part.images(["kind", "vector"]) for part in parts[:4])
    vectors = table["vector"].filter(~of_kinds(table, [Kind.TEXT]))[: 2 * SAMPLE_IMAGES]
    return Calibration(familiar_from=own_familiarity_threshold(unit_vectors(vectors))) if len(vectors) else None
