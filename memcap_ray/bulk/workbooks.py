"""Giving a workbook back with memcap's columns added.

The sheet's XML is edited, and every other part of the file is copied as it is. A library that loads and saves the
workbook would drop what it has no model of, such as shapes, slicers and the stored values of formulas.
"""

import io
import posixpath
import re
from collections.abc import Iterable, Sequence
from copy import deepcopy
from itertools import count
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZipFile

from lxml import etree
from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter, range_boundaries

from memcap_ray.bulk.formats import NOT_XML, Header, ImageResult
from memcap_ray.core.errors import InputError
from memcap_ray.data.readers.sheet_parts import (
    MAIN,
    RELATION_ID,
    is_hidden,
    parse_part,
    relations,
    relations_part,
    sheet_parts,
    workbook_part,
)

SHEET_COLUMNS = 16_384
_WIDTHS = {"caption": 60, "image": 30}
_USUAL_WIDTH = 16
_NEW_SHEET = "memcap captions"
_SHEET_RELATION = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/worksheet"
_SHEET_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.worksheet+xml"


class _Package:
    """A workbook's archive. The parts that are asked for are parsed, and are saved with any changes."""

    def __init__(self, data: bytes) -> None:
        self.archive = ZipFile(io.BytesIO(data))
        self.parts: dict[str, Any] = {}

    def part(self, name: str) -> Any:
        if name not in self.parts:
            self.parts[name] = parse_part(self.archive, name)
        return self.parts[name]

    def save(self, file: IO[bytes]) -> None:
        with ZipFile(file, "w", ZIP_DEFLATED) as saved:
            for name in dict.fromkeys([*self.archive.namelist(), *self.parts]):
                if name in self.parts:
                    saved.writestr(name, etree.tostring(self.parts[name], encoding="UTF-8", standalone=True))
                else:
                    saved.writestr(name, self.archive.read(name))


def write_with_columns(header: Header, results: Iterable[ImageResult], file: IO[bytes]) -> None:
    """Put each caption in its image's row. If a row lists several images, the captions get a sheet of their own."""
    source = header.verbatim.workbook
    assert source
    package = _Package(source.data)
    if "image" in header.ours:
        rows = (header.their_cells(result) + header.our_cells(result) for result in results)
        _add_sheet(package, [header.names, *rows])
    else:
        by_sheet: dict[str, dict[int, list[Any]]] = {title: {} for title in source.header_rows}
        for result in results:
            title, number = source.rows[result.source.place]
            by_sheet[title][number] = header.our_cells(result) if result.row else []
        for title, cells_by_row in by_sheet.items():
            _add_columns(package, title, source.header_rows[title], header, cells_by_row)
    package.save(file)


def _add_columns(package: _Package, title: str, header_row: int, header: Header, cells: dict[int, list[Any]]) -> None:
    part = sheet_parts(package.archive)[title]
    sheet, names = package.part(part), [header.prefix + name for name in header.ours]
    rows = _numbered_rows(sheet)
    first = _last_used_column(sheet) + 1
    if (last := first + len(names) - 1) > SHEET_COLUMNS:
        raise InputError(f"the sheet {title!r} has no room for {len(names)} more columns: write .csv")
    heading_style = next((cell.get("s") for cell in reversed(rows[header_row]) if len(cell)), None)
    _put_cells(rows[header_row], first, names, heading_style)
    for number, values in cells.items():
        _put_cells(rows[number], first, values)
    _show_columns(sheet, first, [_WIDTHS.get(name, _USUAL_WIDTH) for name in header.ours])
    for dimension in sheet.findall(f"{MAIN}dimension"):
        dimension.set("ref", f"A1:{get_column_letter(last)}{max(rows)}")

    # Sorting a filter or a table must move our cells with their rows.
    for auto_filter in sheet.findall(f"{MAIN}autoFilter"):
        if _bounds(auto_filter)[1] == header_row:
            _widen(auto_filter, last)
            _widen_filter_name(package, title, last)
    targets = relations(package.archive, part)
    for reference in sheet.iterfind(f"{MAIN}tableParts/{MAIN}tablePart"):
        table = package.part(targets[reference.get(RELATION_ID)])
        if _bounds(table)[1:3] == (header_row, first - 1) and table.get("tableType", "worksheet") == "worksheet":
            _widen_table(table, names, last)


def _numbered_rows(sheet: Any) -> dict[int, Any]:
    """Return the rows by number. A writer may leave out the addresses of rows and cells, so those are filled in."""
    rows, number = {}, 0
    for row in sheet.find(f"{MAIN}sheetData"):
        number, column = int(row.get("r", number + 1)), 0
        row.set("r", str(number))
        for cell in row.iterfind(f"{MAIN}c"):
            column = _column(cell) if cell.get("r") else column + 1
            cell.set("r", f"{get_column_letter(column)}{number}")
        rows[number] = row
    return rows


def _column(cell: Any) -> int:
    return int(coordinate_to_tuple(cell.get("r"))[1])


def _bounds(element: Any) -> tuple[int, int, int, int]:
    """Return the first column, the first row, the last column and the last row of an element's range."""
    return tuple(range_boundaries(element.get("ref")))


def _last_used_column(sheet: Any) -> int:
    """Return the last column that is filled, merged or hidden.

    A range that reaches the sheet's very end, as when all the empty columns are hidden, does not count.
    """
    filled = (_column(cell) for cell in sheet.iterfind(f"{MAIN}sheetData/{MAIN}row/{MAIN}c") if len(cell))
    merged = [_bounds(merge)[2] for merge in sheet.iterfind(f"{MAIN}mergeCells/{MAIN}mergeCell")]
    hidden = [int(column.get("max")) for column in sheet.iterfind(f"{MAIN}cols/{MAIN}col") if is_hidden(column)]
    return max(max(filled), *(end for end in (0, *merged, *hidden) if end < SHEET_COLUMNS))


def _put_cells(row: Any, first: int, values: Sequence[Any], style: str | None = None) -> None:
    """Put values into a row from column `first` on, where it has at most empty cells."""
    row.attrib.pop("spans", None)
    for cell in row.findall(f"{MAIN}c"):
        if first <= _column(cell) < first + len(values):
            row.remove(cell)
    place = sum(_column(cell) < first for cell in row.iterfind(f"{MAIN}c"))
    addressed = ((f"{get_column_letter(column)}{row.get('r')}", value) for column, value in enumerate(values, first))
    row[place:place] = [_cell(address, value, style) for address, value in addressed if value is not None]


def _cell(address: str, value: Any, style: str | None) -> Any:
    """Make a cell's element. Text is stored as text, even if it begins with =."""
    cell = etree.Element(f"{MAIN}c", {"r": address} | ({"s": style} if style else {}))
    if isinstance(value, bool):
        cell.set("t", "b")
        etree.SubElement(cell, f"{MAIN}v").text = str(int(value))
    elif isinstance(value, int | float):
        etree.SubElement(cell, f"{MAIN}v").text = repr(value)
    else:
        cell.set("t", "inlineStr")
        text = etree.SubElement(etree.SubElement(cell, f"{MAIN}is"), f"{MAIN}t")
        text.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
        text.text = NOT_XML.sub("\ufffd", str(value))
    return cell


def _show_columns(sheet: Any, first: int, widths: list[int]) -> None:
    """Give the new columns their widths, and take them out of any range of columns that has other settings."""
    if (columns := sheet.find(f"{MAIN}cols")) is None:
        sheet.find(f"{MAIN}sheetData").addprevious(columns := etree.Element(f"{MAIN}cols"))
    last, before, after = first + len(widths) - 1, [], []
    for column in columns:
        if int(column.get("min")) < first:
            before.append(part := deepcopy(column))
            part.set("max", str(min(int(column.get("max")), first - 1)))
        if int(column.get("max")) > last:
            after.append(part := deepcopy(column))
            part.set("min", str(max(int(column.get("min")), last + 1)))
    ours = [
        etree.Element(f"{MAIN}col", min=str(index), max=str(index), width=str(width), customWidth="1")
        for index, width in enumerate(widths, first)
    ]
    columns[:] = [*before, *ours, *after]


def _widen(element: Any, last: int) -> None:
    first_column, first_row, last_column, last_row = _bounds(element)
    end = get_column_letter(max(last, last_column))
    element.set("ref", f"{get_column_letter(first_column)}{first_row}:{end}{last_row}")


def _widen_filter_name(package: _Package, title: str, last: int) -> None:
    """Widen the copy of a filter's range that the workbook keeps under a hidden name."""
    index = str(list(sheet_parts(package.archive)).index(title))
    for name in package.part(workbook_part(package.archive)).iterfind(f"{MAIN}definedNames/{MAIN}definedName"):
        if name.get("name") == "_xlnm._FilterDatabase" and name.get("localSheetId") == index:
            name.text = re.sub(r":\$[A-Z]+(?=\$\d+$)", f":${get_column_letter(last)}", name.text or "")


def _widen_table(table: Any, names: Sequence[str], last: int) -> None:
    for element in (table, *table.findall(f"{MAIN}autoFilter")):
        _widen(element, last)
    columns = table.find(f"{MAIN}tableColumns")
    for id, name in enumerate(names, 1 + max(int(column.get("id")) for column in columns)):
        etree.SubElement(columns, f"{MAIN}tableColumn", id=str(id), name=name)
    columns.set("count", str(len(columns)))


def _add_sheet(package: _Package, rows: Sequence[Sequence[Any]]) -> None:
    sheet = etree.Element(f"{MAIN}worksheet", nsmap={None: MAIN[1:-1]})
    data = etree.SubElement(sheet, f"{MAIN}sheetData")
    for number, values in enumerate(rows, 1):
        _put_cells(etree.SubElement(data, f"{MAIN}row", r=str(number)), 1, values)

    workbook = workbook_part(package.archive)
    sheets = package.part(workbook).find(f"{MAIN}sheets")
    taken = {name.lower() for name in sheet_parts(package.archive)}
    titles = (f"{_NEW_SHEET} {number}".removesuffix(" 1") for number in count(1))
    title = next(title for title in titles if title not in taken)
    sheet_id = 1 + max(int(other.get("sheetId")) for other in sheets)
    name = f"memcap{sheet_id}"
    part = posixpath.join(posixpath.dirname(workbook), f"worksheets/{name}.xml")
    package.parts[part] = sheet
    etree.SubElement(sheets, f"{MAIN}sheet", {"name": title, "sheetId": str(sheet_id), RELATION_ID: name})
    relation = {"Id": name, "Type": _SHEET_RELATION, "Target": f"worksheets/{name}.xml"}
    _add_child(package.part(relations_part(workbook)), "Relationship", relation)
    _add_child(package.part("[Content_Types].xml"), "Override", {"PartName": f"/{part}", "ContentType": _SHEET_TYPE})


def _add_child(parent: Any, name: str, attributes: dict[str, str]) -> None:
    etree.SubElement(parent, etree.QName(etree.QName(parent).namespace, name), attributes)
