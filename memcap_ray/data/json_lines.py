"""JSON Lines, the format that memcap both reads and writes."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator

from memcap_ray.data.annotations import AnnotationFile, Id, Record, Row
from memcap_ray.data.dataset import Dataset

_Captions = Annotated[list[str] | None, BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _Line(Record):
    id: Id | None = None
    image: str | None = None
    caption: _Captions = None
    captions: _Captions = None
    split: str | None = None
    truth: Any = None


def read_json_lines(file: AnnotationFile) -> Iterator[Row]:
    """One object on each line, or the same objects in one JSON list."""
    for place, line in file.records(_Line) if file.start.startswith("[") else _lines(file):
        if not line.model_fields_set & {"caption", "captions"}:
            raise file.error(place, "expected the key 'caption' or 'captions'")
        captions = (line.caption or []) + (line.captions or [])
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
