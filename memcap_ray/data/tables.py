"""Tables as people type them and spreadsheets save them, as separated text."""

import ast
import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from memcap_ray.core.progress import log
from memcap_ray.data.annotations import MAX_CAPTION, AnnotationFile, Row
from memcap_ray.data.columns import Columns, is_header, no_header
from memcap_ray.data.images import has_image_suffix

SEPARATORS = ",\t;|"
HEADER_ROWS = 50
"""The header is looked for in this many rows, since titles and export details may stand above it."""

# What spreadsheets, databases, pandas and R write where there is no value.
_NO_VALUE = {"nan", "na", "n/a", "<na>", "null", "none", "\\n", "#n/a", "#name?", "#ref!", "#value!", "#error!"}
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_LIST = re.compile(rf"\[(?:\s*+(?:{_STRING})\s*+,?)*+\s*\]")
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?E\+\d\d")
_QUOTED = re.compile(r'\s*".*"\s*')


class _Header(NamedTuple):
    separator: str
    names: list[str]
    line: int
    """Its last line. 0 for a table that has none, and whose two columns are told apart by their contents."""


def is_table(file: AnnotationFile) -> bool:
    return _find_header(file, file.start.splitlines()[:HEADER_ROWS]) is not None


def read_separated(file: AnnotationFile) -> Iterator[Row]:
    lines = file.all_lines()
    head = list(islice(lines, HEADER_ROWS))
    header = _find_header(file, head)
    if header is None:
        first = (line.strip() for line in head if any(separator in line for separator in SEPARATORS))
        raise file.error("", no_header(re.split(f"[{SEPARATORS}]", next(first, file.start[:40]))))
    columns = Columns(file, f"line {header.line or 1}", header.names)
    return table_rows(columns, _records(columns, header, chain(head[header.line :], lines)))


def _find_header(file: AnnotationFile, lines: Sequence[str]) -> _Header | None:
    """The separator is the one that makes a header of the earliest line, so no punctuation in captions can sway it."""
    found, headless = [], []
    for separator in SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            records = [(cells, reader.line_num) for cells in reader if any(map(str.strip, cells))]
        except csv.Error:  # a quote that never ends, which reading the rows will report
            records = [(line.split(separator), number) for number, line in enumerate(lines, 1)]
        found += [_Header(separator, cells, line) for cells, line in records if is_header(cells, file.options)][:1]
        images = [has_image_suffix(cell.strip()) for cell in records[0][0]] if records else []
        if sorted(images) == [False, True] and not file.options.named_columns:
            headless.append(_Header(separator, ["image" if image else "caption" for image in images], 0))
    return min(found or headless, key=lambda header: header.line, default=None)


def _records(columns: Columns, header: _Header, lines: Iterator[str]) -> Iterator[tuple[str, list[str]]]:
    """Split lines into cells, refusing what would put text in the wrong column or swallow rows."""
    file, separator, taken = columns.file, header.separator, []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.rstrip(" \n") + "\n"

    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=True, strict=True)
    named = 1 + max(index for index, name in enumerate(header.names) if name.strip())
    width = 0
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
        if len(taken) > 1 and _holds_a_row(taken[1:], header, columns):
            raise file.error(place, "a quote opens here and takes in the rows below; close it, or remove it")
        if not "".join(cells).strip():
            continue
        width = width or max(len(header.names), len(cells))
        # Empty cells at the end are harmless, unless a cut caption has pushed them there.
        if "".join(cells[named:]).strip() or (len(cells) > width and columns.captions != [named - 1]):
            raise file.error(
                place,
                f"it has {len(cells)} cells, but the table has {named} columns; put quotes around a caption that "
                f"holds {separator!r}",
            )
        yield place, cells


def _holds_a_row(lines: Sequence[str], header: _Header, columns: Columns) -> bool:
    if columns.image is None or columns.image > columns.captions[0]:
        lines = lines[:-1]  # the record's own image stands on its last line
    rows = (line.split(header.separator) for line in lines)
    return any(len(row) >= len(header.names) and has_image_suffix(row[columns.image or 0].strip()) for row in rows)


def table_rows(columns: Columns, records: Iterable[tuple[str, list[str]]]) -> Iterator[Row]:
    """From the places and cells under the header, in a table that holds nothing but text."""
    log.info("Columns, from %s: %s", columns.place, columns)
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
            cells[columns.image] = cells[columns.image].strip('"')  # as Windows' "Copy as path" gives it
        for index in columns.captions:
            cells[index] = _captions(cells[index])
        yield columns.row(place, cells)


def _captions(cell: str) -> list[str]:
    """pandas and numpy write a list of captions into one cell, as Python would print it."""
    if len(cell) < 8 and cell.lower() in _NO_VALUE:
        return [""]
    if cell.startswith("[") and _LIST.fullmatch(cell):
        try:
            strings = re.findall(_STRING, cell)
            return [json.loads(one, strict=False) if one[0] == '"' else ast.literal_eval(one) for one in strings]
        except (ValueError, SyntaxError):
            pass
    return [cell]
