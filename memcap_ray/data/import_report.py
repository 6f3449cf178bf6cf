"""What an import tells the user: what it left out or changed, and how it read the source."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.images import Verified
from memcap_ray.data.readers.annotations import AnnotationFile, Row
from memcap_ray.data.readers.column_names import listed
from memcap_ray.data.summary import crosses_splits, group_text, identical_images


class Skip(NamedTuple):
    id: str
    image: str
    reason: str


def check_skipped_list(file: Location) -> None:
    """Refuse to go on if someone else's file has the name of the list that an import replaces."""
    if not file.exists():
        return
    try:
        lines = [json.loads(line) for line in file.read_bytes().splitlines()]
    except (ValueError, InputError):
        lines = []
    if not lines or not all(isinstance(line, dict) and tuple(line) == Skip._fields for line in lines):
        raise InputError(f"{file} was not written by memcap, and the import would replace it: choose another --out")


def report_skipped(skipped: list[Skip], file: Location) -> None:
    if not skipped:
        file.delete()
        return
    file.write_text("".join(json.dumps(skip._asdict(), ensure_ascii=False) + "\n" for skip in skipped))
    for skip in skipped[:10]:
        log.warning("Skipped %s: %s", skip.id, skip.reason)
    log.warning("Images skipped: %d, all listed in %s", len(skipped), file)


def report_groups(rows: list[Row], column: str) -> None:
    if alone := sum(not row.group for row in rows):
        log.warning("Images with no %s, each taken as a group of its own: %d", column, alone)
    first_splits: dict[str, str | None] = {}
    divided = {row.group for row in rows if row.group and first_splits.setdefault(row.group, row.split) != row.split}
    if divided:
        log.warning(
            "Warning: the source's splits part %d values of %s, such as %r; --split hash keeps each together",
            len(divided),
            column,
            min(divided),
        )


def report_identical(dataset: Dataset) -> None:
    groups = identical_images(dataset)
    if leaks := list(filter(crosses_splits, groups)):
        log.warning(
            "Warning: identical images lie in different splits, which flatters scores. Sets: %d, such as %s. "
            "`memcap data show` lists them",
            len(leaks),
            "; ".join(map(group_text, leaks[:3])),
        )
    if shared := sum(len({member["image"] for member in group}) < len(group) for group in groups):
        log.warning(
            "Files with more than one id: %d. If the ids number captions, give the images' column as --id-column",
            shared,
        )


def split_origin(rows: Sequence[Row], option: str | None) -> str:
    if option not in (None, "hash"):
        return f"all {option}, as asked"
    if any(row.split for row in rows):
        return "the source's own"
    return f"by a hash of each {'group' if any(row.group for row in rows) else 'id'}, about 80/10/10%"


def report_reading(
    dataset: Dataset, files: Sequence[AnnotationFile], roots: Iterable[Location], splits: str, kinds: Counter[Verified]
) -> None:
    """End with what was changed and how the source was read, so that a misreading is seen at once."""
    for note, count in sum((file.notes for file in files), Counter[str]()).items():
        log.warning("%s: %d", note, count)
    scalings: Counter[str] = Counter()
    for kind, count in kinds.items():
        scalings[kind.scaling or "as they are"] += count
    first = next(dataset.examples())
    lines = {
        "Format": _first_few(file.format for file in files),
        "Columns": _first_few(file.columns for file in files),
        "Facts": listed(dataset.manifest.facts) if dataset.manifest.facts else "",
        "Image root": _first_few(map(str, roots)) or ("inside the source" if kinds else "no image was read"),
        "Splits": splits,
        "Pixel rule": dataset.manifest.pixels.describe(),
        "Images": ", ".join(f"{count:,} {scaling}" for scaling, count in scalings.most_common()),
        "First row": f"{first.id}: {first.image or 'no file'}, {first.captions[0]!r:.100}",
    }
    log.info("How the source was read:%s", "".join(f"\n  {name:12}{text}" for name, text in lines.items() if text))


def _first_few(texts: Iterable[str]) -> str:
    distinct = list(filter(None, dict.fromkeys(texts)))
    return "; ".join(distinct[:3]) + ("; ..." if len(distinct) > 3 else "")
