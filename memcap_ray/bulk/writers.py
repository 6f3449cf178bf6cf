"""Writing a bulk job's output as a table, a few rows at a time, in the format that its suffix names."""

import csv
import datetime
import io
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import PurePath
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from memcap_ray.bulk.formats import COLUMNS, NOT_XML, Header, ImageResult, Writer, group_rows, our_cell, to_json
from memcap_ray.bulk.tables import Table
from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.data.own_tables import with_guard
from memcap_ray.data.readers.verbatim import Formatted, plain_value

SHEET_ROWS = 1_048_575
"""The most that a worksheet holds below its header."""
_NEGATIVE = re.compile(r"-[^\w=(|]?[\d.,\s]+[^=(|]{0,4}")


def table_writer(images: Sequence[str] | Table, out: str, evidence: bool) -> Writer:
    """Return the writer for the suffix of `out`, or refuse an output that it could not write."""
    suffix, header = PurePath(out).suffix.lower(), Header(images, evidence)
    if isinstance(images, Table) and images.verbatim.workbook and suffix in (".xlsx", ".xlsm") and not evidence:
        return _same_workbook(images, header, suffix)
    writers = {".parquet": _parquet, ".jsonl": _json_lines, ".csv": _csv, ".xlsx": _workbook}
    if suffix not in writers:
        hint = "; for JSON, add --format coco or --format label-studio" if suffix == ".json" else ""
        raise InputError(f"--out names a .parquet, .jsonl, .csv or .xlsx file, and {out} is none of these{hint}")
    if evidence and suffix in (".csv", ".xlsx"):
        raise InputError("evidence does not fit in a spreadsheet's cell: write .jsonl or .parquet")
    if isinstance(images, Table):
        if suffix == ".xlsx":
            _check_sheet_rows(len(images.rows))
        images.report_what_stays_behind()
    return partial(writers[suffix], header)


def _same_workbook(table: Table, header: Header, suffix: str) -> Writer:
    from memcap_ray.bulk.workbooks import write_with_columns

    if table.path.lower().endswith(".xlsm") != (suffix == ".xlsm"):
        raise InputError(f"a workbook keeps its kind, so --out must end in {PurePath(table.path).suffix}")
    _check_sheet_rows(len(table.rows))
    return partial(write_with_columns, header)


def _json_lines(header: Header, results: Iterable[ImageResult], file: IO[bytes]) -> None:
    for row, _, source in results:
        fields = row | {"checksum": our_cell(row, "checksum")} if row else {}
        ours = {header.prefix + key: value for key, value in fields.items() if key != "image" or key in header.ours}
        theirs = {header.keys[key]: plain_value(value) for key, value in source.cells.items()}
        file.write(f"{to_json(theirs | ours)}\n".encode())


def _parquet(header: Header, results: Iterable[ImageResult], file: IO[bytes]) -> None:
    theirs = [_parquet_field(header, key) for key in header.theirs]
    kinds = [COLUMNS.field(name).type if name in COLUMNS.names else pa.string() for name in header.ours]
    schema = pa.schema([*theirs, *zip(header.names[len(theirs) :], kinds, strict=True)])
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in batched(results, group_rows("evidence" in header.ours)):
            rows = ([*map(plain_value, header.their_cells(result)), *header.our_cells(result)] for result in group)
            columns = zip(*rows, strict=True)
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
        kind = pa.array([plain_value(cells.get(key)) for cells in header.verbatim.records.values()]).type
        # A trial write, since Parquet cannot hold every Arrow type: a struct without fields is one.
        pq.write_table(pa.table({"": pa.array([], kind)}), pa.MockOutputStream())
    except (pa.ArrowException, OverflowError):
        kind = pa.string()
    return pa.field(header.keys[key], kind)


def _as_text(value: object) -> object:
    if value is None:
        return None
    return to_json(value) if isinstance(value, list | dict) else str(value)


def _csv(header: Header, results: Iterable[ImageResult], file: IO[bytes]) -> None:
    # Without the byte-order mark, Excel would read the file in the machine's legacy encoding.
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    separator = header.verbatim.separator
    writer = csv.writer(text, delimiter=";" if separator == ";" else ",")

    def theirs(cells: Iterable[Any]) -> Iterable[Any]:
        """Return cells from a CSV as they came. Guard those from any other table, so that none becomes a formula."""
        return cells if separator else map(_guarded_text, cells)

    writer.writerow(theirs(header.names))
    for result in results:
        writer.writerow([*theirs(header.their_cells(result)), *map(with_guard, header.our_cells(result))])
    text.detach()


def _guarded_text(cell: Any) -> Any:
    """Return a cell as text that cannot become a formula. A workbook's cell is written as the sheet shows it.

    The minus of a negative number needs no guard.
    """
    if isinstance(cell, Formatted) and not _NEGATIVE.fullmatch(cell.text):
        return with_guard(cell.text)
    return _as_text(with_guard(cell))


def _workbook(header: Header, results: Iterable[ImageResult], file: IO[bytes]) -> None:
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
