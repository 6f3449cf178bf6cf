"""Every edit of a bank. Each publishes at most one version, whole or not at all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Where
from memcap_ray.memory.bank import transaction
from memcap_ray.memory.bank.adding import Added, add
from memcap_ray.memory.bank.commits import LOST_AND_FOUND
from memcap_ray.memory.bank.inspection import check_files, info, log, verify
from memcap_ray.memory.bank.manifest import DEFAULT_HISTORY
from memcap_ray.memory.bank.removing import NotInBank, Receipt, remove
from memcap_ray.memory.bank.store import Bank, check_shards
from memcap_ray.memory.bank.transaction import Transaction, editing
from memcap_ray.memory.settings import Calibration, Mixing

__all__ = [
    "Added",
    "Compacted",
    "NotInBank",
    "Receipt",
    "add",
    "change_mixing",
    "compact",
    "info",
    "log",
    "remove",
    "reshard",
    "rollback",
    "set_history",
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


def set_mixing(
    where: Where | Bank, mixing: Mixing, tuning: dict[str, Any] | None = None, calibration: Calibration | None = None
) -> Bank:
    """Store the mixing and its tuning record. Pass the `Bank` that was tuned, so that a rebuild since is refused.

    `tuning` outlives compaction, so it should hold no captions. With no `calibration`, the bank keeps its own.
    """
    with editing(where) as (bank, txn):
        if isinstance(where, Bank) and not bank.shares_keys_with(where):
            raise InputError(f"the bank at {bank.location} was rebuilt while it was being tuned: tune it again")
        txn.manifest.calibration = calibration or bank.manifest.calibration
        return _publish_mixing(bank, txn, mixing, tuning)


def change_mixing(where: Where | Bank, changes: dict[str, Any]) -> Bank:
    """Set some of the mixing's fields by hand, keeping the others as the newest version has them."""
    with editing(where) as (bank, txn):
        return _publish_mixing(bank, txn, validate(Mixing, bank.manifest.mixing.model_dump() | changes), BY_HAND)


def _publish_mixing(bank: Bank, txn: Transaction, mixing: Mixing, tuning: dict[str, Any] | None) -> Bank:
    old = bank.manifest
    if (mixing, tuning, txn.manifest.calibration) == (old.mixing, old.tuning, old.calibration):
        return bank
    txn.manifest.mixing, txn.manifest.tuning = mixing, tuning
    return txn.publish("settings", "set mixing") if tuning in (None, BY_HAND) else txn.publish("tune")


def set_history(where: Where | Bank, versions: int) -> Bank:
    """Keep this many versions from now on, dropping older ones at once. 0 keeps them all."""
    with editing(where) as (bank, txn):
        if versions == bank.manifest.history:
            return bank
        txn.manifest.history = versions
        return txn.publish("settings", "set history")


def rollback(
    where: Where | Bank, version: int | None = None, check: Callable[[Bank, Bank], None] | None = None
) -> Bank:
    """Publish an earlier version again. By default, undo the last edit that is in effect. Removed images stay removed.

    `check` is called with the newest version and the target while the writer's lock is held, and may raise.
    """
    with editing(where) as (bank, txn):
        target = Bank(bank.location, _before_last_edit(bank) if version is None else version)
        if check:
            check(bank, target)
        if target.version == bank.version:
            return bank
        check_files(target, [one for one in target.manifest.segments if one.name not in bank.segments])
        carried_over = txn.manifest.model_dump(
            include={"version", "oldest", "removed", "ledger", "history", "lost", "homes"}
        )
        carried_over["restores"] = target.version
        txn.manifest = target.manifest.model_copy(deep=True, update=carried_over)
        return txn.publish("rollback", f"rollback to {target.version}")


def _before_last_edit(bank: Bank) -> int:
    """Return the version before the last edit that no rollback has undone."""
    current = bank.manifest
    while current.restores:
        current = Bank(bank.location, current.restores).manifest
    if current.version == 1:
        raise InputError(f"the bank at {bank.location} is as it was built, so there is no edit to undo")
    return current.version - 1


def compact(where: Where | Bank) -> Compacted:
    """Erase removed and replaced images from the files, merge each shard's segments, and drop all older versions."""
    with editing(where) as (bank, txn):
        manifest, before = txn.manifest, info(bank)["bytes"]
        check_files(bank, manifest.segments)  # an older version may hold the only intact copy of something
        stale = [record for record in manifest.segments if not record.key_checksums]
        for shard in range(manifest.shards):
            loose = [
                record
                for record in manifest.segments
                if record.shard == shard and (txn.tombstones(record) or not transaction.is_full(record.stored.entries))
            ]
            if len(loose) > 1 or any(map(txn.tombstones, loose)):
                stale += [record for record in loose if record.key_checksums]
        tidy = len(bank.head.kept) == 1 and manifest.history is not None and not manifest.removed
        if tidy and not stale and not (bank.location / LOST_AND_FOUND).exists():
            return Compacted(bank.version, 0, 0)
        txn.rewrite(stale)
        manifest.oldest, manifest.removed = manifest.version, {}
        manifest.history = DEFAULT_HISTORY if manifest.history is None else manifest.history
        after = txn.publish("compact")
    with editing(where):
        pass  # raises if anything that was to be erased could not be
    return Compacted(after.version, len(bank.head.kept), max(0, before - info(after)["bytes"]))


def reshard(where: Where | Bank, shards: int) -> Bank:
    check_shards(shards)
    with editing(where) as (bank, txn):
        if shards == bank.manifest.shards:
            return bank
        txn.manifest.shards = shards
        txn.rewrite(txn.manifest.segments)
        return txn.publish("reshard", f"reshard to {shards}")
