"""Every edit of a bank. Each publishes at most one version, whole or not at all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Where, digest
from memcap_ray.memory.bank import transaction
from memcap_ray.memory.bank.adding import Added, add
from memcap_ray.memory.bank.commits import LOST_AND_FOUND
from memcap_ray.memory.bank.inspection import check_files, info, log, verify
from memcap_ray.memory.bank.manifest import DEFAULT_HISTORY, BankManifest, SegmentRecord
from memcap_ray.memory.bank.removing import NotInBank, Receipt, remove
from memcap_ray.memory.bank.segments import BufferedSegment, Slice, read_upload
from memcap_ray.memory.bank.store import Bank, check_shards
from memcap_ray.memory.bank.transaction import Transaction, editing
from memcap_ray.memory.settings import Calibration, Fact, MethodSettings
from memcap_ray.memory.stripping import without_metadata

__all__ = [
    "Added",
    "Compacted",
    "NotInBank",
    "Receipt",
    "add",
    "change_settings",
    "compact",
    "info",
    "log",
    "remove",
    "reshard",
    "rollback",
    "set_facts",
    "set_history",
    "set_method",
    "verify",
]

BY_HAND = {"by_hand": True}
"""Stored in place of a tuning record, so that a rerun leaves the settings as the user set them."""


@dataclass(frozen=True)
class Compacted:
    version: int
    versions_dropped: int
    bytes_freed: int


def set_method(
    where: Where | Bank,
    settings: MethodSettings,
    tuning: dict[str, Any] | None = None,
    calibration: Calibration | None = None,
) -> Bank:
    """Store a method, its settings and their tuning record.

    If `where` is the `Bank` that was tuned, the edit is refused if that bank has since been rebuilt. `tuning` outlives
    compaction, so it should hold no captions. With no `calibration`, the bank keeps its own.
    """
    with editing(where) as (bank, txn):
        if isinstance(where, Bank) and not bank.shares_keys_with(where):
            raise InputError(f"the bank at {bank.location} was rebuilt while it was being tuned: tune it again")
        return _publish_settings(bank, txn, settings, tuning, calibration)


def change_settings(where: Where | Bank, change: Callable[[BankManifest], MethodSettings]) -> Bank:
    """Set the settings by hand. `change` makes them from the newest version, while the writer's lock is held."""
    with editing(where) as (bank, txn):
        return _publish_settings(bank, txn, change(bank.manifest), BY_HAND, None)


def _publish_settings(
    bank: Bank,
    txn: Transaction,
    settings: MethodSettings,
    tuning: dict[str, Any] | None,
    calibration: Calibration | None,
) -> Bank:
    old, new = bank.manifest, txn.manifest
    new.use(settings)
    new.tuning, new.calibration = tuning, calibration or old.calibration
    if old.calibration and not calibration and new.method != old.method:
        new.calibration = old.calibration.for_another_method()
    if all(getattr(old, name) == getattr(new, name) for name in ("method", "settings", "tuning", "calibration")):
        return bank
    return txn.publish("settings", "set mixing") if tuning in (None, BY_HAND) else txn.publish("tune")


def set_facts(where: Where | Bank, facts: Sequence[Fact]) -> Bank:
    """Give a bank these facts, and make it leave out unsure words, as `run auto` does. This clears its tuning."""
    with editing(where) as (_, txn):
        txn.manifest.facts, txn.manifest.omits_unsure, txn.manifest.tuning = list(facts), True, None
        return txn.publish("settings", "set facts")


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
        check_files(target, [record for record in target.manifest.segments if record.name not in bank.segments])
        carried_over = txn.manifest.model_dump(
            include={"version", "oldest", "removed", "ledger", "history", "lost", "homes", "erased_up_to"}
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


def compact(where: Where | Bank, erase_elsewhere: Callable[[Bank], None] | None = None) -> Compacted:
    """Erase removed and replaced images from the files, merge each shard's segments, and drop all older versions.

    `erase_elsewhere` is called first, under the writer's lock, if anything has been removed since its last call.
    """
    with editing(where) as (bank, txn):
        manifest, before = txn.manifest, info(bank)["bytes"]
        check_files(bank, manifest.segments)  # an older version may hold the only intact copy of something
        cleaned = _strip_uploads(txn)
        if erase_elsewhere and manifest.erased_up_to != manifest.ledger:
            erase_elsewhere(bank)
            manifest.erased_up_to, cleaned = manifest.ledger, True
        stale = [record for record in manifest.segments if _is_of_an_older_format(record, txn)]
        for shard in range(manifest.shards):
            loose = [
                record
                for record in manifest.segments
                if record.shard == shard and (txn.tombstones(record) or not transaction.is_full(record.stored.entries))
            ]
            if len(loose) > 1 or any(map(txn.tombstones, loose)):
                stale += [record for record in loose if record not in stale]
        has_no_past = len(bank.head.kept) == 1 and manifest.history is not None and not manifest.removed
        has_new_files = bool(stale) or cleaned
        if has_no_past and not has_new_files and not (bank.location / LOST_AND_FOUND).exists():
            return Compacted(bank.version, 0, 0)
        txn.rewrite(stale)
        manifest.oldest, manifest.removed = manifest.version, {}
        manifest.history = DEFAULT_HISTORY if manifest.history is None else manifest.history
        after = txn.publish("compact")
    with editing(where):
        pass  # raises if anything that was to be erased could not be
    return Compacted(after.version, len(bank.head.kept), max(0, before - info(after)["bytes"]))


def _is_of_an_older_format(record: SegmentRecord, txn: Transaction) -> bool:
    return not record.key_checksums or bool(record.centred_by) or not txn.segment(record).has_split_captions()


def _strip_uploads(txn: Transaction) -> bool:
    """Take the metadata out of the files that an older format kept whole. Return whether any had some."""
    rule, any_changed = txn.manifest.pixel_rule, False

    def stripped(upload: str) -> bytes:
        data = read_upload(txn.location, upload)
        try:
            return without_metadata(data, rule)
        except (InputError, OSError):  # it is no image that today's memcap reads
            return data

    for record in [record for record in txn.manifest.segments if record.uploads]:
        live = txn.live(record)
        rows = live.images(["upload", "hash"]).to_pylist()
        new_names = {row["upload"]: digest(stripped(row["upload"])) for row in rows if row["upload"] == row["hash"]}
        if files := {new: partial(stripped, old) for old, new in new_names.items() if new != old}:
            uploads = [new_names.get(row["upload"], row["upload"]) for row in rows]
            txn.manifest.segments.remove(record)
            txn.rewrite([], [Slice.of(BufferedSegment.with_uploads(live, files, uploads))])
            any_changed = True
    return any_changed


def reshard(where: Where | Bank, shards: int) -> Bank:
    check_shards(shards)
    with editing(where) as (bank, txn):
        if shards == bank.manifest.shards:
            return bank
        txn.manifest.shards = shards
        txn.rewrite(txn.manifest.segments)
        return txn.publish("reshard", f"reshard to {shards}")
