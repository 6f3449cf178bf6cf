"""Adding images to a bank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Where
from memcap_ray.memory.bank import commits, transaction
from memcap_ray.memory.bank.examples import Kind, serial
from memcap_ray.memory.bank.manifest import EditKind, Provenance, SegmentRecord
from memcap_ray.memory.bank.removing import Ledger
from memcap_ray.memory.bank.segments import BufferedSegment, Entries, Segment, Slice
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.bank.transaction import Transaction, editing

Verdict = Literal["added", "replaced", "restored", "unchanged", "skipped"]
STORED: tuple[Verdict, ...] = ("added", "replaced", "restored")


@dataclass(frozen=True)
class Added:
    """The bank's version after an add, and how many images had each outcome."""

    version: int
    added: int = 0
    replaced: int = 0
    restored: int = 0
    """Removed earlier, and now put back on purpose."""
    unchanged: int = 0
    skipped: int = 0
    """Removed earlier, and so left out."""
    dropped: int = 0
    """No longer in the run's table."""


class IncomingImage(NamedTuple):
    """The fields of an image that decide whether it needs storing."""

    source: str
    id: str
    hash: str
    captions: list[str]
    kind: str = Kind.EXAMPLE
    facts: str | None = None


def triage(bank: Bank, candidates: Sequence[IncomingImage], replace: bool = False) -> list[Verdict]:
    """Return what adding each image would do. Jobs ask first, so that only the images to be stored are encoded."""
    serials = [serial(candidate.source, candidate.id) for candidate in candidates]
    held = {
        (row["source"], row["id"]): IncomingImage(**row)
        for _, _, table in bank.locate(serials, IncomingImage._fields)
        for row in table.to_pylist()
    }
    ledger = Ledger.read(bank)

    def verdict(candidate: IncomingImage) -> Verdict:
        old = held.get((candidate.source, candidate.id))
        if old == candidate:
            return "unchanged"
        if old and old.hash != candidate.hash and not replace:
            raise InputError(
                f"the bank already has an image {candidate.id!r} from {candidate.source!r}, with other pixels: "
                "use --replace to put the new one in its place"
            )
        if old:
            return "replaced"
        if ledger.bars(candidate.source, candidate.id, candidate.hash):
            return "restored" if replace else "skipped"
        return "added"

    return [verdict(candidate) for candidate in candidates]


def add(
    where: Where | Bank, entries: Entries, replace: bool = False, check: Callable[[Bank], None] | None = None
) -> Added:
    """Add images as one version. If `where` is the `Bank` whose transform made the keys, a rebuild since is refused.

    `check` is called with the newest version while the writer's lock is held, and may raise to refuse the edit.
    """
    return add_segments(where, [BufferedSegment(entries)], replace, check=check)


def add_segments(
    where: Where | Bank,
    parts: Sequence[Segment],
    replace: bool = False,
    run: transaction.RunMerges = transaction.run_here,
    check: Callable[[Bank], None] | None = None,
    dropping: Sequence[int] | None = None,
) -> Added:
    """Add the images of all the parts as one version. If the bank has them all, no version is made.

    `dropping` is given when the bank follows a table, and lists the serials of the records to drop. Every image of the
    parts is then stored, unless it was removed. A dropped record is not put in the ledger, so it comes back if its row
    does, or by a rollback.
    """
    with editing(where) as (bank, txn):
        if isinstance(where, Bank) and not bank.shares_keys_with(where):
            raise InputError(f"the bank at {bank.location} was rebuilt while these keys were made: add them again")
        if check:
            check(bank)
        new, verdicts = [], []
        # Many parts are judged at once, since each judgement reads the bank's table of identities.
        for group in batched(parts, 256):
            rows = [row for part in group for row in part.images(IncomingImage._fields).to_pylist()]
            candidates = [IncomingImage(**row) for row in rows]
            group_verdicts = (
                triage(bank, candidates, replace) if dropping is None else _unless_removed(bank, candidates)
            )
            stored = (verdict in STORED for verdict in group_verdicts)
            new += [whole.where(np.fromiter(stored, bool, len(whole.rows_I))) for whole in map(Slice.of, group)]
            verdicts += group_verdicts
        tally: dict[str, int] = {verdict: verdicts.count(verdict) for verdict in set(verdicts)}
        if dropped := sum(len(rows_I) for _, rows_I, _ in bank.locate(dropping or [], ["id"])):
            tally["dropped"] = dropped
        new = [part for part in new if len(part.rows_I)]
        if not (new or dropped):
            return Added(bank.version, **tally)

        _check_entries(txn, new)
        serials = [*(number for part in new for number in part.serials_I.tolist()), *(dropping or ())]
        records = {record.name: record for record in txn.manifest.segments}
        for record, rows_I, _ in bank.locate(serials, ["id"]):
            records[record.name].superseded = sorted([*record.superseded, *rows_I.tolist()])
        txn.rewrite(_segments_to_merge(txn, new), new, run)
        if dropped:  # a new ledger tells the next compaction to erase what memcap wrote elsewhere
            Ledger.read(bank).write(txn)
        summary = ", ".join(f"{tally[verdict]} {verdict}" for verdict in (*STORED, "dropped") if verdict in tally)
        kind: EditKind = "correct" if transaction.count(new).corrections else "add"
        return Added(txn.publish(kind, f"{kind}: {summary}").version, **tally)


def _unless_removed(bank: Bank, candidates: Sequence[IncomingImage]) -> list[Verdict]:
    """Triage for a bank that follows a table: every image is stored, unless it was removed from the bank."""
    tables = bank.locate([serial(candidate.source, candidate.id) for candidate in candidates], ["source", "id"])
    held = {(row["source"], row["id"]) for *_, table in tables for row in table.to_pylist()}
    ledger = Ledger.read(bank)
    verdicts: list[Verdict] = []
    for source, image_id, content_hash, *_ in candidates:
        if (source, image_id) in held:
            verdicts.append("replaced")
        else:
            verdicts.append("skipped" if ledger.bars(source, image_id, content_hash) else "added")
    return verdicts


def fill(
    txn: Transaction,
    provenance: Provenance,
    transform: bytes | None,
    parts: Sequence[Segment],
    run: transaction.RunMerges = transaction.run_here,
) -> None:
    """Replace the transaction's provenance, key transform and segments with these."""
    provenance = commits.write_transform(txn.location, txn.manifest.version, provenance, transform)
    fresh: dict[str, object] = {**vars(provenance), "segments": [], "image_width": None}
    txn.manifest = txn.manifest.model_copy(update=fresh)
    new = [Slice.of(part) for part in parts]
    _check_entries(txn, new)
    txn.rewrite([], new, run)


def _check_entries(txn: Transaction, new: Sequence[Slice]) -> None:
    """Refuse entries that do not fit the bank or one another."""
    manifest, seen = txn.manifest, set()
    for part in new:
        table = part.images(["source", "id", "vector"]).to_pylist()
        if manifest.word_index and (key_width := part.segment.key_width()) != manifest.word_index.key_width:
            raise InputError(f"the bank's keys are {manifest.word_index.key_width} wide, and these are {key_width}")
        for row, number, size in zip(table, part.serials_I.tolist(), part.sizes_I, strict=True):
            image = f"image {row['id']!r} from {row['source']!r}"
            width = len(row["vector"]) // 2
            manifest.image_width = manifest.image_width or width
            if width != manifest.image_width:
                raise InputError(f"the bank's image vectors are {manifest.image_width} wide, and {image} has {width}")
            if number in seen:
                raise InputError(f"{image} is given twice")
            if not size:
                raise InputError(f"{image} has no caption, so the bank has nothing to keep of it")
            seen.add(number)


def _segments_to_merge(txn: Transaction, new: Sequence[Slice]) -> list[SegmentRecord]:
    """Choose the segments to merge with the new entries: those they outgrow, and those at least half tombstoned."""
    shards = txn.manifest.shards
    added_S = sum((np.bincount(part.serials_I % shards, part.sizes_I, shards) for part in new), np.zeros(shards))
    joining = []
    for shard in np.flatnonzero(added_S).tolist():
        records = [record for record in txn.manifest.segments if record.shard == shard]
        sizes = [txn.live_counts(record).entries for record in records]
        outgrown = transaction.merge_candidates(sizes, int(added_S[shard]))
        joining += [
            record
            for place, record in enumerate(records)
            if place in outgrown or 2 * sizes[place] <= record.stored.entries
        ]
    return joining
