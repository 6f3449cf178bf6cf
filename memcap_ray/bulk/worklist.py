"""A bulk job's images and their outcomes, in a scratch SQLite file, which sorts millions of rows in a few megabytes."""

import errno
import json
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields
from typing import Any

from memcap_ray.bulk.folders import ImageFile, image_files
from memcap_ray.bulk.formats import Row
from memcap_ray.bulk.tables import Table
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.storage import Location
from memcap_ray.data.images import has_image_suffix

FILE_FIELDS = [field.name for field in fields(ImageFile)]
_FILE = ", ".join(FILE_FIELDS)
_TABLE = f"""
    CREATE TABLE images ({_FILE}, argument, result, failed DEFAULT 0, PRIMARY KEY (location));
    CREATE INDEX in_order ON images (argument, name);
"""


@contextmanager
def open_worklist(paths: Sequence[str] | Table) -> Iterator["Worklist"]:
    with _explain_full_disk(), closing(sqlite3.connect("")) as database:
        yield Worklist(database, paths)


@contextmanager
def _explain_full_disk() -> Iterator[None]:
    """Name the scratch folder in a disk-full error, since the image list and the output's draft have no file name."""
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:
        full = getattr(error, "errno", 0) == errno.ENOSPC or getattr(error, "sqlite_errorname", "") == "SQLITE_FULL"
        if not full or getattr(error, "filename", None):
            raise
        raise MemcapError(
            f"there is no room for scratch files in {tempfile.gettempdir()}: make some, or set TMPDIR, and run the "
            "command again. The captions made so far are kept"
        ) from None


class Worklist:
    """Each image once. It is pending until it has a result, which is a `Row` as JSON."""

    def __init__(self, database: sqlite3.Connection, paths: Sequence[str] | Table) -> None:
        self._database = database
        database.executescript(_TABLE)
        database.executemany(
            f"INSERT OR IGNORE INTO images ({_FILE}, argument) VALUES ({'?, ' * len(FILE_FIELDS)} ?)",
            ((*vars(file).values(), argument) for argument, file in _listed(paths)),
        )

    def count(self) -> tuple[int, int, int]:
        """Count all the images, those that have an outcome, and those whose outcome is an error."""
        return self._database.execute("SELECT count(*), count(result), sum(failed) FROM images").fetchone()

    def pending(self, most: int) -> Iterator[list[ImageFile]]:
        query = f"SELECT {_FILE} FROM images WHERE result IS NULL AND location > ? ORDER BY location LIMIT ?"
        last = ""
        while files := [ImageFile(*row) for row in self._database.execute(query, (last, most))]:
            last = files[-1].location
            yield files

    def record(self, outcomes: Iterable[tuple[ImageFile, Row]]) -> None:
        self._database.executemany(
            "UPDATE images SET result = ?, failed = ? WHERE location = ?",
            [(json.dumps(row, ensure_ascii=False), "error" in row, file.location) for file, row in outcomes],
        )

    def restore(self, results: Iterable[dict[str, str]]) -> None:
        """Take an earlier run's `result` for each `location` whose `stamp` is still the same."""
        update = "UPDATE images SET result = :result WHERE location = :location AND stamp = :stamp"
        self._database.executemany(update, results)

    def refuse_sharing(self, target: Callable[[str], str]) -> None:
        """Fail the pending images whose captions would go to the same `target` file as another image's."""
        self._database.create_function("target", 1, target)
        self._database.create_function("real", 1, lambda location: Location(location).real.uri)
        self._database.executescript(
            """
            CREATE TABLE targets AS SELECT location, real(location) AS image, target(location) AS file FROM images
            WHERE problem IS NULL ORDER BY location;
            CREATE INDEX by_location ON targets (location);
            UPDATE images SET problem = 'cannot caption ' || location || ': its sidecar is the same file as another '
            || 'image''s, '
            || (SELECT file FROM targets WHERE targets.location = images.location) || '; rename one'
            WHERE location IN (SELECT location FROM targets WHERE file IN
                (SELECT file FROM targets GROUP BY file HAVING count(DISTINCT image) > 1));
            """
        )

    def outcomes(self) -> Iterator[tuple[str, str, Row]]:
        """Yield each image's name, location and outcome, in the order of the arguments and then by name."""
        query = "SELECT name, location, result FROM images ORDER BY argument, name"
        return ((name, location, json.loads(result)) for name, location, result in self._database.execute(query))

    def outcome(self, location: str) -> Row:
        [result] = self._database.execute("SELECT result FROM images WHERE location = ?", (location,)).fetchone()
        return dict(json.loads(result))

    def successes(self) -> Iterator[Any]:
        """Yield the location, stamp and result of each image that did not fail."""
        return self._database.execute("SELECT location, stamp, result FROM images WHERE NOT failed")

    def flagged(self, flag: str) -> list[str]:
        """Return the names of the images whose outcome has this flag set.

        A caption cannot match the search by accident, since the quotes within a JSON string are escaped.
        """
        query = "SELECT name FROM images WHERE instr(result, ?) ORDER BY argument, name"
        return [name for (name,) in self._database.execute(query, (f'"{flag}": true',))]

    def with_unsure_words(self) -> Iterator[tuple[str, str]]:
        """Yield the name and the caption of each image that had unsure words."""
        query = """
            SELECT name, json_extract(result, '$.caption') FROM images
            WHERE json_extract(result, '$.unsure') IS NOT NULL ORDER BY argument, name
        """
        return self._database.execute(query)


def _listed(paths: Sequence[str] | Table) -> Iterator[tuple[int, ImageFile]]:
    """Yield each image with the place of its argument, or of its row, which orders the output."""
    if isinstance(paths, Table):
        yield from enumerate(paths.files)
        return
    for argument, path in enumerate(paths):
        if not has_image_suffix(path) and not Location(path).exists():
            raise InputError(f"{Location(path)} does not exist")
        yield from ((argument, file) for file in image_files(path))
