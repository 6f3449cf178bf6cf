"""JSON Lines, the format that memcap both reads and writes."""

import json
from collections.abc import Iterator
from typing import Any

from memcap_ray.core.progress import log
from memcap_ray.data.annotations import AnnotationFile, Row
from memcap_ray.data.columns import IMAGE_NAMES, Columns, plain
from memcap_ray.data.dataset import Dataset


def read_json_lines(file: AnnotationFile) -> Iterator[Row]:
    """One object on each line, or the same objects in one JSON list."""
    layouts: dict[tuple[str, ...], Columns] = {}
    for place, item in file.items() if file.start.startswith("[") else _lines(file):
        fields = file.fields(place, item)
        if (keys := tuple(fields)) not in layouts:
            layouts[keys] = Columns(file, place, keys, _is_own(file, keys))
            if len(layouts) == 1 and not layouts[keys].own:
                log.info("Keys: %s", layouts[keys])
        row, truth = layouts[keys].row(place, list(fields.values())), fields.get("truth")
        yield row._replace(truth=truth) if isinstance(truth, dict) and "objects" in truth else row


def export_lines(dataset: Dataset, split: str | None = None) -> Iterator[str]:
    """Importing these lines under the dataset's name gives the same dataset."""
    for example in dataset.examples(split):
        fields = {"id": example.id, "image": example.image, "captions": example.captions, "split": example.split}
        yield json.dumps({**fields, "truth": example.truth} if example.truth else fields, ensure_ascii=False) + "\n"


def _is_own(file: AnnotationFile, keys: tuple[str, ...]) -> bool:
    """An object that is whole in memcap's own keys has its others ignored, whatever they would mean in a table."""
    if "caption" not in keys and "captions" not in keys:
        return False
    pathless = file.options.no_images or not any(plain(key) in IMAGE_NAMES for key in keys)
    return "image" in keys or ("id" in keys and pathless)


def _lines(file: AnnotationFile) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(strict=False)  # a tab typed inside a caption has only one meaning
    for place, text in file.lines():
        try:
            yield place, decoder.decode(text)
        except (ValueError, RecursionError) as error:
            problem = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise file.error(place, f"not valid JSON ({problem}); each line must be one whole object") from None
