"""Repairing a damaged bank: keep what is intact, encode again what can be, and report what is lost.

Nothing is deleted. Whatever leaves the bank is first put in `lost+found/`.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.storage import Location, digest
from memcap_ray.memory.bank import commits, manifest
from memcap_ray.memory.bank.examples import BankImage, Kind, from_row, serial
from memcap_ray.memory.bank.inspection import Audit
from memcap_ray.memory.bank.manifest import BankManifest, Damaged, SegmentRecord
from memcap_ray.memory.bank.removing import Ledger
from memcap_ray.memory.bank.segments import (
    IMAGES,
    PIXELS,
    BufferedSegment,
    Entries,
    Segment,
    Slice,
    key_crcs,
    write_upload,
)
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.bank.transaction import Transaction
from memcap_ray.memory.stripping import without_metadata

Encode = Callable[[Bank, list[BankImage]], Iterable[Entries]]
"""Makes the entries of those of the images whose features or pixels it can find."""

_CONTENT = ["source", "id", "hash", "captions", "kind", "facts"]
_DESCRIPTION = [*_CONTENT, "location", "dataset", "pixels", "upload", "added", "name", "table"]
"""The columns from which an image's entries can be made again."""


@dataclass
class Repaired:
    version: int = 0
    mended: list[str] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)


def restore_manifest(location: Location) -> Repaired:
    """Make `manifest.json` the newest version of which an intact manifest exists."""
    report, copies = Repaired(), manifest.copied_versions(location)
    if not copies:
        report.version = BankManifest.read(location).version
        return report
    with commits.locked(location):
        # A killed writer leaves files of the very next version with no manifest, and that is no damage.
        versions_ahead_allowed = 1
        try:
            head = manifest.read_head(location)
        except Damaged as error:
            head, data = _newest_intact(location)
            if data != _bytes(location / MANIFEST):
                versions_ahead_allowed = 0  # the manifest that was lost may have published them
            names = MANIFEST, manifest.version_file(head.version)
            for name in (name for name in names if not (location / name).exists() or data != _bytes(location / name)):
                _set_aside(location, [name])
                (location / name).write_bytes(data)
            report.mended.append(f"{error.args[0]}: restored version {head.version}")
        files = commits.numbered_files(location)
        has_later_files = max(files.values()) > head.version + versions_ahead_allowed
        if has_later_files or manifest.copied_versions(location)[-1] > head.version:
            later = [file for file, version in files.items() if version > head.version]
            _set_aside(location, [*later, *(f"{PIXELS}/{name}" for name in (location / PIXELS).names())])
            for file in later:
                (location / file).delete()
            report.gone.append(f"the edits after version {head.version}, since no manifest of theirs is intact")
            if any(file.startswith("ledgers/") for file in later):
                report.gone.append("a removal among those edits: its images are back until you remove them again")
    report.version = head.version
    return report


def _newest_intact(location: Location) -> tuple[BankManifest, bytes]:
    """Return the newest readable manifest. Of two for one version, prefer one whose files match it, then the copy."""
    readable = []
    for version in [None, *manifest.copied_versions(location)]:
        file = location / (manifest.version_file(version) if version else MANIFEST)
        with suppress(Damaged):
            readable.append(
                (manifest.read_version(location, version) if version else manifest.read_manifest(file), file)
            )
    if not readable:
        raise InputError(f"no manifest of the bank at {location} is intact, so it cannot be repaired: use a backup")
    newest = max(version.version for version, _ in readable)
    candidates = [(version, file) for version, file in reversed(readable) if version.version == newest]
    head, file = (
        max(candidates, key=lambda pair: _matches_files(location, pair[0])) if len(candidates) > 1 else candidates[0]
    )
    return head, file.read_bytes()


def _matches_files(location: Location, candidate: BankManifest) -> bool:
    try:
        for name in filter(None, (*candidate.transforms, candidate.ledger)):
            manifest.read_file(location / name, manifest.named_checksum(name))
        for record in candidate.segments:
            for kind in record.checksums:
                Segment.of(location, record).audit(kind)
    except Damaged:
        return False
    return candidate.counts.images == sum(
        record.stored.images - len(record.tombstones(candidate.removed)) for record in candidate.segments
    )


def repair(location: Location, encode: Encode, report: Repaired | None = None) -> Repaired:
    """Publish an intact version, and drop the older ones that are damaged. An undamaged bank is left as it is.

    The transform must be intact. `report` is that of `restore_manifest`, if it has already run.
    """
    report = report or restore_manifest(location)
    with commits.writing(location, repairing=True):
        bank, audit = Bank(location), Audit()
        if bank.manifest.word_index:
            bank.transform_bytes()
        txn = Transaction(location, bank.manifest)
        _restore_uploads(bank, report)
        problems = audit.versions(bank)
        if no_ledger := audit.problems("ledger", partial(Ledger.read, bank)):
            _ledger_of_hidden_rows(bank, problems).write(txn)
            report.gone.append(
                f"{no_ledger[0]}: `memory add` no longer knows to skip images that were removed and then erased"
            )
        if not (no_ledger or any(problems.values())):
            return report
        _mend_segments(bank, txn, audit, encode, report)
        _forget_damaged_uploads(bank, txn, report)
        if lost := [version for version, of_version in problems.items() if of_version]:
            txn.manifest.lost += lost
            cause = next(of_version[0] for of_version in problems.values() if of_version)
            report.gone.append(
                f"these older versions, which cannot be rolled back to: {', '.join(map(str, lost))} ({cause})"
            )
        kept = manifest.read_kept(location, txn.manifest)
        unused = commits.unused_files(commits.numbered_files(location), kept)
        uploads = commits.unused_uploads(location, txn.manifest, unused, every=True)
        _set_aside(location, [*unused, *(f"{PIXELS}/{name}" for name in uploads)])
        report.version = txn.publish("repair").version
    return report


def _restore_uploads(bank: Bank, report: Repaired) -> None:
    """Copy a damaged upload again from the file that it came from, if that is still the same."""
    audit = Audit()
    for record in (record for record in bank.manifest.segments if record.uploads and not audit.segment(bank, record)):
        problems = audit.uploads(bank, record)
        for row in bank.live(record).images(["upload", "location", "hash"]).to_pylist():
            if problems.get(row["upload"]) and (original := bank.original_file(row["location"], row["hash"])):
                kept = (
                    original if row["upload"] == row["hash"] else without_metadata(original, bank.manifest.pixel_rule)
                )
                if digest(kept) == row["upload"]:
                    write_upload(bank.location, kept)
                    report.mended.append(f"{problems.pop(row['upload'])[0]}: copied it from {row['location']}")


def _ledger_of_hidden_rows(bank: Bank, problems: dict[int, list[str]]) -> Ledger:
    """Rebuild a lost ledger as far as possible, from the removed rows that no compaction has erased yet."""
    ledger = Ledger(set())
    sound = [Bank(bank.location, version).manifest for version, of_version in problems.items() if not of_version]
    for name, record in commits.segment_records(sound).items():
        table = Segment.of(bank.location, record).images(["source", "id", "hash", "kind"])
        for row in table.take(np.array(bank.head.removed.get(name, []), np.int64)).to_pylist():
            ledger.bar_identity(row["source"], row["id"])
            ledger.bar_record(row)
    return ledger


def _mend_segments(bank: Bank, txn: Transaction, audit: Audit, encode: Encode, report: Repaired) -> None:
    """Replace each damaged segment in the transaction by the images that can be recovered or encoded again."""
    damaged = [record for record in bank.manifest.segments if audit.segment(bank, record)]
    txn.manifest.segments = [record for record in txn.manifest.segments if record not in damaged]
    for record in damaged:
        problem, rows = audit.segment(bank, record)[0], _live_rows(bank, record)
        saved = _earlier_copies(bank, txn, audit, record, rows) + _intact_images(bank, record)
        saved, have = _without_repeats(saved)
        missing = [row for row in rows or () if serial(row["source"], row["id"]) not in have]
        images = list(map(from_row, missing))
        made = [Slice.of(BufferedSegment(entries)) for entries in encode(bank, images)] if images else []
        saved, have = _without_repeats(saved + made)
        txn.rewrite([], saved)
        live = record.stored.images - len(bank.tombstones(record))
        again = sum(len(part.rows_I) for part in made)
        (report.mended if have else report.gone).append(
            f"{problem}: kept {len(have)} of its {live} images, {again} of them by encoding again"
        )
        if rows is None:
            report.gone.append(
                f"the images that version {manifest.file_version(record.name)} added to or changed in {record.name}, "
                f"{live - len(have)} in all: their ids cannot be read, so add the data or repeat the corrections"
            )
        elif lost := [row for row in missing if serial(row["source"], row["id"]) not in have]:
            report.gone.append(_list_lost(bank, record, lost))


def _forget_damaged_uploads(bank: Bank, txn: Transaction, report: Repaired) -> None:
    """Keep each record whose file in `pixels/` is damaged, but without that file."""
    for record in list(txn.manifest.segments):
        whole = txn.live(record)
        names = whole.images(["upload"])["upload"].to_pylist() if record.uploads else []
        if bad := {name for name in names if name and digest(_bytes(bank.location / PIXELS / name)) != name}:
            bad_I = np.array([name in bad for name in names])
            bare = BufferedSegment.with_uploads(whole.where(bad_I), {}, [None] * int(bad_I.sum()))
            txn.manifest.segments.remove(record)
            txn.rewrite([], [whole.where(~bad_I), Slice.of(bare)])
            for image_id in bare.images(["id"])["id"].to_pylist():
                report.gone.append(f"the pixels of {image_id!r}, which still answers but cannot be shown or rebuilt")


def _live_rows(bank: Bank, record: SegmentRecord) -> list[dict[str, Any]] | None:
    """Read a damaged segment's live image rows, or None. Columns that pass Parquet's page checksums are trusted.

    Another segment's table would pass those too, so the rows must also agree with all that the manifest says of them.
    """
    segment = Segment(bank.location / "segments", record.name)
    try:
        table = segment.images([*_DESCRIPTION, "serial", "entries"])
        checksum = digest(memoryview(segment.data(IMAGES)))
        rows, serials = table.select(_DESCRIPTION).to_pylist(), table["serial"].to_pylist()
    except (Damaged, ValueError, KeyError):
        return None
    known = set()
    for version in bank.head.kept:
        with suppress(Damaged):
            known |= {other.checksums[IMAGES] for other in manifest.read_version(bank.location, version).segments}
    tombstones = set(bank.tombstones(record))
    uploads = {row["upload"] for row in rows} - {None}
    sound = (
        checksum not in known - {record.checksums[IMAGES]}
        and len(rows) == record.stored.images
        and serials == [serial(row["source"], row["id"]) for row in rows if row["hash"] and row["captions"]]
        and {number % bank.manifest.shards for number in serials} == {record.shard}
        and sum(filter(None, table["entries"].to_pylist())) == record.stored.entries
        and all(row["kind"] in list(Kind) for row in rows)
        and sum(Kind(row["kind"]).is_correction for row in rows) == record.stored.corrections
        and len(uploads) == (record.uploads or 0)
    )
    return [row for number, row in enumerate(rows) if number not in tombstones] if sound else None


def _intact_images(bank: Bank, record: SegmentRecord) -> list[Slice]:
    """Return the images of a damaged segment whose keys all pass their checksums."""
    try:
        segment, live = bank.segments[record.name], bank.live(record)
        segment.verified(IMAGES)
        if not bank.manifest.word_index:
            return [live]
        bad_N = key_crcs(segment.keys()) != segment.crcs_N
    except Damaged:
        return []
    if segment.keys().shape[1] != bank.manifest.word_index.key_width:
        return []
    bad_before_N = np.append(0, np.cumsum(bad_N))
    bad_keys_I = bad_before_N[live.starts_I + live.sizes_I] - bad_before_N[live.starts_I]
    return [live.where(bad_keys_I == 0)]


def _earlier_copies(
    bank: Bank, txn: Transaction, audit: Audit, record: SegmentRecord, rows: list[dict[str, Any]] | None
) -> list[Slice]:
    """Find the damaged segment's images in the segments that were merged to make it, if those are still kept."""
    try:
        past = Bank(bank.location, (manifest.file_version(record.name) or 0) - 1)
    except InputError:
        return []
    slices = []
    elsewhere = {number for other in txn.manifest.segments for number in txn.live(other).serials_I.tolist()}
    wanted = {_content(row) for row in rows or ()}
    for donor in past.manifest.segments if past.shares_keys_with(bank) else ():
        if donor.name not in bank.segments and not audit.segment(past, donor):
            live = past.live(donor)
            if rows is None:
                ours_I = live.serials_I % bank.manifest.shards == record.shard
                slices.append(live.where(ours_I & ~np.isin(live.serials_I, list(elsewhere))))
            else:
                theirs = live.images(_CONTENT).to_pylist()
                slices.append(live.where(np.array([_content(row) in wanted for row in theirs], bool)))
    return slices


def _content(row: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(tuple(row[name]) if name == "captions" else row[name] for name in _CONTENT)


def _without_repeats(slices: Sequence[Slice]) -> tuple[list[Slice], set[int]]:
    """Drop repeated images from the slices. Return the slices and their images' serials."""
    kept, seen = [], set[int]()
    for part in slices:
        kept.append(part.where(~np.isin(part.serials_I, list(seen))))
        seen.update(part.serials_I.tolist())
    return kept, seen


def _list_lost(bank: Bank, record: SegmentRecord, rows: list[dict[str, Any]]) -> str:
    """Keep the text of images that could not be encoded again, in a form that `data import` reads."""
    file = bank.location / commits.LOST_AND_FOUND / f"{record.name}.jsonl"
    lines = ({"id": row["id"], "image": row["location"], "captions": row["captions"]} for row in rows)
    file.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
    shown = ", ".join(repr(row["id"]) for row in rows[:5]) + ", ..." * (len(rows) > 5)
    return (
        f"{len(rows)} images whose files and features were not found ({shown}). If their dataset has moved, "
        f"`memcap memory add` brings them back; {file} has their captions"
    )


def _bytes(file: Location) -> bytes:
    """Return the file's bytes, or no bytes if it cannot be read."""
    try:
        return file.read_bytes()
    except InputError:
        return b""


def _set_aside(location: Location, files: Iterable[str]) -> None:
    """Copy those of the files that exist into `lost+found/`, beside any earlier file of the same name."""
    for name in files:
        target = location / commits.LOST_AND_FOUND / name
        while target.exists():
            target = Location(f"{target}~")
        if (location / name).exists():
            (location / name).copy_to(target)
