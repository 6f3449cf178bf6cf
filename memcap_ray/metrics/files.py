"""Predictions and references from files, paired by image id."""

import json
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeVar

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.readers.annotations import whole_numbers
from memcap_ray.data.readers.research import UNUSABLE, unusable_flag

Value = TypeVar("Value")


@dataclass(frozen=True)
class Pairs:
    """A caption and its references for each predicted image."""

    ids: list[str]
    captions: list[str]
    references: list[list[str]]
    unpredicted: int
    """Images that have references and no prediction. In a dataset, only the splits with a prediction count."""


def read_pairs(predictions: Where, references: Where) -> Pairs:
    said, source = read_predictions(predictions), Location(references)
    truth = _dataset_references(source, said) if source.is_folder() else read_references(source)
    if not said.keys() <= truth.keys():  # one side may have 101.0 where the other has 101
        said, truth = _by_whole_ids(said), _by_whole_ids(truth)
    if not said.keys() <= truth.keys():
        said = _by_file_name(said, Location(predictions), source, truth) or said
    if unknown := [id for id in said if id not in truth]:
        like = f"; its ids look like {next(iter(truth))!r}" if truth and len(unknown) == len(said) else ""
        like += ", and `memcap data import --id-column` takes others" if like and source.is_folder() else ""
        raise InputError(f"{source} has no reference caption for {_some(unknown)} of {Location(predictions)}{like}")
    ids = [id for id in truth if id in said]
    return Pairs(ids, [said[id] for id in ids], [truth[id] for id in ids], len(truth) - len(ids))


def _by_file_name(
    said: dict[str, str], predictions: Location, source: Location, known: Container[str]
) -> dict[str, str]:
    """Give results that name their files the references' ids for those files. Empty unless that pairs them all."""
    if source.is_folder():
        paths = [(example.image or "", example.id) for example in Dataset(source).examples()]
    else:
        images = (one for one in _read_json(source).get("images") or () if isinstance(one, dict))
        paths = [(str(one.get("file_name")), str(one.get("id"))) for one in images]
    by_name: dict[str, list[tuple[str, str]]] = {}
    for path, id in paths:
        by_name.setdefault(PurePath(path).name, []).append((path, id))
    rows, found = _read_json(predictions), {}
    for row in rows if isinstance(rows, list) else ():
        name = str(row.get("file_name"))
        alike = by_name.get(PurePath(name).name, [])
        ids = {id for path, id in alike if f"/{path}".endswith(f"/{name}") or name.endswith(f"/{path}")}
        if len(ids) == 1 and (id := ids.pop()) in known:
            found[id] = row["caption"]
    return found if len(found) == len(said) else {}


def _by_whole_ids(by_id: dict[str, Value]) -> dict[str, Value]:
    return dict(zip(whole_numbers(list(by_id)), by_id.values(), strict=True))


def read_predictions(where: Where) -> dict[str, str]:
    """Read COCO results, or the `imgToEval` mapping that pycocoevalcap's users save."""
    file = Location(where)
    content = _read_json(file)
    mapping = content.get("imgToEval") if isinstance(content, dict) else None
    if isinstance(mapping, dict):
        content = [{**row, "image_id": id} if isinstance(row, dict) else row for id, row in mapping.items()]
    if not isinstance(content, list):
        hint = "; it looks like the references, which come second" if _annotations(content) is not None else ""
        raise InputError(f'{file} must hold COCO results, like [{{"image_id": 1, "caption": "a dog"}}]{hint}')
    rows = list(_captions(content, file))
    if not rows:
        raise InputError(f"{file} holds no predictions")
    if repeated := [id for id, count in Counter(id for id, _ in rows).items() if count > 1]:
        raise InputError(f"{file} has more than one caption for {_some(repeated)}: keep one for each image")
    return dict(rows)


def read_references(where: Where) -> dict[str, list[str]]:
    """Read COCO caption annotations."""
    file = Location(where)
    rows = _annotations(_read_json(file))
    if rows is None:
        raise InputError(
            f'{file} must hold COCO annotations, like {{"annotations": [{{"image_id": 1, "caption": "a dog"}}]}}; '
            "for other formats, give the folder that `memcap data import` makes"
        )
    found: dict[str, list[str]] = {}
    left_out: Counter[str] = Counter()
    for row, (id, caption) in zip(rows, _captions(rows, file), strict=True):
        if flag := unusable_flag(row):
            left_out[flag] += 1
        else:
            found.setdefault(id, []).append(caption)
    for flag, count in left_out.items():
        log.warning("%s: %d", UNUSABLE[flag], count)
    return found


def _dataset_references(folder: Location, said: dict[str, str]) -> dict[str, list[str]]:
    examples = [example for example in Dataset(folder).examples() if example.captions]
    ids = {*said, *whole_numbers(list(said))}
    splits = {example.split for example in examples if example.id in ids}
    return {example.id: example.captions for example in examples if example.split in splits or not splits}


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


def _some(ids: list[str]) -> str:
    listed = ", ".join(map(repr, ids[:3])) + (", ..." if len(ids) > 3 else "")
    return f"image {listed}" if len(ids) == 1 else f"{len(ids)} images ({listed})"
