"""JSON Lines, the format that memcap both reads and writes."""

import json
from collections.abc import Iterator
from typing import Any

from memcap_ray.data.annotations import AnnotationFile, Record, Row
from memcap_ray.data.dataset import Dataset


class _Line(Record):
    id: str | None = None
    image: str | None = None
    caption: list[str] | str | None = None
    captions: list[str] | str | None = None
    split: str | None = None
    truth: Any = None


def read_json_lines(file: AnnotationFile) -> Iterator[Row]:
    """One object on each line, or the same objects in one JSON list."""
    for place, line in file.records(_Line) if file.start.startswith("[") else _lines(file):
        if not line.model_fields_set & {"caption", "captions"}:
            raise file.error(place, "expected the key 'caption' or 'captions'")
        captions = [*_listed(line.caption), *_listed(line.captions)]
        row = file.row(place, line.id, line.image or "", captions, line.split)
        yield row._replace(truth=line.truth) if isinstance(line.truth, dict) and "objects" in line.truth else row


def export_lines(dataset: Dataset, split: str | None = None) -> Iterator[str]:
    """Importing these lines under the dataset's name gives the same dataset."""
    for example in dataset.examples(split):
        fields = {"id": example.id, "image": example.image, "captions": example.captions, "split": example.split}
        yield json.dumps({**fields, "truth": example.truth} if example.truth else fields, ensure_ascii=False) + "\n"


def _lines(file: AnnotationFile) -> Iterator[tuple[str, _Line]]:
    for place, text in file.lines():
        try:
            fields = json.loads(text, strict=False)  # a tab typed inside a caption has only one meaning
        except (ValueError, RecursionError) as error:
            problem = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise file.error(place, f"not valid JSON ({problem}); each line must be one whole object") from None
        yield place, file.record(_Line, place, fields)


def _listed(captions: list[str] | str | None) -> list[str]:
    return [captions] if isinstance(captions, str) else captions or []
