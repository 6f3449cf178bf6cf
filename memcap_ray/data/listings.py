"""Files that are not datasets, read as datasets are: a table of images, and a list of captions."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.config import ImportOptions
from memcap_ray.data.image_paths import WEB, PathResolver, locate, root_key
from memcap_ray.data.importer import check_options
from memcap_ray.data.readers.annotations import AnnotationFile, Row
from memcap_ray.data.readers.formats import read_rows
from memcap_ray.data.readers.verbatim import Verbatim
from memcap_ray.text.words import plain_words

MAX_LINES = 100_000
"""Captions with no image are searched exactly, and their entries are made in one process."""


class _Uncaptioned(ImportOptions):
    NEEDS_CAPTIONS: ClassVar[bool] = False


class ListedImage(NamedTuple):
    row: Row
    location: Location | None
    """None for a URL, which is never fetched."""
    cells: dict[str, list[str]]
    """The texts under each asked-for key that has any, in the order of its columns."""


def _file(path: str, options: ImportOptions, images: Location | None = None) -> AnnotationFile:
    check_options(options, images)
    if not (location := Location(path)).exists() or location.is_folder():
        raise InputError(f"{location} does not exist, or is not a file")
    as_typed = options.model_copy(update={"join": False, "keep_html": True})
    return AnnotationFile(location, as_typed)


def uncaptioned_file(path: str) -> AnnotationFile:
    """Open a table that lists images, and need have no captions."""
    return _file(path, _Uncaptioned(split="train"))


def _rows(file: AnnotationFile) -> list[Row]:
    rows = list(read_rows(file))
    if file.columns:
        log.info("Columns: %s", file.columns)
    return rows


def read_image_table(
    path: str,
    images: str | None,
    columns: Mapping[str, Sequence[str]],
    image_column: str | None,
    encoding: str | None,
    sheet: str | None,
) -> tuple[list[ListedImage], Verbatim]:
    """Read a table's images, with the cells of `columns` under its keys, and all the table's records."""
    folder, verbatim = None if images is None else Location(images), Verbatim()

    def read(names: Sequence[str]) -> list[Row]:
        options = _Uncaptioned(
            split="train", encoding=encoding, sheet=sheet, image_column=image_column, caption_column=tuple(names)
        )
        file = _file(path, options, folder)
        file.verbatim = None if verbatim.records else verbatim
        return [row for row in _rows(file) if row.image]

    by_column = {key: read(names) for key, names in columns.items()}
    rows = next(iter(by_column.values()), None) or read(())
    if not rows:
        raise InputError(f"{path} lists no image")
    texts = {
        key: {row.place: list(filter(None, row.captions)) for row in key_rows} for key, key_rows in by_column.items()
    }
    locations = locate_images(rows, images)
    listed = [
        ListedImage(row, location, {key: cell for key in texts if (cell := texts[key].get(row.place))})
        for row, location in zip(rows, locations, strict=True)
    ]
    return listed, verbatim


def read_whole_table(
    path: str, images: str | None, options: ImportOptions, extra_columns: tuple[str, ...]
) -> tuple[list[Row], list[tuple[str, str]]]:
    """Read a table of images and captions to its end. Return the rows, and the place and problem of each bad one."""
    file = _file(path, options.model_copy(update={"split": "train"}), None if images is None else Location(images))
    bad_rows: list[tuple[str, str]] = []
    file.extra_columns, file.bad_rows, file.keeps_lines = extra_columns, bad_rows, True
    return _rows(file), bad_rows


def locate_images(rows: Sequence[Row], images: str | None) -> list[Location | None]:
    """Find each row's file, or None for a URL.

    A table that memcap wrote has the paths as they were typed: from the working folder, or with the images' folder.
    """
    if embedded := next((row for row in rows if row.pixels is not None), None):
        raise embedded.error("it holds the image itself, and --table needs the images' paths")
    if folder := None if images is None else Location(images):
        also = [folder.parent] if all(row.image.startswith(f"{folder.name}/") for row in rows) else []
    else:
        also = [Location(".")]
    resolver = PathResolver(folder, fuzzy=True, also=also)
    here = list(resolver.localise(rows))
    roots, locations = resolver.roots(here), []
    for row in here:
        root = roots[root_key(row)]
        location = None if row.image.startswith(WEB) else locate(root, row.image)
        if location and not location.exists():
            location = resolver.fuzzy_match(root, row.image) or location
        locations.append(location)
    if locations and not any(location and location.exists() for location in locations):
        first = f"{locations[0]} does not exist" if locations[0] else "memcap fetches no URL"
        raise InputError(f"none of the table's images was found ({first}): give their folder as --images")
    return locations


def read_lines(path: str, encoding: str | None) -> list[str]:
    """Read one caption from each line that has a word."""
    file, captions = _file(path, ImportOptions(encoding=encoding)), []
    for place, line in file.lines():
        if plain_words(caption := file.caption(place, line)):
            captions.append(caption)
        if len(captions) > MAX_LINES:
            raise file.error("", f"it has more than {MAX_LINES:,} captions: add it in parts")
    if not captions:
        raise file.error("", "it has no captions")
    return captions
