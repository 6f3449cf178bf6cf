"""Opening what a job scores: a split, after extracting any features that it lacks, and a bank that cannot see it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

from memcap_ray.building.extraction import extract
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.evaluation.split import Split, scored_examples
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory, check_usable
from memcap_ray.models.store import Model
from memcap_ray.runtime import Runtime

_HIDDEN_WHOLE = 20_000
"""A split of up to this many images is hidden whole, so that a scored image's variants are hidden too."""


def open_split(
    model: Model, dataset: Dataset, name: str, limit: int | None = None, runtime: Runtime | None = None
) -> Split:
    return split_of(model, dataset, name, scored_examples(dataset, name, limit), runtime)


def split_of(
    model: Model, dataset: Dataset, name: str, examples: list[Example], runtime: Runtime | None = None
) -> Split:
    manifest = model.manifest
    return Split(
        dataset, name, examples, extract(dataset, manifest.encoder, manifest.encoder_fingerprint, examples, runtime)
    )


@contextmanager
def open_memory(model: Model, bank: Bank, scored: Sequence[Split], runtime: Runtime) -> Iterator[Memory]:
    """Open a bank so that the scored images gain nothing from being in it.

    Held-back images are hidden. Training images may be all that the bank has, so each is left out in turn, with its
    variants. So is every image for a bank of `run auto`, which remembers its held-back rows too.
    """
    check_usable(model, bank)
    examples = [example for split in scored for example in split.examples]
    leaves_one_out = bank.manifest.omits_unsure or any(example.split == "train" for example in examples)
    if not leaves_one_out:
        hashes = {example.hash for example in examples}
        for split in scored:
            if split.dataset.count(split.name) <= _HIDDEN_WHOLE:
                hashes |= {example.hash for example in split.dataset.examples(split.name)}
        unseeing = bank.hiding(hashes)
        leaves_one_out = sum(len(rows) for _, rows in unseeing.hidden) >= bank.manifest.counts.images > 0
        bank = bank if leaves_one_out else unseeing
    with runtime.shards(bank) as open_shards:
        memory = Memory.of(model, bank, open_shards(bank))
        variants = _variants(scored, memory) if leaves_one_out else {}
        is_held = leaves_one_out and any(memory.datastore.holds([example.hash for example in examples]))
        yield memory.leaving_one_out(variants) if is_held or variants else memory


def _variants(scored: Sequence[Split], memory: Memory) -> dict[str, set[str]]:
    """Return the other images of each scored image's group that are in the bank, all by content hash."""
    variants = {}
    for split in scored:
        members: dict[str | None, list[str]] = {example.group: [] for example in split.examples if example.group}
        for example in split.dataset.examples() if members else ():
            members.get(example.group, []).append(example.hash)
        hashes = [content_hash for group in members.values() for content_hash in group]
        held = set(compress(hashes, memory.datastore.holds(hashes)))
        for example in split.examples:
            if others := held.intersection(members.get(example.group, ())) - {example.hash}:
                variants[example.hash] = others
    return variants
