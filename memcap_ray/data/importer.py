"""From annotation files and images to a dataset, with an account of everything left out."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.data.annotations import AnnotationFile, Row
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.data.formats import annotation_files, read_rows
from memcap_ray.data.image_files import hash_images
from memcap_ray.data.readers import UNLISTED
from memcap_ray.data.splits import SPLITS, hashed_split, split_in_name

SKIPPED = "skipped.jsonl"
_GENERIC = re.compile(r"\b(annotations?|captions?|data|datasets?|labels|metadata|paragraphs|text|token|v1)\b")


class Skip(NamedTuple):
    id: str
    image: str
    reason: str


def import_dataset(
    source: Where | Sequence[Where],
    out: Where,
    images: Where | None = None,
    format: str | None = None,
    name: str | None = None,
    *,
    split: str | None = None,
    no_images: bool = False,
    max_bad_images: int | None = None,
) -> Dataset:
    """Read one or more annotation files, or folders of them. A refused import leaves `out` as it was.

    `split` overrides the source's splits, with one for every image or with "hash". `no_images` reads no image file.
    """
    if split not in (None, "hash", *SPLITS):
        raise InputError(f"--split must be train, val, test or hash, not {split!r}")
    if images is not None and no_images:
        raise InputError("--images and --no-images contradict each other; give one")
    if images is not None and not Location(images).is_folder():
        raise InputError(f"the images' folder {Location(images)} does not exist, or is not a folder")
    target = Location(out)
    if target.exists() and not target.is_folder():
        raise InputError(f"{target} is a file, but a dataset is a folder")
    sources = [source] if isinstance(source, str) or not isinstance(source, Sequence) else source
    files = list({str(file): file for each in sources for file in annotation_files(Location(each), format)}.values())
    name = name or _default_name(files)

    skipped: list[Skip] = []
    rows = _usable(_merge(_read(files, format, split)), skipped, by_hash=split == "hash")
    if not rows:
        example = f" ({skipped[0].id}: {skipped[0].reason})" if skipped else ""
        raise InputError(f"{', '.join(map(str, files))}: found no image with a caption{example}")
    if no_images:
        examples = (_example(row, "", digest(name, "\0", row.id)) for row in rows)
        dataset = Dataset.write(target, name, examples)
    else:
        budget = min(max(10, len(rows) // 50), len(rows) // 2) if max_bad_images is None else max_bad_images
        folder = None if images is None else Location(images)
        dataset = Dataset.write(target, name, _with_images(rows, folder, budget, skipped))
    _report(skipped, target / SKIPPED)
    return dataset


def _read(files: list[AnnotationFile], format: str | None, split: str | None) -> Iterator[Row]:
    for file in files:
        # train.jsonl beside val.jsonl names a split; a lone test.jsonl is more likely somebody's first try.
        named = split_in_name(file.location.name) if len(files) > 1 else None
        log.info("Reading %s", file)
        for row in read_rows(file, format):
            if split:
                yield row._replace(split=None if split == "hash" else split)
            else:
                yield row._replace(split=named) if named and not row.split else row


def _merge(rows: Iterable[Row]) -> list[Row]:
    merged: dict[str, Row] = {}
    for row in rows:
        first = merged.setdefault(row.id, row)
        if first is row:
            continue
        for what, earlier, now in (("file", first.image, row.image), ("split", first.split, row.split)):
            if earlier and now and earlier != now:
                there = first.place if first.file is row.file else f"{first.file}, {first.place}"
                raise row.error(f"image {row.id!r} has the {what} {now!r} here, but {earlier!r} at {there}")
        first.captions.extend(row.captions)
        merged[row.id] = first._replace(image=first.image or row.image, split=first.split or row.split)
    return list(merged.values())


def _usable(rows: list[Row], skipped: list[Skip], by_hash: bool) -> list[Row]:
    """The rows that have a caption and a place in a split."""
    kept, blanks = [], 0
    for row in rows:
        blanks += row.captions.count("")
        row.captions[:] = filter(None, row.captions)
        if not row.captions:
            skipped.append(Skip(row.id, row.image, f"it has no caption ({row.file}, {row.place})"))
        elif row.split == UNLISTED:
            skipped.append(Skip(row.id, row.image, "it is on no split list"))
        else:
            kept.append(row)
    if blanks:
        log.warning("Blank captions left out: %d", blanks)
    if unsplit := next((row for row in kept if not row.split), None):
        if any(row.split for row in kept):
            raise unsplit.error("this image has no split, but others have; give it one, or use --split for them all")
        if not by_hash:
            log.info("The source gives no splits, so a hash of each id chooses: about 80% train, 10% val, 10% test")
    return kept


def _with_images(rows: list[Row], images: Location | None, budget: int, skipped: list[Skip]) -> Iterator[Example]:
    if pathless := next((row for row in rows if not row.image), None):
        raise pathless.error("it names no image file: add the key 'image', or use --no-images")
    bad: list[Skip] = []
    for row, path, result in hash_images(rows, images):
        if isinstance(result, str):
            yield _example(row, path, result)
            continue
        bad.append(Skip(row.id, path, str(result)))
        if len(bad) > budget:
            raise InputError(
                f"too many bad images ({budget:,} allowed, of {len(rows):,}): "
                f"{'; '.join(skip.reason for skip in bad[:3])}{'; and more' * (len(bad) > 3)}. "
                "Give the images' folder with --images (in a run, data.images), or skip more with --max-bad-images "
                "(data.max_bad_images)"
            )
    skipped[:0] = bad


def _example(row: Row, path: str, hash: str) -> Example:
    return Example(row.id, path, hash, row.captions, row.split or hashed_split(row.id), row.truth)


def _report(skipped: list[Skip], file: Location) -> None:
    if not skipped:
        file.delete()
        return
    file.write_text("".join(json.dumps(skip._asdict(), ensure_ascii=False) + "\n" for skip in skipped))
    for skip in skipped[:10]:
        log.warning("Skipped %s: %s", skip.id, skip.reason)
    log.warning("Images skipped: %d, all listed in %s", len(skipped), file)


def _default_name(files: list[AnnotationFile]) -> str:
    """The telling words of the folder's and the file's names. Not the contents: editing a caption keeps the name."""

    def telling(text: str) -> list[str]:
        return _GENERIC.sub("", re.sub(r"[\W_]", " ", text.lower())).split()

    *folders, file = str(files[0]).split("/")
    folder = next((name for name in reversed(folders) if telling(name)), "")
    stem = telling(file.rpartition(".")[0] or file) if len(files) == 1 else []
    extra = [word for word in stem if word not in telling(folder)]
    return "-".join(filter(None, [folder, *extra])) or "dataset"
