"""Writing a bulk job's output as Parquet, JSON Lines or CSV, a few rows at a time."""

import csv
import io
import json
import unicodedata
import zlib
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError

Row = dict[str, Any]
"""What `caption --json` prints for an image, with `model` and `bank_version`."""
Writer = Callable[[Iterable[Row], IO[bytes], bool], None]

COLUMNS = pa.schema(
    dict.fromkeys(("image", "caption", "error", "pinned", "model"), pa.string())
    | {"bank_version": pa.int64(), "confidence": pa.float64(), "unfamiliar": pa.bool_()}
)


def writer_for(name: str, evidence: bool) -> Writer:
    writers: dict[str, Writer] = {".parquet": _parquet, ".jsonl": _json_lines, ".csv": _csv}
    suffix = PurePath(name).suffix.lower()
    if suffix not in writers:
        raise InputError(f"--out names a .parquet, .jsonl or .csv file, and {name} is none of these")
    if evidence and suffix == ".csv":
        raise InputError("evidence does not fit in a spreadsheet's cell: write .jsonl or .parquet")
    return writers[suffix]


def group_rows(evidence: bool) -> int:
    """How many rows to hold at once. One image's evidence can take a megabyte."""
    return 128 if evidence else 32_768


def _json_lines(rows: Iterable[Row], file: IO[bytes], evidence: bool) -> None:
    file.writelines(f"{json.dumps(row, ensure_ascii=False)}\n".encode() for row in rows)


def _parquet(rows: Iterable[Row], file: IO[bytes], evidence: bool) -> None:
    schema = COLUMNS.append(pa.field("evidence", pa.string())) if evidence else COLUMNS
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in batched(map(_flat, rows), group_rows(evidence)):
            writer.write_table(pa.Table.from_pylist(group, schema))


def _csv(rows: Iterable[Row], file: IO[bytes], evidence: bool) -> None:
    # Without the byte-order mark, Excel would read the file in the machine's legacy encoding.
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    writer = csv.writer(text)
    writer.writerow([*COLUMNS.names, "checksum"])
    for row in map(_flat, rows):
        writer.writerow(
            [*(_escape_formula(row[name]) for name in COLUMNS.names), caption_checksum(row["caption"] or "")]
        )
    text.detach()


def _flat(row: Row) -> Row:
    rest = {key: value for key, value in row.items() if key not in COLUMNS.names}
    return {name: row.get(name) for name in COLUMNS.names} | {
        "pinned": row["pinned"]["id"] if "pinned" in row else None,
        "evidence": json.dumps(rest, ensure_ascii=False) if rest else None,
    }


def caption_checksum(caption: str) -> str:
    """Return what shows whether a caption was edited. The letter keeps a spreadsheet from reading it as a number."""
    return f"k{zlib.crc32(' '.join(unicodedata.normalize('NFC', caption).split()).encode()):08x}"


def _is_formula(cell: str) -> bool:
    """Return whether a spreadsheet would run the cell. Some trim it first, and some read full-width signs."""
    return unicodedata.normalize("NFKC", cell).lstrip().startswith(("=", "+", "-", "@"))


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell
