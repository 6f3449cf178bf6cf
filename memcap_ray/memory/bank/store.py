"""Opening one version of a bank for reading, and creating an empty bank."""

import posixpath
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.data.images import thumbnail
from memcap_ray.memory.bank import cache, commits
from memcap_ray.memory.bank.examples import BankImage, bank_images, serial
from memcap_ray.memory.bank.manifest import (
    DEFAULT_HISTORY,
    MAX_SHARDS,
    BankManifest,
    Damaged,
    Provenance,
    SegmentRecord,
    named_checksum,
    read_file,
    read_head,
    read_manifest,
    read_version,
)
from memcap_ray.memory.bank.segments import Segment, Slice, read_upload
from memcap_ray.memory.settings import MethodSettings

Hidden = tuple[tuple[str, tuple[int, ...]], ...]
"""The rows, by segment, that a snapshot passes over as if they had been removed."""


class Bank:
    """A read-only snapshot of one version, by default the newest. Later commits never change it.

    On a disk they do not invalidate it either. In object storage a segment is fetched when it is first read, which
    raises `VersionGone` if it has been deleted by then.
    """

    def __init__(self, where: Where, version: int | None = None, hidden: Hidden = ()) -> None:
        self.location, self.hidden = Location(where), hidden
        while True:
            self.head = read_head(self.location)
            """The newest version at the time of opening. It says which versions are kept, and what is removed."""
            wanted = self.head.version if version is None else version
            if wanted not in self.head.kept:
                raise InputError(f"the bank at {self.location} has no version {wanted}{self._why_not(wanted)}")
            # A writer may drop the version between our reading the manifest and mapping its files.
            try:
                self._open(wanted)
            except Damaged:
                if wanted in read_head(self.location).kept:
                    raise
            if wanted in read_head(self.location).kept:
                return

    def _why_not(self, version: int) -> str:
        """Return the end of the message for a version that is not kept: the reason, and the versions that are."""
        head, reason = self.head, ""
        if version in head.lost:
            reason = ": it was damaged, and a repair gave it up"
        elif 0 < version < head.oldest:
            bounded = head.version - head.oldest + 1 == head.history
            reason = f": only the last {head.history} are kept" if bounded else ": compaction dropped it"
        return f"{reason}; it has {head.oldest} to {head.version}"

    def _open(self, version: int) -> None:
        self.manifest = head = self.head
        if version != head.version:
            past = read_version(self.location, version)
            since = {record.name: head.removed[record.name] for record in past.segments if record.name in head.removed}
            self.manifest = past.model_copy(update={"removed": past.removed | since})
        if self.hidden:
            removed = self.manifest.removed
            hiding = {name: [*removed.get(name, ()), *rows] for name, rows in self.hidden}
            self.manifest = self.manifest.model_copy(update={"removed": removed | hiding})
        folder, self._transform = self.location / "segments", None
        self.segments = {record.name: Segment.of(self.location, record) for record in self.manifest.segments}
        # Whoever needs a damaged file reports it, and `verify` lists them all.
        with suppress(Damaged):
            self._transform = self.transform_bytes() if self.manifest.word_index else None
        if not self.location.is_local:
            cache.prune(folder, {record.name for record in head.segments} | self.segments.keys(), head.version)
            return
        for segment in self.segments.values():
            for kind in segment.checksums:
                with suppress(Damaged):
                    segment.data(kind)

    def __reduce__(self) -> tuple[type, tuple[Location, int, Hidden]]:
        return Bank, (self.location, self.version, self.hidden)

    def hiding(self, hashes: Collection[str]) -> "Bank":
        """Return this version without the images that have these content hashes, so that it can be scored on them."""
        wanted, hidden = pa.array(list(hashes), pa.string()), dict(self.hidden)
        for record in self.manifest.segments:
            live = self.live(record)
            matches_I = pc.is_in(live.images(["hash"])["hash"], wanted).to_numpy()
            if matches_I.any():
                hidden[record.name] = (*hidden.get(record.name, ()), *live.rows_I[matches_I].tolist())
        return self if hidden == dict(self.hidden) else Bank(self.location, self.version, tuple(hidden.items()))

    @classmethod
    def create(
        cls,
        where: Where,
        provenance: Provenance,
        transform: bytes | None = None,
        shards: int = 2,
        settings: MethodSettings | None = None,
        exact: bool = False,
    ) -> Self:
        """Create an empty bank. `transform` is the bytes of its word index's key transform."""
        location = Location(where)
        check_shards(shards)
        with commits.writing(location, new=True):
            provenance = commits.write_transform(location, 1, provenance, transform)
            manifest = BankManifest(**vars(provenance), version=1, shards=shards, exact=exact, history=DEFAULT_HISTORY)
            if settings:
                manifest.use(settings)
            commits.publish(location, manifest, "build", "create")
            return cls(location)

    @property
    def version(self) -> int:
        return self.manifest.version

    @property
    def digest(self) -> str:
        """A hash of the manifest. Unlike the version number, it differs between banks, and after a later removal."""
        return digest(self.manifest.model_dump_json(exclude_unset=True))  # a later format's fields leave it the same

    def is_latest(self) -> bool:
        """Return whether this is still the newest version, usually in one small read.

        Whole manifests are compared, since a bank that was deleted and built again repeats its version numbers.
        """
        with suppress(Damaged):
            if read_manifest(self.location / MANIFEST) == self.manifest:
                return True
        return read_head(self.location) == self.manifest

    def latest(self) -> "Bank":
        """Return the newest version, which is this same object if nothing has changed."""
        return self if self.is_latest() else Bank(self.location)

    def transform_bytes(self) -> bytes:
        assert self.manifest.word_index
        name = self.manifest.word_index.transform
        return self._transform or read_file(self.location / name, named_checksum(name))

    def check_model(self, fingerprint: str, where: Where) -> None:
        """Refuse any model but the bank's own, for work that stores or tunes what only that one can make."""
        if fingerprint != self.manifest.model_fingerprint:
            raise InputError(
                f"the bank at {self.location} was built with another model ({self.manifest.model}, fingerprint "
                f"{self.manifest.model_fingerprint[:12]}), not with {where} ({fingerprint[:12]}): use that model, or "
                f"run `memcap memory rebuild {self.location} --model {where}`"
            )

    def shares_keys_with(self, other: "Bank") -> bool:
        """Whether an entry that was made for the other version means the same in this one."""

        def meaning(manifest: BankManifest) -> tuple[object, ...]:
            transform = manifest.word_index and named_checksum(manifest.word_index.transform)
            return manifest.model_fingerprint, manifest.tag_separator, transform

        return meaning(self.manifest) == meaning(other.manifest)

    def tombstones(self, record: SegmentRecord) -> list[int]:
        """Return the rows of a segment's image table that are removed or superseded in this version."""
        return record.tombstones(self.manifest.removed)

    def live(self, record: SegmentRecord) -> Slice:
        return Slice.of(self.segments[record.name], without=self.tombstones(record))

    def images(self) -> Iterator[BankImage]:
        """The live images, read one segment at a time. `pixels` gives an upload's file."""
        for record in self.manifest.segments:
            yield from bank_images(self.live(record).images())

    def image(self, source: str, image_id: str) -> BankImage | None:
        for record, rows_I, _ in self.locate([serial(source, image_id)], ["id"]):
            image = next(bank_images(self.segments[record.name].images().take(rows_I)))
            return replace(image, pixels=self.pixels(image))
        return None

    def pictures(self, images: Sequence[tuple[str, str]], side: int) -> dict[tuple[str, str], bytes]:
        """Return JPEG thumbnails by source and id, from the bank's own copies or else the files that it recorded."""
        files = self.files(images)
        rule = self.manifest.pixel_rule
        thumbnails = {identity: thumbnail(data, digest(data), side, rule) for identity, data in files}
        return {identity: jpeg for identity, jpeg in thumbnails.items() if jpeg}

    def files(self, images: Sequence[tuple[str, str]]) -> Iterator[tuple[tuple[str, str], bytes]]:
        """Yield ((source, id), file) for each of these images whose file can still be read."""
        columns = ["source", "id", "hash", "location", "upload", "pixels"]
        for *_, table in self.locate([serial(*identity) for identity in images], columns):
            for row in table.to_pylist():
                kept = read_upload(self.location, row["upload"]) if row["upload"] else row["pixels"]
                if data := kept or self.original_file(row["location"], row["hash"]):
                    yield (row["source"], row["id"]), data

    def original_file(self, recorded: str, content_hash: str) -> bytes | None:
        """Read the file that an image came from, unless it has gone or is now another picture."""
        for place in self.places(recorded):
            with suppress(InputError):
                if digest(data := place.read_bytes()) == content_hash:
                    return data
        return None

    def places(self, recorded: str) -> list[Location]:
        """Return where a recorded path may be now: moved along with the bank, or where it was."""
        if not recorded:
            return []
        moved = []
        if self.location.is_local and Location(recorded).is_local:
            homes = (home for home in reversed(self.head.homes) if Location(home).is_local)
            moved = [self.location / posixpath.relpath(recorded, home) for home in homes]
        return list(dict.fromkeys([*moved, Location(recorded)]))

    def pixels(self, image: BankImage) -> bytes | None:
        """The image's file, if the bank keeps it."""
        assert not callable(image.pixels)
        return read_upload(self.location, image.upload) if image.upload else image.pixels

    def sources_of(self, image_id: str) -> list[str]:
        """The sources that have a live image with this id."""
        tables = (self.live(record).images(["source", "id"]) for record in self.manifest.segments)
        return sorted(
            source for table in tables for source in table.filter(pc.field("id") == image_id)["source"].to_pylist()
        )

    def locate(
        self, serials: Sequence[int], columns: Sequence[str]
    ) -> Iterator[tuple[SegmentRecord, np.ndarray, pa.Table]]:
        """Find the live images with these serials. Yield each segment's record, its rows, and their columns."""
        wanted = pa.array(serials, pa.int64())
        shards = set(np.unique(wanted.to_numpy() % self.manifest.shards).tolist())
        for record in self.manifest.segments:
            if record.shard in shards:
                live = self.live(record)
                matching = live.where(pc.is_in(pa.array(live.serials_I), wanted).to_numpy(zero_copy_only=False))
                if len(matching.rows_I):
                    yield record, matching.rows_I, matching.images(columns)


def check_shards(shards: int) -> None:
    if not 1 <= shards <= MAX_SHARDS:
        raise InputError(f"a bank has from 1 to {MAX_SHARDS} shards, not {shards}")
