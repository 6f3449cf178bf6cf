"""Building, tuning and growing a bank, as jobs."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import compress

from memcap_ray.building.banks import build_bank
from memcap_ray.building.following import TableChanges, drop_outdated_rows, follow_table
from memcap_ray.building.rebuilding import rebuild_bank
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.evaluation.race import Entrant, Result, race
from memcap_ray.evaluation.scoring import flat_scores
from memcap_ray.evaluation.split import Split
from memcap_ray.evaluation.tuning import describe
from memcap_ray.memory.bank.edits import reshard, set_facts, set_method
from memcap_ray.memory.bank.examples import serial
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import Fact, MethodSettings, TuneConfig
from memcap_ray.methods import METHODS, method_named, settings_of
from memcap_ray.models.endpoint import metered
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
    """Build and tune a recipe's bank."""
    bank = remember(config, settings, model, dataset, split, where, overwrite, runtime)
    if not config.tune.enabled:
        bank = bank if stored_settings(bank) == settings else set_method(bank, settings)
    elif wants_tuning(bank, model) or bank.manifest.method != settings.METHOD:
        bank = tune_bank(where, model, [dataset], "val", config.tune, tracker, runtime, [Entrant(settings)])
    else:
        log.info("The bank at %s is already tuned: %s", where, describe(stored_settings(bank)))
    tracker.tags({"memory": where, "bank_version": bank.version})
    return bank


def remember(
    config: MemoryConfig,
    settings: MethodSettings,
    model: Model,
    dataset: Dataset,
    split: str,
    where: Location,
    overwrite: bool,
    runtime: Runtime,
    facts: Sequence[Fact] | None = None,
) -> Bank:
    """Build the run's bank. An existing one follows the table, and keeps its corrections. `run auto` gives `facts`."""
    is_auto = facts is not None
    if not (where / MANIFEST).exists():
        layout = config.shards, config.key, settings, config.images, config.exact
        return build_bank(where, model, dataset, split, *layout, runtime, True, facts or (), omits_unsure=is_auto)
    bank = Bank(where)
    names = [{fact.name for fact in listed} for listed in (facts or (), bank.manifest.facts)]
    if is_auto and (names[0] != names[1] or not bank.manifest.omits_unsure):
        bank = set_facts(bank, facts or ())
    return _updated(bank, config, settings, model, dataset, split, overwrite, runtime)


def stored_settings(bank: Bank) -> MethodSettings:
    return settings_of(bank.manifest.method, bank.manifest.method_settings)


def wants_tuning(bank: Bank, model: Model) -> bool:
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
    reads_words = method.READS_WORD_VECTORS or (manifest.omits_unsure and model.has_text_tower)
    lacks_words = reads_words and not manifest.has_word_vectors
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
    entrants: Sequence[Entrant] = (),
) -> Bank:
    """Store the method and settings that caption these datasets' split best, and their calibration.

    By default, a bank whose method won a race has a new race, and any other tunes the method that it has.
    """
    bank = Bank(where)
    if not entrants:
        own, won_a_race = stored_settings(bank), len((bank.manifest.tuning or {}).get("race", ())) > 1
        entrants = all_entrants(model, bank, own) if won_a_race else [Entrant(own)]
    result = run_race(bank, model, datasets, split, config, runtime, entrants)
    log_result(result, tracker)
    return set_method(bank, result.settings, result.record, result.calibration)


def all_entrants(model: Model, bank: Bank, start: MethodSettings) -> list[Entrant]:
    """Enter each method that the model can run, the cheapest first. `start` is where its own method begins."""
    runnable = [method for method in reversed(METHODS) if not method.why_not(model) and method.suits(bank)]
    alone = start.model_copy(update={"pooled": type(start)().pooled})
    return [Entrant(alone if isinstance(start, method.Settings) else method.Settings()) for method in runnable]


def run_race(
    bank: Bank,
    model: Model,
    datasets: Sequence[Dataset],
    split: str,
    config: TuneConfig,
    runtime: Runtime,
    entrants: Sequence[Entrant],
) -> Result:
    bank.check_model(model.fingerprint, model.source)
    splits = [tuning_split(model, dataset, split, bank, config.images, runtime) for dataset in datasets]
    images = sum(len(held_back.examples) for held_back in splits)
    with open_memory(model, bank, splits, runtime) as memory:
        manner = ", each left out of the bank in turn" if memory.leaves_one_out else ""
        log.info("Tuning on %d images%s", images, manner)
        log.info("Each line below tries one setting. The higher its score, the more alike are its captions and yours")
        work = partial(_metered_race, splits, entrants, config)
        result = runtime.decode(work, model, memory, *(dataset.location for dataset in datasets))
    result.record.update(
        datasets=[dataset.name for dataset in datasets],
        split=split,
        images=[len(held_back.examples) for held_back in splits],
        bank_images=bank.manifest.counts.searched,
        left_out=images if memory.leaves_one_out else 0,
    )
    return result


def _metered_race(
    splits: Sequence[Split], entrants: Sequence[Entrant], config: TuneConfig, model: Model, memory: Memory | None
) -> Result:
    """Each image is asked about once alone, and once in each trial. With facts, it is tried without them too."""
    assert memory
    trials, facts = max(1, len(config.prompt_captions) + len(config.prompt_images)), memory.bank.manifest.facts
    prompts = sum(len(split.examples) * (1 + trials * (1 + split.has_facts(facts))) for split in splits)
    with metered(model.endpoint, "Tuning", prompts) as usage:
        result = race(splits, entrants, config, model, memory)
    result.record.update({"endpoint_usage": dict(usage)} if usage else {})
    return result


def log_result(result: Result, tracker: Tracker) -> None:
    log.info("Chose %s", describe(result.settings))
    tracker.table("tuning", result.record["trials"])
    tracker.metrics(flat_scores({name: result.record[name] for name in ("CIDEr", "CIDEr_no_memory")}, "tune/"))


def own_examples(dataset: Dataset, bank: Bank, limit: int | None) -> list[Example]:
    """Return at most `limit` of the training examples that the bank holds, to be captioned with each left out."""
    examples = dataset.sample("train", limit) if "train" in dataset.manifest.splits else []
    tables = bank.locate([serial(dataset.name, example.id) for example in examples], ["hash"])
    held = {content_hash for *_, table in tables for content_hash in table["hash"].to_pylist()}
    return list(compress(examples, (example.hash in held for example in examples)))


def tuning_split(model: Model, dataset: Dataset, name: str, bank: Bank, limit: int, runtime: Runtime) -> Split:
    """Open the split. If it is small or missing, and the model was not trained, the bank's examples fill it up."""
    if model.is_trained:
        return open_split(model, dataset, name, limit, runtime)
    examples = tuning_examples(dataset, name, bank, limit)
    if len(examples) < 2:
        return open_split(model, dataset, name, limit, runtime)
    return split_of(model, dataset, name, examples, runtime)


def tuning_examples(dataset: Dataset, name: str, bank: Bank, limit: int) -> list[Example]:
    enough, has_split = min(limit, ENOUGH_IMAGES), name != "val" or name in dataset.manifest.splits
    given = [example for example in dataset.sample(name, enough) if example.captions] if has_split else []
    own = own_examples(dataset, bank, enough) if len(given) < enough else []
    return [*given, *(example for example in own if example not in given)][:enough]
