"""Listing and searching a bank's examples and corrections, the newest first."""

import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memcap_ray.core.errors import InputError
from memcap_ray.memory.bank.examples import CORRECTIONS, Kind, of_kinds
from memcap_ray.memory.bank.manifest import SegmentRecord
from memcap_ray.memory.bank.store import Bank

PAGE = 50
_ORDER = [("added", "descending"), ("source", "ascending"), ("id", "ascending")]
_SHOWN = ["id", "source", "captions", "added", "location", "kind", "name"]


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


@dataclass(frozen=True)
class Listing:
    bank_version: int
    total: int
    """How many match, on all pages."""
    records: list[Record]


def list_records(
    bank: Bank, search: str | None = None, corrections: bool = False, offset: int = 0, limit: int | None = PAGE
) -> Listing:
    """Return a page of the records that have `search` in a caption, their id or their name, in any case."""
    total, rows = matching_rows(bank, search, corrections, offset, limit)
    return Listing(bank.version, total, list(records_of(rows)))


def matching_rows(
    bank: Bank, search: str | None, corrections: bool, offset: int, limit: int | None
) -> tuple[int, pa.Table | None]:
    """Return how many records match, and the page's rows. No vector is read, and text only where it is needed."""
    if offset < 0 or (limit or 0) < 0:
        raise InputError("the offset and the limit cannot be negative")
    segments = [one for one in bank.manifest.segments if one.stored.corrections or not corrections]
    text = unicodedata.normalize("NFC", search or "").strip()
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        found = list(pool.map(lambda record: _matches(bank, record, text, corrections), segments))
        total = sum(map(len, found))
        if not (end := total if limit is None else min(total, offset + limit)) > offset:
            return total, None
        keys = pa.concat_tables(one.append_column("segment", pa.repeat(n, len(one))) for n, one in enumerate(found))
        page = keys.take(pc.select_k_unstable(keys, end, _ORDER)[offset:])
        segment_R, row_R = page["segment"].to_numpy(), page["row"].to_numpy()
        parts = pool.map(lambda n: _read(bank, segments[n], _SHOWN).take(row_R[segment_R == n]), np.unique(segment_R))
        return total, pa.concat_tables(parts).take(segment_R.argsort(kind="stable").argsort())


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
            )


def _read(bank: Bank, record: SegmentRecord, columns: list[str]) -> pa.Table:
    # The whole file's checksum would take in its vectors. A segment with key checksums has them for each page too.
    return bank.segments[record.name].images(columns, by_page=record.key_checksums)


def _matches(bank: Bank, record: SegmentRecord, text: str, corrections: bool) -> pa.Table:
    """Return the sort keys and row numbers of a segment's live records that match."""
    table = _read(bank, record, ["added", "source", "id", "kind", *(["captions", "name"] if text else [])])
    wanted_I = of_kinds(table, CORRECTIONS).copy() if corrections else np.ones(len(table), bool)
    wanted_I[bank.tombstones(record)] = False
    if text:
        captions = table["captions"]
        by_id, by_name = (pc.match_substring(table[key], text, ignore_case=True) for key in ("id", "name"))
        found_I = by_id.to_numpy() | by_name.fill_null(False).to_numpy()
        has_text = pc.match_substring(pc.list_flatten(captions), text, ignore_case=True)
        found_I[pc.list_parent_indices(captions).filter(has_text).to_numpy()] = True
        wanted_I &= found_I
    keys = {"added": table["added"].fill_null(""), "source": table["source"], "id": table["id"]}
    return pa.table({**keys, "row": np.arange(len(table))}).filter(wanted_I)
