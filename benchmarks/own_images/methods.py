"""Each method, from a number of a dataset's examples to its test captions and the seconds that it took to get ready."""

import shutil
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from benchmarks.own_images.lora import RATES, fine_tune
from memcap_ray.building.extraction import extract
from memcap_ray.core.config import load_config
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.encoders.base import load_for
from memcap_ray.encoders.config import EncoderConfig, load_encoder, vision_tower_config
from memcap_ray.evaluation.controls import consensus_captions, nearest_images
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.models.config import DECODE
from memcap_ray.models.store import Model, default_device
from memcap_ray.pipeline.auto import choose_method
from memcap_ray.pipeline.run import start
from memcap_ray.pipeline.splits import open_split
from memcap_ray.recipe import RunConfig

SLOW = ("pretrained", "lora")
"""These run the pretrained captioner's vision tower, so they may be scored on a sample of the test images."""
LORA_VALIDATION = 32
_TIMED_IMAGES = 8


@dataclass
class Result:
    captions: dict[str, str]
    """By test image's id."""
    seconds: float
    """From the examples' pixels to a captioner that is ready. Features are cached, so their time is from their pace."""
    settings: dict = field(default_factory=dict)


@dataclass
class Cell:
    dataset: Dataset
    size: int
    folder: Path
    slow_images: int | None
    rates: tuple[float, ...] = RATES

    def subset(self, validation: bool) -> Dataset:
        """Return the dataset with only this many examples, sharing the whole one's features."""
        where = self.folder / ("with-validation" if validation else "examples")
        held = [one for one in self.dataset.examples() if one.split == "test" or (validation and one.split == "val")]
        subset = Dataset.write(where, self.dataset.name, [*self.dataset.sample("train", self.size), *held])
        if not (where / "features").is_symlink():
            (features := self.dataset.location.path / "features").mkdir(exist_ok=True)
            (where / "features").symlink_to(features)
        return subset

    def config(self, name: str, *overrides: str, validation: bool = False) -> RunConfig:
        subset = self.subset(validation)
        places = f"data.dataset={subset.location}", f"out={self.folder / name}"
        return load_config(RunConfig, "auto", [*places, *overrides])

    def chosen(self) -> str:
        """Return the kind of model that `run auto` chooses."""
        config = self.config("auto", validation=True)
        return choose_method(config, Dataset(config.data.dataset), Dataset(config.data.dataset).location)[0].model.kind

    def run(self, method: str) -> Result:
        return self._copying() if method == "copying" else self._lora() if method == "lora" else self._memory(method)

    def _memory(self, kind: str) -> Result:
        """Only the trained model is given the validation images. The others tune on their own examples."""
        shutil.rmtree(self.folder / kind, ignore_errors=True)  # a run that resumed would seem quicker
        config = self.config(kind, f"method={kind}", "evaluate.images=2", validation=kind == "lstm")
        extract(Dataset(config.data.dataset), _encoder(config), examples=self._read(kind))  # so that it is not timed
        with start("run", config) as run:
            model = run.train()
            memory = Memory.of(model, run.build_memory(model))
        split = open_split(model, run.dataset, "test", self.slow_images if kind in SLOW else None)
        seconds = sum(run.seconds.values()) + len(self._read(kind)) * _pace(
            model.manifest.encoder, self.dataset.location
        )
        captions = dict(zip((one.id for one in split.examples), caption_split(model, split, memory), strict=True))
        return Result(captions, seconds, memory.mixing.model_dump(exclude_none=True))

    def _read(self, kind: str) -> list[Example]:
        return [*self.dataset.sample("train", self.size), *(self.dataset.examples("val") if kind == "lstm" else ())]

    def _copying(self) -> Result:
        """Copy from as many nearest images as was best when the n-gram model's bank was tuned."""
        model, bank = Model.load(self.folder / "ngram" / "model"), Bank(self.folder / "ngram" / "memory")
        split, count = (
            open_split(model, self.dataset, "test"),
            bank.manifest.tuning["copying_images"][self.dataset.name],
        )
        captions = consensus_captions(nearest_images(split, Memory.of(model, bank), count))
        seconds = self.size * _pace(model.manifest.encoder, self.dataset.location)
        return Result(dict(zip((one.id for one in split.examples), captions, strict=True)), seconds, {"images": count})

    def _lora(self) -> Result:
        config = self.config("lora")
        base = Model.pretrained(config.model.pretrained, config.encoder, DECODE, default_device())
        wanted = ("train", self.size), ("val", LORA_VALIDATION), ("test", self.slow_images)
        training, validation, test = (open_split(base, self.dataset, *one) for one in wanted)
        tuned = fine_tune(base, training, validation, self.rates)
        captions = dict(zip((one.id for one in test.examples), caption_split(tuned.model, test, None), strict=True))
        # It has no use for the whole-image vector, which the tower's encoder also computes.
        pace = _pace(base.manifest.encoder, self.dataset.location) - _pace(config.encoder, self.dataset.location)
        return Result(captions, tuned.seconds + self.size * pace, tuned.settings)


def _encoder(config: RunConfig) -> EncoderConfig:
    pretrained = config.method == "pretrained"
    return vision_tower_config(config.encoder, config.model.pretrained.name) if pretrained else config.encoder


def _pace(config: EncoderConfig, dataset) -> float:
    return _seconds_for_an_image(config.model_dump_json(), str(dataset))


@cache
def _seconds_for_an_image(config: str, dataset: str) -> float:
    encoder = load_encoder(EncoderConfig.model_validate_json(config), default_device())
    first, *files = (one.image for one in Dataset(dataset).sample("train", 1 + _TIMED_IMAGES))
    encoder.encode([load_for(encoder, first)])
    started = time.monotonic()
    encoder.encode([load_for(encoder, file) for file in files])
    return (time.monotonic() - started) / len(files)
