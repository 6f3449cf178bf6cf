"""What `run` does for a pretrained or n-gram model in place of training: name it, and start on its bank."""

import shlex
import time
from collections.abc import Callable
from dataclasses import replace

from memcap_ray.cluster.jobs.banks import SAMPLE_IMAGES, add_dataset, build_bank, rebuild_bank
from memcap_ray.cluster.jobs.extraction import extract
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.keys import read_captions
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import TRAINED_ON, VOCABULARY, WEIGHTS, Model, ModelManifest, default_device
from memcap_ray.recipe import RunConfig
from memcap_ray.tracking import Tracker
from memcap_ray.training.loop import MODEL

FIRST_IMAGES = 32
"""The bank is usable once it holds this many."""
GROWTH = 4
"""Each later version of the bank has this many times the images."""
_TIMED_IMAGES = 8
_TUNING_PASSES, _SCORING_PASSES = 8, 4
"""What tuning and scoring cost for each of their images, in units of captioning it once from its features."""


def pretrained_stage(config: RunConfig, dataset: Dataset, out: Location, tracker: Tracker) -> Model:
    """In place of training, write a folder that names the model. A slow one's bank is made usable early."""
    folder, wanted, encoder = out / MODEL, config.model.pretrained, config.encoder
    stored = ModelManifest.read(folder) if (folder / MANIFEST).exists() and not config.overwrite else None
    if stored and stored.architecture.model.pretrained.name.startswith(f"{wanted.name}@"):
        # A rerun keeps its revision, and so its bank, whatever has been published since.
        wanted = wanted.model_copy(update={"name": stored.architecture.model.pretrained.name})
    if stored and not stored.encoder.pooled:  # as an earlier release made it
        encoder = encoder.model_copy(update={"pooled": False})
    if config.model.kind == "ngram":
        model = Model.ngram(config.model, encoder, config.decode.model_dump(), default_device())
    else:
        model = Model.pretrained(wanted, encoder, config.decode.model_dump(), default_device())
    if stored and stored.fingerprint != model.fingerprint:
        raise InputError(
            f"{folder} is another model, or has another prompt or backbone: give another folder as out=, or replace it "
            "with overwrite=true"
        )
    if stored != model.manifest:
        model.manifest.write(folder)
        for name in (WEIGHTS, VOCABULARY, TRAINED_ON):
            (folder / name).delete()

    model = replace(model, source=str(folder))
    tracker.tags({"dataset": dataset.location, "model": model.source, "model_fingerprint": model.fingerprint})
    if model.is_ngram:
        examples = (one for some in _run_examples(config, dataset) for one in some)
        extract(dataset, encoder, model.manifest.encoder_fingerprint, examples)
    elif config.memory.enabled:
        _fill_bank(config, model, dataset, out / "memory")
    return model


def _run_examples(config: RunConfig, dataset: Dataset) -> list[list[Example]]:
    """Return the examples that the run remembers, tunes on and scores. The last two splits may be missing."""
    tuned = config.memory.tune.images if config.memory.tune.enabled else 0
    wanted = ("train", config.memory.images), ("val", tuned), (config.evaluate.split, config.evaluate.images)
    return [
        dataset.sample(split, limit) if split in (*dataset.manifest.splits, "all") else [] for split, limit in wanted
    ]


def _fill_bank(config: RunConfig, model: Model, dataset: Dataset, where: Location) -> None:
    """Grow the bank in steps, each a version that can be used. It ends as one build of every image would."""
    memory, manifest = config.memory, model.manifest
    examples, tuned, scored = _run_examples(config, dataset)
    first = FIRST_IMAGES if 2 * len(examples) > 3 * FIRST_IMAGES else len(examples)  # or they would all be read twice
    if not (where / MANIFEST).exists() and any(one.captions for one in dataset.sample("train", first)):
        bank = build_bank(
            where, model.source, dataset, "train", memory.shards, memory.key, memory.mixing, first, memory.exact
        )
        log.info("You can caption with the first %d examples already, while the bank grows:", first)
        log.info("  memcap caption PHOTO --memory %s", shlex.quote(str(where)))
        _announce_time(model, bank, dataset, examples, tuned, scored)
    if not (where / MANIFEST).exists() or (bank := Bank(where)).manifest.model_fingerprint != model.fingerprint:
        return  # the memory's own stage builds it, rebuilds it or refuses it

    size, held = min(SAMPLE_IMAGES, len(examples)), bank.manifest.counts.images - bank.manifest.counts.corrections
    if held <= FIRST_IMAGES < size and bank.manifest.tuning is None:
        # So few images fit the key transform poorly, so it is fitted again as the next ones join.
        rebuild_bank(where, model.source, datasets=[dataset], adding=size)
        log.info("The bank now holds %d examples", size)
    while (size := size * GROWTH) < len(examples):
        if size > held:
            add_dataset(where, model.source, dataset, limit=size)
            log.info("The bank now holds %d examples", size)
    # The last images all at once, so that the workers load the model once.
    extract(dataset, manifest.encoder, manifest.encoder_fingerprint, [*examples, *tuned, *scored])


def _announce_time(
    model: Model, bank: Bank, dataset: Dataset, examples: list[Example], tuned: list[Example], scored: list[Example]
) -> None:
    """Time each kind of work on a few of the bank's images, and log what the rest of the run will take."""
    store, stored = FeatureStore(dataset, model.manifest.encoder_fingerprint), {one.hash for one in bank.images()}
    missing = {one.hash for one in (*examples, *tuned, *scored)} - store.addresses.keys()
    if len(missing) < FIRST_IMAGES:
        return
    few = [one for one in examples if one.hash in stored][:_TIMED_IMAGES]
    features, memory = store.read([one.hash for one in few]), Memory.of(model, bank)
    model.encoder  # noqa: B018  # loading it is no part of the pace

    def minutes_each(count: int, work: Callable[[], object]) -> float:
        started = time.monotonic()
        work()
        return (time.monotonic() - started) / 60 / count

    encoding = minutes_each(len(few[:2]), lambda: model.encode([model.load_image(one.image) for one in few[:2]]))
    reading = minutes_each(len(few), lambda: read_captions(model, [one.captions for one in few], features))
    decoding = minutes_each(len(few), lambda: caption_features(model, features, decode_config(model), memory))
    images = len(missing) * encoding + len(examples) * reading
    rest = decoding * (_TUNING_PASSES * len(tuned) + _SCORING_PASSES * len(scored))
    log.info(
        "At this machine's pace, about %.0f minutes are left: %.0f to read %d images, and %.0f to tune and score. "
        "Ctrl-C and the same command resume it; memory.images=N remembers fewer",
        *(images + rest, images, len(missing), rest),
    )
