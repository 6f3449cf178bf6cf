"""Feature extraction on Ray Data. A rerun does only what is missing."""

from collections.abc import Iterable
from functools import partial

import pyarrow as pa

from memcap_ray.cluster.estimates import announce_extraction
from memcap_ray.cluster.pool import cluster_for, run_on_pool
from memcap_ray.cluster.sharing import require_shared
from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import Progress, log
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.data.pixels import USUAL_RULE
from memcap_ray.encoders.config import EncoderConfig, load_encoder, load_matching_encoder
from memcap_ray.encoders.store import FeatureStore, encode_examples, sync_with_source
from memcap_ray.models.store import default_device

FILE_IMAGES = (128, 1024)
"""The least and most images in a file. An interruption loses the files under way; a large set wants few files."""


def extract(
    dataset: Dataset,
    config: EncoderConfig,
    fingerprint: str | None = None,
    examples: Iterable[Example] | None = None,
) -> FeatureStore:
    """Store the features of `examples`, by default the whole dataset. Starts no cluster when few are missing.

    `fingerprint` is that of the encoder a model was trained with. Given it, the encoder is loaded only if needed.
    """
    if (rule := dataset.manifest.pixels) not in (USUAL_RULE, config.pixels):
        raise InputError(
            f"the dataset at {dataset.location} was imported with one pixel rule ({rule.describe()}), and the model "
            f"reads images by another ({config.pixels.describe()}): import it with the model's, or make a model for "
            "it with `memcap run`"
        )
    store = FeatureStore(dataset, fingerprint or load_encoder(config).fingerprint)
    config = sync_with_source(store, config, from_model=fingerprint is not None)
    wanted = dataset.examples() if examples is None else examples
    missing = {example.hash: example for example in wanted if example.hash not in store.addresses}
    if not missing:
        return store
    log.info("Extracting the features of %d images into %s", len(missing), store.location)
    # In hash order, so that the images in a row group are unrelated even when the source is sorted by class.
    size = min(max(len(missing) // 256, FILE_IMAGES[0]), FILE_IMAGES[1])
    if config.kind == "pretrained":  # tens of times slower, and ten times larger
        size //= 4
    rows = ({"id": one.id, "image": one.image, "hash": key} for key, one in sorted(missing.items()))
    batches = [pa.Table.from_pylist(batch) for batch in batched(rows, size)]
    progress, problems = Progress("Extracted", len(missing)), []
    with cluster_for(len(batches), 2, encodes_pixels=True) as on_ray:  # one actor would do no more than this process
        if on_ray:
            require_shared(store.location, writes=True)
            require_shared(config.source, next(iter(missing.values())).image)
        announce_extraction(store.location, config, list(missing.values()), len(batches))
        for done in run_on_pool(partial(_Extractor, config, FeatureStore(dataset, store.fingerprint)), batches, on_ray):
            progress.advance(len(done))
            problems += done["problem"].drop_null().to_pylist()
    if problems:
        others = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise InputError(f"{problems[0]}{others}. The other features are stored: mend or remove it, and import again")
    return FeatureStore(dataset, store.fingerprint)


class _Extractor:
    """Writes one file of features for each batch. Returns a row for each image, with its problem or null."""

    def __init__(self, config: EncoderConfig, store: FeatureStore, device: str | None) -> None:
        self.shows_progress, device = device is None, device or default_device()  # a pool's driver counts whole files
        self.encoder, self.store = load_matching_encoder(config, store.fingerprint, device), store
        self.batch_size = 8 if device == "cpu" else 64

    def __call__(self, images: pa.Table) -> pa.Table:
        features, problems, progress = {}, [], Progress("Extracted", len(images) * self.shows_progress)
        for batch in batched((Example(**row, captions=[], split="") for row in images.to_pylist()), self.batch_size):
            for example, result in zip(batch, encode_examples(self.encoder, batch), strict=True):
                problems.append(str(result) if isinstance(result, InputError) else None)
                if not isinstance(result, InputError):
                    features[example.hash] = result
            progress.advance(len(batch))
        if features:
            self.store.write(features)
        return pa.table({"hash": images["hash"], "problem": pa.array(problems, pa.string())})
