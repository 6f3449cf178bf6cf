"""Listing and searching a bank's examples and corrections, the newest first, and comparing two versions."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memcap_ray.core.errors import InputError
from memcap_ray.memory.bank.examples import CORRECTIONS, IMAGE_SCHEMA, Kind, facts_in, of_kinds
from memcap_ray.memory.bank.manifest import SegmentRecord
from memcap_ray.memory.bank.store import Bank

PAGE = 50
_ORDER = [("added", "descending"), ("source", "ascending"), ("id", "ascending")]
_SHOWN = ["id", "source", "captions", "added", "location", "kind", "name", "facts"]
_ACCENTS = r"[\x{0300}-\x{036F}\x{0591}-\x{05C7}\x{064B}-\x{065F}]"
"""Those of Latin, Greek and Cyrillic, and the optional vowels of Hebrew and Arabic. Other marks are spelling."""
_PLAIN_LETTERS = {"ß": "ss", "æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "ı": "i", "ς": "σ", "’": "'"}
"""What Unicode does not take apart into a letter and an accent."""


@dataclass(frozen=True)
class Record:
    id: str
    source: str
    captions: list[str]
    kind: Literal["example", "correction", "text"]
    added: str | None
    """When it was added or last changed, in UTC. None for what an older format stored."""
    teaches: bool
    """Whether other images' captions can draw on it."""
    exact: bool
    """Whether it is a correction for exactly its own pixels, and not for their copies."""
    name: str | None
    """Its file's name, if it was added singly or as a correction."""
    image: str | None
    """The file that it came from, if any."""
    facts: dict[str, str]


@dataclass(frozen=True)
class Listing:
    bank_version: int
    total: int
    """How many match, on all pages."""
    records: list[Record]


@dataclass(frozen=True)
class RecordChange:
    """One record in two versions. It is None in a version that does not hold it."""

    before: Record | None
    after: Record | None


@dataclass(frozen=True)
class VersionChanges:
    total: int
    changes: list[RecordChange]
    """The first few of them."""


def list_records(
    bank: Bank, search: str | None = None, corrections: bool = False, offset: int = 0, limit: int | None = PAGE
) -> Listing:
    """Return a page of the records that have every word of `search` in their captions, id or name.

    The order of the words, their case and their accents do not matter.
    """
    total, rows = matching_rows(bank, search, corrections, offset, limit)
    return Listing(bank.version, total, list(records_of(rows)))


def matching_rows(
    bank: Bank, search: str | None, corrections: bool, offset: int, limit: int | None
) -> tuple[int, pa.Table | None]:
    """Return how many records match, and the page's rows. No vector is read, and text only where it is needed."""
    if offset < 0 or (limit or 0) < 0:
        raise InputError("the offset and the limit cannot be negative")
    segments = [record for record in bank.manifest.segments if record.stored.corrections or not corrections]
    words = _folded(pa.array([search or ""]))[0].as_py().split()
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        matches = list(pool.map(lambda record: _matches(bank, record, words, corrections), segments))
        total = sum(map(len, matches))
        end = total if limit is None else min(total, offset + limit)
        if end <= offset:
            return total, None
        keys = pa.concat_tables(
            table.append_column("segment", pa.repeat(n, len(table))) for n, table in enumerate(matches)
        )
        page = keys.take(pc.select_k_unstable(keys, end, _ORDER)[offset:])
        segment_R, row_R = page["segment"].to_numpy(), page["row"].to_numpy()
        parts = pool.map(lambda n: _read(bank, segments[n], _SHOWN).take(row_R[segment_R == n]), np.unique(segment_R))
        # The parts come segment by segment. The inverse of that sort puts the rows back in the page's order.
        return total, pa.concat_tables(parts).take(segment_R.argsort(kind="stable").argsort())


def changes(earlier: Bank, later: Bank, limit: int) -> VersionChanges:
    """Compare the records of two versions of a bank. A removed image is in no version, so it is never named."""
    old_rows, new_rows = _rows_only_in(earlier, later), _rows_only_in(later, earlier)
    # A merge of segments moves records without changing them.
    old_contents, new_contents = _contents(old_rows), _contents(new_rows)
    old_rows = old_rows.filter(pc.invert(pc.is_in(old_contents, new_contents)))
    new_rows = new_rows.filter(pc.invert(pc.is_in(new_contents, old_contents)))
    changed = pc.unique(pa.chunked_array([*new_rows["serial"].chunks, *old_rows["serial"].chunks], pa.int64()))

    def record(rows: pa.Table, serial: pa.Scalar) -> Record | None:
        return next(records_of(rows.filter(pc.equal(rows["serial"], serial))), None)

    shown = [RecordChange(record(old_rows, serial), record(new_rows, serial)) for serial in changed[:limit]]
    return VersionChanges(len(changed), shown)


def _rows_only_in(bank: Bank, other: Bank) -> pa.Table:
    """Return the live rows that the other version does not have in the same place. Shared segments go mostly unread."""
    columns = [*_SHOWN, "serial", "hash"]
    shared = {record.name: record for record in other.manifest.segments}
    tables = [IMAGE_SCHEMA.empty_table().select(columns)]
    for record in bank.manifest.segments:
        candidates = other.tombstones(shared[record.name]) if record.name in shared else np.arange(record.stored.images)
        if len(rows_I := np.setdiff1d(candidates, bank.tombstones(record))):
            tables.append(_read(bank, record, columns).take(rows_I))
    return pa.concat_tables(tables)


def _contents(rows: pa.Table) -> pa.ChunkedArray:
    captions, facts = pc.binary_join(rows["captions"], "\0"), rows["facts"].fill_null("")
    return pc.binary_join_element_wise(rows["source"], rows["id"], rows["hash"], rows["kind"], facts, captions, "\0")


def records_of(rows: pa.Table | None) -> Iterator[Record]:
    for batch in () if rows is None else rows.to_batches(4096):
        for row in batch.to_pylist():
            kind = Kind(row["kind"])
            yield Record(
                row["id"],
                row["source"],
                row["captions"],
                "correction" if kind.is_correction else "text" if kind == Kind.TEXT else "example",
                row["added"],
                kind.teaches,
                kind.is_exact,
                row["name"],
                row["location"] or None,
                facts_in(row["facts"]),
            )


def _read(bank: Bank, record: SegmentRecord, columns: list[str]) -> pa.Table:
    # Verifying the whole file would read its vectors too. A segment with key checksums also has a checksum for each
    # Parquet page, so only the pages that are read need verifying.
    return bank.segments[record.name].images(columns, by_page=record.key_checksums)


def _matches(bank: Bank, record: SegmentRecord, words: list[str], corrections: bool) -> pa.Table:
    """Return the sort keys and row numbers of a segment's live records that match."""
    table = _read(bank, record, ["added", "source", "id", "kind", *(["captions", "name"] if words else [])])
    wanted_I = of_kinds(table, CORRECTIONS).copy() if corrections else np.ones(len(table), bool)
    wanted_I[bank.tombstones(record)] = False
    if words:
        captions = pc.binary_join(table["captions"], " ")
        texts = _folded(pc.binary_join_element_wise(table["id"], table["name"].fill_null(""), captions, " "))
        for word in words:
            wanted_I &= pc.match_substring(texts, word).to_numpy()
    keys = {"added": table["added"].fill_null(""), "source": table["source"], "id": table["id"]}
    return pa.table({**keys, "row": np.arange(len(table))}).filter(wanted_I)


def _folded(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return the texts in lower case and without accents."""
    if pc.all(pc.string_is_ascii(texts)).as_py():
        return pc.ascii_lower(texts)
    texts = pc.utf8_lower(pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKD"), _ACCENTS, ""))
    for letter, plain in _PLAIN_LETTERS.items():
        texts = pc.replace_substring(texts, letter, plain)
    return texts
