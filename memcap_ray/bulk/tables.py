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
from memcap_ray.data.readers.column_names import listed
from memcap_ray.data.readers.facts import in_agreement
from memcap_ray.data.readers.verbatim import Cells, Verbatim
from memcap_ray.decoding.config import DecodeConfig, phrases_in
from memcap_ray.memory.facts import known_facts
from memcap_ray.memory.settings import Fact


class TableRow(NamedTuple):
    place: str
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

    def report_what_stays_behind(self) -> None:
        """Say what an output that is not the workbook itself lacks."""
        if (workbook := self.verbatim.workbook) is None:
            return
        if workbook.hidden_names:
            log.info("The workbook's hidden columns are left out: %s", listed(sorted(workbook.hidden_names)))
        if workbook.linked_names:
            names = listed(sorted(workbook.linked_names))
            log.warning("Warning: the links in %s are dropped, as only an .xlsx output can keep them", names)


def read_table(
    path: str,
    images: str | None,
    columns: Mapping[str, Sequence[str]],
    decode: Mapping[str, Any],
    image_column: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    known: Sequence[Fact] = (),
) -> Table:
    """Read a table of images, and check every row before any is captioned.

    `columns` names the columns for each of prefix, require and ban. The columns of `known` facts are found by name.
    """
    files: dict[str, tuple[ImageFile, str]] = {}
    entries, verbatim = read_image_table(path, images, columns, image_column, encoding, sheet)
    by_place: dict[str, list[TableRow]] = {place: [] for place in verbatim.records}
    facts: dict[str, dict[str, str]] = {}
    for row, location, _ in entries:
        facts[str(location)] = in_agreement(facts.get(str(location), {}), row.facts or {})
    for row, location, cells in entries:
        changes: dict[str, Any] = {"prefix": " ".join(cells["prefix"])} if "prefix" in cells else {}
        for key in cells.keys() - {"prefix"}:
            changes[key] = [*decode.get(key, ()), *phrases_in(",".join(cells[key]))]
        try:
            validate(DecodeConfig, {**decode, **changes})
        except InputError as error:
            raise row.error(str(error)) from None
        url = ImageFile(row.image, row.image, problem=f"cannot read {row.image}: memcap fetches no URL")
        file = image_file(row.image, location) if location else url
        if location and (values := known_facts(facts[str(location)], known)):
            file = replace(file, facts_json=json.dumps(values), stamp=f"{file.stamp} {json.dumps(values)}")
        if changes:
            constraints = json.dumps(changes, sort_keys=True)
            file = replace(file, constraints=constraints, stamp=f"{file.stamp} {constraints}")
        earlier, place = files.setdefault(file.location, (file, row.place))
        if earlier.constraints != file.constraints:
            raise row.error(f"{row.image} is on {place} too, with other words; an image gets one caption")
        if row.place in verbatim.records or earlier is file:  # a research set's file has a line for each caption
            by_place.setdefault(row.place, []).append(
                TableRow(row.place, verbatim.records.get(row.place, {}), file, row.id)
            )
    _say_which_facts([file for file, _ in files.values()], known)
    if without_image := sum(not place_rows for place_rows in by_place.values()):
        log.info("Rows that name no image, and get no caption: %d", without_image)
    rows = [
        row
        for place, place_rows in by_place.items()
        for row in place_rows or [TableRow(place, verbatim.records[place], None)]
    ]
    return Table(path, [file for file, _ in files.values()], rows, verbatim)


def _say_which_facts(files: Sequence[ImageFile], known: Sequence[Fact]) -> None:
    given = {name for file in files for name in file.facts}
    if given:
        log.info("Facts from the table: %s", listed([fact.name for fact in known if fact.name in given]))
    if lacking := [fact.name for fact in known if fact.name not in given]:
        log.info("The table does not give %s, so that is seen in the photo or left out", listed(lacking))
