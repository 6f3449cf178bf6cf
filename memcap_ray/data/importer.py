"""Importing annotation files and images as a dataset, and reporting everything that is left out."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.data.config import ImportOptions
from memcap_ray.data.dataset import SKIPPED, SPELLINGS, SPLITS, Dataset, Example, hashed_split, split_in_name
from memcap_ray.data.image_files import PathResolver, Unpacker, hash_images
from memcap_ray.data.readers.annotations import AnnotationFile, Row
from memcap_ray.data.readers.formats import annotation_files, read_rows
from memcap_ray.data.readers.research import UNLISTED
from memcap_ray.data.summary import crosses_splits, group_text, identical_images

_GENERIC = re.compile(r"\b(annotations?|captions?|data|datasets?|labels|metadata|paragraphs|text|token|v1)\b")


class Skip(NamedTuple):
    id: str
    image: str
    reason: str


class TooManyBadImages(InputError):
    pass


def import_dataset(
    source: Where | Sequence[Where],
    out: Where,
    images: Where | None = None,
    format: str | None = None,
    name: str | None = None,
    **options: Any,
) -> Dataset:
    """Read one or more annotation files, or folders of them. A refused import leaves `out` as it was.

    `options` are the fields of `ImportOptions`.
    """
    settings, target = validate(ImportOptions, options), Location(out)
    folder = None if images is None else Location(images)
    check_options(settings, folder)
    if target.exists() and not target.is_folder():
        raise InputError(f"{target} is a file, but a dataset is a folder")
    sources = [source] if isinstance(source, str) or not isinstance(source, Sequence) else source
    found = (file for each in sources for file in annotation_files(Location(each), format, settings))
    files = list({str(file): file for file in found}.values())
    name = name or _default_name(files)

    skipped: list[Skip] = []
    with Unpacker(target, store=not settings.no_images) as unpack:
        rows = _usable(_merge(unpack(_read(files, format, settings.split))), skipped, settings)
        if not rows:
            example = f" ({skipped[0].id}: {skipped[0].reason})" if skipped else ""
            raise InputError(f"{', '.join(map(str, files))}: found no image with a caption{example}")
        if settings.no_images:
            dataset = Dataset.write(target, name, (_example(row, "", digest(name, "\0", row.id)) for row in rows))
        else:
            dataset = _write_with_images(target, name, rows, folder, settings, skipped)
    del rows
    _report_skipped(skipped, target / SKIPPED)
    if not settings.no_images:
        _report_identical(dataset)
    return dataset


def check_options(options: ImportOptions, images: Location | None) -> None:
    if options.split not in (None, "hash", *SPLITS):
        raise InputError(f"--split must be train, val, test or hash, not {options.split!r}")
    try:
        "a".encode(options.encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(f"--encoding cannot be {options.encoding!r}; try cp1252, utf-16 or gb18030") from None
    if images and options.no_images:
        raise InputError("--images and --no-images contradict each other; give one")
    if images and not images.is_folder():
        raise InputError(f"the images' folder {images} does not exist, or is not a folder")


def _read(files: list[AnnotationFile], format: str | None, split: str | None) -> Iterator[Row]:
    """Yield every file's rows, with the split that the option, or the folder's or file's name, gives."""
    for file in files:
        folder = SPELLINGS.get(file.subfolder.lower())
        # train.jsonl beside val.jsonl names a split; a lone test.jsonl is more likely somebody's first try.
        named = folder or (split_in_name(file.location.name) if len(files) > 1 else None)
        log.info("Reading %s", file)
        for row in read_rows(file, format):
            if folder and row.pixels is None and row.id == row.image and not row.id.startswith(f"{file.subfolder}/"):
                row = row._replace(id=f"{file.subfolder}/{row.id}")  # train/ and test/ may each have a 1.jpg
            if split:
                yield row._replace(split=None if split == "hash" else split)
            else:
                yield row._replace(split=named) if named and not row.split else row


def _merge(rows: Iterable[Row]) -> list[Row]:
    """Merge the rows that share an id. They must agree on the file, the split and the group."""
    merged: dict[str, Row] = {}
    for row in rows:
        first = merged.setdefault(row.id, row)
        if first is row:
            continue
        for field, what in (("image", "file"), ("split", "split"), ("group", "group")):
            earlier, now = getattr(first, field), getattr(row, field)
            if earlier and now and earlier != now:
                there = first.place if first.file is row.file else f"{first.file}, {first.place}"
                fix = "; if the ids do not tell images apart, name another --id-column" * (field == "image")
                raise row.error(f"image {row.id!r} has the {what} {now!r} here, but {earlier!r} at {there}{fix}")
            if now and not earlier:
                first = merged[row.id] = first._replace(**{field: now})
        first.captions.extend(row.captions)
    return list(merged.values())


def _usable(rows: list[Row], skipped: list[Skip], options: ImportOptions) -> list[Row]:
    """Drop the rows that have no caption or are on no split list. Bad images stay, to be counted later."""
    kept, blanks = [], 0
    for row in rows:
        blanks += row.captions.count("")
        row.captions[:] = filter(None, row.captions)
        if not row.captions and (options.no_images or not row.fault):
            skipped.append(Skip(row.id, row.image, f"it has no caption ({row.file}, {row.place})"))
        elif row.split == UNLISTED:
            skipped.append(Skip(row.id, row.image, "it is on no split list"))
        else:
            kept.append(row)
    if blanks:
        log.warning("Blank captions left out: %d", blanks)
    if unsplit := next((row for row in kept if not row.split and not row.fault), None):
        if any(row.split for row in kept):
            raise unsplit.error("this image has no split, but others have; give it one, or use --split for them all")
        if options.split != "hash":
            key = options.group_column or "id"
            log.info("The source gives no splits, so a hash of each %s chooses: about 80/10/10%%", key)
    if options.group_column:
        _report_groups(kept, options.group_column)
    return kept


def _report_groups(rows: list[Row], column: str) -> None:
    if alone := sum(not row.group for row in rows):
        log.warning("Images with no %s, each taken as a group of its own: %d", column, alone)
    splits: dict[str, str | None] = {}
    if divided := {row.group for row in rows if row.group and splits.setdefault(row.group, row.split) != row.split}:
        log.warning(
            "Warning: the source's splits part %d values of %s, such as %r; --split hash keeps each together",
            *(len(divided), column, min(divided)),
        )


def _write_with_images(
    target: Location, name: str, rows: list[Row], images: Location | None, options: ImportOptions, skipped: list[Skip]
) -> Dataset:
    if not any(row.image or row.fault for row in rows):
        raise rows[0].error("it names no image file: add the key 'image', or use --no-images")
    budget = options.max_bad_images
    budget = min(max(10, len(rows) // 50), len(rows) // 2) if budget is None else budget
    # Models hold a dataset's fingerprint, so a source that imports by its exact paths is never read otherwise.
    if all(row.file.exact_paths for row in rows):
        with suppress(TooManyBadImages):
            return Dataset.write(target, name, _with_images(rows, PathResolver(images, False), budget, skipped))
    resolver = PathResolver(images, True)
    return Dataset.write(
        target, name, _with_images(_merge(resolver.strip_foreign_prefix(rows)), resolver, budget, skipped)
    )


def _with_images(rows: list[Row], resolver: PathResolver, budget: int, skipped: list[Skip]) -> Iterator[Example]:
    bad: list[Skip] = []
    for row in hash_images(rows, resolver):
        if not row.fault:
            yield _example(row, row.image, row.hash)
            continue
        bad.append(Skip(row.id, row.image, row.fault))
        if len(bad) > budget:
            raise TooManyBadImages(
                f"too many bad images ({budget:,} allowed, of {len(rows):,}): "
                f"{'; '.join(skip.reason for skip in bad[:3])}{'; and more' * (len(bad) > 3)}. "
                "Give the images' folder with --images (in a run, data.images), or skip more with --max-bad-images "
                "(data.max_bad_images)"
            )
    skipped[:0] = bad


def _example(row: Row, path: str, hash: str) -> Example:
    return Example(row.id, path, hash, row.captions, row.split or hashed_split(row.group or row.id), row.truth)


def _report_skipped(skipped: list[Skip], file: Location) -> None:
    if not skipped:
        file.delete()
        return
    file.write_text("".join(json.dumps(skip._asdict(), ensure_ascii=False) + "\n" for skip in skipped))
    for skip in skipped[:10]:
        log.warning("Skipped %s: %s", skip.id, skip.reason)
    log.warning("Images skipped: %d, all listed in %s", len(skipped), file)


def _report_identical(dataset: Dataset) -> None:
    groups = identical_images(dataset)
    if leaks := list(filter(crosses_splits, groups)):
        log.warning(
            "Warning: identical images lie in different splits, which flatters scores. Sets: %d, such as %s. "
            "`memcap data show` lists them",
            *(len(leaks), "; ".join(map(group_text, leaks[:3]))),
        )
    if shared := sum(len({one["image"] for one in group}) < len(group) for group in groups):
        log.warning(
            "Files with more than one id: %d. If the ids number captions, give the images' column as --id-column",
            shared,
        )


def _default_name(files: list[AnnotationFile]) -> str:
    """Name the dataset after its folder and file. The contents play no part, so editing them keeps the name."""

    def distinctive_words(text: str) -> list[str]:
        return _GENERIC.sub("", re.sub(r"[\W_]", " ", text.lower())).split()

    first = files[0]
    home = first.location.parent.parent if first.subfolder else first.location
    *folders, file = (f"{home}/" if first.subfolder or first.is_folder else str(home)).split("/")
    folder = next((name for name in reversed(folders) if distinctive_words(name)), "")
    stem = distinctive_words(file.rpartition(".")[0] or file) if len(files) == 1 else []
    extra = [word for word in stem if word not in distinctive_words(folder)]
    return "-".join(filter(None, [folder, *extra])) or "dataset"
