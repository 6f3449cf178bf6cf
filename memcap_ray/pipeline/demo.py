"""The demo: the whole run on the built-in scenes, then a shape that the model never saw, taught by memory alone."""

from dataclasses import dataclass
from typing import Any

from memcap_ray.captioner import Captioner
from memcap_ray.cluster.banks import add_dataset
from memcap_ray.core.config import load_config
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.scenes import ScenesConfig, generate_scenes
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.reader import Memory
from memcap_ray.pipeline.memory import tune_bank
from memcap_ray.pipeline.run import start
from memcap_ray.pipeline.splits import open_split
from memcap_ray.recipe import RunConfig

NEW_SHAPE = "star"


@dataclass
class Lesson:
    """For held-out scenes that each have the new shape."""

    scenes: int
    named_before: int
    named_after: int
    false_alarms: int
    """Captions that name it among the `ordinary` held-out scenes, none of which has it."""
    ordinary: int
    samples: list[tuple[str, str, Caption]]
    """An image, the model's own caption, and the caption with the memory."""


def demo(out: str) -> tuple[Location, dict[str, Any], Lesson]:
    config = load_config(RunConfig, "scenes", [f"out={out}"])
    with start("demo", config) as run:
        model = run.train()
        bank = run.remember(model)
        assert bank is not None
        report = run.report(model, bank)

        log.info("Teaching the memory a shape that the model never saw: the %s", NEW_SHAPE)
        scenes = ScenesConfig(train=600, val=60, test=60, seed=1, max_objects=1, required_shape=NEW_SHAPE)
        new = generate_scenes(scenes, run.out / "stars", "stars")
        if (
            add_dataset(bank.location, model.location, new).added
            or len((bank.manifest.tuning or {}).get("datasets", ())) < 2
        ):
            tune_bank(bank.location, model, [run.dataset, new], "val", config.memory.tune, run.tracker)
        memory, split, ordinary = Memory.of(model, bank.latest()), open_split(model, new, "test"), run.split(model)
        before, after = caption_split(model, split, None), caption_split(model, split, memory)
        others = caption_split(model, ordinary, memory)
        counts = [sum(NEW_SHAPE in caption for caption in captions) for captions in (before, after, others)]
        run.tracker.metrics(dict(zip(("new_shape/before", "new_shape/after", "new_shape/false"), counts, strict=True)))

    images = [example.image for example in split.examples[:2]]
    explained = Captioner.load(model.location, bank.location).explain(images)
    samples = list(zip(images, before, explained, strict=False))
    return run.out, report, Lesson(len(after), counts[0], counts[1], counts[2], len(others), samples)
