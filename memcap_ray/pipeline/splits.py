"""Opening what a job scores: a split, after extracting any features that it lacks, and a bank."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import TypeVar

from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.encoders.store import FeatureStore, sync_with_source
from memcap_ray.evaluation.split import Split, scored_examples
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model

T = TypeVar("T")


def open_split(model: Model, dataset: Dataset, name: str, limit: int | None = None) -> Split:
    return split_of(model, dataset, name, scored_examples(dataset, name, limit))


def split_of(model: Model, dataset: Dataset, name: str, examples: list[Example]) -> Split:
    manifest = model.manifest
    store = FeatureStore(dataset, manifest.encoder_fingerprint)
    sync_with_source(store, manifest.encoder, from_model=True)
    if any(example.hash not in store.addresses for example in examples):
        from memcap_ray.cluster.jobs.extraction import extract  # Ray takes seconds to import

        store = extract(dataset, manifest.encoder, manifest.encoder_fingerprint, examples)
    return Split(dataset, name, examples, store)


def own_examples(dataset: Dataset, memory: Memory, limit: int | None) -> list[Example]:
    """Return at most `limit` of the training examples that the bank holds, to be captioned with each left out."""
    examples = dataset.sample("train", limit) if "train" in dataset.manifest.splits else []
    return list(compress(examples, memory.datastore.holds([example.hash for example in examples])))


@contextmanager
def open_memory(model: Model, bank: Bank) -> Iterator[Memory]:
    """Open a bank in this process or, if it is huge, over shard actors."""
    if not bank.manifest.is_huge:
        yield Memory.of(model, bank)
        return
    from memcap_ray.cluster.shards.datastore import job_datastore, shards_for_job

    bank.check_model(model.fingerprint, model.source)
    with shards_for_job(bank) as shards:
        yield Memory.of(model, bank, job_datastore(bank, shards))


def where_best(work: Callable[[Model, Memory | None], T], model: Model, memory: Memory | None, *splits: Split) -> T:
    """Call `work`, which decodes these splits: in this process or, on a running cluster, in a worker that suits it."""
    if not os.environ.get("RAY_ADDRESS"):
        return work(model, memory)
    from memcap_ray.cluster.jobs.decoding import decode_on_cluster

    return decode_on_cluster(work, model, memory, *(split.dataset.location for split in splits))
