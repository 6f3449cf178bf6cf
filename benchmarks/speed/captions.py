"""Each method's time from stored features with all of a run's training captions in the bank, and with a tenth of them.

The run's encoder must be a SigLIP. Each bank is calibrated, so that every word is rated.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.speed.stored import open_run
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.building.banks import build_bank
from memcap_ray.data.dataset import Dataset
from memcap_ray.evaluation.race import Entrant
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.bank.edits import set_method
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import USUAL_KEYS, Consensus, MethodSettings, TuneConfig
from memcap_ray.methods import settings_of
from memcap_ray.methods.mixture import Mixing
from memcap_ray.models.config import ModelConfig
from memcap_ray.models.store import Model
from memcap_ray.pipeline.memory import run_race
from memcap_ray.pipeline.splits import open_split
from memcap_ray.runtime import Runtime

IMAGES = 48
VOTING_MIXTURE = Mixing(nearest_images=64, consensus=Consensus(likelihood=0.1))


def calibrated_bank(setup: Setup, model: Model, dataset: Dataset, settings: MethodSettings, images: int) -> Bank:
    folder = (setup.banks or setup.scratch) / f"{dataset.name}-{settings.METHOD}-{images}"
    if folder.exists():
        return Bank(folder)
    bank = build_bank(folder, model, dataset, recipe=USUAL_KEYS["image_aware"], settings=settings, limit=images)
    entrants = [Entrant(settings, is_tuned=True)]
    result = run_race(bank, model, [dataset], "val", TuneConfig(images=IMAGES), Runtime(), entrants)
    return set_method(bank, settings, result.record, result.calibration)


def measure(setup: Setup) -> Iterator[Row]:
    trained, _, dataset = open_run(setup)
    backbone = Model.ngram(ModelConfig(kind="ngram"), trained.manifest.encoder, {"beam": 1})
    untrained = [settings_of(name, {}) for name in ("ngram", "copying", "sentences")]
    sizes = dataset.count("train"), dataset.count("train") // 10
    for model, methods in ((backbone, untrained), (trained, [VOTING_MIXTURE])):
        banks = [calibrated_bank(setup, model, dataset, methods[0], images) for images in sizes]
        counts = [sum(len(image.captions) for image in bank.images()) for bank in banks]
        features = next(open_split(model, dataset, "val", IMAGES).features(IMAGES))
        caption = partial(caption_features, model, features, decode_config(model))
        for settings in methods:
            memories = (Memory.of(model, bank).using(settings) for bank in banks)
            large, small = race(*(partial(caption, memory) for memory in memories), rounds=3)
            what = "`{}`: time with {:,} captions / with {:,}".format(settings.METHOD, *counts)
            yield Row(what, large / small, f"{against(large, small)}, for {len(features)} images")
