"""The table of annotation formats, and detection of a source's files and their format."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import chain, islice

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.config import ImportOptions
from memcap_ray.data.dataset import SPELLINGS, split_in_name
from memcap_ray.data.images import has_image_suffix
from memcap_ray.data.library.names import FolderListing
from memcap_ray.data.readers.annotations import POINTED, AnnotationFile, Row, whole_numbers
from memcap_ray.data.readers.records import is_json_lines, read_json, read_parquet
from memcap_ray.data.readers.research import FLICKR_LINE, read_coco, read_flickr8k, read_karpathy, read_stanford
from memcap_ray.data.readers.sidecars import read_sidecars, read_webdataset
from memcap_ray.data.readers.tables import is_table, read_separated

ANNOTATION_FOLDERS = ("annotations", "Flickr8k_text")
"""Where downloads keep their annotations, beside the folders of images."""
_TARS = (".tar", ".tar.gz", ".tgz")
_UNSUPPORTED = {
    (".xls", ".xlsb", ".ods", ".numbers"): "save it as xlsx or CSV",
    (".zip", ".gz", ".bz2", ".xz", ".7z", ".rar"): "unpack it first",
}


@dataclass(frozen=True)
class Format:
    read: Callable[[AnnotationFile], Iterator[Row]]
    recognises: Callable[[AnnotationFile], object]
    patterns: tuple[str, ...]
    """What its files are called when the source is a folder, in lower case."""
    sharded: bool = False
    """Whether several such files in one folder are shards of one dataset."""
    columns: bool = True
    """Whether it has columns or keys that the flags can name."""


def _read_workbook(file: AnnotationFile) -> Iterator[Row]:
    from memcap_ray.data.readers.workbooks import read_workbook  # openpyxl is slow to import

    return read_workbook(file)


def _has_suffix(file: AnnotationFile, *suffixes: str) -> bool:
    return file.location.name.lower().endswith(suffixes)


def _is_parquet(file: AnnotationFile) -> bool:
    return file.start.startswith("PAR1") or _has_suffix(file, ".parquet")


def _first_object(file: AnnotationFile) -> dict[str, object]:
    """The JSON document, or the first item of a JSON list. Empty for any other file."""
    if is_json_lines(file) or not re.match(r"[\ufffd\0]*(\{|\[[\s\0]*\{)", file.start):
        return {}
    top = file.document[0] if isinstance(file.document, list) else file.document
    return top if isinstance(top, dict) else {}


def _research_key(file: AnnotationFile, name: str) -> object:
    """Return what the first object has under this key. With --records, no file is taken for a research set's."""
    fields = {} if file.options.records else _first_object(file)
    return next((value for key, value in fields.items() if key.strip().lower() == name), None)


def _is_coco(file: AnnotationFile) -> bool:
    is_task = isinstance(_research_key(file, "data"), dict)  # Label Studio's
    return _research_key(file, "annotations") is not None and isinstance(file.document, dict) and not is_task


def _is_karpathy(file: AnnotationFile) -> bool:
    images = _research_key(file, "images")
    if not (isinstance(images, list) and images and isinstance(images[0], dict)):
        return False
    return "sentences" in str(images[0]).lower()


def _is_stanford(file: AnnotationFile) -> bool:
    return _research_key(file, "paragraph") is not None and not file.options.named_columns


def _is_flickr(file: AnnotationFile) -> bool:
    return bool(FLICKR_LINE.match(file.start.splitlines()[0])) and not is_table(file)


def _is_separated(file: AnnotationFile) -> bool:
    return _has_suffix(file, ".csv", ".tsv", ".psv") or bool(file.options.named_columns) or is_table(file)


# A file has the first format that recognises it.
FORMATS = {
    "parquet": Format(read_parquet, _is_parquet, ("*.parquet",), sharded=True),
    "xlsx": Format(_read_workbook, lambda file: _has_suffix(file, ".xlsx", ".xlsm"), ("*.xlsx", "*.xlsm")),
    "webdataset": Format(
        read_webdataset, lambda file: _has_suffix(file, *_TARS), tuple(f"*{end}" for end in _TARS), sharded=True
    ),
    "coco": Format(read_coco, _is_coco, ("captions_*.json", "para_captions_*.json"), sharded=True, columns=False),
    "karpathy": Format(read_karpathy, _is_karpathy, ("dataset.json", "dataset_*.json"), columns=False),
    "stanford": Format(read_stanford, _is_stanford, ("paragraphs_v1.json",), columns=False),
    "jsonl": Format(
        read_json, lambda file: is_json_lines(file) or _first_object(file), ("*.jsonl", "*.ndjson"), sharded=True
    ),
    "json": Format(read_json, lambda _: False, ("*.json",)),
    "flickr8k": Format(read_flickr8k, _is_flickr, ("flickr8k.token.txt",), columns=False),
    "csv": Format(read_separated, _is_separated, ("*.csv", "*.psv", "captions.txt")),
    "tsv": Format(read_separated, _is_separated, ("*.tsv",)),
    "imagefolder": Format(
        lambda file: read_rows(file), lambda _: False, ("metadata.jsonl", "metadata.csv", "metadata.parquet")
    ),
    "sidecar": Format(read_sidecars, lambda _: False, (), columns=False),
}
# In a folder, the first of these groups that it has is taken: a download's stray tables are not its annotations.
_PRIORITY = (
    ("coco", "karpathy", "stanford", "jsonl", "flickr8k"),
    ("imagefolder",),
    ("webdataset",),
    ("parquet", "xlsx", "csv", "tsv"),
)


def annotation_files(
    source: Location, format: str | None, options: ImportOptions, among_others: bool = False
) -> list[AnnotationFile]:
    """The source itself or, for a folder, the annotation files that it holds.

    A source that is named `among_others` is taken for a split if it lies in a folder called train, val or test.
    """
    if format is not None and format not in FORMATS:
        raise InputError(f"there is no format {format!r}; the formats are {', '.join(FORMATS)}")
    if not source.exists():
        raise InputError(f"{source} does not exist")
    home = source if source.is_folder() else source.parent
    subfolder = home.name if among_others and home.name.lower() in SPELLINGS else ""
    if not source.is_folder():
        if format == "sidecar":
            raise InputError(f"{source} is a file, but --format sidecar reads a folder of images and their captions")
        return [AnnotationFile(source, options, subfolder)]
    files = source.children()
    if source / MANIFEST in files and any(fnmatch(file.name, "examples-*.parquet") for file in files):
        raise InputError(f"{source} is already a memcap dataset, and needs no import")
    files += [child for file in files if file.name in ANNOTATION_FOLDERS for child in file.children()]
    matching = [AnnotationFile(file, options, subfolder) for file in _matching(source, files, format)]
    if annotations := matching or _in_subfolders(source, format, options):
        return annotations
    if format in (None, "sidecar") and _is_library(source, files, asked=format == "sidecar"):
        return [AnnotationFile(source, options, subfolder, is_folder=True)]
    raise InputError(f"found no annotation file in {source}, and no images with captions; name the file itself")


def _is_library(folder: Location, files: Sequence[Location], asked: bool) -> bool:
    """Return whether the folder's images may carry their own captions.

    If they have no sidecars, a JSON file there is more likely to hold the captions than the image files are.
    """
    listing = FolderListing(folder.walk())
    if any(listing.texts(image) or listing.xmps(image) or listing.takeout_files(image) for image in listing.images):
        return True
    if not asked and listing.images and (lists := [file.name for file in files if _is_json(file)]):
        raise InputError(
            f"found no annotation file of a usual name in {folder}: name the file itself, such as {lists[0]}, or give "
            "--format sidecar for the captions inside the images"
        )
    return bool(listing.images)


def _is_json(file: Location) -> bool:
    return file.name.lower().endswith(".json")


def _has_text_files(names: Iterable[str]) -> bool:
    listing = FolderListing(names)
    return any(map(listing.texts, listing.images))


def _in_subfolders(source: Location, format: str | None, options: ImportOptions) -> list[AnnotationFile]:
    files = []
    for folder in source.children():
        if (folder.name == "data" or folder.name.lower() in SPELLINGS) and folder.is_folder():
            inner = [
                AnnotationFile(file, options, folder.name) for file in _matching(folder, folder.children(), format)
            ]
            files += inner or (_in_subfolders(folder, format, options) if folder.name == "data" else [])
    return files


def _matching(folder: Location, files: Sequence[Location], format: str | None) -> list[Location]:
    """Return the files of the highest-priority format among `files`. An ambiguous folder is an error."""
    # A spreadsheet that is open keeps a lock file beside it.
    named = [(file.name.lower(), file) for file in files if not file.name.startswith("~$")]
    others = [(name, file) for name, file in named if not has_image_suffix(name)]
    # img2dataset logs each shard's downloads in a Parquet file beside the shard's folder.
    logs = {f"{name}.parquet" for name, _ in others if name.isdecimal()}
    others = [(name, file) for name, file in others if name not in logs]
    for group in [[format]] if format else _PRIORITY:
        matches = [
            (kind, file)
            for kind in group
            for name, file in others
            if any(fnmatch(name, pattern) for pattern in FORMATS[kind].patterns)
        ]
        if not matches:
            continue
        listed = ", ".join(file.name for _, file in matches)
        first_kind = matches[0][0]
        are_one_kind = all(kind == first_kind for kind, _ in matches)
        are_parts = FORMATS[first_kind].sharded or all(split_in_name(file.name) for _, file in matches)
        if len(matches) > 1 and not (are_one_kind and are_parts):
            raise InputError(f"{folder} holds {listed}; name the one to import")
        if group is _PRIORITY[-1] and _has_text_files(name for name, _ in named):
            raise InputError(f"{folder} holds {listed}, and images with .txt files; name it, or give --format sidecar")
        return [file for _, file in matches]
    return []


def read_rows(file: AnnotationFile, format: str | None = None) -> Iterator[Row]:
    """Yield a file's rows, detecting its format if none is given."""
    if not file.is_folder and not file.start:
        raise file.error("", "the file is empty")
    format = "sidecar" if file.is_folder else format or _recognise(file)
    if file.options.named_columns and not FORMATS[format].columns:
        raise file.error("", f"the {format} format has no columns, so none can be {file.options.named_columns[0]!r}")
    if format in ("sidecar", "webdataset"):
        file.exact_paths = False
    if file.options.records and FORMATS[format].read is not read_json and format != "imagefolder":
        raise file.error("", f"--records is for JSON, and this is {format}")
    if file.options.sheet and format != "xlsx":
        log.warning("Warning: --sheet is for a workbook, and has no effect on %s", file)
    file.format = format
    yield from _with_whole_numbers(FORMATS[format].read(file))
    file.release()


def _with_whole_numbers(rows: Iterator[Row]) -> Iterator[Row]:
    """Turn ids and names such as 101.0 into 101.

    That needs the whole column, so the rows are held in memory, but only if the first row has such a number.
    """
    head = list(islice(rows, 1))
    if not any(POINTED.fullmatch(name) for row in head for name in (row.id, row.image)):
        return chain(head, rows)
    head += rows
    ids, images = whole_numbers([row.id for row in head]), whole_numbers([row.image for row in head])
    return (row._replace(id=id, image=image) for row, id, image in zip(head, ids, images, strict=True))


def _recognise(file: AnnotationFile) -> str:
    for suffixes, fix in _UNSUPPORTED.items():
        if _has_suffix(file, *suffixes) and not _has_suffix(file, *_TARS):
            raise file.error("", f"memcap does not read this kind of file; {fix}")
    if format := next((name for name, known in FORMATS.items() if known.recognises(file)), None):
        return format
    if _has_suffix(file, ".json"):
        return "jsonl"  # that reader says where the JSON is not valid
    next(file.lines(), None)  # for text in another encoding, this raises the error that says so
    raise file.error(
        "",
        f"no format starts with {file.start[:40]!r}; name a table's columns with --image-column and "
        f"--caption-column, or choose a --format: {', '.join(FORMATS)}",
    )
