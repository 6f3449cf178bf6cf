"""The next version of a bank, while its writer puts it together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from memcap_ray.core.storage import Location, Where
from memcap_ray.memory.bank import commits, merging
from memcap_ray.memory.bank.manifest import DEFAULT_HISTORY, BankManifest, Counts, SegmentRecord, read_kept
from memcap_ray.memory.bank.segments import Segment, Slice
from memcap_ray.memory.bank.store import Bank


class Draft:
    def __init__(self, location: Location, base: BankManifest) -> None:
        self.location = location
        self.manifest = base.model_copy(deep=True, update={"version": base.version + 1})
        self._segments: dict[str, Segment] = {}
        if not base.version:
            self.manifest.history, self.manifest.lost = DEFAULT_HISTORY if base.history is None else base.history, []

    def segment(self, record: SegmentRecord) -> Segment:
        """The same object each time, so that its files are verified once."""
        folder = self.location / "segments"
        return self._segments.setdefault(record.name, Segment(folder, record.name, record.checksums))

    def dead(self, record: SegmentRecord) -> list[int]:
        return record.dead(self.manifest.removed)

    def live(self, record: SegmentRecord) -> Slice:
        return Slice.of(self.segment(record), without=self.dead(record))

    def live_counts(self, record: SegmentRecord) -> Counts:
        return merging.count([self.live(record)]) if self.dead(record) else record.stored

    def rewrite(
        self, records: Sequence[SegmentRecord], new: Sequence[Slice] = (), run: merging.RunMerges = merging.run_here
    ) -> None:
        """Replace these segments by ones that hold their live images and the new ones, each in its shard."""
        manifest, folder = self.manifest, self.location / "segments"
        by_shard: dict[int, list[Slice]] = {}
        for part in [*map(self.live, records), *new]:
            shard_I = part.serials_I % manifest.shards
            for shard in np.unique(shard_I).tolist():
                by_shard.setdefault(shard, []).append(part.where(shard_I == shard))
        merges = [
            merging.Merge(Segment(folder, merging.segment_name(manifest.version)), shard, slices, manifest.exact)
            for shard in sorted(by_shard)
            for slices in merging.pack(by_shard[shard])
        ]
        replaced = {record.name for record in records}
        manifest.segments = [*(record for record in manifest.segments if record.name not in replaced), *run(merges)]

    def publish(self, action: str) -> Bank:
        """Commit the draft in today's format, dropping the versions that it pushes out of the history."""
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
        totals = {name: sum(getattr(one, name) for one in counts) for name in Counts.model_fields}
        self.manifest.counts = Counts(**totals)
        commits.publish(self.location, self.manifest, action)
        return Bank(self.location)


@contextmanager
def editing(where: Where | Bank) -> Iterator[tuple[Bank, Draft]]:
    """The newest version and a draft of the next, with other writers kept out. An unpublished draft leaves nothing."""
    location = where.location if isinstance(where, Bank) else Location(where)
    with commits.writing(location):
        bank = Bank(location)
        draft = Draft(location, bank.manifest)
        draft._segments |= bank.segments
        yield bank, draft
