"""The rows and columns of a bulk job's output: the user's own columns, if any, and then memcap's."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import IO, Any, NamedTuple

import pyarrow as pa

from memcap_ray.bulk.tables import Table, TableRow
from memcap_ray.data.own_tables import caption_checksum
from memcap_ray.data.readers.column_names import could_be_taken_for
from memcap_ray.data.readers.verbatim import Verbatim

Row = dict[str, Any]
"""What `caption --json` prints for an image, with `model`, `bank_version` and `image_checksum`."""

COLUMNS = pa.schema(
    dict.fromkeys(("image", "caption", "error", "pinned", "model"), pa.string())
    | {"bank_version": pa.int64(), "confidence": pa.float64(), "unfamiliar": pa.bool_(), "truncated": pa.bool_()}
    | dict.fromkeys(("unsure", "image_checksum", "checksum"), pa.string())
)
NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class ImageResult(NamedTuple):
    row: Row
    """Empty for a table's row that names no image."""
    location: str
    source: TableRow = TableRow("", {}, None)
    """Its row in the user's table, if there is one."""


Writer = Callable[[Iterable[ImageResult], IO[bytes]], None]


class Header:
    """The output's columns. memcap's get a prefix if one of the user's could be taken for them."""

    def __init__(self, images: Sequence[str] | Table, evidence: bool) -> None:
        table = images if isinstance(images, Table) else None
        self.verbatim = table.verbatim if table else Verbatim()
        self.theirs = list(dict.fromkeys(key for cells in self.verbatim.records.values() for key in cells))
        own_columns = [name for name in COLUMNS.names if name != "image" or not (table and table.names_images)]
        self.ours = [*own_columns, "evidence"] if evidence else own_columns
        self.prefix = next(filter(self._is_free, self._prefixes()))
        self.names = [*(name for name, _ in self.theirs), *(self.prefix + name for name in self.ours)]
        self.keys = {
            (name, nth): f"{name or 'column'}_{place}" if nth or not name else name
            for place, (name, nth) in enumerate(self.theirs, 1)
        }
        """A distinct name for each of the user's columns, which JSON and Parquet need."""

    def _prefixes(self) -> Iterator[str]:
        """Yield the prefixes to try. In a table that memcap has added to before, the columns always get one."""
        if not any(name.lower().startswith("memcap") for name, _ in self.theirs):
            yield ""
        yield "memcap_"
        yield from (f"memcap{number}_" for number in count(2))

    def _is_free(self, prefix: str) -> bool:
        taken = [prefix + name for name in self.ours]
        hidden = self.verbatim.workbook.hidden_names if self.verbatim.workbook else ()
        return not any(could_be_taken_for(name, taken) for name in (*hidden, *(name for name, _ in self.theirs)))

    def their_cells(self, result: ImageResult) -> list[Any]:
        return [result.source.cells.get(key) for key in self.theirs]

    def our_cells(self, result: ImageResult) -> list[Any]:
        return [our_cell(result.row, name) for name in self.ours]


def our_cell(row: Row, name: str) -> Any:
    if name == "checksum":
        return caption_checksum(row.get("caption") or "")
    if name == "unsure":
        return "; ".join(gap["text"] for gap in row.get(name) or ()) or None
    if name == "evidence":
        rest = {key: value for key, value in row.items() if key not in COLUMNS.names}
        return to_json(rest) if rest else None
    return row["pinned"]["id"] if name == "pinned" and name in row else row.get(name)


def group_rows(evidence: bool) -> int:
    """How many rows to hold at once. One image's evidence can take a megabyte."""
    return 128 if evidence else 32_768


def to_json(value: object, ascii: bool = False) -> str:
    """Return JSON in which a date, or another value that JSON has no form for, is text."""
    return json.dumps(value, ensure_ascii=ascii, default=str)
