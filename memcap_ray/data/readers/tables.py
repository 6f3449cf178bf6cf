"""The reader of CSV and TSV, and the rows of any table whose cells are all text."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from memcap_ray.core.errors import InputError
from memcap_ray.data.images import has_image_suffix
from memcap_ray.data.own_tables import without_guard
from memcap_ray.data.readers.annotations import MAX_CAPTION, AnnotationFile, Row
from memcap_ray.data.readers.column_names import is_header, no_header_message
from memcap_ray.data.readers.columns import Columns
from memcap_ray.data.readers.shops import is_woocommerce, photos_of_products, with_line_breaks
from memcap_ray.data.readers.texts import cell_value, is_no_value, own_cell_value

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
    columns = Columns(file, f"line {header.line or 1}", header.names, sample_of(header.below))
    return table_rows(columns, _records(columns, header, chain(head[header.line :], lines)))


def _find_header(file: AnnotationFile, lines: Sequence[str]) -> _Header | None:
    """Find the earliest header line under any separator, so that punctuation in captions has no say in it."""
    headers, headless = [], []
    for separator in SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            records = [(cells, reader.line_num) for cells in reader if any(map(str.strip, cells))]
        except csv.Error:  # a quote that never ends, which reading the rows will report
            records = [(line.split(separator), number) for number, line in enumerate(lines, 1)]
        for index, (names, line) in enumerate(records):
            below = [cells for cells, _ in records[index + 1 :]]
            if is_header(names, file.options, below[0] if below else ()):
                headers.append(_Header(separator, names, line, below))
                break
        are_images = [has_image_suffix(cell.strip()) for cell in records[0][0]] if records else []
        starts_with_image_and_caption = sorted(are_images) == [False, True]
        if starts_with_image_and_caption and not file.options.named_columns:
            names = ["image" if is_image else "caption" for is_image in are_images]
            headless.append(_Header(separator, names, 0, [cells for cells, _ in records]))
    return min(headers or headless, key=lambda header: header.line, default=None)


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
    """Return a record's cells with the spaces around them, unless keeping those would split the record differently."""
    exact = next(csv.reader(lines, delimiter=separator))
    return exact if [cell.split() for cell in exact] == [cell.split() for cell in cells] else cells


def _contains_row(lines: Sequence[str], header: _Header, columns: Columns) -> bool:
    """Return whether a quoted cell's later lines look like a row of the table, as after an unclosed quote."""
    if columns.image is None or columns.image > min(columns.captions, default=0):
        lines = lines[:-1]  # the record's own image stands on its last line
    rows = (line.split(header.separator) for line in lines)
    return any(len(row) >= len(header.names) and has_image_suffix(row[columns.image or 0].strip()) for row in rows)


def table_rows(columns: Columns, records: Iterable[tuple[str, list[str]]]) -> Iterator[Row]:
    """Make rows from the (place, cells) records under the header, in which every cell is text."""
    if columns.product is not None:
        records = photos_of_products(columns, records)
    used, names = columns.used, [name.strip() for name in columns.names]
    keys = [index for index in (columns.id, columns.group) if index is not None]
    captions = [] if columns.has_own_captions else columns.captions
    facts = [index for index in columns.facts.names if index not in captions]
    escaped = [*captions, *facts] if is_woocommerce(columns) else []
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
        for index in escaped:
            cells[index] = with_line_breaks(cells[index])
        for index in captions:
            cells[index] = cell_value(without_guard(cells[index], columns.is_own))
        for index in facts:
            if is_no_value(cell := cells[index]) and index != columns.group:
                cells[index] = ""
            elif cell.startswith("'"):
                cells[index] = without_guard(cell, columns.is_own)
        if columns.has_own_captions:
            [index] = columns.captions
            cells[index] = own_cell_value(cells[index], "" if columns.checksum is None else cells[columns.checksum])
        try:
            yield from columns.rows(place, cells)
        except InputError as error:
            columns.file.refuse_row(place, error)


def sample_of(rows: Iterable[Sequence[str]]) -> list[list[Any]]:
    return [[cell_value(cell.strip()) for cell in row] for row in rows]
