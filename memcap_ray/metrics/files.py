"""Predictions and references from files, paired by image id or by the images' paths."""

import json
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.config import ImportOptions
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.image_paths import WEB
from memcap_ray.data.images import has_image_suffix
from memcap_ray.data.importer import read_source
from memcap_ray.data.listings import read_whole_table
from memcap_ray.data.readers.annotations import AnnotationFile, whole_numbers
from memcap_ray.data.readers.records import is_json_lines
from memcap_ray.data.readers.research import UNUSABLE, unusable_flag

_TABLES = (".csv", ".tsv", ".xlsx", ".xlsm", ".jsonl", ".parquet")


@dataclass(frozen=True)
class Pairs:
    """A caption and its references for each predicted image."""

    ids: list[str]
    captions: list[str]
    references: list[list[str]]
    unpredicted: int
    """Images that have references and no prediction. In a dataset, only the splits with a prediction count."""


class _Image(NamedTuple):
    id: str
    path: str
    """Empty if the file gives none."""
    captions: list[str]
    split: str = ""


def read_pairs(predictions: Where, references: Where, options: ImportOptions | None = None) -> Pairs:
    """`options` say how to read the references."""
    file, source, options = Location(predictions), Location(references), options or ImportOptions()
    if file.is_same_file(source) and not options.caption_column:
        raise InputError(f"{file} is given twice: name the column of its references with --caption-column")
    is_table = file.name.lower().endswith(_TABLES)
    predicted = _read_table(file) if is_table else _read_results(file)
    truth = _read_references(source, options)
    # The way that pairs the most wins, and the first in a tie. A table's ids may only number its rows.
    ways = (_by_path, _by_id, _by_whole_id) if is_table else (_by_id, _by_whole_id, _by_path)
    matches = max((way(predicted, truth) for way in ways), key=len)
    if unknown := [image.id for index, image in enumerate(predicted) if index not in matches]:
        like = f"; its ids look like {truth[0].id!r}, and --id-column takes others" if truth and not matches else ""
        raise InputError(f"{source} has no reference caption for {_few_ids(unknown)} of {file}{like}")
    caption_of: dict[int, str] = {}
    for index, reference in matches.items():
        if caption_of.setdefault(reference, predicted[index].captions[0]) != predicted[index].captions[0]:
            raise InputError(
                f"{file} has more than one caption for {_few_ids([predicted[index].id])}: keep one for each image"
            )
    scored = [index for index in sorted(caption_of) if truth[index].captions]
    if not scored:
        raise InputError(f"{source} has no caption for any image of {file}")
    if len(scored) < len(caption_of):
        log.warning("Images left out because their reference is blank: %d", len(caption_of) - len(scored))
    splits = {truth[index].split for index in scored}
    return Pairs(
        [truth[index].id for index in scored],
        [caption_of[index] for index in scored],
        [truth[index].captions for index in scored],
        sum(bool(image.captions) and image.split in splits for image in truth) - len(scored),
    )


def _by_id(predicted: Sequence[_Image], truth: Sequence[_Image]) -> dict[int, int]:
    """Return the index of each prediction's reference, for those that have one."""
    return _by_key([image.id for image in predicted], [image.id for image in truth])


def _by_whole_id(predicted: Sequence[_Image], truth: Sequence[_Image]) -> dict[int, int]:
    """As `_by_id`, where one side has 101.0 and the other has 101."""
    return _by_key(whole_numbers([image.id for image in predicted]), whole_numbers([image.id for image in truth]))


def _by_key(predicted: list[str], truth: list[str]) -> dict[int, int]:
    indices = {key: index for index, key in enumerate(truth)}
    return {index: indices[key] for index, key in enumerate(predicted) if key in indices}


def _by_path(predicted: Sequence[_Image], truth: Sequence[_Image]) -> dict[int, int]:
    """Pair a prediction with the one reference whose path ends as its own does. Of an address, only the name counts."""
    by_stem: dict[str, list[tuple[str, int]]] = {}
    for index, image in enumerate(truth):
        if image.path:
            by_stem.setdefault(_stem(path := _comparable(image.path)), []).append((path, index))
    matches = {}
    for index, image in enumerate(predicted):
        path = _comparable(image.path)
        alike = [(other, reference) for other, reference in by_stem.get(_stem(path), ()) if _same_file(path, other)]
        best = [(other, reference) for other, reference in alike if other == path] or alike
        if len(best) == 1:
            matches[index] = best[0][1]
    return matches


def _comparable(path: str) -> str:
    path = posixpath.basename(unquote(urlsplit(path).path)) if path.startswith(WEB) else path
    return "/" + unicodedata.normalize("NFC", path).casefold().lstrip("/")


def _without_suffix(path: str) -> str:
    return posixpath.splitext(path)[0] if has_image_suffix(path) else path


def _stem(path: str) -> str:
    return _without_suffix(posixpath.basename(path))


def _same_file(path: str, other: str) -> bool:
    if not (has_image_suffix(path) and has_image_suffix(other)):
        path, other = _without_suffix(path), _without_suffix(other)
    return path.endswith(other) or other.endswith(path)


def _read_table(file: Location) -> list[_Image]:
    """Read a table such as `caption --out` writes.

    An image that failed, or is unfamiliar, has no prediction. If every word was left out as unsure, it is empty.
    """
    rows, problems = read_whole_table(str(file), None, ImportOptions(facts=()), ("unsure",))
    predicted = []
    for row in rows:
        if captions := list(filter(None, row.captions)):
            predicted.append(_Image(row.id, row.image, captions))
        elif (row.extras or {}).get("unsure"):
            predicted.append(_Image(row.id, row.image, [""]))
    if problems:
        raise InputError(f"{file}, {': '.join(problems[0])}")
    if repeated := [image.id for image in predicted if len(image.captions) > 1]:
        raise InputError(f"{file} has more than one caption for {_few_ids(repeated)}: keep one for each image")
    if not predicted:
        raise InputError(f"{file} holds no predictions")
    return predicted


def _read_results(file: Location) -> list[_Image]:
    """Read COCO results, or the `imgToEval` mapping that pycocoevalcap's users save."""
    content = _read_json(file)
    mapping = content.get("imgToEval") if isinstance(content, dict) else None
    if isinstance(mapping, dict):
        content = [{**row, "image_id": id} if isinstance(row, dict) else row for id, row in mapping.items()]
    if not isinstance(content, list):
        hint = "; it looks like the references, which come second" if _annotations(content) is not None else ""
        raise InputError(f'{file} must hold COCO results, like [{{"image_id": 1, "caption": "a dog"}}]{hint}')
    captions = zip(_captions(content, file), content, strict=True)
    predicted = [_Image(id, str(row.get("file_name") or ""), [caption]) for (id, caption), row in captions]
    if not predicted:
        raise InputError(f"{file} holds no predictions")
    return predicted


def _read_references(source: Location, options: ImportOptions) -> list[_Image]:
    if source.is_folder() and (source / MANIFEST).exists():
        if options != ImportOptions():
            raise InputError(f"{source} is a dataset, so its columns were chosen by `memcap data import`")
        examples = Dataset(source).examples()
        return [_Image(example.id, example.image, example.captions, example.split) for example in examples]
    is_document = source.name.lower().endswith(".json") and not is_json_lines(AnnotationFile(source, options))
    if is_document and options == ImportOptions() and _annotations(content := _read_json(source)) is not None:
        return _coco_references(content, source)
    rows = read_source(source, options.model_copy(update={"split": "test", "facts": ()}))
    return [_Image(row.id, row.image, row.captions) for row in rows]


def _coco_references(content: dict[str, Any], file: Location) -> list[_Image]:
    """Read the captions exactly as pycocoevalcap would. Unlike an import, this needs no list of images."""
    images = (image for image in content.get("images") or () if isinstance(image, dict))
    paths = {str(image.get("id")): str(image.get("file_name") or "") for image in images}
    captions: dict[str, list[str]] = {}
    left_out: Counter[str] = Counter()
    for row, (id, caption) in zip(content["annotations"], _captions(content["annotations"], file), strict=True):
        if flag := unusable_flag(row):
            left_out[flag] += 1
        else:
            captions.setdefault(id, []).append(caption)
    for flag, count in left_out.items():
        log.warning("%s: %d", UNUSABLE[flag], count)
    return [_Image(id, paths.get(id, ""), texts) for id, texts in captions.items()]


def _annotations(content: Any) -> list[Any] | None:
    rows = content.get("annotations") if isinstance(content, dict) else None
    return rows if isinstance(rows, list) else None


def _captions(rows: list[Any], file: Location) -> Iterator[tuple[str, str]]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict) or "image_id" not in row or "caption" not in row:
            raise InputError(f"{file}: entry {number} needs an image_id and a caption, but is {_shown(row)}")
        id, caption = row["image_id"], row["caption"]
        if isinstance(id, float) and id.is_integer():  # pandas writes 42.0
            id = int(id)
        if type(id) not in (int, str):
            raise InputError(f"{file}: entry {number} has image_id {_shown(id)}, which is not a whole number or text")
        if not isinstance(caption, str):
            raise InputError(f"{file}: entry {number} (image {id}) has caption {_shown(caption)}, which is not text")
        yield str(id), caption


def _read_json(file: Location) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{file} gives the key {key!r} more than once in one object: keep one")
        return fields

    try:
        return json.loads(file.read_bytes(), object_pairs_hook=unique)
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 (see byte {error.start}): save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}. It must be one document, in COCO's format") from None


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _few_ids(ids: list[str]) -> str:
    listed = ", ".join(map(repr, ids[:3])) + (", ..." if len(ids) > 3 else "")
    return f"image {listed}" if len(ids) == 1 else f"{len(ids)} images ({listed})"
