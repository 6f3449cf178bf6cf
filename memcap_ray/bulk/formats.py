"""Writing a bulk job's output as a table, a few rows at a time: the user's own columns, if any, and then memcap's."""

import csv
import datetime
import io
import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from pathlib import PurePath
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from memcap_ray.bulk.tables import Table
from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.data.own_tables import caption_checksum, with_guard
from memcap_ray.data.readers.annotations import Cells, Verbatim
from memcap_ray.data.readers.columns import could_be_taken_for

Row = dict[str, Any]
"""What `caption --json` prints for an image, with `model`, `bank_version` and `image_checksum`."""

COLUMNS = pa.schema(
    dict.fromkeys(("image", "caption", "error", "pinned", "model"), pa.string())
    | {"bank_version": pa.int64(), "confidence": pa.float64(), "unfamiliar": pa.bool_(), "truncated": pa.bool_()}
    | dict.fromkeys(("image_checksum", "checksum"), pa.string())
)
SHEET_ROWS = 1_048_575
"""The most that a worksheet holds below its header."""
NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class Result(NamedTuple):
    row: Row
    """Empty for a table's row that names no image."""
    location: str
    id: str
    """What the user's table calls the image."""
    cells: Cells
    """Its row in that table."""


Writer = Callable[[Iterable[Result], IO[bytes]], None]


class Header:
    """The output's columns. memcap's get a prefix if one of the user's could be taken for them."""

    def __init__(self, images: Sequence[str] | Table, evidence: bool) -> None:
        table = images if isinstance(images, Table) else None
        self.verbatim = table.verbatim if table else Verbatim()
        self.theirs = list(dict.fromkeys(key for cells in self.verbatim.records.values() for key in cells))
        self.ours = [*COLUMNS.names[bool(table and table.names_images) :], *(["evidence"] if evidence else [])]
        prefixes = ("" if not n else "memcap_" if n == 1 else f"memcap{n}_" for n in count())
        earlier = any(name.lower().startswith("memcap") for name, _ in self.theirs)
        self.prefix = next(one for one in prefixes if (one or not earlier) and self._is_free(one))
        self.names = [*(name for name, _ in self.theirs), *(self.prefix + name for name in self.ours)]
        self.keys = {
            (name, nth): f"{name or 'column'}_{place}" if nth or not name else name
            for place, (name, nth) in enumerate(self.theirs, 1)
        }
        """The user's columns by names that differ, as JSON and Parquet need them."""

    def _is_free(self, prefix: str) -> bool:
        taken = [prefix + name for name in self.ours]
        return not any(could_be_taken_for(name, taken) for name, _ in self.theirs)

    def their_cells(self, result: Result) -> list[Any]:
        return [result.cells.get(key) for key in self.theirs]

    def our_cells(self, result: Result) -> list[Any]:
        return [_our_cell(result.row, name) for name in self.ours]


def _our_cell(row: Row, name: str) -> Any:
    if name == "checksum":
        return caption_checksum(row.get("caption") or "")
    if name == "evidence":
        rest = {key: value for key, value in row.items() if key not in COLUMNS.names}
        return to_json(rest) if rest else None
    return row["pinned"]["id"] if name == "pinned" and name in row else row.get(name)


def table_writer(images: Sequence[str] | Table, out: str, evidence: bool) -> Writer:
    """Return the writer for the suffix of `out`, or refuse an output that it could not write."""
    suffix = PurePath(out).suffix.lower()
    if suffix in (".parquet", ".jsonl"):
        return partial(_parquet if suffix == ".parquet" else _json_lines, Header(images, evidence))
    if suffix not in (".csv", ".xlsx"):
        hint = "; for JSON, add --format coco or --format label-studio" * (suffix == ".json")
        raise InputError(f"--out names a .parquet, .jsonl, .csv or .xlsx file, and {out} is none of these{hint}")
    if evidence:
        raise InputError("evidence does not fit in a spreadsheet's cell: write .jsonl or .parquet")
    if suffix == ".xlsx" and isinstance(images, Table):
        _check_sheet_rows(len(images.rows))
    return partial(_csv if suffix == ".csv" else _workbook, Header(images, evidence))


def group_rows(evidence: bool) -> int:
    """How many rows to hold at once. One image's evidence can take a megabyte."""
    return 128 if evidence else 32_768


def to_json(value: object, ascii: bool = False) -> str:
    """Return JSON in which a date, or another value that JSON has no form for, is text."""
    return json.dumps(value, ensure_ascii=ascii, default=str)


def _json_lines(header: Header, results: Iterable[Result], file: IO[bytes]) -> None:
    for row, _, _, cells in results:
        fields = row | {"checksum": _our_cell(row, "checksum")} if row else {}
        ours = {header.prefix + key: value for key, value in fields.items() if key != "image" or key in header.ours}
        file.write(f"{to_json({header.keys[key]: value for key, value in cells.items()} | ours)}\n".encode())


def _parquet(header: Header, results: Iterable[Result], file: IO[bytes]) -> None:
    theirs = [_parquet_field(header, key) for key in header.theirs]
    kinds = [COLUMNS.field(name).type if name in COLUMNS.names else pa.string() for name in header.ours]
    schema = pa.schema([*theirs, *zip(header.names[len(theirs) :], kinds, strict=True)])
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in batched(results, group_rows("evidence" in header.ours)):
            columns = zip(*(header.their_cells(one) + header.our_cells(one) for one in group), strict=True)
            arrays = [
                [_as_text(value) for value in column] if field.type == pa.string() else column
                for field, column in zip(schema, columns, strict=True)
            ]
            writer.write_table(pa.table(arrays, schema=schema))


def _parquet_field(header: Header, key: tuple[str, int]) -> pa.Field:
    """Keep a Parquet column's type, and infer any other's. A column of mixed values becomes text."""
    if header.verbatim.schema:
        return header.verbatim.schema.field(key[0])
    try:
        kind = pa.array([cells.get(key) for cells in header.verbatim.records.values()]).type
        pq.write_table(pa.table({"": pa.array([], kind)}), pa.MockOutputStream())  # it has no struct without fields
    except (pa.ArrowException, OverflowError):
        kind = pa.string()
    return pa.field(header.keys[key], kind)


def _as_text(value: object) -> object:
    return None if value is None else to_json(value) if isinstance(value, list | dict) else str(value)


def _csv(header: Header, results: Iterable[Result], file: IO[bytes]) -> None:
    # Without the byte-order mark, Excel would read the file in the machine's legacy encoding.
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    separator = header.verbatim.separator
    writer = csv.writer(text, delimiter=";" if separator == ";" else ",")

    def theirs(cells: Iterable[Any]) -> Iterable[Any]:
        """Text from a CSV goes back as it came. From any other table, it must not turn into a formula here."""
        return cells if separator else (_as_text(with_guard(cell)) for cell in cells)

    writer.writerow(theirs(header.names))
    for result in results:
        writer.writerow([*theirs(header.their_cells(result)), *map(with_guard, header.our_cells(result))])
    text.detach()


def _workbook(header: Header, results: Iterable[Result], file: IO[bytes]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def cell(value: Any) -> Any:
        is_moment = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
        is_number = isinstance(value, int | float) and abs(value) < 1e15  # a spreadsheet keeps 15 digits
        if value is None or is_number or (is_moment and not getattr(value, "tzinfo", None)):
            return value
        text = WriteOnlyCell(sheet, NOT_XML.sub("\ufffd", str(_as_text(value))))
        text.data_type = "s"  # even if it begins with =
        return text

    book = Workbook(write_only=True)
    sheet = book.create_sheet("captions")
    sheet.append([cell(name) for name in header.names])
    for number, result in enumerate(results, 1):
        _check_sheet_rows(number)
        sheet.append([cell(value) for value in header.their_cells(result) + header.our_cells(result)])
    book.save(file)


def _check_sheet_rows(rows: int) -> None:
    if rows > SHEET_ROWS:
        raise InputError(f"a worksheet holds at most {SHEET_ROWS:,} rows: write .csv, .jsonl or .parquet")
