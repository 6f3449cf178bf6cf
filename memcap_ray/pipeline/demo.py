"""The demo: the whole run on the built-in scenes, then a shape that the model never saw, taught by memory alone."""

from dataclasses import dataclass, replace
from typing import Any

from memcap_ray.captioner import Captioner
from memcap_ray.cluster.jobs.extraction import extract
from memcap_ray.core.config import load_config
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.data.scenes import ScenesConfig, generate_scenes
from memcap_ray.evaluation.config import TuneConfig
from memcap_ray.evaluation.scoring import caption_split, diagnose
from memcap_ray.evaluation.split import Split
from memcap_ray.memory.bank.edits import BY_HAND, set_mixing
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model
from memcap_ray.pipeline.memory import memory_stage
from memcap_ray.pipeline.run import Run, start
from memcap_ray.pipeline.splits import open_split
from memcap_ray.recipe import RunConfig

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


def demo(out: str) -> Demo:
    config = load_config(RunConfig, "scenes", [f"out={out}"])
    with start("demo", config) as run:
        extract(run.dataset, config.encoder)  # every split at once: starting workers takes longer than the work
        model = run.train()
        bank = run.build_memory(model)
        assert bank is not None
        report = run.report(model, bank)

        log.info("Giving the same model a memory of a shape that it never saw: the %s", NEW_SHAPE)
        new = generate_scenes(_NEW_SCENES, run.out / "stars", "stars")
        extract(new, config.encoder)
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
    bank = memory_stage(config, model, new, run.out / "star-memory", False, run.tracker)
    memory, split = Memory.of(model, bank), open_split(model, new, "val")
    mixings = (config.mixing.model_copy(update={"weight": weight}) for weight in _WEIGHTS)
    return set_mixing(bank, max(mixings, key=lambda one: _covered(model, split, replace(memory, mixing=one))), BY_HAND)


def _covered(model: Model, split: Split, memory: Memory | None) -> float:
    return diagnose(caption_split(model, split, memory), split.examples)["objects_covered"]


def _sample(model: Model, bank: Bank, example: Example) -> Sample:
    alone, remembering = Captioner.load(model.source), Captioner.load(model.source, bank.location)
    return Sample(example.image, alone.caption(example.image), remembering.explain(example.image))
