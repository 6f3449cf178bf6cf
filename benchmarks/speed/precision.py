"""What each quicker precision costs in validation CIDEr, from files. The load of the machine does not matter.

With `--data`, it scores `run auto` on 300 shop photos and on 300 aerial tiles. Otherwise it scores the run's own model.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from benchmarks.speed.examples import Photo, bank_of, photos
from benchmarks.speed.stored import open_run
from benchmarks.speed.timing import Row, Setup
from memcap_ray import Captioner
from memcap_ray.core.devices import choose_device
from memcap_ray.core.storage import Where
from memcap_ray.encoders.precision import native_precisions
from memcap_ray.metrics.cider import cider
from memcap_ray.metrics.coco import paired_bootstrap

IMAGES = 500


def scores(bank: Where, precision: str, validation: Sequence[Photo]) -> np.ndarray:
    captions = Captioner.load(memory=bank, precision=precision).caption([photo.file for photo in validation])
    return cider(captions, [photo.captions for photo in validation])


def loss(what: str, reference: np.ndarray, quick: np.ndarray) -> Row:
    _, low, high = paired_bootstrap(reference, quick)
    detail = f"{quick.mean():.1f} against {reference.mean():.1f}, a loss of {low:+.1f} to {high:+.1f} (95%); "
    detail += f"{np.isclose(reference, quick).sum()} of {len(quick)} images score the same"
    return Row(f"% of CIDEr lost: {what}", float(100 * (1 - quick.mean() / reference.mean())), detail)


def from_examples(setup: Setup, dataset: str, precisions: Sequence[str]) -> Iterator[Row]:
    validation, exact_bank = photos(setup, dataset, "val"), bank_of(setup, dataset, "fp32")
    reference = scores(exact_bank, "fp32", validation)
    for precision in precisions:
        for made_in in ("fp32", precision):
            quick = scores(bank_of(setup, dataset, made_in), precision, validation)
            yield loss(f"{dataset} in {precision}, with a bank made in {made_in}", reference, quick)


def from_run(setup: Setup, precisions: Sequence[str]) -> Iterator[Row]:
    model, bank, dataset = open_run(setup)
    if model.manifest.encoder.kind == "builtin":
        return
    validation = [Photo(example.image, example.captions) for example in dataset.sample("val", IMAGES)]
    reference = scores(bank.location, "fp32", validation)
    for precision in precisions:
        yield loss(f"the run's model in {precision}", reference, scores(bank.location, precision, validation))


def measure(setup: Setup) -> Iterator[Row]:
    precisions = native_precisions(torch.device(choose_device()))
    if not setup.data:
        yield from from_run(setup, precisions)
    for dataset in ("products", "ucm") if setup.data else ():
        yield from from_examples(setup, dataset, precisions)
