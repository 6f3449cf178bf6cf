"""Keys of 128 principal components against the paper's whole context vector, on a run's validation split.

Each bank gets its own weight and temperature. The load of the machine does not matter.
"""

import shutil
from collections.abc import Iterator

from benchmarks.speed.stored import open_run
from benchmarks.speed.timing import Row, Setup
from memcap_ray.building.banks import build_bank
from memcap_ray.evaluation.tuning import Tuner
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.methods.mixture import Mixing
from memcap_ray.metrics.coco import paired_bootstrap
from memcap_ray.pipeline.splits import open_split

IMAGES, COMPONENTS = 500, 128
STEPS = [[{"weight": weight} for weight in (0.2, 0.5, 0.8)], [{"temperature": 0.1}, {"temperature": 1.0}]]


def measure(setup: Setup) -> Iterator[Row]:
    model, own_bank, dataset = open_run(setup)
    validation, folder = open_split(model, dataset, "val", IMAGES), setup.scratch / "keys"
    ciders, widths, megabytes = [], [], []
    for components in (COMPONENTS, None):
        recipe = KeyRecipe(context_dims=components)
        bank = build_bank(folder, model, dataset, recipe=recipe, limit=own_bank.manifest.counts.images)
        ciders.append(Tuner(model, Memory.of(model, bank), [validation]).tune(Mixing(), STEPS).by_image[0])
        widths.append(bank.manifest.word_index.key_width)
        megabytes.append(sum(file.stat().st_size for file in folder.rglob("*")) / 1e6)
        shutil.rmtree(folder)
    gain, low, high = paired_bootstrap(*ciders)
    scores = f"{ciders[0].mean():.1f} against {ciders[1].mean():.1f} ({low:+.1f} to {high:+.1f})"
    detail = "{}; {:,.0f} MB against {:,.0f}".format(scores, *megabytes)
    yield Row(f"{dataset.name}: CIDEr with keys {widths[0]} wide, less that with {widths[1]}", gain, detail)
