"""A table of images to caption, with what the user already knows of each."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from memcap_ray.bulk.folders import ImageFile, image_file
from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.data.listings import read_image_table
from memcap_ray.decoding.config import DecodeConfig


@dataclass(frozen=True)
class Table:
    path: str
    files: list[ImageFile]


def read_table(
    path: str,
    images: str | None,
    columns: Mapping[str, str],
    decode: Mapping[str, Any],
    image_column: str | None = None,
    encoding: str | None = None,
) -> Table:
    """`columns` names the column for each of prefix, require and ban. Every row is checked before any is captioned."""
    files: dict[str, tuple[ImageFile, str]] = {}
    for row, location, cells in read_image_table(path, images, columns, image_column, encoding):
        changes: dict[str, Any] = {"prefix": " ".join(cells["prefix"])} if "prefix" in cells else {}
        for key in cells.keys() - {"prefix"}:
            phrases = (phrase.strip() for cell in cells[key] for phrase in cell.replace(";", ",").split(","))
            changes[key] = [*decode.get(key, ()), *filter(None, phrases)]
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
    return Table(path, [file for file, _ in files.values()])
