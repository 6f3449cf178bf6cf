"""A table of fixed captions, which may be a bulk job's own output after someone has edited it in a spreadsheet."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import counted
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.config import ImportOptions
from memcap_ray.data.images import read_image_file, verify_image
from memcap_ray.data.listings import locate_images, read_whole_table
from memcap_ray.data.own_tables import CHECKSUM, caption_checksum, image_checksum
from memcap_ray.data.pixels import PixelRule
from memcap_ray.data.readers.annotations import Row
from memcap_ray.data.readers.records import CANCELLED
from memcap_ray.memory.corrections import MAX_CORRECTIONS
from memcap_ray.memory.records import checked_caption

_OWN_COLUMNS = ("checksum", "imagechecksum", "error", "unfamiliar", "unsure", "annotationid")


@dataclass(frozen=True)
class FixTable:
    images: list[str]
    captions: list[str]
    facts: list[dict[str, str]]
    """Each row's other cells."""
    unedited: int
    """How many rows of a bulk output are as memcap wrote them, and so are left out."""


def read_fixes(path: str, images: str | None, options: ImportOptions) -> FixTable:
    """Read the table and check each row and its image. One error names all the bad rows."""
    rows, problems = read_whole_table(path, images, options, _OWN_COLUMNS)
    rows = [row._replace(captions=[text for text in row.captions if text]) for row in rows]
    edited = [row for row in rows if not _is_unedited(row)]
    if len(edited) > MAX_CORRECTIONS:
        raise InputError(f"{path} has {len(edited):,} corrections, and the limit is {MAX_CORRECTIONS:,}: split it")
    fixes: dict[str, tuple[Row, Location, str]] = {}
    for row, location, content_hash in _hashed(edited, images, options.pixel_rule):
        try:
            if isinstance(content_hash, InputError):
                raise content_hash
            assert location
            caption = _caption(row)
            earlier, _, text = fixes.setdefault(content_hash, (row, location, caption))
            if text != caption:
                raise InputError(f"{row.image} is the same file as on {earlier.place}, with another caption")
        except InputError as error:
            problems.append((row.place, str(error)))
    if problems:
        problems.sort(key=lambda problem: (len(problem[0]), problem[0]))  # line 9 comes before line 10
        listed = "".join(f"\n  {place}: {problem}" for place, problem in problems)
        count = counted(len(problems), "bad row")
        raise InputError(f"{path} has {count}, so nothing was corrected:{listed}")
    if not rows:
        raise InputError(f"{path} lists no image")
    return FixTable(
        images=[str(location) for _, location, _ in fixes.values()],
        captions=[caption for *_, caption in fixes.values()],
        facts=[row.facts or {} for row, *_ in fixes.values()],
        unedited=len(rows) - len(edited),
    )


def _is_unedited(row: Row) -> bool:
    extras = row.extras or {}
    is_task = "annotationid" in extras or row.file.format.startswith("Label Studio")
    is_unreviewed_task = is_task and row.lacking in ("", CANCELLED)
    had_no_caption = extras.get("error") or extras.get("unsure") or extras.get("unfamiliar", "").lower() == "true"
    if not row.captions and (had_no_caption or is_unreviewed_task):
        return True
    return extras.get("checksum") == caption_checksum(" ".join(row.captions))


def _check_same_image(row: Row, data: bytes) -> None:
    recorded = (row.extras or {}).get("imagechecksum", "")
    if CHECKSUM.fullmatch(recorded) and recorded != image_checksum(data):
        raise InputError(
            f"{row.image} is no longer the file that was captioned. If this text fits the photo as it is now, "
            "clear the row's image_checksum"
        )


def _caption(row: Row) -> str:
    if not row.captions:
        reason = f": {row.lacking}" if row.lacking else ""
        raise InputError(f"{row.image or row.id} has no caption{reason}")
    if len(row.captions) > 1:
        raise InputError(f"{row.image} has {len(row.captions)} captions, and a correction is one")
    return checked_caption(row.captions[0])


def _hashed(
    rows: list[Row], images: str | None, rule: PixelRule
) -> Iterator[tuple[Row, Location | None, str | InputError]]:
    """Yield each row with its file, and that file's content hash or why it cannot be used."""

    def content(row: Row, location: Location | None) -> str | InputError:
        try:
            if location is None:
                raise InputError(f"cannot read {row.image}: memcap fetches no URL")
            verify_image(data := read_image_file(location), str(location), rule)
            _check_same_image(row, data)
        except InputError as error:
            return InputError(str(error))  # a new error, since the old one's traceback keeps the file's bytes alive
        return digest(data)

    locations = locate_images(rows, images)
    with ThreadPoolExecutor(4) as pool:
        yield from zip(rows, locations, pool.map(content, rows, locations), strict=True)
