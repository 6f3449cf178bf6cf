"""Each method's time from stored features with all of a run's training captions in the bank, and with a tenth of them.

The run's encoder must be a SigLIP. Each bank is calibrated, so that every word is rated.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.speed.stored import calibrated_bank, open_run
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import USUAL_KEYS, Consensus
from memcap_ray.methods import settings_of
from memcap_ray.methods.mixture import Mixing
from memcap_ray.models.config import ModelConfig
from memcap_ray.models.store import Model
from memcap_ray.pipeline.splits import open_split

IMAGES = 48
VOTING_MIXTURE = Mixing(nearest_images=64, consensus=Consensus(likelihood=0.1))


def measure(setup: Setup) -> Iterator[Row]:
    trained, _, dataset = open_run(setup)
    backbone = Model.ngram(ModelConfig(kind="ngram"), trained.manifest.encoder, {"beam": 1})
    untrained = [settings_of(name, {}) for name in ("ngram", "copying", "sentences")]
    key = USUAL_KEYS["image_aware"]
    sizes = dataset.count("train"), dataset.count("train") // 10
    for model, methods in ((backbone, untrained), (trained, [VOTING_MIXTURE])):
        banks = [calibrated_bank(setup, model, dataset, methods[0], images, key) for images in sizes]
        counts = [sum(len(image.captions) for image in bank.images()) for bank in banks]
        features = next(open_split(model, dataset, "val", IMAGES).features(IMAGES))
        caption = partial(caption_features, model, features, decode_config(model))
        for settings in methods:
            memories = (Memory.of(model, bank).using(settings) for bank in banks)
            large, small = race(*(partial(caption, memory) for memory in memories), rounds=3)
            what = "`{}`: time with {:,} captions / with {:,}".format(settings.METHOD, *counts)
            yield Row(what, large / small, f"{against(large, small)}, for {len(features)} images")
