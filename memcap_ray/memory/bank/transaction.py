"""Building a bank's next version in a transaction, and the policy for merging segments."""

import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from memcap_ray.core.storage import Location, Where
from memcap_ray.memory.bank import commits
from memcap_ray.memory.bank.examples import CORRECTIONS, UNTAUGHT, Kind, of_kinds
from memcap_ray.memory.bank.manifest import (
    DEFAULT_HISTORY,
    IMAGE_INDEX,
    BankManifest,
    Counts,
    EditKind,
    SegmentRecord,
    read_kept,
)
from memcap_ray.memory.bank.segments import Segment, Slice
from memcap_ray.memory.bank.store import Bank

MAX_KEYS = 1 << 20
"""The most keys in a segment, give or take an image. It bounds the memory that any edit needs."""
GROWTH = 2
"""A segment is merged with the smaller ones, unless it is more than this many times their total size."""


@dataclass(frozen=True)
class Merge:
    """A task that writes slices as one new segment. Merges are independent, so a cluster can run them in parallel."""

    target: Segment
    shard: int
    slices: list[Slice]
    manifest: BankManifest

    def __call__(self) -> SegmentRecord:
        target, stored = self.target, count(self.slices)
        target.write(self.slices, self.manifest, bank=target.folder.parent)
        # Indexing the keys is most of a merge, and the nearest-image search has no use for it.
        for kind in {self.manifest.searched_index, IMAGE_INDEX}.intersection(self.manifest.indexes(stored)):
            from memcap_ray.memory.bank import index  # only a large segment loads FAISS

            index.write_index(target, kind, index.IvfIndex.build(index.indexed_vectors(target, kind)))
        return SegmentRecord(
            name=target.name,
            shard=self.shard,
            stored=stored,
            checksums=target.checksums,
            uploads=len(target.uploads()),
            key_checksums=True,
        )


RunMerges = Callable[[Sequence[Merge]], Iterable[SegmentRecord]]


def run_here(merges: Sequence[Merge]) -> list[SegmentRecord]:
    return [merge() for merge in merges]


def count(slices: Sequence[Slice]) -> Counts:
    images = sum(len(part.rows_I) for part in slices)
    kinds = {"corrections": CORRECTIONS, "texts": [Kind.TEXT], "untaught": UNTAUGHT}
    tables = [part.images(["kind"]) for part in slices]
    marked = {name: sum(int(of_kinds(table, kinds[name]).sum()) for table in tables) for name in kinds}
    return Counts(images=images, entries=sum(part.size for part in slices), **marked)


def is_full(size: int) -> bool:
    return size >= MAX_KEYS // 2


def merge_candidates(sizes: Sequence[int], added: int) -> list[int]:
    """Choose which of a shard's segments to merge with `added` new keys.

    Sizes then fall geometrically, so a shard has few segments, and a key is rewritten a logarithmic number of times.
    """
    rising = sorted((place for place, size in enumerate(sizes) if not is_full(size)), key=lambda place: sizes[place])
    joining, smaller = 0, added
    for rank, place in enumerate(rising, 1):
        if sizes[place] <= GROWTH * smaller:
            joining = rank
        smaller += sizes[place]
    return rising[:joining]


def pack(slices: Sequence[Slice]) -> list[list[Slice]]:
    """Cut a shard's slices into as few segments as will do, of even size, keeping each image whole."""
    total = sum(part.size for part in slices)
    segments = max(1, math.ceil(total / MAX_KEYS))
    packed: list[list[Slice]] = [[] for _ in range(segments)]
    before = 0
    for part in slices:
        segment_I = (before + np.cumsum(part.sizes_I) - 1) * segments // max(total, 1)
        for segment in np.unique(segment_I).tolist():
            packed[segment].append(part.where(segment_I == segment))
        before += part.size
    return [parts for parts in packed if parts]


def segment_name(version: int) -> str:
    return f"{version:06d}-{uuid.uuid4().hex[:12]}"


class Transaction:
    """The next version of a bank while its writer builds it. Readers see none of it until `publish`."""

    def __init__(self, location: Location, base: BankManifest) -> None:
        self.location = location
        self.manifest = base.model_copy(deep=True, update={"version": base.version + 1, "restores": None})
        self._segments: dict[str, Segment] = {}
        if not base.version:
            self.manifest.history = DEFAULT_HISTORY if base.history is None else base.history
            self.manifest.lost = []

    def segment(self, record: SegmentRecord) -> Segment:
        """Open a segment. It is cached, so that its files are verified once."""
        return self._segments.setdefault(record.name, Segment.of(self.location, record))

    def tombstones(self, record: SegmentRecord) -> list[int]:
        return record.tombstones(self.manifest.removed)

    def live(self, record: SegmentRecord) -> Slice:
        return Slice.of(self.segment(record), without=self.tombstones(record))

    def live_counts(self, record: SegmentRecord) -> Counts:
        return count([self.live(record)]) if self.tombstones(record) else record.stored

    def rewrite(self, records: Sequence[SegmentRecord], new: Sequence[Slice] = (), run: RunMerges = run_here) -> None:
        """Replace these segments by ones that hold their live images and the new ones, each in its shard."""
        manifest, folder = self.manifest, self.location / "segments"
        by_shard: dict[int, list[Slice]] = {}
        for part in [*map(self.live, records), *new]:
            shard_I = part.serials_I % manifest.shards
            for shard in np.unique(shard_I).tolist():
                by_shard.setdefault(shard, []).append(part.where(shard_I == shard))
        merges = [
            Merge(Segment(folder, segment_name(manifest.version)), shard, slices, manifest)
            for shard in sorted(by_shard)
            for slices in pack(by_shard[shard])
        ]
        replaced = {record.name for record in records}
        manifest.segments = [*(record for record in manifest.segments if record.name not in replaced), *run(merges)]

    def publish(self, kind: EditKind, action: str | None = None) -> Bank:
        """Commit the transaction in the current format, dropping the versions that it pushes out of the history."""
        manifest = self.manifest
        for record in manifest.segments:
            if record.uploads is None and not len(self.segment(record).images(["pixels"])["pixels"].drop_null()):
                record.uploads = 0
        self.rewrite([record for record in manifest.segments if record.uploads is None])  # moves their pixels out
        if manifest.history:
            manifest.oldest = max(manifest.oldest, manifest.version - manifest.history + 1)
            kept = commits.segment_records(read_kept(self.location, manifest))
            manifest.removed = {name: rows for name, rows in manifest.removed.items() if name in kept}
        manifest.lost = [version for version in manifest.lost if version >= manifest.oldest]
        counts = [self.live_counts(record) for record in self.manifest.segments]
        totals = {name: sum(getattr(of_segment, name) for of_segment in counts) for name in Counts.model_fields}
        self.manifest.counts = Counts(**totals)
        commits.publish(self.location, self.manifest, kind, action)
        return Bank(self.location)


@contextmanager
def editing(where: Where | Bank) -> Iterator[tuple[Bank, Transaction]]:
    """Take the writer's lock, and yield the newest version and a transaction. If unpublished, it leaves no files."""
    location = where.location if isinstance(where, Bank) else Location(where)
    with commits.writing(location):
        bank = Bank(location)
        txn = Transaction(location, bank.manifest)
        txn._segments |= bank.segments
        yield bank, txn
