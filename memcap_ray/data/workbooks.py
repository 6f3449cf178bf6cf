"""Tables in xlsx workbooks."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any
from zipfile import BadZipFile, ZipFile

from memcap_ray.data.annotations import MAX_CAPTION, MAX_LINE, AnnotationFile, Row, id_text
from memcap_ray.data.columns import Columns, is_header, no_header
from memcap_ray.data.splits import SPELLINGS
from memcap_ray.data.tables import HEADER_ROWS, table_rows

# openpyxl lets through whatever its zip and XML readers, or its own constructors, raise.
_DAMAGE = (BadZipFile, zlib.error, EOFError, OSError, RuntimeError, SyntaxError, LookupError, TypeError, ValueError)

_Cells = Iterator[tuple[str, Sequence[Any]]]


def read_workbook(file: AnnotationFile) -> Iterator[Row]:
    try:
        with file.location.open() as stream:
            _check_lengths(file, ZipFile(stream))
            import openpyxl

            with warnings.catch_warnings(action="ignore"):  # about styles and features that it would not save again
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            tables = _tables(file, book.worksheets)
            for title, (columns, records) in tables.items():
                split = SPELLINGS[title.strip().lower()] if len(tables) > 1 else None
                for row in table_rows(columns, _as_text(columns, records)):
                    yield row._replace(split=split) if split and not row.split else row
    except _DAMAGE as error:
        raise file.error("", f"not a readable xlsx workbook ({error}); save it again as xlsx or CSV") from None


def _check_lengths(file: AnnotationFile, archive: ZipFile) -> None:
    """A few kilobytes of zip can hold one text of any length, which openpyxl would read whole."""
    for member in archive.infolist():
        if member.filename.endswith(".xml") and member.file_size > MAX_LINE:
            with archive.open(member) as xml:
                while len(piece := xml.read(MAX_LINE)) == MAX_LINE:
                    if b"<" not in piece:
                        raise file.error("", f"a cell is too long (a caption's limit is {MAX_CAPTION:,})")


def _tables(file: AnnotationFile, sheets: Sequence[Any]) -> dict[str, tuple[Columns, _Cells]]:
    """The one sheet that holds captions or, if they are named after the splits, all those that do."""
    wanted = file.options.sheet
    chosen = [
        one for one in sheets if (one.title.lower() == wanted.lower() if wanted else one.sheet_state == "visible")
    ]
    if not chosen:
        raise file.error("", f"there is no sheet {wanted!r}; it has {', '.join(repr(one.title) for one in sheets)}")
    tables, seen = {}, []
    for sheet in chosen:
        records = _cells(sheet)
        for place, cells in islice(records, HEADER_ROWS):
            names = [_shown(cell) for cell in cells]
            seen.append(names)
            if is_header(names, file.options):
                tables[sheet.title] = Columns(file, place, names), records
                break
    if not tables:
        raise file.error("", no_header(max(seen, key=lambda names: sum(map(bool, names)), default=[])))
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
        yield place, [_shown(cell) for cell in cells]


def _shown(cell: Any) -> str:
    """A cell as the spreadsheet shows it: 7 in the format 000 is 007."""
    if cell.value is None or isinstance(cell.value, str):
        return (cell.value or "").replace("_x000D_", "\r")  # Excel's escape, which openpyxl leaves
    text, format = str(id_text(cell.value)), cell.number_format
    return text.zfill(len(format)) if set(format) == {"0"} else text
