"""Building a bank, and adding examples or captions to it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from memcap_ray.building.bank_workers import Encoding, encode_batches, entry_work, run_merges
from memcap_ray.building.encoding import (
    SAMPLE_IMAGES,
    encode_all,
    example_batches,
    fill_bank,
    locate_features,
    own_calibration,
    provenance_of,
    sample_examples,
)
from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.memory.bank import commits
from memcap_ray.memory.bank.adding import STORED, Added, IncomingImage, add_segments, triage
from memcap_ray.memory.bank.examples import Kind, facts_cell
from memcap_ray.memory.bank.manifest import BankManifest, Provenance
from memcap_ray.memory.bank.segments import (
    BufferedSegment,
)
from memcap_ray.memory.bank.store import Bank, check_shards
from memcap_ray.memory.bank.transaction import Transaction
from memcap_ray.memory.entries import encode_entries, transform_of, writer_model
from memcap_ray.memory.facts import known_facts
from memcap_ray.memory.keys import read_captions
from memcap_ray.memory.records import TEXT_SOURCE, bank_text, text_identity
from memcap_ray.memory.settings import Fact, KeyRecipe, MethodSettings
from memcap_ray.methods import default_method, method_named, settings_of
from memcap_ray.methods.prompted import Prompted, Prompting
from memcap_ray.models.store import Model
from memcap_ray.runtime import Runtime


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
        places = locate_features(loaded, dataset, examples, runtime)
        sample = sample_examples(examples)
        batches = example_batches(dataset, sample, places, owned), example_batches(dataset, examples, places, owned)
        encoding, parts = encode_all(loaded, settings, recipe, *batches, None, folder, runtime, [dataset], omits_unsure)
        with commits.writing(location, new=True):
            txn = Transaction(location, BankManifest(**vars(encoding.provenance), shards=shards, exact=exact))
            txn.manifest.facts, txn.manifest.omits_unsure = list(facts), omits_unsure
            txn.manifest.use(settings)
            if method_named(settings.METHOD).needs_examples(settings):
                txn.manifest.calibration = own_calibration(parts)
            fill_bank(txn, encoding, parts, runtime)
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
    verdicts = triage(bank, [_incoming(dataset, example) for example in examples], replace)
    wanted = [example for example, verdict in zip(examples, verdicts, strict=True) if verdict in STORED]
    return _counting_unencoded(store_examples(bank, loaded, dataset, wanted, runtime, replace), Counter(verdicts))


def store_examples(
    bank: Bank,
    model: Model,
    dataset: Dataset,
    examples: Sequence[Example],
    runtime: Runtime,
    replace: bool = False,
    dropping: Sequence[int] | None = None,
) -> Added:
    """Encode the examples and add them as one version. `dropping` is as for `add_segments`."""
    if not (examples or dropping):
        return Added(bank.version)
    with runtime.joined(bank.location, model.source, dataset.location), commits.staging(bank.location) as folder:
        batches = example_batches(
            dataset, examples, locate_features(model, dataset, examples, runtime), owned=dropping is not None
        )
        work = entry_work(bank.manifest, len(examples), model, bank.location, dataset.location)
        provenance = Provenance(**{name: getattr(bank.manifest, name) for name in Provenance.model_fields})
        parts = encode_batches(model, Encoding(provenance, transform_of(bank), bank), batches, folder, runtime, work)
        return add_segments(bank, parts, replace, partial(run_merges, runtime), dropping=dropping)


def add_texts(
    where: Where, model: Where | Model, captions: Sequence[str], replace: bool = False, runtime: Runtime | None = None
) -> Added:
    """Add captions that have no image. Where there is no bank yet, they make one."""
    location = Location(where)
    loaded = (runtime or Runtime()).load(model)
    captions = list(dict.fromkeys(captions))
    if not (location / MANIFEST).exists():
        commits.check_vacant(location)
        settings, sample = default_method(loaded).Settings(), captions[:SAMPLE_IMAGES]
        needs_keys = method_named(settings.METHOD).READS_WORD_INDEX
        # This refuses a model with no text tower, so it is called even when no keys are needed.
        features = loaded.text_features(sample if needs_keys else sample[:1])
        transform = None
        if needs_keys:
            transform = read_captions(loaded, [[text] for text in sample], features).fit(KeyRecipe())
        provenance = provenance_of(loaded, settings, transform, captions)
        Bank.create(location, provenance, transform.to_bytes() if transform else None, settings=settings)
    bank = Bank(location)
    loaded, parts = writer_model(bank, loaded), []
    verdicts = triage(
        bank, [IncomingImage(TEXT_SOURCE, *text_identity(text), [text], Kind.TEXT) for text in captions], replace
    )
    for texts in batched((text for text, verdict in zip(captions, verdicts, strict=True) if verdict in STORED), 2048):
        features = loaded.text_features(texts)
        records = list(map(bank_text, texts, features))
        parts.append(
            BufferedSegment(encode_entries(loaded, bank.manifest, transform_of(bank), records, features, bank))
        )
    return _counting_unencoded(add_segments(bank, parts, replace) if parts else Added(bank.version), Counter(verdicts))


def captioned_examples(dataset: Dataset, split: str, limit: int | None, facts: Sequence[Fact]) -> list[Example]:
    """Return the split's examples that have a caption. Each keeps its values of `facts`, and no other columns."""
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


def _incoming(dataset: Dataset, example: Example) -> IncomingImage:
    return IncomingImage(dataset.name, example.id, example.hash, example.captions, facts=facts_cell(example.facts))


def _counting_unencoded(added: Added, verdicts: Counter[Any]) -> Added:
    """Add the images that triage found unchanged or removed. They were never encoded, so `added` lacks them."""
    return replace(
        added, unchanged=added.unchanged + verdicts["unchanged"], skipped=added.skipped + verdicts["skipped"]
    )
