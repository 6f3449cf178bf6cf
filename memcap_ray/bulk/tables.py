"""A table of images to caption, with what the user already knows of each."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from memcap_ray.bulk.folders import ImageFile, image_file
from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.data.listings import read_image_table
from memcap_ray.data.readers.annotations import Cells, Verbatim
from memcap_ray.decoding.config import DecodeConfig, phrases_in


class TableRow(NamedTuple):
    cells: Cells
    file: ImageFile | None
    """None if the row names no image."""
    id: str = ""


@dataclass(frozen=True)
class Table:
    path: str
    files: list[ImageFile]
    """Each image once."""
    rows: list[TableRow]
    """In the table's order. A record that lists several images has a row for each."""
    verbatim: Verbatim

    @property
    def names_images(self) -> bool:
        """Whether its own cells say which image each row is about."""
        return len(self.rows) == len(self.verbatim.records)


def read_table(
    path: str,
    images: str | None,
    columns: Mapping[str, Sequence[str]],
    decode: Mapping[str, Any],
    image_column: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """`columns` names the columns for each of prefix, require and ban. Every row is checked before any is captioned."""
    files: dict[str, tuple[ImageFile, str]] = {}
    listed, verbatim = read_image_table(path, images, columns, image_column, encoding, sheet)
    by_place: dict[str, list[TableRow]] = {place: [] for place in verbatim.records}
    for row, location, cells in listed:
        changes: dict[str, Any] = {"prefix": " ".join(cells["prefix"])} if "prefix" in cells else {}
        for key in cells.keys() - {"prefix"}:
            changes[key] = [*decode.get(key, ()), *phrases_in(",".join(cells[key]))]
        try:
            validate(DecodeConfig, {**decode, **changes})
        except InputError as error:
            raise row.error(str(error)) from None
        url = ImageFile(row.image, row.image, problem=f"cannot read {row.image}: memcap fetches no URL")
        file = image_file(row.image, location) if location else url
        if changes:
            constraints = json.dumps(changes, sort_keys=True)
            file = replace(file, constraints=constraints, stamp=f"{file.stamp} {constraints}")
        earlier, place = files.setdefault(file.location, (file, row.place))
        if earlier.constraints != file.constraints:
            raise row.error(f"{row.image} is on {place} too, with other words; an image gets one caption")
        if row.place in verbatim.records or earlier is file:  # a research set's file has a line for each caption
            by_place.setdefault(row.place, []).append(TableRow(verbatim.records.get(row.place, {}), file, row.id))
    if bare := sum(not found for found in by_place.values()):
        log.info("Rows that name no image, and get no caption: %d", bare)
    rows = [row for place, found in by_place.items() for row in found or [TableRow(verbatim.records[place], None)]]
    return Table(path, [file for file, _ in files.values()], rows, verbatim)
