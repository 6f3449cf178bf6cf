"""Building, tuning and growing a bank, as jobs."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import compress
from typing import Any

from memcap_ray.building.banks import (
    TableChanges,
    add_dataset,
    build_bank,
    drop_outdated_rows,
    follow_table,
    rebuild_bank,
)
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.evaluation.controls import best_copying, nearest_images
from memcap_ray.evaluation.scoring import caption_split, evaluate, flat_scores
from memcap_ray.evaluation.split import Split
from memcap_ray.evaluation.tuning import Trial, Tuner, describe
from memcap_ray.inference import method_for
from memcap_ray.memory.bank.edits import reshard, set_method
from memcap_ray.memory.bank.examples import serial
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import Calibration, MethodSettings, TuneConfig
from memcap_ray.methods import method_named, settings_of
from memcap_ray.models.store import Model
from memcap_ray.pipeline.splits import open_memory, open_split, split_of
from memcap_ray.recipe import MemoryConfig
from memcap_ray.runtime import Runtime
from memcap_ray.text.tags import separator_of_references
from memcap_ray.tracking import Tracker

ENOUGH_IMAGES = 200
"""A model that was not trained is tuned on this many images, with the bank's own filling up a small split."""

_CHANGES = {
    "added": "added",
    "edited": "edited",
    "new_photo": "with a new photo",
    "moved": "moved",
    "dropped": "dropped",
    "skipped": "left out, as they were removed from the bank",
}


def memory_stage(
    config: MemoryConfig,
    settings: MethodSettings,
    model: Model,
    dataset: Dataset,
    split: str,
    where: Location,
    overwrite: bool,
    tracker: Tracker,
    runtime: Runtime,
) -> Bank:
    """Build and tune the run's bank. An existing one follows the table, and keeps its corrections."""
    if (where / MANIFEST).exists():
        bank = _updated(Bank(where), config, settings, model, dataset, split, overwrite, runtime)
    else:
        layout = config.shards, config.key, settings, config.images, config.exact
        bank = build_bank(where, model, dataset, split, *layout, runtime, owned=True)
    if not config.tune.enabled:
        bank = bank if stored_settings(bank) == settings else set_method(bank, settings)
    elif _wants_tuning(bank, model) or bank.manifest.method != settings.METHOD:
        bank = tune_bank(where, model, [dataset], "val", config.tune, tracker, runtime, settings)
    else:
        log.info("The bank at %s is already tuned: %s", where, describe(stored_settings(bank)))
    tracker.tags({"memory": where, "bank_version": bank.version})
    return bank


def stored_settings(bank: Bank) -> MethodSettings:
    return settings_of(bank.manifest.method, bank.manifest.method_settings)


def _wants_tuning(bank: Bank, model: Model) -> bool:
    """A model that was not trained has only its bank, so that is tuned again once it has grown or shrunk by half."""
    tuning, images = bank.manifest.tuning, bank.manifest.counts.searched
    if tuning is None or "outdated" in tuning:
        return True
    tuned_with = tuning.get("bank_images", images)
    return not model.is_trained and not tuned_with / 2 < images < 1.5 * tuned_with


def _updated(
    bank: Bank,
    config: MemoryConfig,
    settings: MethodSettings,
    model: Model,
    dataset: Dataset,
    split: str,
    overwrite: bool,
    runtime: Runtime,
) -> Bank:
    manifest, method = bank.manifest, method_named(settings.METHOD)
    other_key = manifest.word_index is not None and manifest.word_index.key != config.key
    if other_key and not overwrite:
        raise InputError(f"the bank at {bank.location} has another memory.key: rebuild it with overwrite=true")
    other_model = overwrite and manifest.model_fingerprint != model.fingerprint
    lacks_words = method.READS_WORD_VECTORS and not manifest.has_word_vectors
    if other_model:
        drop_outdated_rows(bank, dataset)
    if other_key or other_model or lacks_words:
        bank = rebuild_bank(bank.location, model, config.key, None, [dataset], settings, runtime)
    _say_changes(follow_table(bank, model, dataset, split, config.images, runtime))
    bank = bank.latest()
    if bank.manifest.tag_separator != separator_of_references(image.captions for image in bank.images()):
        bank = rebuild_bank(bank.location, model, datasets=[dataset], runtime=runtime)
    return bank if bank.manifest.shards == config.shards else reshard(bank.location, config.shards)


def _say_changes(changes: TableChanges) -> None:
    counts = [f"{count:,} {_CHANGES[name]}" for name, count in asdict(changes).items() if count]
    log.info("The bank follows the table: %s", ", ".join(counts) or "nothing has changed")


def tune_bank(
    where: Where,
    model: Model,
    datasets: Sequence[Dataset],
    split: str,
    config: TuneConfig,
    tracker: Tracker,
    runtime: Runtime,
    start: MethodSettings | None = None,
) -> Bank:
    """Store the settings that caption these datasets' split best, and their calibration.

    It begins from `start`, or else from the bank's own method and settings.
    """
    bank = Bank(where)
    bank.check_model(model.fingerprint, model.source)
    splits = [_tuning_split(model, dataset, split, bank, config.images, runtime) for dataset in datasets]
    images = sum(len(one.examples) for one in splits)
    with open_memory(model, bank, splits, runtime) as memory:
        log.info("Tuning on %d images%s", images, ", each left out of the bank in turn" * memory.leaves_one_out)
        work = partial(_tune, splits, start or stored_settings(bank), config)
        best, record, calibration = runtime.decode(work, model, memory, *(one.location for one in datasets))
    record |= {
        "datasets": [dataset.name for dataset in datasets],
        "split": split,
        "images": [len(one.examples) for one in splits],
        "bank_images": bank.manifest.counts.searched,
        "left_out": images * memory.leaves_one_out,
    }
    log.info("Chose %s", describe(best.settings))
    tracker.table("tuning", record["trials"])
    tracker.metrics(flat_scores({name: record[name] for name in ("CIDEr", "CIDEr_no_memory")}, "tune/"))
    return set_method(bank, best.settings, record, calibration)


def _tune(
    splits: Sequence[Split], start: MethodSettings, config: TuneConfig, model: Model, memory: Memory | None
) -> tuple[Trial, dict[str, Any], Calibration | None]:
    assert memory
    tuner = Tuner(model, memory, splits, start, config)
    best, pairs = tuner.tune(), list(zip(splits, tuner.scorers, strict=True))
    alone = [scorer.score(caption_split(model, split, None)) for split, scorer in pairs if model.has_decoder]
    record = {
        "CIDEr": best.score,
        "CIDEr_no_memory": Trial(start, alone).score if alone else None,
        "copying_images": {
            split.dataset.name: best_copying(nearest_images(split, memory), scorer.score)[0] for split, scorer in pairs
        },
        "trials": [trial.to_dict() for trial in tuner.trials.values()],
    }
    return best, record, tuner.calibrate(best.settings)


def own_examples(dataset: Dataset, bank: Bank, limit: int | None) -> list[Example]:
    """Return at most `limit` of the training examples that the bank holds, to be captioned with each left out."""
    examples = dataset.sample("train", limit) if "train" in dataset.manifest.splits else []
    tables = bank.locate([serial(dataset.name, example.id) for example in examples], ["hash"])
    held = {content_hash for *_, table in tables for content_hash in table["hash"].to_pylist()}
    return list(compress(examples, (example.hash in held for example in examples)))


def _tuning_split(model: Model, dataset: Dataset, name: str, bank: Bank, limit: int, runtime: Runtime) -> Split:
    """Open the split. If it is small or missing, and the model was not trained, the bank's examples fill it up."""
    if model.is_trained:
        return open_split(model, dataset, name, limit, runtime)
    enough, has_split = min(limit, ENOUGH_IMAGES), name != "val" or name in dataset.manifest.splits
    given = [example for example in dataset.sample(name, enough) if example.captions] if has_split else []
    own = (
        [example for example in own_examples(dataset, bank, enough) if example not in given]
        if len(given) < enough
        else []
    )
    examples = [*given, *own][:enough]
    return (
        split_of(model, dataset, name, examples, runtime)
        if len(examples) > 1
        else open_split(model, dataset, name, limit, runtime)
    )


def grow_bank(
    where: Where,
    model: Model,
    dataset: Dataset,
    split: str,
    scored: Split,
    tune: bool,
    tracker: Tracker,
    runtime: Runtime,
) -> dict[str, Any]:
    """Add a dataset, scoring before and after, and show that the weights on disk did not change.

    With `tune`, the bank is tuned before as well as after, so that the difference is what the new images gave.
    """

    def measure(when: str) -> dict[str, Any]:
        if tune:
            tune_bank(where, model, [scored.dataset], "val", TuneConfig(), tracker, runtime)
        with open_memory(model, Bank(where), [scored], runtime) as memory:
            scores = evaluate(model, scored, memory, meteor=False, place=runtime.decode).scores
        checksum = Model.load(model.source).fingerprint  # loading checks it against the files
        tracker.metrics({f"{when}/{key}": value for key, value in flat_scores(scores).items()})
        tracker.tags({f"weights_checksum_{when}": checksum, f"bank_version_{when}": memory.bank.version})
        return {**scores, "weights_checksum": checksum, "settings": describe(method_for(model, memory)[1])}

    before = measure("before")
    added = add_dataset(where, model, dataset, split, runtime=runtime)
    after = measure("after")
    unchanged = before["weights_checksum"] == after["weights_checksum"]
    tracker.tags({"memory": where, "model": model.source, "weights_unchanged": unchanged})
    return {"added": asdict(added), "before": before, "after": after, "weights_unchanged": unchanged}
