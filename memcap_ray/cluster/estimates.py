"""Estimating and logging the disk and memory that a long job will need, before it starts.

Sizes are measured on a few of the job's own images. Memory is that of all the job's processes together, without a
GPU's, and the constants are fitted to whole jobs on Linux CPUs.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import psutil
import ray
import torch

from memcap_ray.cluster.pool import ACTORS_PER_NODE
from memcap_ray.cluster.resources import live_nodes, plan_for
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Example
from memcap_ray.encoders.base import Encoder, Features
from memcap_ray.encoders.config import EncoderConfig, load_encoder
from memcap_ray.encoders.store import encode_examples
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.models.store import Model
from memcap_ray.training.feed import WINDOW_IMAGES
from memcap_ray.training.job import Job
from memcap_ray.training.objectives import CrossEntropy

LONG_JOB_IMAGES = 256
"""A smaller job gets no estimate, which would take a good share of its time."""

_CLUSTER = 1.9e9
"""Ray's daemons and the driver."""
_TRAIN_HELPERS = 0.9e9
"""Ray Train's controller, and the reader of features."""
_WORKER = 0.6e9
"""A process that has imported torch."""
_EXAMPLE = 2_000
"""What the driver keeps for each image."""
_INDEXED_KEY = 80
"""A key's code, id and share of the centroids. Asking the index would load FAISS into every training worker."""
_USUAL_IMAGE_WIDTH = 384
"""The default backbone's. A pretrained model's manifest records none."""


@dataclass(frozen=True)
class Estimate:
    """A job's needs, in bytes."""

    disk: float
    peak_disk: float
    """While the job runs, with its checkpoints or staged files."""
    memory: float

    def __str__(self) -> str:
        peak = f" ({size_text(self.peak_disk)} while it runs)" * (self.peak_disk > self.disk)
        return f"{size_text(self.disk)} of disk{peak} and {size_text(self.memory)} of memory"


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(size / 1e6, 1):.0f} MB"


def announce_extraction(where: Location, config: EncoderConfig, examples: Sequence[Example], batches: int) -> None:
    _announce(where, len(examples), lambda: extraction(load_encoder(config), examples, _pool(batches)))


def announce_training(job: Job, workers: int) -> None:
    _announce(job.folder, len(job.training), lambda: training(job, workers))


def announce_bank(where: Location, model: Model, recipe: KeyRecipe, examples: Sequence[Example], batch: int) -> None:
    """Log the estimate for a bank job. `batch` is how many images a worker takes at once."""
    _announce(where, len(examples), lambda: bank(model, recipe, examples, batch, _pool(-(-len(examples) // batch))))


def extraction(encoder: Encoder, examples: Sequence[Example], workers: int) -> Estimate:
    sample = encode_examples(encoder, examples[:: 1 + len(examples) // 3])
    sizes = [_stored_bytes(features) for features in sample if isinstance(features, Features)] or [0]
    each = sum(sizes) / len(sizes)
    # A worker holds the weights, about as much again for a batch, and a file's features in several forms.
    weights = _weight_bytes(encoder)
    worker = _WORKER + 2 * weights + 3 * each * min(len(examples) / workers, 1024)
    disk = each * len(examples)
    return Estimate(disk, disk, _CLUSTER + weights + _EXAMPLE * len(examples) + workers * worker)


def training(job: Job, workers: int) -> Estimate:
    decoder, (_, batch), config = job.decoder(), next(iter(job.training.in_order(8))), job.settings
    weights, images = _weight_bytes(decoder), len(batch.features)
    # What autograd keeps for the backward pass, whatever the model.
    kept: dict[int, int] = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss, counts = CrossEntropy(decoder, job)(batch)
    del loss
    for parameter in decoder.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    captions = max(
        config.train.batch_images * counts["captions"] / images if config.train.epochs else 0,
        2 * config.scst.batch_images * config.scst.samples if config.scst.epochs else 0,  # drawn, then scored
    )
    activations = 3 * captions * sum(kept.values()) / counts["captions"]
    window = min(len(job.training), WINDOW_IMAGES) * sum(map(_stored_bytes, batch.features)) / images
    # A checkpoint has five copies: current, averaged and best weights, and Adam's two moments. Writing one copies them
    # twice in memory, and the last one stays on disk until it is whole.
    worker = _WORKER + 16 * weights + 6 * window + _EXAMPLE * len(job.training)
    models = weights * (bool(config.train.epochs) + bool(config.scst.epochs))
    return Estimate(models, models + 10 * weights, _CLUSTER + _TRAIN_HELPERS + activations + workers * worker)


def bank(model: Model, recipe: KeyRecipe, examples: Sequence[Example], batch: int, workers: int) -> Estimate:
    sample = examples[:: 1 + len(examples) // 500]
    tokens = sum(len(model.vocabulary.pieces(caption)) for one in sample for caption in one.captions) / len(sample)
    context, image = model.decoder.context_width, model.manifest.architecture.image_width or _USUAL_IMAGE_WIDTH
    width = min(context, recipe.context_dims or context) + (image + 64) * (recipe.kind == "image_aware")
    # For each token an fp16 key, its FAISS code and id, and its row; for each image an fp16 vector and its row.
    staged = len(examples) * (tokens * (2 * width + 4) + 2 * image + 150)
    disk = staged + len(examples) * tokens * _INDEXED_KEY
    per_image = tokens * (8 * context + 4 * image + 10 * width)
    worker = _WORKER + 2 * _weight_bytes(model.decoder) + min(batch, len(examples)) * per_image
    driver = worker + _EXAMPLE * len(examples)
    return Estimate(disk, disk + staged, _CLUSTER - _WORKER + driver + workers * worker)


def _announce(where: Location, images: int, estimate: Callable[[], Estimate]) -> None:
    if images < LONG_JOB_IMAGES:
        return
    needs = estimate()
    log.info("Estimated: %s", needs)
    if where.is_local:
        free = shutil.disk_usage(next(folder for folder in (where.path, *where.path.parents) if folder.exists())).free
        if needs.peak_disk > free:
            log.warning("Warning: only %s is free for %s: make room, or write elsewhere", size_text(free), where)
    memory = psutil.virtual_memory().total
    if needs.memory > memory and (not ray.is_initialized() or len(ray.nodes()) == 1):
        log.warning("Warning: this machine has only %s of memory: use fewer workers, or a cluster", size_text(memory))


def _pool(batches: int) -> int:
    return plan_for(live_nodes(), 0, None, ACTORS_PER_NODE, batches, None).workers if ray.is_initialized() else 1


def _stored_bytes(features: Features) -> int:
    arrays = (features.vectors_MD, features.image_G, features.boxes_M4)
    extras = len(features.sketch or b"") + sum(map(len, features.phrases or ()))
    return sum(array.nbytes for array in arrays if array is not None) + extras + 64


def _weight_bytes(holder: object) -> int:
    parameters = {id(parameter): parameter for module in _modules(holder, 3) for parameter in module.parameters()}
    return sum(parameter.nbytes for parameter in parameters.values())


def _modules(holder: object, depth: int) -> Iterator[torch.nn.Module]:
    """Yield the torch modules among an object's attributes, since an encoder is not a module itself."""
    if isinstance(holder, torch.nn.Module):
        yield holder
    for part in getattr(holder, "__dict__", {}).values() if depth else ():
        yield from _modules(part, depth - 1)
