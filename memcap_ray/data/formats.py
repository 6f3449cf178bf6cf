"""The annotation formats by name, and finding which files and which format a source means."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.storage import Location
from memcap_ray.data.annotations import AnnotationFile, Row
from memcap_ray.data.json_lines import read_json_lines
from memcap_ray.data.readers import FLICKR_LINE, read_coco, read_flickr8k, read_karpathy, read_stanford

ANNOTATION_FOLDERS = ("annotations", "Flickr8k_text")
"""Where downloads keep their annotations, beside the folders of images."""


@dataclass(frozen=True)
class Format:
    read: Callable[[AnnotationFile], Iterator[Row]]
    recognises: Callable[[AnnotationFile], object]
    patterns: tuple[str, ...]
    """What its files are called when the source is a folder, in lower case."""
    joins: bool = False
    """Whether several such files in one folder are parts of one dataset."""


def _is_lines(file: AnnotationFile) -> bool:
    suffix = file.location.name.lower().endswith((".jsonl", ".ndjson"))
    return suffix or bool(re.match(r"\{.*\}\s*[\r\n]\s*\{", file.start))


def _has_keys(file: AnnotationFile, *keys: str) -> bool:
    """Whether the JSON document, or the first item of a JSON list, has one of the keys."""
    if _is_lines(file) or not file.start.lstrip("\ufffd\0").startswith(("{", "[")):
        return False
    top = file.document[0] if isinstance(file.document, list) and file.document else file.document
    return isinstance(top, dict) and any(key.strip().lower() in keys for key in top)


# A file has the first format that recognises it.
FORMATS = {
    "coco": Format(
        read_coco, lambda file: _has_keys(file, "annotations"), ("captions_*.json", "para_captions_*.json"), joins=True
    ),
    "karpathy": Format(read_karpathy, lambda file: _has_keys(file, "images"), ("dataset.json", "dataset_*.json")),
    "stanford": Format(read_stanford, lambda file: _has_keys(file, "paragraph"), ("paragraphs_v1.json",)),
    "jsonl": Format(
        read_json_lines,
        lambda file: _is_lines(file) or _has_keys(file, "caption", "captions"),
        ("*.jsonl", "*.ndjson"),
        joins=True,
    ),
    "flickr8k": Format(read_flickr8k, lambda file: FLICKR_LINE.match(file.start), ("flickr8k.token.txt",)),
}


def annotation_files(source: Location, format: str | None = None) -> list[AnnotationFile]:
    """The source itself or, for a folder, the annotation files that it holds."""
    if format is not None and format not in FORMATS:
        raise InputError(f"there is no format {format!r}; the formats are {', '.join(FORMATS)}")
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if not source.is_folder():
        return [AnnotationFile(source)]
    files = source.children()
    if source / MANIFEST in files and any(fnmatch(file.name, "examples-*.parquet") for file in files):
        raise InputError(f"{source} is already a memcap dataset, and needs no import")
    files += [child for file in files if file.name in ANNOTATION_FOLDERS for child in file.children()]
    found = [
        (name, file)
        for name in ([format] if format else FORMATS)
        for file in files
        if any(fnmatch(file.name.lower(), pattern) for pattern in FORMATS[name].patterns)
    ]
    if not found:
        raise InputError(f"found no annotation file in {source}; name the file itself")
    if len(found) > 1 and not all(name == found[0][0] and FORMATS[name].joins for name, _ in found):
        raise InputError(f"{source} holds {', '.join(file.name for _, file in found)}; name the one to import")
    return [AnnotationFile(file) for _, file in found]


def read_rows(file: AnnotationFile, format: str | None = None) -> Iterator[Row]:
    if not file.start:
        raise file.error("", "the file is empty")
    format = format or next((name for name, known in FORMATS.items() if known.recognises(file)), None)
    if format is None:
        next(file.lines(), None)  # text in another encoding gets the message that says so
        choices = ", ".join(FORMATS)
        raise file.error("", f"no format starts with {file.start[:40]!r}; the choices for --format are {choices}")
    yield from FORMATS[format].read(file)
    file.release()
