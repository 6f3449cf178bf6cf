"""What each quicker precision costs in validation CIDEr, from files, with the run's own model and bank.

Run it before adding a model to `AUTO`: a precision should lose at most 1, or 1%.
"""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.speed.stored import open_run
from benchmarks.speed.timing import Row, Setup
from memcap_ray import Captioner
from memcap_ray.encoders.precision import native_precisions
from memcap_ray.metrics.cider import cider
from memcap_ray.metrics.coco import paired_bootstrap
from memcap_ray.models.store import default_device

IMAGES = 500


def measure(setup: Setup) -> Iterator[Row]:
    model, bank, dataset = open_run(setup)
    if model.manifest.encoder.kind == "builtin":
        return
    examples = dataset.sample("val", IMAGES)

    def scores(precision: str) -> np.ndarray:
        captioner = Captioner.load(model.source, bank.location, precision=precision)
        return cider(captioner.caption([one.image for one in examples]), [one.captions for one in examples])

    reference = scores("fp32")
    for precision in native_precisions(torch.device(default_device())):
        quick = scores(precision)
        _, low, high = paired_bootstrap(reference, quick)
        detail = f"{quick.mean():.1f} against {reference.mean():.1f} on {len(examples)}; {low:+.1f} to {high:+.1f}"
        allowed = round(max(1, reference.mean() / 100), 1)
        yield Row(f"CIDEr lost in {precision}", float(reference.mean() - quick.mean()), detail, at_most=allowed)
