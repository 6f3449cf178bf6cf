"""What each quicker precision costs in CIDEr, from files. The load of the machine does not matter.

With `--data`, it scores `run auto` on 300 shop photos and on 300 aerial tiles. Otherwise it scores the run's own model.
A small change to a vector flips a few captions, each by hundreds of points. A validation split is too small to average
that out, so the training photos that are not among the examples are scored too.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from benchmarks.speed.examples import EXAMPLES, Photo, bank_of, photos
from benchmarks.speed.stored import open_run
from benchmarks.speed.timing import Row, Setup
from memcap_ray.core.devices import choose_device
from memcap_ray.core.storage import Where
from memcap_ray.encoders.precision import native_precisions
from memcap_ray.inference import all_encoded, caption_features, decode_config, encode_images
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory, model_of
from memcap_ray.metrics.cider import cider
from memcap_ray.metrics.coco import paired_bootstrap
from memcap_ray.models.store import Model

IMAGES = {"products": 800, "ucm": 300}
RUN_IMAGES = 500


def scores(banks: Sequence[Where], precision: str, scored: Sequence[Photo]) -> Iterator[np.ndarray]:
    """Encode the photos once in this precision, and yield each bank's CIDEr for each of them."""
    model = Model.load(model_of(Bank(banks[0])), None, precision)
    features = all_encoded(encode_images(model, [photo.file for photo in scored]))
    for bank in banks:
        captions = caption_features(model, features, decode_config(model), Memory.of(model, Bank(bank)))
        yield cider([caption.caption for caption in captions], [photo.captions for photo in scored])


def loss(what: str, reference: np.ndarray, quick: np.ndarray) -> Row:
    _, low, high = 100 * np.array(paired_bootstrap(reference, quick)) / reference.mean()
    same = np.isclose(reference, quick).sum()
    detail = f"{low:+.1f} to {high:+.1f} (95%); CIDEr {quick.mean():.1f} against {reference.mean():.1f}; "
    detail += f"{same} of {len(quick)} images score the same"
    return Row(f"% of CIDEr lost: {what}", float(100 * (1 - quick.mean() / reference.mean())), detail)


def from_examples(setup: Setup, dataset: str, precisions: Sequence[str]) -> Iterator[Row]:
    unseen = [*photos(setup, dataset, "val"), *photos(setup, dataset, "train")[EXAMPLES:]][: IMAGES[dataset]]
    [reference] = scores([bank_of(setup, dataset, "fp32")], "fp32", unseen)
    for precision in precisions:
        banks = {made_in: bank_of(setup, dataset, made_in) for made_in in ("fp32", precision)}
        for made_in, quick in zip(banks, scores(list(banks.values()), precision, unseen), strict=True):
            yield loss(f"{dataset} in {precision}, with a bank made in {made_in}", reference, quick)


def from_run(setup: Setup, precisions: Sequence[str]) -> Iterator[Row]:
    model, bank, dataset = open_run(setup)
    if model.manifest.encoder.kind == "builtin":
        return
    validation = [Photo(example.image, example.captions) for example in dataset.sample("val", RUN_IMAGES)]
    [reference] = scores([bank.location], "fp32", validation)
    for precision in precisions:
        [quick] = scores([bank.location], precision, validation)
        yield loss(f"the run's model in {precision}", reference, quick)


def measure(setup: Setup) -> Iterator[Row]:
    precisions = native_precisions(torch.device(choose_device()))
    if not setup.data:
        yield from from_run(setup, precisions)
    for dataset in IMAGES if setup.data else ():
        yield from from_examples(setup, dataset, precisions)
