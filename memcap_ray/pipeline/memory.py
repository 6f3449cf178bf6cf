"""Building, tuning and growing a bank, as jobs."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from memcap_ray.cluster.jobs.banks import add_dataset, build_bank, rebuild_bank, sample_bank
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset
from memcap_ray.evaluation.config import TuneConfig
from memcap_ray.evaluation.controls import best_copying, nearest_images
from memcap_ray.evaluation.scoring import evaluate, flat_scores
from memcap_ray.evaluation.split import Split
from memcap_ray.evaluation.tuning import Trial, Tuner, describe
from memcap_ray.memory.bank.edits import reshard, set_mixing
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.keys import read_captions
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.datastore import BufferedDatastore
from memcap_ray.memory.settings import Calibration, KeyRecipe, mixing_for
from memcap_ray.models.store import Model
from memcap_ray.pipeline.splits import open_memory, open_split, own_examples, split_of, where_best
from memcap_ray.recipe import MemoryConfig
from memcap_ray.tracking import Tracker

FEW_IMAGES = 50
NGRAM_IMAGES = 200
"""An n-gram model has few settings, so it is tuned on no more images than this."""


def memory_stage(
    config: MemoryConfig, model: Model, dataset: Dataset, where: Location, overwrite: bool, tracker: Tracker
) -> Bank:
    """Build and tune the run's bank. An existing one is updated and never deleted, since it may hold corrections."""
    if model.is_ngram:
        config = config.model_copy(update={"key": KeyRecipe(), "mixing": mixing_for(config.mixing, is_ngram=True)})
    if not (where / MANIFEST).exists():
        bank = build_bank(
            where,
            model.source,
            dataset,
            "train",
            config.shards,
            config.key,
            config.mixing,
            config.images,
            config.exact,
        )
    else:
        bank = _updated(Bank(where), config, model, dataset, overwrite)
    if not config.tune.enabled:
        bank = bank if bank.manifest.mixing == config.mixing else set_mixing(bank, config.mixing)
    elif _wants_tuning(bank, model):
        bank = tune_bank(where, model, [dataset], "val", config.tune, tracker)
    else:
        log.info("The bank at %s is already tuned: %s", where, describe(bank.manifest.mixing))
    tracker.tags({"memory": where, "bank_version": bank.version})
    return bank


def _wants_tuning(bank: Bank, model: Model) -> bool:
    """A model that was not trained has only its bank, so that is tuned again once it has grown by half."""
    tuning, images = bank.manifest.tuning, bank.manifest.counts.searched
    return tuning is None or (not model.is_trained and 2 * images >= 3 * tuning.get("bank_images", images) > 0)


def _updated(bank: Bank, config: MemoryConfig, model: Model, dataset: Dataset, overwrite: bool) -> Bank:
    other_key = bank.manifest.key not in (config.key, *config.tune.keys)
    if overwrite and (other_key or bank.manifest.model_fingerprint != model.fingerprint):
        bank = rebuild_bank(bank.location, model.source, config.key, datasets=[dataset])
    elif other_key:
        raise InputError(f"the bank at {bank.location} has another memory.key: rebuild it with overwrite=true")
    add_dataset(bank.location, model.source, dataset, "train", limit=config.images)
    training = {example.id for example in dataset.examples("train")}
    if stale := [one.id for one in bank.images() if one.source == dataset.name and one.id not in training]:
        log.warning(
            "Warning: the bank keeps %d images that are no longer in the training split, such as %s; "
            "`memcap memory remove` takes them out",
            *(len(stale), stale[0]),
        )
    return bank.latest() if bank.manifest.shards == config.shards else reshard(bank.location, config.shards)


def tune_bank(
    where: Where, model: Model, datasets: Sequence[Dataset], split: str, config: TuneConfig, tracker: Tracker
) -> Bank:
    """Store the mixing that decodes best on these datasets' split, and its calibration.

    If another key wins, rebuild the bank first. A model that was not trained also tunes on the bank's own examples.
    """
    bank = Bank(where)
    bank.check_model(model.fingerprint, model.source)
    with open_memory(model, bank) as memory:
        splits = [_tuning_split(model, dataset, split, memory, config.images) for dataset in datasets]
        held = sum(memory.datastore.holds([example.hash for one in splits for example in one.examples]))
    if held and model.is_trained:
        log.warning("Warning: %d of the %s images are in the bank, so tuning will overrate it", held, split)
    leave_out = bool(held) and not model.is_trained
    other_keys = set(config.keys) - {bank.manifest.key} and not model.is_ngram
    keys = _compare_keys(bank, model, splits, config, leave_out) if other_keys else {}
    if keys and (winner := max(keys, key=lambda recipe: keys[recipe])) != bank.manifest.key:
        log.info("Rebuilding the bank with the winning key")
        bank = rebuild_bank(where, model.source, winner, datasets=datasets)

    with open_memory(model, bank) as opened:
        memory, images = opened.leaving_one_out() if leave_out else opened, sum(len(one.examples) for one in splits)
        log.info(
            "Tuning the memory on %d images%s", images, f", leaving each of its own {held} out in turn" * leave_out
        )
        if config.gate and images < FEW_IMAGES and not model.is_ngram:
            log.warning("Warning: on so few images, a gate or a vote can win by luck. Use more, or tune with no gate")
        best, trials, calibration, copying = where_best(partial(_tune, splits, config), model, memory, *splits)
    record: dict[str, Any] = {
        "datasets": [dataset.name for dataset in datasets],
        "split": split,
        "images": [len(one.examples) for one in splits],
        "CIDEr": best.score,
        "CIDEr_no_memory": trials["none"].score if "none" in trials else None,
        "bank_images": bank.manifest.counts.searched,
        "left_out": held * leave_out,
        "copying_images": copying,
        "trials": [trial.to_dict() for trial in trials.values()],
        "keys": [{**recipe.model_dump(), "CIDEr": score} for recipe, score in keys.items()],
    }
    log.info("Chose %s", describe(best.mixing))
    tracker.table("tuning", record["trials"])
    tracker.metrics(flat_scores({name: record[name] for name in ("CIDEr", "CIDEr_no_memory")}, "tune/"))
    return set_mixing(bank, best.mixing, record, calibration)


def _tune(
    splits: Sequence[Split], config: TuneConfig, model: Model, memory: Memory | None
) -> tuple[Trial, dict[Any, Trial], Calibration | None, dict[str, int]]:
    """Return the best trial, all of them, its calibration, and how many images the copying control does best with."""
    assert memory
    tuner = Tuner(model, memory, splits, config)
    best = tuner.tune()
    copying = {
        one.dataset.name: best_copying(nearest_images(one, memory), scorer.score)[0]
        for one, scorer in zip(splits, tuner.scorers, strict=True)
    }
    return best, tuner.trials, tuner.calibrate(best.mixing), copying


def _tuning_split(model: Model, dataset: Dataset, name: str, memory: Memory, limit: int) -> Split:
    """Open the split. If it is small or missing, and the model was not trained, the bank's examples fill it up."""
    if model.is_trained:
        return open_split(model, dataset, name, limit)
    enough = min(limit, NGRAM_IMAGES if model.is_ngram else FEW_IMAGES)
    has_split = name != "val" or name in dataset.manifest.splits
    given = (
        [one for one in dataset.sample(name, enough if model.is_ngram else limit) if one.captions] if has_split else []
    )
    own = own_examples(dataset, memory, enough) if len(given) < enough else []
    examples = [*given, *[one for one in own if one not in given][: enough - len(given)]]
    return split_of(model, dataset, name, examples) if len(examples) > 1 else open_split(model, dataset, name, limit)


def _compare_keys(
    bank: Bank, model: Model, splits: Sequence[Split], config: TuneConfig, leave_out: bool
) -> dict[KeyRecipe, float]:
    """Score each key recipe on a sample of the bank, searched exactly. The bank's own is first, and wins ties."""
    images, features = sample_bank(bank, model, config.key_sample, [one.dataset for one in splits])
    fewer = [replace(one, examples=sorted(one.examples, key=lambda e: e.hash)[: config.key_images]) for one in splits]
    brief = config.model_copy(update={"ks": (), "gate": False, "nearest_images": (None,)})

    def compare(model: Model, _: Memory | None) -> dict[KeyRecipe, float]:
        reading, scores = read_captions(model, [image.captions for image in images], features), {}
        for recipe in dict.fromkeys([bank.manifest.key, *config.keys]):
            log.info("Trying the key %s on %d of the bank's images", recipe, len(images))
            transform = reading.fit(recipe)
            datastore = BufferedDatastore(reading.entries(transform, images))
            memory = Memory(bank, datastore, transform, bank.manifest.mixing)
            scores[recipe] = Tuner(model, memory.leaving_one_out() if leave_out else memory, fewer, brief).tune().score
        return scores

    return where_best(compare, model, None, *splits)


def grow_bank(
    where: Where, model: Model, dataset: Dataset, split: str, scored: Split, tune: bool, tracker: Tracker
) -> dict[str, Any]:
    """Add a dataset, scoring before and after, and show that the weights on disk did not change."""

    def measure(when: str) -> dict[str, Any]:
        with open_memory(model, Bank(where)) as memory:
            scores = evaluate(model, scored, memory, meteor=False, place=where_best).scores
        checksum = Model.load(model.source).fingerprint  # loading checks it against the files
        tracker.metrics({f"{when}/{key}": value for key, value in flat_scores(scores).items()})
        tracker.tags({f"weights_checksum_{when}": checksum, f"bank_version_{when}": memory.bank.version})
        return {**scores, "weights_checksum": checksum}

    before = measure("before")
    added = add_dataset(where, model.source, dataset, split)
    if tune:
        tune_bank(where, model, [scored.dataset], "val", TuneConfig(), tracker)
    after = measure("after")
    unchanged = before["weights_checksum"] == after["weights_checksum"]
    tracker.tags({"memory": where, "model": model.source, "weights_unchanged": unchanged})
    return {"added": asdict(added), "before": before, "after": after, "weights_unchanged": unchanged}
