"""Opening a split for scoring, after extracting any features that it lacks."""

from memcap_ray.data.dataset import Dataset
from memcap_ray.encoders.store import FeatureStore, sync_with_source
from memcap_ray.evaluation.split import Split, scored_examples
from memcap_ray.models.store import Model


def open_split(model: Model, dataset: Dataset, name: str, limit: int | None = None) -> Split:
    examples, manifest = scored_examples(dataset, name, limit), model.manifest
    store = FeatureStore(dataset, manifest.encoder_fingerprint)
    sync_with_source(store, manifest.encoder, from_model=True)
    if any(example.hash not in store.addresses for example in examples):
        from memcap_ray.cluster.jobs.extraction import extract  # Ray takes seconds to import

        store = extract(dataset, manifest.encoder, manifest.encoder_fingerprint, examples)
    return Split(dataset, name, examples, store)
