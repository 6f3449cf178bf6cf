"""Looking at a bank without changing it: its summary, its history, and its health."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.pixels import USUAL_RULE
from memcap_ray.encoders.misread import misread_among
from memcap_ray.memory.bank.commits import NUMBERED_FOLDERS
from memcap_ray.memory.bank.exact import ExactIndex
from memcap_ray.memory.bank.examples import bank_images
from memcap_ray.memory.bank.manifest import KEY_INDEX, Damaged, SegmentRecord, VersionGone, read_kept
from memcap_ray.memory.bank.removing import Ledger
from memcap_ray.memory.bank.segments import CHUNK_KEYS, PIXELS, read_upload
from memcap_ray.memory.bank.store import Bank

RECALL_K = 16
RECALL_QUERIES = 128


@dataclass(frozen=True)
class Verification:
    """What `verify` found."""

    version: int
    files: int
    """How many files were checked, over all the versions."""
    problems: list[str]
    recall: float | None
    """The recall@16 of the indexes that the method searches, weighted by their keys. None if it searches exactly."""


def info(where: Where | Bank) -> dict[str, Any]:
    bank = _open(where)
    manifest = bank.manifest
    shown = {"version", "time", "model", "model_fingerprint", "encoder_fingerprint", "method", "tag_separator"}
    shown |= {"facts", "omits_unsure"}
    size = sum((bank.location / folder).bytes_inside() for folder in (*NUMBERED_FOLDERS, PIXELS))
    return {
        "location": str(bank.location),
        **manifest.counts.model_dump(),
        **manifest.model_dump(mode="json", include=shown | {"shards", "tuning", "calibration"}),
        **(manifest.word_index.model_dump(exclude={"transform"}) if manifest.word_index else {}),
        "mixing": manifest.method_settings,
        "oldest_version": bank.head.oldest,
        "history": bank.head.history or 0,
        "awaiting_compaction": bool(manifest.removed),
        "bytes": size,
        "segments": [
            {
                "shard": record.shard,
                **record.stored.model_dump(include={"images", "entries"}),
                "hidden_images": len(bank.tombstones(record)),
                "search": "ivf" if manifest.searched_index in manifest.indexes(record.stored) else "exact",
                "on_a_gpu_shard": "its inverted lists move" if manifest.indexes(record.stored) else "moves to the GPU",
            }
            for record in sorted(manifest.segments, key=lambda record: record.shard)
        ],
    }


def log(where: Where | Bank) -> list[dict[str, Any]]:
    """The versions that can be rolled back to, oldest first, with their counts at the time."""
    bank = _open(where)
    manifests = read_kept(bank.location, bank.head)
    return [
        {**version.model_dump(include={"version", "time", "action"}), **version.counts.model_dump()}
        for version in manifests
    ]


def verify(where: Where | Bank) -> Verification:
    """Check every file of every version, and measure the newest version's indexes."""
    try:
        bank = _open(where)
    except Damaged as error:
        return Verification(0, 0, [error.args[0]], None)
    audit = Audit()
    problems = [problem for of_version in audit.versions(bank).values() for problem in of_version]
    problems += audit.problems("ledger", partial(Ledger.read, bank))
    problems = problems or _misread(bank)
    manifest = bank.manifest
    indexed = [record for record in manifest.segments if manifest.searched_index in manifest.indexes(record.stored)]
    indexed = [] if problems else indexed
    recalls = [_recall(bank, record) for record in indexed]
    recall = float(np.average(recalls, weights=[record.stored.entries for record in indexed])) if indexed else None
    return Verification(bank.version, len(audit.results), list(dict.fromkeys(problems)), recall)


def _misread(bank: Bank) -> list[str]:
    """Name the images that an earlier release stored from the wrong pixels. Its records have no time of adding."""
    if bank.manifest.pixel_rule != USUAL_RULE:
        return []
    ids = []
    for record in bank.manifest.segments:
        older = (image for image in bank_images(bank.live(record).images()) if not image.added and image.sketch)
        for images in batched(older, 256):
            ids += misread_among({image.id: (bank.pixels(image) or image.location, image.sketch) for image in images})
    if not ids:
        return []
    return [f"an earlier release misread {len(ids):,} images, such as {ids[0]!r}: run `memcap memory rebuild`"]


def check_files(bank: Bank, records: Sequence[SegmentRecord]) -> None:
    """Raise `Damaged` unless the version's transform, these segments and their uploads are intact."""
    for problem in Audit().files(bank, records):
        raise Damaged(problem)


class Audit:
    """Checks whole files against their checksums, each once however many versions share it."""

    def __init__(self) -> None:
        self.results: dict[str, list[str]] = {}

    def problems(self, name: str, read: Callable[[], object]) -> list[str]:
        """Call `read` unless this name has been checked already, and return the damage that it reported."""
        if name not in self.results:
            try:
                read()
                self.results[name] = []
            except Damaged as error:
                self.results[name] = [error.args[0]]
        return self.results[name]

    def segment(self, bank: Bank, record: SegmentRecord) -> list[str]:
        read = bank.segments[record.name].audit
        return [
            problem
            for kind in record.checksums
            for problem in self.problems(f"{record.name}.{kind}", partial(read, kind))
        ]

    def uploads(self, bank: Bank, record: SegmentRecord) -> dict[str, list[str]]:
        """Return the problems of each upload that the segment's live images name. The segment must be intact."""
        names = bank.live(record).images(["upload"])["upload"].drop_null().to_pylist() if record.uploads else []
        return {name: self.problems(name, partial(read_upload, bank.location, name)) for name in names}

    def files(self, bank: Bank, records: Sequence[SegmentRecord]) -> Iterator[str]:
        if index := bank.manifest.word_index:
            yield from self.problems(index.transform, bank.transform_bytes)
        for record in records:
            yield from self.segment(bank, record) or chain(*self.uploads(bank, record).values())

    def versions(self, bank: Bank) -> dict[int, list[str]]:
        """The problems of each kept version."""
        by_version = {}
        for version in bank.head.kept:
            try:
                past = Bank(bank.location, version)
                by_version[version] = list(self.files(past, past.manifest.segments))
            except Damaged as error:
                by_version[version] = [error.args[0]]
            except (InputError, VersionGone):  # a writer has dropped it meanwhile
                continue
        return by_version


def _recall(bank: Bank, record: SegmentRecord) -> float:
    """Measure an index's recall. The queries come from images that are hidden from the search, as a new image is."""
    from memcap_ray.memory.bank.index import load_index  # only a large bank loads FAISS

    segment, budget = bank.segments[record.name], bank.manifest.budget(record)
    approximate = load_index(segment, record, kind := bank.manifest.searched_index)
    keys_ND, sizes_I = approximate.keys_ND, segment.images(["entries"])["entries"].to_numpy()
    image_N = np.repeat(np.arange(len(sizes_I)), sizes_I if kind == KEY_INDEX else 1)
    random = np.random.default_rng(0)
    held_out_N = np.isin(image_N, random.choice(len(sizes_I), max(1, min(RECALL_QUERIES, len(sizes_I) // 20))))
    queries_QD = keys_ND[random.choice(np.flatnonzero(held_out_N), RECALL_QUERIES)].astype(np.float32)

    nearest = []
    for start in range(0, len(keys_ND), CHUNK_KEYS):
        chunk = ExactIndex(keys_ND[start : start + CHUNK_KEYS])
        nearest.append(chunk.search(queries_QD, RECALL_K, chunk.selector(~held_out_N[start : start + CHUNK_KEYS]))[0])
    true_QK = np.sort(np.concatenate(nearest, axis=1))[:, :RECALL_K]
    approximate_QK = approximate.search(queries_QD, RECALL_K, approximate.selector(~held_out_N), budget)[0]
    return float((approximate_QK <= true_QK[:, -1:] * (1 + 1e-4)).mean()) if true_QK.size else 1.0


def _open(where: Where | Bank) -> Bank:
    return where if isinstance(where, Bank) else Bank(Location(where))
