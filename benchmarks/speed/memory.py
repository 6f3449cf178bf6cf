"""What a bank adds to the time of a caption, with its confidence and the rating of every word.

It times Fei's own method over keys of 128 components, and the run's tuned bank, also without any vote that it has.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.examples import compared, memcap
from benchmarks.speed.stored import calibrated_bank, open_run, searching
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.evaluation.tuning import describe
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.pipeline.memory import stored_settings
from memcap_ray.pipeline.splits import open_split

IMAGES = 200
NARROW_KEY = KeyRecipe(context_dims=128)


def measure(setup: Setup) -> Iterator[Row]:
    model, bank, dataset = open_run(setup)
    narrow = calibrated_bank(setup, model, dataset, searching(bank), bank.manifest.counts.images, NARROW_KEY)
    tuned, memory = stored_settings(bank), Memory.of(model, bank)
    memories = {
        "Fei's search of all keys": Memory.of(model, narrow),
        "the tuned bank with no vote": memory.using(tuned.model_copy(update={"consensus": None})),
        "the tuned bank": memory,
    }
    if not tuned.consensus:
        del memories["the tuned bank with no vote"]
    features = next(open_split(model, dataset, "val", IMAGES).features(IMAGES))
    caption = partial(caption_features, model, features, decode_config(model))
    *times, alone = race(*(partial(caption, rival) for rival in memories.values()), caption, rounds=3)
    for name, ours in zip(memories, times, strict=True):
        what = f"{dataset.name}, {len(features)} images from stored features: {name} / no memory"
        settings = f"; {describe(tuned)}" if memories[name] is memory else ""
        yield Row(what, ours / alone, against(ours, alone) + settings)

    (folder := setup.scratch / f"{dataset.name}-photos").mkdir()
    examples = dataset.sample("val", setup.folder_photos)
    for number, example in enumerate(examples):
        (folder / f"{number}{Path(example.image).suffix}").symlink_to(example.image)
    command = ["caption", folder, "--model", setup.run / "model"]
    without = memcap(setup, command)
    for name, timed in (("Fei's search of all keys", narrow), ("the tuned bank", bank)):
        with_bank = memcap(setup, [*command, "--memory", timed.location])
        what = f"{dataset.name}, the whole command for {len(examples)} photos: {name} / no memory"
        yield Row(what, with_bank.seconds / without.seconds, compared(with_bank, without))
