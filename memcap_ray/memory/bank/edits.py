"""Every edit of a bank. Each publishes at most one version, whole or not at all."""

from dataclasses import dataclass
from typing import Any

from memcap_ray.core.storage import Where
from memcap_ray.memory.bank import merging
from memcap_ray.memory.bank.adding import Added, add
from memcap_ray.memory.bank.drafts import editing
from memcap_ray.memory.bank.inspection import info, log, verify
from memcap_ray.memory.bank.removing import NotInBank, Receipt, remove
from memcap_ray.memory.bank.store import Bank, check_shards
from memcap_ray.memory.settings import Mixing

__all__ = [
    "Added",
    "Compacted",
    "NotInBank",
    "Receipt",
    "add",
    "compact",
    "info",
    "log",
    "remove",
    "reshard",
    "rollback",
    "set_mixing",
    "verify",
]

BY_HAND = {"by_hand": True}
"""Stands for the record of a tuning, so that a rerun leaves the mixing as the user set it."""


@dataclass(frozen=True)
class Compacted:
    version: int
    versions_dropped: int
    bytes_freed: int


def set_mixing(where: Where | Bank, mixing: Mixing, tuning: dict[str, Any] | None = None) -> Bank:
    """`tuning` outlives compaction, so it should hold no captions."""
    with editing(where) as (bank, draft):
        if (mixing, tuning) == (bank.manifest.mixing, bank.manifest.tuning):
            return bank
        draft.manifest.mixing, draft.manifest.tuning = mixing, tuning
        return draft.publish("set mixing" if tuning in (None, BY_HAND) else "tune")


def rollback(where: Where | Bank, version: int | None = None) -> Bank:
    """Publish an earlier version again, by default the one before the newest. Removed images stay removed."""
    with editing(where) as (bank, draft):
        target = Bank(bank.location, max(bank.version - 1, 1) if version is None else version)
        if target.version == bank.version:
            return bank
        draft.manifest = target.manifest.model_copy(update={"version": draft.manifest.version})
        return draft.publish(f"rollback to {target.version}")


def compact(where: Where | Bank) -> Compacted:
    """Erase removed and replaced images from the files, merge each shard's segments, and drop all older versions."""
    with editing(where) as (bank, draft):
        manifest, before = draft.manifest, info(bank)["bytes"]
        stale = []
        for shard in range(manifest.shards):
            loose = [
                record
                for record in manifest.segments
                if record.shard == shard and (draft.dead(record) or not merging.is_full(record.stored.entries))
            ]
            if len(loose) > 1 or any(map(draft.dead, loose)):
                stale += loose
        if not stale and manifest.oldest == bank.version:
            return Compacted(bank.version, 0, 0)
        draft.rewrite(stale)
        manifest.oldest, manifest.removed = manifest.version, {}
        after = draft.publish("compact")
    return Compacted(after.version, after.version - bank.manifest.oldest, max(0, before - info(after)["bytes"]))


def reshard(where: Where | Bank, shards: int) -> Bank:
    check_shards(shards)
    with editing(where) as (bank, draft):
        if shards == bank.manifest.shards:
            return bank
        draft.manifest.shards = shards
        draft.rewrite(draft.manifest.segments)
        return draft.publish(f"reshard to {shards}")
