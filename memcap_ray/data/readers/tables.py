"""Readers for tables that people type or export from a spreadsheet: CSV, TSV and xlsx."""

import csv
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

from memcap_ray.core.errors import InputError
from memcap_ray.data.dataset import SPELLINGS
from memcap_ray.data.images import has_image_suffix
from memcap_ray.data.own_tables import without_guard
from memcap_ray.data.readers.annotations import MAX_CAPTION, MAX_LINE, AnnotationFile, Row, id_text
from memcap_ray.data.readers.columns import SAMPLE_ROWS, Columns, is_header, no_header_message
from memcap_ray.data.readers.texts import cell_value, own_cell_value

SEPARATORS = ",\t;|"
HEADER_ROWS = 50
"""The header is looked for in this many rows, since titles and export details may stand above it."""

_ROUNDED = re.compile(r"\d(?:[.,]\d+)?E\+\d\d")
_QUOTED = re.compile(r'\s*".*"\s*')


class _Header(NamedTuple):
    separator: str
    names: list[str]
    line: int
    """Its last line. 0 for a table that has none, and whose two columns are told apart by their contents."""
    below: Sequence[Sequence[str]] = ()


def is_table(file: AnnotationFile) -> bool:
    return _find_header(file, file.start.splitlines()[:HEADER_ROWS]) is not None


def read_separated(file: AnnotationFile) -> Iterator[Row]:
    """Read CSV, TSV and the like, detecting the separator and the header."""
    lines = file.all_lines()
    head = list(islice(lines, HEADER_ROWS))
    header = _find_header(file, head)
    if header is None:
        first = (line.strip() for line in head if any(separator in line for separator in SEPARATORS))
        raise file.error("", no_header_message(re.split(f"[{SEPARATORS}]", next(first, file.start[:40])), file.options))
    columns = Columns(file, f"line {header.line or 1}", header.names, _sample(header.below))
    return table_rows(columns, _records(columns, header, chain(head[header.line :], lines)))


def _find_header(file: AnnotationFile, lines: Sequence[str]) -> _Header | None:
    """Find the earliest header line under any separator, so that punctuation in captions has no say in it."""
    found, headless = [], []
    for separator in SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            records = [(cells, reader.line_num) for cells in reader if any(map(str.strip, cells))]
        except csv.Error:  # a quote that never ends, which reading the rows will report
            records = [(line.split(separator), number) for number, line in enumerate(lines, 1)]
        for index, (names, line) in enumerate(records):
            below = [cells for cells, _ in records[index + 1 :]]
            if is_header(names, file.options, below[0] if below else ()):
                found.append(_Header(separator, names, line, below))
                break
        images = [has_image_suffix(cell.strip()) for cell in records[0][0]] if records else []
        if sorted(images) == [False, True] and not file.options.named_columns:
            headless.append(
                _Header(
                    separator, ["image" if image else "caption" for image in images], 0, [cells for cells, _ in records]
                )
            )
    return min(found or headless, key=lambda header: header.line, default=None)


def _records(columns: Columns, header: _Header, lines: Iterator[str]) -> Iterator[tuple[str, list[str]]]:
    """Split lines into cells, refusing what would put text in the wrong column or swallow rows."""
    file, separator, taken = columns.file, header.separator, []

    def recorded_lines() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.rstrip(" \n") + "\n"

    reader = csv.reader(recorded_lines(), delimiter=separator, skipinitialspace=True, strict=True)
    named = 1 + max(index for index, name in enumerate(header.names) if name.strip())
    width = 0
    if file.verbatim:
        file.verbatim.separator = separator
    while True:
        place = f"line {header.line + reader.line_num + 1}"
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                problem = f"a cell is too long (a caption's limit is {MAX_CAPTION:,}), or its quote is never closed"
                raise file.error(place, problem) from None
            # A writer that knows no quoting leaves captions such as: "Stop" on a sign.
            cells = taken[0].split(separator)
            if len(taken) > 1 or "end of data" in str(error) or any(map(_QUOTED.fullmatch, cells)):
                problem = 'a quoted cell does not end properly; close its quote, and write each " inside it as ""'
                raise file.error(place, problem) from None
        if len(taken) > 1 and _contains_row(taken[1:], header, columns):
            raise file.error(place, "a quote opens here and takes in the rows below; close it, or remove it")
        if file.verbatim and len(cells) >= min(named, 2):  # a blank line is no row
            file.verbatim.add(place, header.names, _untrimmed(taken, separator, cells), "")
        if not "".join(cells).strip():
            continue
        width = width or max(len(header.names), len(cells))
        # Empty cells at the end are harmless, unless a cut caption has pushed them there.
        if "".join(cells[named:]).strip() or (len(cells) > width and columns.captions != [named - 1]):
            problem = f"it has {len(cells)} cells, but the table has {named} columns"
            file.refuse_row(
                place, file.error(place, f"{problem}; put quotes around a caption that holds {separator!r}")
            )
            continue
        yield place, cells


def _untrimmed(lines: Sequence[str], separator: str, cells: list[str]) -> list[str]:
    """Return a record's cells with the spaces around them, unless it takes trimming to tell the cells apart."""
    exact = next(csv.reader(lines, delimiter=separator))
    return exact if [one.split() for one in exact] == [one.split() for one in cells] else cells


def _contains_row(lines: Sequence[str], header: _Header, columns: Columns) -> bool:
    """Return whether a quoted cell's later lines look like a row of the table, as after an unclosed quote."""
    if columns.image is None or columns.image > min(columns.captions, default=0):
        lines = lines[:-1]  # the record's own image stands on its last line
    rows = (line.split(header.separator) for line in lines)
    return any(len(row) >= len(header.names) and has_image_suffix(row[columns.image or 0].strip()) for row in rows)


def table_rows(columns: Columns, records: Iterable[tuple[str, list[str]]]) -> Iterator[Row]:
    """Make rows from the (place, cells) records under the header, in which every cell is text."""
    if columns.product is not None:
        records = _photos_of_products(columns, records)
    used, names = columns.used, [name.strip() for name in columns.names]
    keys = [index for index in (columns.id, columns.group) if index is not None]
    for place, record in records:
        cells: list[Any] = [cell.strip() for cell in record] + [""] * (len(names) - len(record))
        # Joining files end to end repeats the header.
        if not any(cells[index] for index in used) or all(cells[index] == names[index] for index in used):
            continue
        for index in keys:
            if _ROUNDED.fullmatch(cells[index]):
                problem = f"a spreadsheet has rounded the {names[index]} to {cells[index]}; format the column as text"
                raise columns.file.error(place, problem)
        if columns.image is not None:
            image = cells[columns.image].strip('"')  # as Windows' "Copy as path" gives it
            cells[columns.image] = without_guard(image, columns.is_own)
        for index in columns.captions:
            if columns.is_own:
                cells[index] = own_cell_value(cells[index], "" if columns.checksum is None else cells[columns.checksum])
            else:
                cells[index] = cell_value(without_guard(cells[index], in_own_table=False))
        try:
            yield columns.row(place, cells)
        except InputError as error:
            columns.file.refuse_row(place, error)


def _sample(rows: Iterable[Sequence[str]]) -> list[list[Any]]:
    return [[cell_value(cell.strip()) for cell in row] for row in rows]


def _photos_of_products(columns: Columns, records: Iterable[tuple[str, list[str]]]) -> Iterator[tuple[str, list[str]]]:
    """Give each photo its product's texts, which only one row has. A row with no photo is a size or a colour."""
    assert columns.product is not None and columns.image is not None
    padded = [(place, cells + [""] * (len(columns.names) - len(cells))) for place, cells in records]
    shared = [
        index for index in (*columns.captions, columns.split) if index is not None and "alt" not in columns.keys[index]
    ]
    texts = {
        (cells[columns.product], index): cells[index] for _, cells in padded for index in shared if cells[index].strip()
    }
    pictured = {cells[columns.product] for _, cells in padded if cells[columns.image].strip()}
    if unpictured := {product for product, _ in texts} - pictured:
        columns.file.notes["Products left out for having no photo"] += len(unpictured)
    variants = [index for index, key in enumerate(columns.keys) if key.startswith("variantimage")]
    shown = {cells[columns.image].strip() for _, cells in padded}
    if others := {cells[index].strip() for _, cells in padded for index in variants} - shown - {""}:
        columns.file.notes["Photos left out because only a variant names them"] += len(others)
    for place, cells in padded:
        if cells[columns.image].strip():
            for index in shared:
                cells[index] = cells[index].strip() or texts.get((cells[columns.product], index), "")
            yield place, cells


# openpyxl lets through whatever its zip and XML readers, or its own constructors, raise.
_XLSX_ERRORS = (
    BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    LookupError,
    TypeError,
    ValueError,
)

_Cells = Iterator[tuple[str, Sequence[Any]]]


def read_workbook(file: AnnotationFile) -> Iterator[Row]:
    try:
        with file.location.open() as stream:
            _check_lengths(file, ZipFile(stream))
            import openpyxl

            with warnings.catch_warnings(action="ignore"):  # about styles and features that it would not save again
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            tables = _sheet_tables(file, book.worksheets)
            for title, (columns, records) in tables.items():
                split = SPELLINGS[title.strip().lower()] if len(tables) > 1 else None
                for row in table_rows(columns, _as_text(columns, records)):
                    yield row._replace(split=split) if split and not row.split else row
    except _XLSX_ERRORS as error:
        raise file.error("", f"not a readable xlsx workbook ({error}); save it again as xlsx or CSV") from None


def _check_lengths(file: AnnotationFile, archive: ZipFile) -> None:
    """Refuse a zip bomb: a few kilobytes can hold one text of any length, which openpyxl would read whole."""
    for member in archive.infolist():
        if member.filename.endswith(".xml") and member.file_size > MAX_LINE:
            with archive.open(member) as xml:
                while len(piece := xml.read(MAX_LINE)) == MAX_LINE:
                    if b"<" not in piece:
                        raise file.error("", f"a cell is too long (a caption's limit is {MAX_CAPTION:,})")


def _sheet_tables(file: AnnotationFile, sheets: Sequence[Any]) -> dict[str, tuple[Columns, _Cells]]:
    """The one sheet that holds captions or, if they are named after the splits, all those that do."""
    wanted = file.options.sheet
    chosen = [
        one for one in sheets if (one.title.lower() == wanted.lower() if wanted else one.sheet_state == "visible")
    ]
    if not chosen:
        raise file.error("", f"there is no sheet {wanted!r}; it has {', '.join(repr(one.title) for one in sheets)}")
    tables: dict[str, tuple[Columns, _Cells]] = {}
    seen = []
    for sheet in chosen:
        records = _cells(sheet)
        head = list(islice(records, HEADER_ROWS + SAMPLE_ROWS))
        texts = [[_displayed_text(cell) for cell in cells] for _, cells in head]
        for index, names in enumerate(texts[:HEADER_ROWS]):
            seen.append(names)
            below = list(filter(any, texts[index + 1 :]))
            if is_header(names, file.options, below[0] if below else ()):
                columns = Columns(file, head[index][0], names, _sample(below))
                tables[sheet.title] = columns, chain(head[index + 1 :], records)
                break
    if not tables:
        raise file.error(
            "", no_header_message(max(seen, key=lambda names: sum(map(bool, names)), default=[]), file.options)
        )
    if len(tables) > 1 and not all(title.strip().lower() in SPELLINGS for title in tables):
        raise file.error("", f"the sheets {', '.join(map(repr, tables))} all hold captions; choose with --sheet")
    return tables


def _cells(sheet: Any) -> _Cells:
    sheet.reset_dimensions()  # some writers record a wrong size, at which the rows would stop
    return ((f"sheet {sheet.title!r}, row {number}", cells) for number, cells in enumerate(sheet.iter_rows(), 1))


def _as_text(columns: Columns, records: _Cells) -> Iterator[tuple[str, list[str]]]:
    names = {columns.id, columns.image}
    for place, cells in records:
        for index, cell in enumerate(cells):
            if index in names and cell.value is not None and cell.is_date:
                problem = f"the {columns.names[index]} has become the date {cell.value}; format the column as text"
                raise columns.file.error(place, problem)
        texts = [_displayed_text(cell) for cell in cells]
        if columns.file.verbatim and any(texts):
            columns.file.verbatim.add(place, columns.names, list(map(_value, cells, texts)))
        yield place, texts


def _value(cell: Any, text: str) -> Any:
    """Return a cell's number or date, but its text where a format has padded the number with zeros."""
    return text if isinstance(cell.value, str) or (text.isdecimal() and text != str(int(text))) else cell.value


def _displayed_text(cell: Any) -> str:
    """Return a cell as the spreadsheet displays it: 7 in the format 000 is 007."""
    if cell.value is None or isinstance(cell.value, str):
        return (cell.value or "").replace("_x000D_", "\r")  # Excel's escape, which openpyxl leaves
    text, format = str(id_text(cell.value)), cell.number_format
    return text.zfill(len(format)) if set(format) == {"0"} else text
