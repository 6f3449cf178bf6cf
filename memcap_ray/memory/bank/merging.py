"""Which segments an edit rewrites, and writing them."""

import math
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from memcap_ray.memory import index
from memcap_ray.memory.bank.cache import write_index
from memcap_ray.memory.bank.manifest import Counts, SegmentRecord
from memcap_ray.memory.bank.segments import Segment, Slice

MAX_KEYS = 1 << 20
"""The most keys in a segment, give or take an image. It bounds the memory that any edit needs."""
GROWTH = 2
"""A segment is rewritten, with a freshly trained index, unless it is over this many times its smaller ones' total."""


@dataclass(frozen=True)
class Merge:
    """One new segment. Merges are independent of one another, so a cluster can run them side by side."""

    target: Segment
    shard: int
    slices: list[Slice]
    exact: bool

    def __call__(self) -> SegmentRecord:
        target, stored = self.target, count(self.slices)
        target.write(self.slices, bank=target.folder.parent)
        if stored.is_large() and not self.exact:
            write_index(target, index.Approximate.build(target.keys()))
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
    plain = sum(part.images(["pin"])["pin"].null_count for part in slices)
    return Counts(images=images, entries=sum(part.size for part in slices), corrections=images - plain)


def is_full(size: int) -> bool:
    return size >= MAX_KEYS // 2


def outgrown(sizes: Sequence[int], added: int) -> list[int]:
    """Which of a shard's segments join `added` new keys.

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
