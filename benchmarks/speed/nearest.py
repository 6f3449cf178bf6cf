"""The nearest-image search against the search of the whole bank: its time, and what it costs in CIDEr.

Each search gets its own fixed weight and temperature, tuned on validation, and is then scored on the test split.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.speed.stored import open_run, searching
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.evaluation.tuning import Tuner
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import TuneConfig
from memcap_ray.methods.mixture import Mixture
from memcap_ray.metrics.cider import cider
from memcap_ray.metrics.coco import paired_bootstrap
from memcap_ray.pipeline.splits import open_split

IMAGES, TIMED_IMAGES, NEAREST_IMAGES = 500, 128, (16, 64)
GRID = TuneConfig(weights=(0.2, 0.5, 0.8, 0.99), temperatures=(0.1, 0.3), ks=(), consensus=())


def measure(setup: Setup) -> Iterator[Row]:
    model, bank, dataset = open_run(setup)
    validation, test = open_split(model, dataset, "val", IMAGES), open_split(model, dataset, "test")
    memory, tuned = Memory.of(model, bank), {}
    for count in (None, *NEAREST_IMAGES):
        grid = GRID.model_copy(update={"nearest_images": (count,)})
        tuned[count] = memory.using(
            Tuner(model, memory, [validation]).tune(searching(bank), Mixture.steps(memory, grid)).settings
        )

    features, config = next(validation.features(TIMED_IMAGES)), decode_config(model, {"beam": 3})
    alone, *seconds = race(
        *(partial(caption_features, model, features, config, searching) for searching in (None, *tuned.values()))
    )
    keys = f"{bank.manifest.counts.entries:,} keys of width {bank.manifest.word_index.key_width}"
    size = f"{len(features)} images, {keys}"
    for count, ours in zip(tuned, seconds, strict=True):
        what = f"Beam 3, {f'{count} nearest images' if count else 'the whole bank'} / no memory"
        yield Row(what, ours / alone, f"{against(ours, alone)}; {size}")

    none, whole, *others = (
        cider(caption_split(model, test, searching), test.references) for searching in (None, *tuned.values())
    )
    for count, ours in zip(NEAREST_IMAGES, others, strict=True):
        lost, low, high = paired_bootstrap(whole, ours)
        detail = f"{ours.mean():.1f} against {whole.mean():.1f}; {low:+.1f} to {high:+.1f}; no memory {none.mean():.1f}"
        yield Row(f"Test CIDEr lost with {count} nearest images", lost, detail)
