"""One model's captions for one set's unseen images, in each of the ways to use it. All are from the photo alone."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from benchmarks.truth.cell import run_auto
from memcap_ray.building.banks import build_bank
from memcap_ray.core.config import load_config
from memcap_ray.core.devices import choose_device
from memcap_ray.core.storage import digest
from memcap_ray.data.dataset import Dataset
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.inference import decode_config, method_for
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.methods.copying import CopyingSettings
from memcap_ray.methods.mixture import Mixing
from memcap_ray.methods.prompted import Prompting
from memcap_ray.metrics.cider import cider
from memcap_ray.models.config import PretrainedConfig
from memcap_ray.models.store import Model
from memcap_ray.pipeline.splits import split_of
from memcap_ray.recipe import RunConfig

COLUMNS = {"alone": "Alone", "memory": "Word memory", "prompted": "In the prompt", "auto": "run auto"}
WORD_MEMORY = Mixing(weight=0.7, nearest_images=64)
"""Where `run pretrained` starts. Neither this nor the prompt is tuned; `run auto` tunes both."""
_WEIGHING_IMAGES = 300
"""CIDEr learns which words are rare from this many images' references, however few are scored."""


class Cells:
    def __init__(
        self, source: str, dataset: Dataset, split: str, images: int, work: Path, overrides: Sequence[str]
    ) -> None:
        self.dataset, self.split, self.images, self.overrides = dataset, split, images, overrides
        self.auto = load_config(RunConfig, "auto")
        self.captioner = PretrainedConfig(
            **{"prompt": self.auto.model.pretrained.prompt} | PretrainedConfig.fields_of(source)
        )
        self.folder = work / "cells" / f"{dataset.name}-{digest(source)[:8]}"
        self.weighing = dataset.sample(split, max(images, _WEIGHING_IMAGES))
        self.scored = self.weighing[:images]

    @cached_property
    def model(self) -> Model:
        return Model.pretrained(self.captioner, self.auto.encoder, {"beam": 1, "max_tokens": 64}, choose_device())

    def result(self, column: str, size: int, run: bool) -> dict | None:
        """Return a finished cell or, with `run`, make it."""
        name = column if column == "alone" else f"{column}-{size}"
        file = self.folder / f"{name}-{self.split}-{self.images}.json"
        if run and not file.exists() and (column != "memory" or self.model.has_decoder):
            self.folder.mkdir(parents=True, exist_ok=True)
            result = self._scored(*self._captioner_for(column, size, self.folder / name))
            file.write_text(json.dumps(result, ensure_ascii=False))
        return json.loads(file.read_text()) if file.exists() else None

    def _captioner_for(self, column: str, size: int, out: Path) -> tuple[Model, Memory | None]:
        if column == "alone":
            return self.model, None
        if column == "auto":
            named = f"model.pretrained={json.dumps(self.captioner.model_dump())}"
            run_auto(self.dataset, self.dataset.sample("train", size), (), out, named, *self.overrides)
            model = Model.load(out / "model", None)
            return model, Memory.of(model, Bank(out / "memory"))
        shutil.rmtree(out, ignore_errors=True)
        if column == "memory":
            bank = build_bank(
                out, self.model, self.dataset, recipe=self.auto.memory.key, settings=WORD_MEMORY, limit=size
            )
            return self.model, Memory.of(self.model, bank)
        # A prompt needs only the examples' image vectors, so the captioner is the guest of a backbone's bank.
        backbone = Model.ngram(self.auto.model.model_copy(update={"kind": "ngram"}), self.auto.encoder, {})
        bank = build_bank(out, backbone, self.dataset, settings=CopyingSettings(), limit=size)
        return self.model, replace(Memory.of(self.model, bank).using(Prompting()), calibration=None)

    def _scored(self, model: Model, memory: Memory | None) -> dict:
        split = split_of(model, self.dataset, self.split, self.scored).without_facts()
        captions = caption_split(model, split, memory, decode_config(model, {"unsure": "keep"}))
        unscored = [""] * (len(self.weighing) - len(captions))
        ciders = cider([*captions, *unscored], [example.captions for example in self.weighing])[: len(captions)]
        settings = method_for(model, memory)[1] if memory else Mixing(weight=0)
        return {
            "method": " with ".join([settings.METHOD, *settings.pooled]),
            "CIDEr": ciders.round(1).tolist(),
            "captions": captions,
        }
