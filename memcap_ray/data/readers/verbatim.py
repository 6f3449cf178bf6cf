"""A table's records as it has them, for writing them back with the captions beside them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

Cells = dict[tuple[str, int], Any]
"""A record's values, by their column's name and how many earlier columns have that name."""


@dataclass(frozen=True)
class Formatted:
    """A workbook's number or date that its format shows otherwise, such as 9.5 as $9.50."""

    text: str
    value: Any

    def __str__(self) -> str:
        return self.text


def plain_value(cell: Any) -> Any:
    return cell.value if isinstance(cell, Formatted) else cell


@dataclass
class SourceWorkbook:
    data: bytes
    header_rows: dict[str, int] = field(default_factory=dict)
    """By the title of each sheet that lists images. Rows count from 1."""
    rows: dict[str, tuple[str, int]] = field(default_factory=dict)
    """Each record's sheet and row, by its place."""
    hidden_names: set[str] = field(default_factory=set)
    """The hidden columns, which the records leave out."""
    linked_names: set[str] = field(default_factory=set)
    """The columns that have links."""


@dataclass
class Verbatim:
    records: dict[str, Cells] = field(default_factory=dict)
    """By their place in the file."""
    separator: str | None = None
    """Set if the table is separated text."""
    schema: pa.Schema | None = None
    """Set if it is Parquet."""
    workbook: SourceWorkbook | None = None
    ids: dict[str, int | str] = field(default_factory=dict)
    """Each id as a number or as text, where the format tells the two apart."""

    def add(self, place: str, names: Sequence[str], values: Sequence[Any], missing: Any = None) -> None:
        cells: Cells = {}
        seen: Counter[str] = Counter()
        for index, name in enumerate([*names, *[""] * (len(values) - len(names))]):
            cells[name, seen[name]] = values[index] if index < len(values) else missing
            seen[name] += 1
        self.records[place] = cells

    def add_id(self, id: str, value: object) -> None:
        if isinstance(value, int | str):
            self.ids[id] = value
