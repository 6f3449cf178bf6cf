"""The systems that are compared. Each is made and tuned by the product's own run, and then captions a split."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from memcap_ray.building.banks import add_dataset
from memcap_ray.core.config import load_config
from memcap_ray.data.dataset import Dataset
from memcap_ray.evaluation.controls import consensus_captions, constant_captions, nearest_images
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.inference import decode_config
from memcap_ray.memory.bank.store import Bank
from memcap_ray.models.store import Model
from memcap_ray.pipeline.memory import stored_settings, tune_bank
from memcap_ray.pipeline.run import Run, start
from memcap_ray.pipeline.splits import open_memory, open_split
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime

Systems = dict[str, list[str]]
"""Each system's captions, by its title."""

CONSTANT, COPYING = "One constant caption", "Copying"
ALONE, REMEMBERING = "Trained on all", "Trained on all, with its bank"
SMALL, SMALL_OWN = "Trained on few", "Trained on few, with a bank of those"
SMALL_UNSEEN, SMALL_GROWN = "Trained on few, with a bank of as many others", "Trained on few, with a bank of all"


@dataclass(frozen=True)
class Bench:
    dataset: Dataset
    work: Path
    split: str
    recipe: str
    overrides: Sequence[str]

    def config(self, recipe: str, name: str, *overrides: str) -> RunConfig:
        places = f"data.dataset={self.dataset.location}", f"out={self.work / name}"
        return load_config(RunConfig, recipe, [*places, *overrides])

    def _kept(self, name: str, config: RunConfig, caption: Callable[[Run, Model, Bank], Systems]) -> Systems:
        """Return the captions of an earlier call, or else do the run and keep them."""
        file = self.work / f"{name}-{self.split}.json"
        if not file.exists():
            with start("benchmark", config, Runtime()) as run:
                model, bank = run.captioner()
                assert bank
                file.write_text(json.dumps(caption(run, model, bank)))
        return json.loads(file.read_text())

    def _captions(self, model: Model, bank: Bank | None) -> list[str]:
        split = open_split(model, self.dataset, self.split)
        if bank is None:
            return caption_split(model, split, None)
        with open_memory(model, bank, [split], Runtime()) as memory:
            return caption_split(model, split, memory)

    def _controls(self, model: Model, bank: Bank) -> Systems:
        split, tuning = open_split(model, self.dataset, self.split), bank.manifest.tuning or {}
        with open_memory(model, bank, [split], Runtime()) as memory:
            copied = consensus_captions(nearest_images(split, memory, tuning["copying_images"][self.dataset.name]))
        return {CONSTANT: constant_captions(split) or [], COPYING: copied}

    def sentences(self) -> Systems:
        def caption(run: Run, model: Model, bank: Bank) -> Systems:
            split, tuned = open_split(model, self.dataset, self.split), stored_settings(bank)
            systems, all_words = self._controls(model, bank), decode_config(model, {"unsure": "keep"})
            with open_memory(model, bank, [split], Runtime()) as memory:
                systems["Sentences, unsure ones left out"] = caption_split(model, split, memory)
                for detail in (0, 0.3, 1):
                    detailed = memory.using(tuned.model_copy(update={"detail": detail}))
                    systems[f"Sentences, detail {detail}"] = caption_split(model, split, detailed, all_words)
            return systems

        return self._kept("sentences", self.config("auto", "sentences", "method=sentences", "data.facts=[]"), caption)

    def trained(self, seed: int) -> Systems:
        def caption(run: Run, model: Model, bank: Bank) -> Systems:
            ours = {ALONE: self._captions(model, None), REMEMBERING: self._captions(model, bank)}
            return self._controls(model, bank) | ours

        name = f"trained-{seed}"
        return self._kept(name, self.config(self.recipe, name, f"seed={seed}", *self.overrides), caption)

    def grown(self, seed: int, images: int) -> Systems:
        """Train on a few images, and give that model a bank of those, of as many others, and of all.

        The second has only keys of images that the model has not memorised, as held-out folds would give it.
        """

        def caption(run: Run, model: Model, bank: Bank) -> Systems:
            systems = {SMALL: self._captions(model, None), SMALL_OWN: self._captions(model, bank)}
            folder = self.work / name / "grown"
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(bank.location.path, folder)
            add_dataset(folder, model, self.dataset)
            others = {example.hash for example in self.dataset.sample("train", 2 * images)[images:]}
            rest = {example.hash for example in self.dataset.examples("train")} - others
            systems[SMALL_UNSEEN] = self._captions(model, Bank(folder).hiding(rest))
            grown = tune_bank(folder, model, [self.dataset], "val", run.config.memory.tune, run.tracker, run.runtime)
            return systems | {SMALL_GROWN: self._captions(model, grown)}

        name, few = f"grown-{images}-{seed}", (f"train.images={images}", f"memory.images={images}")
        return self._kept(name, self.config(self.recipe, name, f"seed={seed}", *few, *self.overrides), caption)
