"""Importing annotation files and images as a dataset, and reporting everything that is left out."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.data.config import ImportOptions
from memcap_ray.data.dataset import SKIPPED, SPELLINGS, SPLITS, Dataset, Example, hashed_split, split_in_name
from memcap_ray.data.image_files import UNPACKED, Unpacker, hash_images
from memcap_ray.data.image_paths import PathResolver, locate, root_key
from memcap_ray.data.images import Verified
from memcap_ray.data.import_report import (
    Skip,
    check_skipped_list,
    report_groups,
    report_identical,
    report_reading,
    report_skipped,
    split_origin,
)
from memcap_ray.data.pixels import PixelRule
from memcap_ray.data.placeholders import GAP_MARK, is_caption
from memcap_ray.data.readers.annotations import AnnotationFile, Row
from memcap_ray.data.readers.facts import check_named_facts, in_agreement, without_blanks
from memcap_ray.data.readers.formats import annotation_files, read_rows
from memcap_ray.data.readers.research import UNLISTED

_GENERIC = re.compile(r"\b(annotations?|captions?|data|datasets?|labels|metadata|paragraphs|text|token|v1)\b")


_NAMED_FAULTS = 3


@dataclass
class _Findings:
    skipped: list[Skip]
    roots: list[Location]
    kinds: Counter[Verified]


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
    check_skipped_list(target / SKIPPED)
    sources = [source] if isinstance(source, str) or not isinstance(source, Sequence) else source
    files_by_source = (annotation_files(Location(where), format, settings, len(sources) > 1) for where in sources)
    files = list({str(file): file for source_files in files_by_source for file in source_files}.values())
    name = name or _default_name(files)

    with Unpacker(target, not settings.no_images, settings.pixel_rule) as unpack:
        findings = _Findings([], [], unpack.kinds)
        rows = _usable(_merged_rows(files, format, folder, settings, unpack), findings.skipped, settings)
        if not rows:
            example = "".join(f" ({skip.id}: {skip.reason})" for skip in findings.skipped[:1])
            if any("[" in name or "." in name for name in settings.caption_column or ()):
                example += ". A JMESPath needs [] after a list's name, and single quotes around a filter's text"
            raise InputError(f"{', '.join(map(str, files))}: found no image with a caption{example}")
        if settings.no_images:
            examples = (_example(row, "", digest(name, "\0", row.id), _split(row)) for row in rows)
            dataset = Dataset.write(target, name, examples, settings.pixel_rule)
        else:
            dataset = _write_with_images(target, name, rows, folder, settings, findings)
    splits = split_origin(rows, settings.split)
    del rows
    target.clear_drafts()
    (target / UNPACKED).clear_drafts(deep=True)
    report_skipped(findings.skipped, target / SKIPPED)
    if not settings.no_images:
        report_identical(dataset)
    report_reading(dataset, files, findings.roots, splits, findings.kinds)
    return dataset


def read_source(source: Where, options: ImportOptions) -> list[Row]:
    """Return a source's images and captions as an import reads them, without opening or storing any image."""
    check_options(options, None)
    files = annotation_files(Location(source), None, options)
    rows = _merged_rows(files, None, None, options, Unpacker(Location(source), False, options.pixel_rule))
    return [row._replace(captions=list(filter(is_caption, row.captions))) for row in rows]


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


def _merged_rows(
    files: list[AnnotationFile], format: str | None, images: Location | None, options: ImportOptions, unpack: Unpacker
) -> list[Row]:
    by_folder = groupby(unpack(_read(files, format, options.split)), lambda row: row.file.home.uri)
    rows = _merge_folders([_merge_with_listed(its_rows) for _, its_rows in by_folder], images, options)
    check_named_facts(files, options.facts)
    return rows


def _read(files: list[AnnotationFile], format: str | None, split: str | None) -> Iterator[Row]:
    """Yield every file's rows, with the split that the option, or the folder's or file's name, gives."""
    for file in files:
        folder = SPELLINGS.get(file.subfolder.lower())
        # train.jsonl beside val.jsonl names a split; a lone test.jsonl is more likely somebody's first try.
        named = folder or (split_in_name(file.location.name) if len(files) > 1 else None)
        log.info("Reading %s", file)
        for row in read_rows(file, format):
            is_named_by_path = row.pixels is None and row.id == row.image
            if folder and is_named_by_path and not row.id.startswith(f"{file.subfolder}/"):
                row = row._replace(id=f"{file.subfolder}/{row.id}")  # train/ and test/ may each have a 1.jpg
            if split:
                row = row._replace(split=None if split == "hash" else split)
            elif named and not row.split:
                row = row._replace(split=named)
            yield row


def _merge_with_listed(rows: Iterable[Row]) -> list[Row]:
    """Merge rows by id, and then by path where a record lists several photos.

    A photo that a product lists may also have a row of its own, under the id of a variation. Both are one image.
    """
    merged = _merge(rows)
    if not (listed := {row.image for row in merged if row.is_listed and row.image}):
        return merged
    return _merge(row._replace(id=row.image) if row.image in listed else row for row in merged)


def _merge(rows: Iterable[Row]) -> list[Row]:
    """Merge the rows that share an id. They must agree on the file, the split and the group."""
    merged: dict[str, Row] = {}
    for row in rows:
        first = merged.setdefault(row.id, row)
        if first is row:
            continue
        for field, what in (("image", "file"), ("split", "split"), ("group", "group")):
            earlier, later = getattr(first, field), getattr(row, field)
            may_differ = field == "group" and _may_be_shared(row)
            if earlier and later and earlier != later and not may_differ:
                there = first.place if first.file is row.file else f"{first.file}, {first.place}"
                fix = "; if the ids do not tell images apart, name another --id-column" if field == "image" else ""
                raise row.error(f"image {row.id!r} has the {what} {later!r} here, but {earlier!r} at {there}{fix}")
            if later and not earlier:
                first = merged[row.id] = first._replace(**{field: later})
        first.captions.extend(row.captions)
        if row.facts != first.facts or row.is_listed != first.is_listed:
            facts = in_agreement(first.facts or {}, row.facts or {})
            merged[row.id] = first._replace(facts=facts, is_listed=first.is_listed or row.is_listed)
    return list(merged.values())


def _may_be_shared(row: Row) -> bool:
    """Return whether other products may list this photo too, as with a size chart. It stays in the first's group."""
    return row.is_listed and not row.file.options.group_column


def _merge_folders(by_folder: list[list[Row]], images: Location | None, options: ImportOptions) -> list[Row]:
    """Merge the rows of annotation files in different folders.

    Each folder may have its own 0.png, or number its images from 0. Then every id starts with its folder's name.
    """
    if len(by_folder) == 1:
        return by_folder[0]
    rows = list(chain(*by_folder))
    firsts: dict[str, Row] = {}
    repeats = []
    for row in rows:
        first = firsts.setdefault(row.id, row)
        if first is not row and not row.hash:
            repeats.append((first, row))
    if repeats:
        roots = PathResolver(images, True).roots(rows)

        def file_of(row: Row) -> object:
            return row.image if options.no_images else locate(roots[root_key(row)], row.image)

        if any(file_of(first) != file_of(row) for first, row in repeats if first.image and row.image):
            homes = {row.file: str(row.file.home) for row in rows}
            shared = posixpath.commonpath(list(homes.values()))
            starts = {file: f"{posixpath.relpath(home, shared)}/".removeprefix("./") for file, home in homes.items()}
            rows = [row._replace(id=starts[row.file] + row.id.removeprefix(starts[row.file])) for row in rows]
    return _merge(rows)


def _usable(rows: list[Row], skipped: list[Skip], options: ImportOptions) -> list[Row]:
    """Drop the rows that have no finished caption or are on no split list. Bad images stay, to be counted later."""
    kept, blanks, unfinished = [], 0, 0
    for row in rows:
        blanks += len(row.captions)
        row.captions[:] = filter(is_caption, row.captions)
        blanks -= len(row.captions)
        if with_gaps := sum(GAP_MARK in caption for caption in row.captions):
            unfinished += with_gaps
            finished = [caption for caption in row.captions if GAP_MARK not in caption]
            row = row._replace(captions=finished, lacking=f"its caption still has a {GAP_MARK}")
        if not row.captions and (options.no_images or not row.fault):
            skipped.append(Skip(row.id, row.image, f"{row.lacking or 'it has no caption'} ({row.file}, {row.place})"))
        elif row.split == UNLISTED:
            skipped.append(Skip(row.id, row.image, "it is on no split list"))
        else:
            kept.append(row)
    if blanks:
        log.warning("Blank captions left out, counting a lone dash or a camera's default text: %d", blanks)
    if unfinished:
        log.warning("Captions left out because a %s still marks a gap in them: %d", GAP_MARK, unfinished)
    unsplit = next((row for row in kept if not row.split and not row.fault), None)
    if unsplit and any(row.split for row in kept):
        raise unsplit.error("this image has no split, but others have; give it one, or use --split for them all")
    if options.group_column:
        report_groups(kept, options.group_column)
    return kept


def _write_with_images(
    target: Location, name: str, rows: list[Row], images: Location | None, options: ImportOptions, findings: _Findings
) -> Dataset:
    if not any(row.image or row.fault for row in rows):
        raise rows[0].error("it names no image file: add the key 'image', or use --no-images")
    budget = options.max_bad_images
    if budget is None:  # 10 images or 2%, but never more than half of them
        budget = min(max(10, len(rows) // 50), len(rows) // 2)

    def write(rows: list[Row], resolver: PathResolver) -> Dataset:
        rule = options.pixel_rule
        return Dataset.write(target, name, _with_images(rows, resolver, rule, budget, findings), rule)

    # Exact paths are tried first. Fuzzy matching could change the dataset's fingerprint, which models have recorded.
    if all(row.file.exact_paths for row in rows):
        with suppress(TooManyBadImages):
            return write(rows, PathResolver(images, False))
    resolver = PathResolver(images, True)
    return write(_merge(resolver.localise(rows)), resolver)


def _with_images(
    rows: list[Row], resolver: PathResolver, rule: PixelRule, budget: int, findings: _Findings
) -> Iterator[Example]:
    bad: list[Skip] = []
    kinds: Counter[Verified] = Counter()
    split_of_file: dict[str, str] = {}
    for row in hash_images(rows, resolver, rule, kinds):
        if not row.fault:
            # A copy of an image goes where the first went, or a model would be tested on what it has learnt.
            first_split = split_of_file.setdefault(row.hash, split := _split(row))
            yield _example(row, row.image, row.hash, split if row.split or row.group else first_split)
            continue
        bad.append(Skip(row.id, row.image, row.fault))
        # A few more are looked at, so that a small set's faults are all named at once.
        if len(bad) > max(budget, _NAMED_FAULTS):
            break
    if len(bad) > budget:
        lost = any(" does not exist" in skip.reason for skip in bad)
        cure = (
            "Give the images' folder with --images (in a run, data.images), or skip" if lost else "Mend them, or skip"
        )
        reasons = "; ".join(skip.reason for skip in bad[:_NAMED_FAULTS])
        if len(bad) > _NAMED_FAULTS:
            reasons += "; and more"
        raise TooManyBadImages(
            f"too many bad images ({budget:,} allowed, of {len(rows):,}): {reasons}. "
            f"{cure} more with --max-bad-images (data.max_bad_images)"
        )
    findings.skipped[:0], findings.roots = bad, resolver.chosen
    findings.kinds += kinds


def _split(row: Row) -> str:
    return row.split or hashed_split(row.group or row.id)


def _example(row: Row, path: str, hash: str, split: str) -> Example:
    return Example(row.id, path, hash, row.captions, split, row.truth, without_blanks(row.facts), row.group or None)


def _default_name(files: list[AnnotationFile]) -> str:
    """Name the dataset after its folder and file. The contents play no part, so editing them keeps the name."""

    def distinctive_words(text: str) -> list[str]:
        return _GENERIC.sub("", re.sub(r"[\W_]", " ", text.lower())).split()

    first = files[0]
    home = first.home.parent if first.subfolder else first.location
    *folders, file = (f"{home}/" if first.subfolder or first.is_folder else str(home)).split("/")
    folder = next((name for name in reversed(folders) if distinctive_words(name)), "")
    stem = distinctive_words(file.rpartition(".")[0] or file) if len(files) == 1 else []
    extra = [word for word in stem if word not in distinctive_words(folder)]
    return "-".join(filter(None, [folder, *extra])) or "dataset"
