"""Readers for the research data sets' own files: Flickr8k, Karpathy's splits, COCO and the Stanford paragraphs."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from memcap_ray.data.dataset import SPLITS, split_in_name
from memcap_ray.data.readers.annotations import AnnotationFile, Id, JsonRecord, Row, id_text

UNLISTED = "unlisted"
"""The split of an image that the set's split lists leave out. The importer reports these and skips them."""
FLICKR_LINE = re.compile(r'"?([^\t#]{1,1000})#(?:[A-Za-z]{1,8}#)?\d+"?(?:\s++([^\t]*))?')
UNUSABLE = {
    "is_rejected": "Captions left out as rejected",
    "is_precanned": "Captions left out as canned, the stock sentence for an unusable photo",
}
"""VizWiz's flags."""
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_FLICKR_LISTS = {"train": "train", "val": "dev", "test": "test"}


def read_flickr8k(file: AnnotationFile) -> Iterator[Row]:
    def rows() -> Iterator[Row]:
        for place, line in file.lines():
            if not (match := FLICKR_LINE.fullmatch(line)):
                raise file.error(place, f"expected IMAGE#NUMBER, one tab and a caption, but found {line!r:.60}")
            caption = match[2] or ""
            if quoted := _QUOTED.fullmatch(caption):  # as a spreadsheet saves it
                caption = quoted[1].replace('""', '"')
            yield file.row(place, None, match[1], [caption], folder="Flicker8k_Dataset")

    lists = _lists_beside(file, {split: f"Flickr_8k.{word}Images.txt" for split, word in _FLICKR_LISTS.items()})
    listed = [part.row(place, None, line, split=split) for split, part in lists for place, line in part.lines()]
    return _with_splits(rows(), listed)


class _Sentence(JsonRecord):
    raw: str


class _KarpathyImage(JsonRecord):
    filename: str
    filepath: str = ""
    cocoid: Id | None = None
    split: str | None = None
    sentences: list[_Sentence]


def read_karpathy(file: AnnotationFile) -> Iterator[Row]:
    for place, image in file.records(_KarpathyImage, "images"):
        # COCO's own number, where there is one, lets predictions be scored against COCO's annotations.
        id = image.cocoid or "/".join(filter(None, [image.filepath, image.filename]))
        captions = [sentence.raw for sentence in image.sentences]
        yield file.row(place, id, image.filename, captions, image.split, image.filepath)


class _CocoImage(JsonRecord):
    id: Id
    file_name: str
    url: str | None = None


class _CocoCaption(JsonRecord):
    image_id: Id
    caption: str


def read_coco(file: AnnotationFile) -> Iterator[Row]:
    split = split_in_name(file.location.name)
    release = re.search(r"(train|val|test)\d{4}", file.location.name)
    images: dict[str, Row] = {}
    for place, item in file.items("images"):
        image = file.record(_CocoImage, place, item)
        folder = release[0] if release else _url_parts(image.url or "")[0]
        row = file.row(place, image.id, image.file_name, split=split, folder=folder)
        images[row.id] = row
        if file.verbatim:
            file.verbatim.add_id(row.id, item.get("id"))
        yield row
    for place, item in file.items("annotations"):
        annotation = file.record(_CocoCaption, place, item)
        if not (known := images.get(annotation.image_id.strip())):
            raise file.error(place, f"the image_id {annotation.image_id!r:.60} is not among the file's images")
        if flag := unusable_flag(item):
            file.notes[UNUSABLE[flag]] += 1
        else:
            yield file.row(place, known.id, known.image, [annotation.caption])


def unusable_flag(annotation: dict[str, Any]) -> str | None:
    for flag in UNUSABLE:
        if annotation.get(flag) in (True, "true", "True"):
            return flag
    return None


class _Paragraph(JsonRecord):
    image_id: Id
    paragraph: str
    url: str = ""


def read_stanford(file: AnnotationFile) -> Iterator[Row]:
    def rows() -> Iterator[Row]:
        for place, item in file.records(_Paragraph):
            folder, name = _url_parts(item.url)
            yield file.row(place, item.image_id, name or f"{item.image_id}.jpg", [item.paragraph], folder=folder)

    listed = []
    for split, part in _lists_beside(file, {split: f"{split}_split.json" for split in SPLITS}):
        if not isinstance(part.document, list):
            raise part.error("", "expected a JSON list of image ids")
        listed += [part.row(f"[{index}]", str(id_text(id)), "", split=split) for index, id in enumerate(part.document)]
    return _with_splits(rows(), listed)


def _url_parts(url: str) -> tuple[str, str]:
    """The last folder and the file name: Visual Genome comes as VG_100K and VG_100K_2. Nothing is downloaded."""
    *_, folder, name = ["", *url.split("/")]
    return folder, name


def _lists_beside(file: AnnotationFile, names: dict[str, str]) -> list[tuple[str, AnnotationFile]]:
    places = {split: file.location.parent / name for split, name in names.items()}
    return [(split, AnnotationFile(place, file.options)) for split, place in places.items() if place.exists()]


def _with_splits(rows: Iterable[Row], listed: list[Row]) -> Iterator[Row]:
    """Yield the rows, marking those on no split list, and then the lists' entries as rows too.

    Merging them reports an entry with no caption, and refuses one that is on two lists.
    """
    ids = {row.id for row in listed}
    for row in rows:
        yield row._replace(split=UNLISTED) if ids and row.id not in ids else row
    yield from listed
