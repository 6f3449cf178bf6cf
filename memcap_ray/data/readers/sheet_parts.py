"""What a workbook's XML says that openpyxl does not report while it streams the cells."""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Any
from zipfile import ZipFile

from lxml import etree
from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

MAIN = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
RELATION_ID = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"
_LINK_FORMULA = re.compile(r'HYPERLINK\("([^"]+)"\s*[,)]', re.IGNORECASE)

Cell = tuple[int, int]
"""A row and a column, both counted from 1."""


def parse_part(archive: ZipFile, part: str) -> Any:
    return etree.fromstring(archive.read(part), etree.XMLParser(resolve_entities=False, huge_tree=True))


def relations_part(part: str) -> str:
    folder, name = posixpath.split(part)
    return posixpath.join(folder, "_rels", f"{name}.rels")


def relations(archive: ZipFile, part: str) -> dict[str, str]:
    """Return what a part refers to, by id: another part's path in the archive, or a link's address."""
    if relations_part(part) not in archive.namelist():
        return {}
    targets = {}
    for relation in parse_part(archive, relations_part(part)):
        target = relation.get("Target", "")
        if relation.get("TargetMode") != "External":
            target = posixpath.normpath(posixpath.join("/", posixpath.dirname(part), target)).lstrip("/")
        targets[relation.get("Id")] = target
    return targets


def workbook_part(archive: ZipFile) -> str:
    roots = parse_part(archive, relations_part(""))
    [id] = [relation.get("Id") for relation in roots if relation.get("Type", "").endswith("/officeDocument")]
    return relations(archive, "")[id]


def sheet_parts(archive: ZipFile) -> dict[str, str]:
    """Return each sheet's path in the archive by its title, in the workbook's order."""
    targets = relations(archive, workbook := workbook_part(archive))
    sheets = parse_part(archive, workbook).iterfind(f"{MAIN}sheets/{MAIN}sheet")
    return {sheet.get("name"): targets.get(sheet.get(RELATION_ID), "") for sheet in sheets}


def is_hidden(column: Any) -> bool:
    return column.get("hidden") in ("1", "true") or float(column.get("width", 1)) == 0


@dataclass
class SheetLayout:
    hidden_columns: set[int] = field(default_factory=set)
    merged_down: dict[Cell, int] = field(default_factory=dict)
    """The last row of each range that is merged over several rows, by its first cell."""
    links: dict[Cell, str] = field(default_factory=dict)
    uncalculated: set[Cell] = field(default_factory=set)
    """The formulas that have no stored value, as when a script wrote them."""


def read_layout(archive: ZipFile, part: str) -> SheetLayout:
    layout, targets = SheetLayout(), relations(archive, part)
    tags = [MAIN + name for name in ("col", "row", "mergeCell", "hyperlink")]
    with archive.open(part) as xml:
        for _, element in etree.iterparse(xml, tag=tags, resolve_entities=False):
            name = etree.QName(element).localname
            if name == "col" and is_hidden(element):
                layout.hidden_columns.update(range(int(element.get("min")), int(element.get("max")) + 1))
            elif name == "row":
                _note_formulas(layout, element)
                element.clear()
            elif name == "mergeCell":
                column, first_row, _, last_row = range_boundaries(element.get("ref"))
                if first_row and last_row > first_row:
                    layout.merged_down[first_row, column] = last_row
            elif name == "hyperlink" and (address := targets.get(element.get(RELATION_ID))):
                layout.links[coordinate_to_tuple(element.get("ref").partition(":")[0])] = address
    return layout


def _note_formulas(layout: SheetLayout, row: Any) -> None:
    for formula in row.iterfind(f"{MAIN}c[@r]/{MAIN}f"):
        cell = formula.getparent()
        if link := _LINK_FORMULA.match(formula.text or ""):
            layout.links[coordinate_to_tuple(cell.get("r"))] = link[1]
        elif not cell.findtext(f"{MAIN}v") and cell.get("t") != "str":
            layout.uncalculated.add(coordinate_to_tuple(cell.get("r")))
