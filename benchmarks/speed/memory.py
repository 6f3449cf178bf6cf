"""What a run's tuned bank adds to the time of a caption, with its confidence and the rating of every word."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.examples import compared, memcap
from benchmarks.speed.stored import open_run
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.evaluation.tuning import describe
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.reader import Memory
from memcap_ray.pipeline.memory import stored_settings
from memcap_ray.pipeline.splits import open_split

IMAGES = 200


def measure(setup: Setup) -> Iterator[Row]:
    model, bank, dataset = open_run(setup)
    split = open_split(model, dataset, "val", IMAGES)
    features, config = next(split.features(IMAGES)), decode_config(model)
    caption = partial(caption_features, model, features, config)
    ours, alone = race(partial(caption, Memory.of(model, bank)), caption, rounds=3)
    what = f"{dataset.name}, {len(features)} images from stored features: time with the bank / with no memory"
    yield Row(what, ours / alone, f"{against(ours, alone)}; {describe(stored_settings(bank))}")

    (folder := setup.scratch / f"{dataset.name}-photos").mkdir()
    examples = dataset.sample("val", setup.folder_photos)
    for number, example in enumerate(examples):
        (folder / f"{number}{Path(example.image).suffix}").symlink_to(example.image)
    command = ["caption", folder, "--model", setup.run / "model"]
    with_bank, without = memcap(setup, [*command, "--memory", setup.run / "memory"]), memcap(setup, command)
    what = f"{dataset.name}, a folder of {len(examples)} photos, the whole command: with the bank / with no memory"
    yield Row(what, with_bank.seconds / without.seconds, compared(with_bank, without))
