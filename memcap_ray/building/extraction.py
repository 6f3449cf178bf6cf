"""Feature extraction. A rerun does only what is missing."""

from collections.abc import Iterable
from functools import partial

import pyarrow as pa

from memcap_ray.core.batches import batched
from memcap_ray.core.cpu import thread_count
from memcap_ray.core.devices import choose_device
from memcap_ray.core.disk import require_room
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import Progress, log
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.data.pixels import USUAL_RULE
from memcap_ray.encoders.config import EncoderConfig, encoder_fingerprint, load_matching_encoder
from memcap_ray.encoders.store import FeatureStore, encode_examples, sync_with_source
from memcap_ray.runtime import Runtime, Work

CLUSTER_FROM_IMAGES = 20_000
"""On one machine, fewer images than this gain too little from more processes to repay starting a cluster."""
FILE_IMAGES = (128, 1024)
"""The least and most images in a file. An interruption loses the files under way; a large set wants few files."""


def extract(
    dataset: Dataset,
    config: EncoderConfig,
    fingerprint: str | None = None,
    examples: Iterable[Example] | None = None,
    runtime: Runtime | None = None,
) -> FeatureStore:
    """Store the features of `examples`, by default the whole dataset.

    `fingerprint` is that of the encoder a model was trained with. Given it, the encoder is loaded only if needed.
    """
    runtime = runtime or Runtime()
    if (rule := dataset.manifest.pixels) not in (USUAL_RULE, config.pixels):
        raise InputError(
            f"the dataset at {dataset.location} was imported with one pixel rule ({rule.describe()}), and the model "
            f"reads images by another ({config.pixels.describe()}): import it with the model's, or make a model for "
            "it with `memcap run`"
        )
    store = FeatureStore(dataset, fingerprint or encoder_fingerprint(config))
    config = sync_with_source(store, config, from_model=fingerprint is not None)
    wanted = dataset.examples() if examples is None else examples
    missing = {example.hash: example for example in wanted if example.hash not in store.addresses}
    if not missing:
        return store
    log.info("Extracting the features of %d images into %s", len(missing), store.location)
    size = min(max(len(missing) // 256, FILE_IMAGES[0]), FILE_IMAGES[1])
    if config.kind == "pretrained":  # its features are ten times larger, and take tens of times as long
        size //= 4
    # In hash order, so that the images in a row group are unrelated even when the source is sorted by class.
    rows = ({"id": example.id, "image": example.image, "hash": key} for key, example in sorted(missing.items()))
    batches = [pa.Table.from_pylist(batch) for batch in batched(rows, size)]
    progress, problems = Progress("Extracted", len(missing)), []
    reads = config.source, next(iter(missing.values())).image
    # Workers are used only for more than one file, since a single worker is no quicker than this process.
    with runtime.mapper(Work(len(missing), size + 1, CLUSTER_FROM_IMAGES, reads, [store.location], True)) as mapper:
        # In this process the worker counts each batch of images. On a pool, the driver counts whole files.
        counter = None if mapper.is_remote else progress
        worker = partial(_Extractor, config, FeatureStore(dataset, store.fingerprint), runtime.precision, counter)
        for done in mapper.map(worker, batches):
            if mapper.is_remote:
                progress.advance(len(done))
            problems += done["problem"].drop_null().to_pylist()
            if progress.done == len(done):  # the first file shows what the rest will take
                bytes_per_image = sum(done["bytes"].to_pylist()) / len(done)
                require_room(store.location, bytes_per_image * (len(missing) - progress.done), "the remaining features")
    if problems:
        others = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise InputError(f"{problems[0]}{others}. The other features are stored: mend or remove it, and import again")
    return FeatureStore(dataset, store.fingerprint)


class _Extractor:
    """Writes one file of features for each batch. Returns a row for each image, with its size and any problem."""

    def __init__(
        self, config: EncoderConfig, store: FeatureStore, precision: str, progress: Progress | None, device: str | None
    ) -> None:
        self.progress, device = progress, device or choose_device()
        self.encoder = load_matching_encoder(config, store.fingerprint, device, precision)
        self.store = store
        self.batch_size = max(8, thread_count()) if device == "cpu" else 64

    def __call__(self, images: pa.Table) -> pa.Table:
        features, problems = {}, []
        for batch in batched((Example(**row, captions=[], split="") for row in images.to_pylist()), self.batch_size):
            for example, result in zip(batch, encode_examples(self.encoder, batch), strict=True):
                problems.append(str(result) if isinstance(result, InputError) else None)
                if not isinstance(result, InputError):
                    features[example.hash] = result
            if self.progress:
                self.progress.advance(len(batch))
        if features:
            self.store.write(features)
        sizes = [features[key].vectors_MD.nbytes if key in features else 0 for key in images["hash"].to_pylist()]
        return pa.table({"bytes": sizes, "problem": pa.array(problems, pa.string())})
