"""Writing a bulk job's output for other tools: COCO results, and Label Studio tasks. Failed images are left out."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import PurePath
from typing import IO, Any
from urllib.parse import quote

from memcap_ray.bulk.formats import ImageResult, Writer, to_json
from memcap_ray.bulk.tables import Table
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.image_paths import COCO_NAME
from memcap_ray.data.own_tables import caption_checksum
from memcap_ray.data.readers.column_names import IMAGE_NAMES, could_be_taken_for
from memcap_ray.data.readers.verbatim import plain_value

_NUMBER = re.compile(r"0|[1-9]\d{0,14}")
_TASK_DATA = ("confidence", "unfamiliar", "truncated", "image_checksum")
_TASK_FIELDS = (*IMAGE_NAMES, *_TASK_DATA, "caption", "checksum", "error", "id", "annotation_id")
_MODEL_VERSION = "memcap"
"""It never changes, because Label Studio fills in only the predictions whose version is that of the first import."""


def _coco(images: Sequence[str] | Table, results: Iterable[ImageResult]) -> Iterator[dict[str, Any]]:
    """Yield COCO results, one for each image.

    An image's id is the one in its table. Failing that, it is the number in a COCO file name, and failing that, the
    image's path within the folder.
    """
    root, has_ids, typed_ids = "", False, {}
    if isinstance(images, Table):
        files = {(row.id, row.file.location) for row in images.rows if row.file}
        has_ids = len(files) == len({id for id, _ in files})  # a product's id, which its photos share, will not do
        typed_ids = images.verbatim.ids
    elif len(images) == 1:
        root = images[0].rstrip("/") + "/"
    seen: dict[str, str] = {}  # the location of each id's image
    for row, location, source in results:
        if not row["caption"] and not row.get("unsure"):  # it is unfamiliar, which is not to be scored as wrong
            continue
        name = row["image"].removeprefix(root)
        id = source.id if has_ids else name
        if id == name and (coco_name := COCO_NAME.fullmatch(PurePath(name).stem.lower())):
            number = str(int(coco_name[1]))
            if seen.get(number, location) == location:  # no other file has this number
                id = number
        if id not in seen:
            seen[id] = location
            image_id = typed_ids.get(id, int(id) if _NUMBER.fullmatch(id) else id)
            flags = {flag: True for flag in ("unfamiliar", "truncated") if row.get(flag)}
            yield {"image_id": image_id, "caption": row["caption"], "file_name": name, **flags}


def _label_studio(_: Sequence[str] | Table, results: Iterable[ImageResult]) -> Iterator[dict[str, Any]]:
    """Yield Label Studio tasks. Each holds its row's cells, renamed where they could be taken for the task's fields."""
    for row, location, source in results:
        theirs = {
            f"table_{name}" if could_be_taken_for(name, _TASK_FIELDS) else name: plain_value(value)
            for (name, _nth), value in source.cells.items()
            if name and value == value  # JSON has no NaN
        }
        address = f"/data/local-files/?d={quote(location)}" if Location(location).is_local else location
        ours = {key: row.get(key) for key in _TASK_DATA} | {"checksum": caption_checksum(row["caption"])}
        box = {"from_name": "caption", "to_name": "image", "type": "textarea", "value": {"text": [row["caption"]]}}
        prediction = {"model_version": _MODEL_VERSION, "score": row["confidence"], "result": [box]}
        yield {"data": {"image": address, **ours, **theirs}, "predictions": [prediction] if row["caption"] else []}


_Items = Callable[[Sequence[str] | Table, Iterable[ImageResult]], Iterator[dict[str, Any]]]


def _json_list(items: _Items, images: Sequence[str] | Table, out: str) -> Writer:
    if PurePath(out).suffix.lower() != ".json":
        raise InputError(f"this format is JSON, so --out must name a .json file, not {out}")

    def write(results: Iterable[ImageResult], file: IO[bytes]) -> None:
        file.write(b"[")
        for number, item in enumerate(items(images, (result for result in results if "caption" in result.row))):
            # In ASCII, because pycocotools opens the file in the machine's own encoding.
            file.write(f"{',' if number else ''}\n{to_json(item, ascii=True)}".encode())
        file.write(b"\n]\n")

    return write


EXPORTS: dict[str, Callable[[Sequence[str] | Table, str], Writer]] = {
    "coco": partial(_json_list, _coco),
    "label-studio": partial(_json_list, _label_studio),
}
