"""The demo: the whole run on the built-in scenes, then a shape that the model never saw, taught by memory alone."""

from dataclasses import dataclass
from typing import Any

from memcap_ray.building.extraction import extract
from memcap_ray.core.config import load_config
from memcap_ray.core.ownership import OwnFolder
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.data.scenes import ScenesConfig, generate_scenes
from memcap_ray.evaluation.scoring import caption_split, diagnose
from memcap_ray.evaluation.split import Split
from memcap_ray.inference import all_encoded, caption_features, decode_config, encode_images
from memcap_ray.memory.bank.edits import BY_HAND, set_method
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import TuneConfig
from memcap_ray.methods import settings_of
from memcap_ray.models.store import Model
from memcap_ray.pipeline.memory import memory_stage
from memcap_ray.pipeline.run import Run, start
from memcap_ray.pipeline.splits import open_split
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime

NEW_SHAPE = "star"
_NEW_SCENES = ScenesConfig(train=250, val=30, test=60, seed=1, max_objects=1, required_shape=NEW_SHAPE)
_WEIGHTS = (0.3, 0.4, 0.5, 0.6, 0.9)


@dataclass
class Sample:
    image: str
    alone: str
    with_memory: Caption


@dataclass
class Demo:
    out: Location
    report: dict[str, Any]
    new_bank: Location
    covered_before: float
    covered_after: float
    """The share of held-out objects of the new shape that are named with the right shape, colour and place."""
    samples: list[Sample]


def demo(out: str, runtime: Runtime) -> Demo:
    config = load_config(RunConfig, "scenes", [f"out={out}"])
    with start("demo", config, runtime) as run:
        OwnFolder(run.out).claim(["stars"])
        extract(
            run.dataset, config.encoder, runtime=runtime
        )  # every split at once: starting workers takes longer than the work
        model = run.train()
        bank = run.build_memory(model)
        assert bank is not None
        report = run.report(model, bank)

        log.info("Giving the same model a memory of a shape that it never saw: the %s", NEW_SHAPE)
        new = generate_scenes(_NEW_SCENES, run.out / "stars", "stars")
        extract(new, config.encoder, runtime=runtime)
        new_bank = _teach(run, model, new)
        split = open_split(model, new, "test")
        before, after = (_covered(model, split, memory) for memory in (None, Memory.of(model, new_bank)))
        run.tracker.metrics({"new_shape/covered_before": before, "new_shape/covered_after": after})
        run.tracker.tags({"memory": bank.location, "star_memory": new_bank.location})
    samples = [_sample(model, bank, next(run.dataset.examples("test"))), _sample(model, new_bank, split.examples[0])]
    return Demo(run.out, report, new_bank.location, before, after, samples)


def _teach(run: Run, model: Model, new: Dataset) -> Bank:
    """Build a bank of the new shape, and give it the least weight that names the shape best on validation.

    Tuning would go by CIDEr, which gives nothing for a word that every reference has.
    """
    config = run.config.memory.model_copy(update={"tune": TuneConfig(enabled=False)})
    settings = settings_of("mixture", config.mixing)
    bank = memory_stage(config, settings, model, new, "train", run.out / "star-memory", False, run.tracker, run.runtime)
    memory, split = Memory.of(model, bank), open_split(model, new, "val")
    mixings = (settings.model_copy(update={"weight": weight}) for weight in _WEIGHTS)
    return set_method(bank, max(mixings, key=lambda mixing: _covered(model, split, memory.using(mixing))), BY_HAND)


def _covered(model: Model, split: Split, memory: Memory | None) -> float:
    return diagnose(caption_split(model, split, memory), split.examples)["objects_covered"]


def _sample(model: Model, bank: Bank, example: Example) -> Sample:
    features, config = all_encoded(encode_images(model, [example.image])), decode_config(model)
    [alone] = caption_features(model, features, config)
    [with_memory] = caption_features(model, features, config, Memory.of(model, bank), evidence=True)
    return Sample(example.image, alone.caption, with_memory)
