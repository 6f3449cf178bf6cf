"""Looking at a bank without changing it: its summary, its history, and its health."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, Where
from memcap_ray.memory import index
from memcap_ray.memory.bank.cache import load_index
from memcap_ray.memory.bank.commits import NUMBERED_FOLDERS
from memcap_ray.memory.bank.ledger import Ledger
from memcap_ray.memory.bank.manifest import BankManifest, version_file
from memcap_ray.memory.bank.segments import CHUNK_KEYS, Segment
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.neighbours import Company

RECALL_K = 16
RECALL_QUERIES = 128


@dataclass(frozen=True)
class Health:
    version: int
    files: int
    """How many were checked, over all the versions."""
    problems: list[str]
    recall: float | None
    """The indexes' recall@16, weighted by their keys. None when every segment is searched exactly."""


def info(where: Where | Bank) -> dict[str, Any]:
    bank = _open(where)
    manifest = bank.manifest
    shown = {"version", "time", "model", "model_fingerprint", "encoder_fingerprint", "key", "key_width", "scale"}
    size = 0
    for file in (file for folder in NUMBERED_FOLDERS for file in (bank.location / folder).children()):
        with suppress(TypeError):  # a writer has just deleted it
            size += file.size()
    return {
        "location": str(bank.location),
        **manifest.counts.model_dump(),
        **manifest.model_dump(mode="json", include=shown | {"shards", "mixing", "tuning"}),
        "oldest_version": manifest.oldest,
        "awaiting_compaction": bool(manifest.removed),
        "bytes": size,
        "segments": [
            {
                "shard": record.shard,
                **record.stored.model_dump(include={"images", "entries"}),
                "hidden_images": len(bank.dead(record)),
                "search": "ivf" if manifest.is_indexed(record) else "exact",
                "on_a_gpu_shard": "stays on the CPU" if manifest.is_indexed(record) else "moves to the GPU",
            }
            for record in sorted(manifest.segments, key=lambda record: record.shard)
        ],
    }


def log(where: Where | Bank) -> list[dict[str, Any]]:
    """The versions that can be rolled back to, oldest first, with their counts at the time."""
    bank = _open(where)
    manifests = (BankManifest.read(bank.location, version_file(version)) for version in _versions(bank))
    return [{**one.model_dump(include={"version", "time", "action"}), **one.counts.model_dump()} for one in manifests]


def verify(where: Where | Bank) -> Health:
    """Check every file of every version, one segment at a time, and measure the newest version's indexes."""
    bank = _open(where)
    problems: list[str] = []
    checksums: dict[tuple[str, str], str] = {}
    for version in _versions(bank):
        try:
            past = Bank(bank.location, version)
            checksums |= {(one.name, kind): s for one in past.manifest.segments for kind, s in one.checksums.items()}
            past.transform_bytes()
            if version == bank.version:
                Ledger.read(past)
        except InputError as error:
            problems.append(str(error))
    for (name, kind), checksum in checksums.items():
        segment = Segment(bank.location / "segments", name)
        if not segment.file(kind).exists():
            problems.append(f"{segment.file(kind)} is missing")
        elif segment.checksum(kind) != checksum:
            problems.append(f"{segment.file(kind)} fails its checksum")

    indexed = [] if problems else list(filter(bank.manifest.is_indexed, bank.manifest.segments))
    recalls = [_recall(bank.segments[record.name], bank.manifest.company(record)) for record in indexed]
    recall = float(np.average(recalls, weights=[record.stored.entries for record in indexed])) if indexed else None
    return Health(bank.version, len(checksums), list(dict.fromkeys(problems)), recall)


def _recall(segment: Segment, company: Company) -> float:
    """Stored keys are the queries, and a key's own image does not count, as when an unseen image is captioned."""
    keys_ND, sizes_I = segment.keys(), segment.images(["entries"])["entries"].to_numpy()
    image_N = np.repeat(np.arange(len(sizes_I)), sizes_I)
    random = np.random.default_rng(0)
    held_out_N = np.isin(image_N, random.choice(len(sizes_I), max(1, min(RECALL_QUERIES, len(sizes_I) // 20))))
    queries_QD = keys_ND[random.choice(np.flatnonzero(held_out_N), RECALL_QUERIES)].astype(np.float32)

    nearest = []
    for start in range(0, len(keys_ND), CHUNK_KEYS):
        chunk = index.Exact(keys_ND[start : start + CHUNK_KEYS])
        nearest.append(chunk.search(queries_QD, RECALL_K, chunk.admit(~held_out_N[start : start + CHUNK_KEYS]))[0])
    true_QK = np.sort(np.concatenate(nearest, axis=1))[:, :RECALL_K]
    approximate = load_index(segment)
    found_QK = approximate.search(queries_QD, RECALL_K, approximate.admit(~held_out_N), company)[0]
    return float((found_QK <= true_QK[:, -1:] * (1 + 1e-4)).mean()) if true_QK.size else 1.0


def _versions(bank: Bank) -> range:
    return range(bank.manifest.oldest, bank.version + 1)


def _open(where: Where | Bank) -> Bank:
    return where if isinstance(where, Bank) else Bank(Location(where))
