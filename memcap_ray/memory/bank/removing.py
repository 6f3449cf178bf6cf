"""Removing images from every version of a bank, the ledger that keeps them out, and the receipt."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.memory.bank.commits import file_name, segment_records
from memcap_ray.memory.bank.examples import Kind, default_id
from memcap_ray.memory.bank.manifest import Damaged, named_checksum, read_file, read_kept
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.bank.transaction import Transaction, editing

_COLUMNS = ["source", "id", "hash", "location", "dataset", "kind"]


class Ledger:
    """Digests of the removed images' identities and contents, by which a later add skips them."""

    def __init__(self, digests: set[str]) -> None:
        self.digests = digests

    @classmethod
    def read(cls, bank: Bank) -> Self:
        if not (name := bank.head.ledger):
            return cls(set())
        try:
            return cls(set(json.loads(read_file(bank.location / name, named_checksum(name)))))
        except Damaged:
            if (newest := bank.latest()).head.ledger == name:
                raise
            return cls.read(newest)  # only the newest ledger is kept, and it holds the older ones

    def write(self, txn: Transaction) -> None:
        text = json.dumps(sorted(self.digests), indent=0)
        txn.manifest.ledger = f"ledgers/{file_name(txn.manifest.version, text)}.json"
        (txn.location / txn.manifest.ledger).write_text(text)

    def bar_identity(self, source: str, image_id: str) -> None:
        self.digests.add(_ledger_digest("identity", source, image_id))

    def bar_content(self, content_hash: str) -> None:
        self.digests.add(_ledger_digest("content", content_hash))

    def bar_record(self, row: dict[str, Any]) -> None:
        """Keep a removed record out. The picture of a removed correction may still be added as an example."""
        if Kind(row["kind"]).is_correction:
            self.bar_identity(row["source"], default_id(row["hash"]))
        else:
            self.bar_content(row["hash"])

    def bars(self, source: str, image_id: str, content_hash: str) -> bool:
        return bool(self.digests) and not self.digests.isdisjoint(
            (_ledger_digest("identity", source, image_id), _ledger_digest("content", content_hash))
        )


def _ledger_digest(*parts: str) -> str:
    return digest(json.dumps(parts))


class NotInBank(InputError):
    """No version of the bank holds the image."""


@dataclass(frozen=True)
class RemovedImage:
    source: str
    id: str
    hash: str
    trained_on: bool | None
    """Whether the model's weights were trained on it; None when that is not known."""
    copies: list[str]
    """What still exists outside the bank: the image file, its dataset, and the dataset's features."""
    twins: list[str]
    """The ids under which the bank still holds the same pixels."""


@dataclass(frozen=True)
class Receipt:
    version: int
    images: list[RemovedImage]


def remove(
    where: Where | Bank,
    ids: Sequence[str] = (),
    hashes: Sequence[str] = (),
    source: str | None = None,
    trained_on: Callable[[Sequence[str]], Sequence[bool | None]] | None = None,
) -> Receipt:
    """Hide the images with these ids or these content hashes. If one is not in the bank, nothing is removed.

    `source` says whose ids these are, should two sources share one. `trained_on` is the model's method of that name.
    """
    if not ids and not hashes:
        raise InputError("say what to remove: an image's id, or its file with --image")
    with editing(where) as (bank, txn):
        wanted_ids, wanted_hashes = set(ids), set(hashes)
        rows = [
            row
            for row in _stored_rows(bank, txn, ids, hashes)
            if row["hash"] in wanted_hashes or source in (None, row["source"])
        ]
        named = [row for row in rows if row["id"] in wanted_ids and source in (None, row["source"])]
        _check_found(bank, ids, named, wanted_hashes - {row["hash"] for row in rows})

        ledger = Ledger.read(bank)
        for row in named:
            ledger.bar_identity(row["source"], row["id"])
        for row in rows:
            txn.manifest.removed.setdefault(row["segment"], []).append(row["row"])
            ledger.bar_record(row)
        for content_hash in hashes:
            ledger.bar_content(content_hash)
        ledger.write(txn)

        copies: dict[tuple[str, str, str], set[str]] = {}
        for row in rows:
            copies.setdefault((row["source"], row["id"], row["hash"]), set()).update(_copies(row))
        gone = [content_hash for *_, content_hash in copies]
        trained = trained_on(gone) if trained_on else [None] * len(gone)
        twins = _twins(txn, gone)
        images = [
            RemovedImage(*key, seen, sorted(filter(_may_exist, copies[key])), twins.get(key[2], []))
            for key, seen in zip(copies, trained, strict=True)
        ]
        return Receipt(txn.publish("remove", f"remove: {len(images)} removed").version, images)


def _stored_rows(bank: Bank, txn: Transaction, ids: Sequence[str], hashes: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the matching rows not yet removed, from every kept version, since a rollback may return to any of them."""
    id_set, hash_set = pa.array(ids, pa.string()), pa.array(hashes, pa.string())
    for name, record in sorted(segment_records(read_kept(bank.location, bank.head)).items()):
        table = txn.segment(record).images(["id", "hash"])
        wanted = pc.or_(pc.is_in(table["id"], id_set), pc.is_in(table["hash"], hash_set))
        if rows := sorted(set(pc.indices_nonzero(wanted).to_pylist()) - set(txn.manifest.removed.get(name, ()))):
            for row, fields in zip(rows, txn.segment(record).images(_COLUMNS).take(rows).to_pylist(), strict=True):
                yield {**fields, "row": row, "segment": name}


def _check_found(bank: Bank, ids: Sequence[str], named: list[dict[str, Any]], unknown_hashes: set[str]) -> None:
    sources: dict[str, set[str]] = {image_id: set() for image_id in ids}
    for row in named:
        sources[row["id"]].add(row["source"])
    for image_id, owners in sources.items():
        if not owners:
            raise NotInBank(f"the bank at {bank.location} has no image with id {image_id!r}; nothing was removed")
        if len(owners) > 1:
            raise InputError(f"id {image_id!r} is used by {' and '.join(sorted(owners))}: choose one with --source")
    if unknown_hashes:
        raise NotInBank(
            f"the bank at {bank.location} has no image with exactly that file's bytes (hash {min(unknown_hashes)}); "
            "nothing was removed. A resized or re-saved copy does not match: give the image's id"
        )


def _copies(row: dict[str, Any]) -> list[str]:
    """Return the places outside the bank that may hold the image: its file, its dataset, and the dataset's features."""
    places = [row["location"]] if row["location"] else []
    return [*places, row["dataset"], f"{row['dataset']}/features"] if row["dataset"] else places


def _may_exist(place: str) -> bool:
    """Return whether a local path exists. A URI is assumed to, so that a removal never waits on or fails with it."""
    return not Location(place).is_local or Location(place).exists()


def _twins(txn: Transaction, hashes: Sequence[str]) -> dict[str, list[str]]:
    """Return, by content hash, the ids under which the bank still holds these files."""
    twins: dict[str, list[str]] = {}
    for record in txn.manifest.segments:
        table = txn.live(record).images(["hash", "id"])
        for row in table.filter(pc.field("hash").isin(hashes)).to_pylist():
            twins.setdefault(row["hash"], []).append(row["id"])
    return twins
