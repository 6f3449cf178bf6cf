"""The reader of records, which may be nested: JSON, JSON Lines and Parquet.

Most tools' exports are records with an image and its texts, under their own names and nesting. A field that is not at a
record's top is reached by a JMESPath, which the user gives as a column, or which a known layout supplies.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import jmespath
import pyarrow as pa
import pyarrow.parquet as pq
from jmespath.exceptions import JMESPathError

from memcap_ray.data.dataset import SPELLINGS
from memcap_ray.data.readers.annotations import AnnotationFile, Row, id_text
from memcap_ray.data.readers.column_names import (
    IMAGE_NAMES,
    URL_NAMES,
    caption_names,
    is_header,
    names_an_image,
    normalise_name,
    own_columns,
)
from memcap_ray.data.readers.columns import SAMPLE_ROWS, Columns

Records = Iterable[tuple[str, Any]]
"""Each record's place in its file, and the record."""


class Layout(NamedTuple):
    """A tool's records, recognised by their keys."""

    name: str
    keys: set[str]
    reshaped: str
    """A JMESPath that gives the record the usual names."""
    unusable: tuple[tuple[str, str], ...] = ()
    """JMESPaths that hold for a record with no usable caption, each with the reason."""
    renamed: frozenset[str] = frozenset()
    """The keys besides `keys` that `reshaped` gives another name. Neither kind is a fact."""


CANCELLED = "its annotation was cancelled"
_ANSWERS = "conversations[?from == 'gpt'].value"
_BOXES = "(annotations[?!was_cancelled].result[] | [?type == 'textarea'])"
_CAPTION_BOXES = f"{_BOXES}[?from_name == 'caption']"
LAYOUTS = (
    Layout(
        "Label Studio",
        {"data", "annotations"},
        f"merge(data, {{id: id, caption: ({_CAPTION_BOXES} || {_BOXES})[].value.text[]}})",
        (
            ("annotations && !(annotations[?!was_cancelled])", CANCELLED),
            (
                f"!({_CAPTION_BOXES}) && {_BOXES} && min({_BOXES}[].from_name) != max({_BOXES}[].from_name)",
                "it has several text boxes, and none is called caption; choose one with --caption-column "
                "\"annotations[?!was_cancelled].result[] | [?from_name == 'NAME'].value.text[]\"",
            ),
        ),
    ),
    Layout(
        "LLaVA",
        {"conversations"},
        f"merge(@, {{image: image, caption: {_ANSWERS}}})",
        (
            ("!image", "it is a chat with no image"),
            (
                f"({_ANSWERS})[1]",
                f'its chat has several answers; --caption-column "{_ANSWERS} | [0]" takes the first',
            ),
        ),
    ),
    Layout(
        "TextCaps",
        {"caption_str", "image_name"},
        "merge(@, {image: image_name, caption: caption_str, split: set_name})",
        renamed=frozenset({"set_name"}),
    ),
    Layout("R2Gen", {"report", "image_path"}, "merge(@, {caption: report})"),
    Layout("img2dataset", {"key", "status", "jpg"}, "@", (("status != 'success'", "its download failed"),)),
)


def _search(file: AnnotationFile, place: str, path: str, value: Any) -> Any:
    try:
        return jmespath.search(path, value)
    except (JMESPathError, TypeError, ValueError) as error:
        raise file.error(place, f"cannot follow the path {path!r:.120}: {' '.join(str(error).split()):.200}") from None


def _is_path(name: str) -> bool:
    """Return whether a flag is a JMESPath. A broken one with a bracket counts too, so that its fault is reported."""
    try:
        return bool(re.search(r"[.\[(|]", name) and jmespath.compile(name))
    except JMESPathError:
        return "[" in name


class _Shape:
    """How to read the records that have these keys."""

    def __init__(self, file: AnnotationFile, place: str, record: dict[str, Any], head: Sequence[Any]) -> None:
        """`head` is the file's first records."""
        self.file, options, keys = file, file.options, [key.strip().lower() for key in record]
        # A record that has a caption of its own needs no layout, unless that is to leave some out.
        self.layout = next((layout for layout in LAYOUTS if layout.keys <= set(keys)), None)
        if self.layout and self.layout.reshaped != "@" and caption_names(list(record), options):
            self.layout = None
        known = set(map(normalise_name, keys))
        self.paths = [name for name in options.named_columns if normalise_name(name) not in known and _is_path(name)]
        self.absent: list[str] = []
        # A record that nobody has captioned yet lacks the keys under which the other records have captions.
        if not (self.layout or caption_names([*record, *self.paths], options)):
            others_names = (caption_names(list(other), options) for other in head if isinstance(other, dict))
            self.absent = next(filter(None, others_names), [])
        self.is_plain = not (self.layout or self.paths or self.absent)
        self.shapes: dict[tuple[str, ...], Columns] = {}
        self.alike = [other for other in head if isinstance(other, dict) and tuple(other) == tuple(record)] or [record]
        self.columns = self._columns(place, self._fields(place, record))
        if self.layout:
            file.format = f"{self.layout.name}'s records"

    def _fields(self, place: str, record: dict[str, Any]) -> dict[str, Any]:
        fields = _search(self.file, place, self.layout.reshaped, record) if self.layout else record
        return (
            fields | dict.fromkeys(self.absent) | {path: _search(self.file, place, path, record) for path in self.paths}
        )

    def _columns(self, place: str, fields: dict[str, Any]) -> Columns:
        if (keys := tuple(fields)) not in self.shapes:
            reshaped = (self._fields(place, record) for record in self.alike)
            alike = [other for other in reshaped if tuple(other) == keys]
            native = not self.layout and not self.file.is_table and _is_native(self.file, fields)
            sample = [list(other.values()) for other in alike or [fields]]
            consumed = self.layout.keys | self.layout.renamed if self.layout else set()
            hidden = [index for index, key in enumerate(keys) if key in consumed or key in self.paths]
            self.shapes[keys] = Columns(self.file, place, keys, sample, native, hidden)
        return self.shapes[keys]

    def rows(self, place: str, record: dict[str, Any]) -> Iterator[Row]:
        """Yield a row for each of the record's images."""
        fields = record if self.is_plain else self._fields(place, record)
        columns = self.columns if self.is_plain else self._columns(place, fields)
        cells = list(fields.values())
        if self.layout and (reason := self._unusable(place, record)):
            names = (id_text(cells[index]) for index in (columns.id, columns.image) if index is not None)
            id = next((name for name in names if name and isinstance(name, str)), place)
            yield self.file.row(place, id, "")._replace(lacking=reason)
        elif isinstance(truth := fields.get("truth"), dict) and "objects" in truth:
            yield columns.row(place, cells)._replace(truth=truth)
        else:
            rows = columns.rows(place, cells)
            if self.file.verbatim and columns.id is not None and not rows[0].is_listed:
                self.file.verbatim.add_id(rows[0].id, cells[columns.id])
            yield from rows

    def _unusable(self, place: str, record: dict[str, Any]) -> str | None:
        assert self.layout
        # The first reason is about the record; any other is about the caption that the layout would have taken.
        for path, reason in self.layout.unusable[: 1 if self.file.options.caption_column else None]:
            if _search(self.file, place, path, record):
                return reason
        return None


def _is_native(file: AnnotationFile, fields: dict[str, Any]) -> bool:
    """Return whether memcap's own keys describe the object fully, in which case its other keys are ignored."""
    keys = [key.strip().lower() for key in fields]
    if ("caption" not in keys and "captions" not in keys) or any(key.startswith("memcap") for key in keys):
        return False
    others = (value for key, value in zip(keys, fields.values(), strict=True) if key != "id")
    has_paths = any(normalise_name(key) in IMAGE_NAMES for key in keys) or any(map(names_an_image, others))
    return "image" in keys or ("id" in keys and (file.options.no_images or not has_paths))


def _rows(file: AnnotationFile, records: Records) -> Iterator[Row]:
    records = iter(records)
    head = list(islice(records, SAMPLE_ROWS))
    shapes: dict[tuple[str, ...], _Shape] = {}
    for place, record in chain(head, records):
        if not isinstance(record, dict):
            raise file.error(place, f"expected a JSON object, but found {record!r:.60}")
        if file.verbatim:
            file.verbatim.add(place, list(record), list(record.values()))
        if (keys := tuple(record)) not in shapes:
            shapes[keys] = _Shape(file, place, record, [other for _, other in head])
        yield from shapes[keys].rows(place, record)


def is_json_lines(file: AnnotationFile) -> bool:
    named = file.location.name.lower().endswith((".jsonl", ".ndjson"))
    return named or bool(re.match(r"\{.*\}\s*[\r\n]\s*\{", file.start))


def read_json(file: AnnotationFile) -> Iterator[Row]:
    """Read one object from each line, or the records that one JSON document holds."""
    if file.start.startswith("[") or (re.match(r"[\ufffd\0]*[\[{]", file.start) and not is_json_lines(file)):
        file.format = "json"
        return _rows(file, _document_records(file))
    if file.options.records:
        lines = ((place, _search(file, place, file.options.records, line)) for place, line in _json_lines(file))
        return _rows(file, chain.from_iterable(_records_in(file, f"{place}, ", value) for place, value in lines))
    return _rows(file, _json_lines(file))


def _json_lines(file: AnnotationFile) -> Records:
    decoder = json.JSONDecoder(strict=False)  # a tab typed inside a caption has only one meaning
    for place, text in file.lines():
        try:
            yield place, decoder.decode(text)
        except (ValueError, RecursionError) as error:
            problem = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise file.error(place, f"not valid JSON ({problem}); each line must be one whole object") from None


def _document_records(file: AnnotationFile) -> Records:
    path = file.options.records
    return _records_in(file, path or "", _search(file, "", path, file.document) if path else file.document)


def _records_in(file: AnnotationFile, place: str, value: Any) -> Records:
    """Find the records: a list, the one list in an object, a list for each split, or an object keyed by image."""
    if isinstance(value, list):
        return ((f"{place}[{index}]", record) for index, record in enumerate(value))
    if not isinstance(value, dict):
        raise file.error("", f"--records {file.options.records} finds no list or object")
    lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    keys = {key.strip().lower() for key in value}
    is_one_record = is_header(list(value), file.options) and not lists
    if is_one_record or any(layout.keys <= keys for layout in LAYOUTS):
        return [(place or "line 1", value)]
    splits = [key for key, item in value.items() if key.lower() in SPELLINGS and isinstance(item, list | dict)]
    if splits and set(lists) <= set(splits):
        return _records_by_split(file, {split: value[split] for split in splits})
    if len(lists) == 1 and not any(map(names_an_image, value)):
        return _records_in(file, lists[0], value[lists[0]])
    if lists and not any(map(names_an_image, value)):
        listed = ", ".join(map(repr, lists[:10]))
        raise file.error("", f"any of {listed} could hold the records; choose with --records (in a run, data.records)")
    return ((f"{place}[{key!r:.80}]", _keyed(key, item)) for key, item in value.items())


def _records_by_split(file: AnnotationFile, by_split: dict[str, Any]) -> Records:
    for split, value in by_split.items():
        for place, record in _records_in(file, split, value):
            yield place, ({"split": split} | record if isinstance(record, dict) else record)


def _keyed(key: str, value: Any) -> dict[str, Any]:
    """Make a record of an object's entry, whose key is the image unless the value names one."""
    if not isinstance(value, dict):
        return {"file_name": key, "caption": value}
    names_a_file = any(normalise_name(name) in set(IMAGE_NAMES) - set(URL_NAMES) for name in value)
    return value if names_a_file else {"file_name": key} | value


def read_parquet(file: AnnotationFile) -> Iterator[Row]:
    """Read a Parquet table that holds image paths or, as Hugging Face data sets do, the images themselves."""
    file.is_table = True
    try:
        with file.location.open() as stream:
            # Buffered, because one row group of images can be gigabytes.
            yield from _rows(
                file, _parquet_records(file, pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False))
            )
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise file.error("", f"not a readable Parquet file: {error}") from None


def _parquet_records(file: AnnotationFile, parquet: pq.ParquetFile) -> Records:
    schema = parquet.schema_arrow
    first = next(parquet.iter_batches(1, use_threads=False), None)
    record = first.to_pylist()[0] if first else dict.fromkeys(schema.names)
    shape = _Shape(file, "", record, [])
    names = schema.names if file.verbatim or not shape.is_plain else _needed(shape.columns, schema)
    if file.verbatim:
        file.verbatim.schema = schema
    image = shape.columns.names[shape.columns.image or 0]
    kind = schema.field(image).type if image in schema.names else pa.null()
    embedded = pa.types.is_struct(kind) or "binary" in str(kind)
    batches = parquet.iter_batches(32 if embedded else 4096, columns=names, use_threads=False)
    records = chain.from_iterable((batch if file.verbatim else _widened(batch)).to_pylist() for batch in batches)
    for number, record in enumerate(records, 1):
        if embedded:  # a missing image is then listed as an empty one is
            record[image] = record[image] or b""
        yield f"row {number}", record


def _needed(columns: Columns, schema: pa.Schema) -> list[str]:
    """Name the columns to read. Others, such as embeddings, may be most of the file."""
    facts = [index for index in columns.facts.names if not _is_bulky(schema.types[index])]
    needed = {*columns.used, *columns.extras.values(), *facts, columns.facts.nested, *own_columns(schema.names)}
    return [name for index, name in enumerate(schema.names) if index in needed]


def _is_bulky(kind: pa.DataType) -> bool:
    return bool(pa.types.is_nested(kind)) or "binary" in str(kind)


def _widened(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Widen 32-bit floats by their digits, or a price of 9.99 would be read as 9.989999771118164."""
    for index, kind in enumerate(batch.schema.types):
        if pa.types.is_float32(kind):
            batch = batch.set_column(index, batch.schema.names[index], batch[index].cast("string").cast("float64"))
    return batch
