"""The reader of xlsx workbooks, whose cells are read as the sheet shows them."""

import datetime
import io
import warnings
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import openpyxl
from openpyxl.styles.numbers import FORMAT_DATE_XLSX14, FORMAT_DATE_XLSX22
from xlfmt import format_value

from memcap_ray.data.dataset import SPELLINGS
from memcap_ray.data.readers.annotations import MAX_CAPTION, MAX_LINE, AnnotationFile, Row, id_text
from memcap_ray.data.readers.column_names import is_header, is_own_table, names_an_image, no_header_message
from memcap_ray.data.readers.columns import SAMPLE_ROWS, Columns
from memcap_ray.data.readers.sheet_parts import SheetLayout, read_layout, sheet_parts
from memcap_ray.data.readers.tables import HEADER_ROWS, sample_of, table_rows
from memcap_ray.data.readers.verbatim import Formatted, SourceWorkbook

# openpyxl lets through whatever its zip and XML readers, or its own constructors, raise.
_ERRORS = (BadZipFile, zlib.error, EOFError, OSError, RuntimeError, SyntaxError, LookupError, TypeError, ValueError)
_LOCAL_DATES = {FORMAT_DATE_XLSX14: "yyyy-mm-dd", FORMAT_DATE_XLSX22: "yyyy-mm-dd hh:mm"}
"""These two formats depend on the reader's locale, which the file does not record, so ISO dates stand in."""


class _Table(NamedTuple):
    title: str
    header_row: int
    names: list[str]
    below: list[list[str]]
    """The first rows that are not empty."""
    rows: Iterator[Sequence[Any]]
    """The cells of every row under the header."""


def read_workbook(file: AnnotationFile) -> Iterator[Row]:
    data = file.location.read_bytes()
    try:
        _check_lengths(file, archive := ZipFile(io.BytesIO(data)))
        with warnings.catch_warnings(action="ignore"):  # about styles and features that it would not save again
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        if file.verbatim:
            file.verbatim.workbook = SourceWorkbook(data)
        tables = _tables(file, book.worksheets)
        for table in tables:
            layout = read_layout(archive, sheet_parts(archive)[table.title])
            hidden = {column - 1 for column in layout.hidden_columns}
            columns = Columns(file, _place(table, table.header_row), table.names, sample_of(table.below), hidden=hidden)
            split = SPELLINGS[table.title.strip().lower()] if len(tables) > 1 else None
            for row in table_rows(columns, _records(table, layout, columns)):
                yield row._replace(split=split) if split and not row.split else row
    except _ERRORS as error:
        raise file.error("", f"not a readable xlsx workbook ({error}); save it again as xlsx or CSV") from None


def _check_lengths(file: AnnotationFile, archive: ZipFile) -> None:
    """Refuse a zip bomb: a few kilobytes can hold one text of any length, which openpyxl would read whole."""
    for member in archive.infolist():
        if member.filename.endswith(".xml") and member.file_size > MAX_LINE:
            with archive.open(member) as xml:
                while len(piece := xml.read(MAX_LINE)) == MAX_LINE:
                    if b"<" not in piece:
                        raise file.error("", f"a cell is too long (a caption's limit is {MAX_CAPTION:,})")


def _tables(file: AnnotationFile, sheets: Sequence[Any]) -> list[_Table]:
    """Return the one sheet that holds captions or, if they are named after the splits, all those that do."""
    wanted = file.options.sheet
    chosen = [
        sheet
        for sheet in sheets
        if (sheet.title.lower() == wanted.lower() if wanted else sheet.sheet_state == "visible")
    ]
    if not chosen:
        raise file.error("", f"there is no sheet {wanted!r}; it has {', '.join(repr(sheet.title) for sheet in sheets)}")
    tables, seen = [], []
    for sheet in chosen:
        sheet.reset_dimensions()  # some writers record a wrong size, at which the rows would stop
        rows = sheet.iter_rows()
        head = list(islice(rows, HEADER_ROWS + SAMPLE_ROWS))
        texts = [[_shown(cell) for cell in cells] for cells in head]
        for index, names in enumerate(texts[:HEADER_ROWS]):
            seen.append(names)
            below = list(filter(any, texts[index + 1 :]))
            if is_header(names, file.options, below[0] if below else ()):
                tables.append(_Table(sheet.title, index + 1, names, below, chain(head[index + 1 :], rows)))
                break
    if not tables:
        fullest = max(seen, key=lambda names: sum(map(bool, names)), default=[])
        raise file.error("", no_header_message(fullest, file.options))
    tables = [table for table in tables if is_own_table(table.names)] or tables
    if len(tables) > 1 and not all(table.title.strip().lower() in SPELLINGS for table in tables):
        titles = ", ".join(repr(table.title) for table in tables)
        raise file.error("", f"the sheets {titles} all hold captions; choose with --sheet")
    return tables


def _place(table: _Table, row: int) -> str:
    return f"sheet {table.title!r}, row {row}"


def _records(table: _Table, layout: SheetLayout, columns: Columns) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's place and texts. A cell that is merged down holds for each of its rows."""
    merged: dict[int, tuple[int, Any]] = {}
    for number, own_cells in enumerate(table.rows, table.header_row + 1):
        cells = [*own_cells, *[None] * (len(table.names) - len(own_cells))]
        merged = {index: (last, cell) for index, (last, cell) in merged.items() if number <= last}
        inherited = set(merged)
        for index, cell in enumerate(cells):
            if index in inherited:
                cells[index] = merged[index][1]
            elif last := layout.merged_down.get((number, index + 1)):
                merged[index] = last, cell
        _check_cells(columns, layout, cells, number, place := _place(table, number))
        texts = [_shown(cell) for cell in cells]
        if (image := columns.image) is not None and not names_an_image(texts[image]):
            link = layout.links.get((number, image + 1))
            if link and names_an_image(link):  # the cell shows a word, and links to the photo
                texts[image], cells[image] = link, None
        if columns.file.verbatim and any(texts):
            _keep_verbatim(table, layout, columns, number, list(map(_value, cells, texts)))
        if columns.id in inherited and columns.image not in inherited:  # it is the product's id, and not this photo's
            texts[columns.id] = ""
        yield place, texts


def _check_cells(columns: Columns, layout: SheetLayout, cells: list[Any], number: int, place: str) -> None:
    for index in columns.used:
        name, cell = columns.names[index], cells[index]
        if (number, index + 1) in layout.uncalculated:
            problem = f"the {name} is a formula that was never calculated; open the workbook, and save it again"
            raise columns.file.error(place, problem)
        if index in (columns.id, columns.image) and cell is not None and cell.value is not None and cell.is_date:
            problem = f"the {name} has become the date {cell.value}; format the column as text"
            raise columns.file.error(place, problem)


def _keep_verbatim(table: _Table, layout: SheetLayout, columns: Columns, number: int, values: list[Any]) -> None:
    verbatim, place = columns.file.verbatim, _place(table, number)
    assert verbatim and verbatim.workbook
    names = [*table.names, *[""] * (len(values) - len(table.names))]
    keys = (columns.id, columns.image)
    for index in keys:
        if index is not None and isinstance(values[index], Formatted):  # 1987.10 names another file than 1987.1
            values[index] = str(values[index])
    while not names[-1] and values[len(names) - 1] is None:  # cells that have only a format
        names.pop()
    shown = [index for index in range(len(names)) if index + 1 not in layout.hidden_columns or index in keys]
    verbatim.add(place, [names[index] for index in shown], [values[index] for index in shown])
    verbatim.workbook.header_rows[table.title] = table.header_row
    verbatim.workbook.rows[place] = table.title, number
    verbatim.workbook.hidden_names.update(name for index, name in enumerate(names) if name and index not in shown)
    verbatim.workbook.linked_names.update(names[index] for index in shown if (number, index + 1) in layout.links)


def _value(cell: Any, text: str) -> Any:
    """Return a cell's value, with its shown text where that differs. A number shown as 007 becomes that text."""
    has_leading_zeros = text.isdecimal() and text != str(int(text))
    if cell is None or isinstance(cell.value, str) or has_leading_zeros:
        return text or None
    return cell.value if cell.value is None or text == str(cell.value) else Formatted(text, cell.value)


def _shown(cell: Any) -> str:
    """Return a cell as the sheet shows it: 7 in the format 000 is 007, and 1987.1 in the format 0.00 is 1987.10."""
    if cell is None or (value := cell.value) is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")  # Excel's escape, which openpyxl leaves
    format = _LOCAL_DATES.get(cell.number_format, cell.number_format)
    if format in ("General", "@") and type(value) in (int, float):  # how many digits show depends on the column's width
        return str(id_text(float(f"{value:.15g}") if isinstance(value, float) else value))
    if isinstance(value, datetime.timedelta):
        value /= datetime.timedelta(days=1)
    return str(format_value(value, format)).strip()
