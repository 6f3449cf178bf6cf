"""What a bank holds of one example or correction, and its row in a segment's table."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memcap_ray.core.storage import digest
from memcap_ray.text.splitting import split_captions


class Kind(StrEnum):
    EXAMPLE = "example"
    TEXT = "text"
    """A caption with no image. Its vector is the text's, and so is its hash."""
    CORRECTION = "correction"
    """It gives the caption of its own image, and of that image's copies. It changes no other caption."""
    EXACT_CORRECTION = "exact correction"
    """It gives the caption of an image with exactly its pixels, and not of a copy."""
    TEACHING_CORRECTION = "teaching correction"
    """Similar images draw on it too, as they do on an example."""
    TEACHING_EXACT_CORRECTION = "teaching exact correction"

    @classmethod
    def correction(cls, teaches: bool, exact: bool) -> "Kind":
        if teaches:
            return cls.TEACHING_EXACT_CORRECTION if exact else cls.TEACHING_CORRECTION
        return cls.EXACT_CORRECTION if exact else cls.CORRECTION

    @property
    def is_correction(self) -> bool:
        return self not in (Kind.EXAMPLE, Kind.TEXT)

    @property
    def teaches(self) -> bool:
        return self not in (Kind.CORRECTION, Kind.EXACT_CORRECTION)

    @property
    def is_exact(self) -> bool:
        return self in (Kind.EXACT_CORRECTION, Kind.TEACHING_EXACT_CORRECTION)


CORRECTIONS = [kind for kind in Kind if kind.is_correction]
UNTAUGHT = [kind for kind in Kind if not kind.teaches]


def of_kinds(table: pa.Table, kinds: list[Kind]) -> np.ndarray:
    """Return whether each row of a table with a `kind` column is of one of these kinds."""
    return pc.is_in(table["kind"], pa.array(kinds, pa.string())).to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class BankImage:
    source: str
    id: str
    """With `source`, the image's identity."""
    hash: str
    """The content hash of the image's file as it was given."""
    captions: list[str]
    location: str
    """The image file, or "" when there is none."""
    dataset: str
    """The folder of the dataset that holds its features, or ""."""
    vector: np.ndarray
    """The fp16 whole-image vector."""
    kind: Kind = Kind.EXAMPLE
    pixels: bytes | Callable[[], bytes] | None = None
    """A file for the bank to keep, or a function that reads it as it is stored. `upload` must then be its hash."""
    sketch: bytes | None = None
    upload: str | None = None
    """The content hash under which the bank keeps that file in `pixels/`."""
    added: str | None = None
    """When it was added or last changed. Formats 1 and 2 did not record it."""
    name: str | None = None
    """The name of the file that it came from, for an image whose id need not say that."""
    facts: dict[str, str] = field(default_factory=dict)
    """The cells of its row in the user's table that are among the bank's facts."""
    table: str | None = None
    """The name of the run's table that owns it, if one does. The run drops it when its row is deleted."""


IMAGE_SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "id": pa.string(),
        "hash": pa.string(),
        "kind": pa.string(),
        "captions": pa.list_(pa.string()),
        "facts": pa.string(),  # a JSON object, or null for none
        "table": pa.string(),
        "location": pa.string(),
        "dataset": pa.string(),
        "name": pa.string(),
        "added": pa.string(),
        "vector": pa.binary(),
        "sketch": pa.binary(),
        "upload": pa.string(),
        "pixels": pa.large_binary(),  # null once it is written: the file has then moved to `pixels/`
        "tokens": pa.list_(pa.int64()),  # this and the next four are its `SplitCaptions`, made as it is written
        "terms": pa.list_(pa.int64()),
        "token_slots": pa.list_(pa.int64()),
        "term_slots": pa.list_(pa.int64()),
        "sentence_starts": pa.list_(pa.int32()),
        "serial": pa.int64(),
        "entries": pa.int32(),
    }
)
SPLIT_COLUMNS = ["tokens", "terms", "token_slots", "term_slots", "sentence_starts"]


def serial(source: str, image_id: str) -> int:
    """Hash an image's source and id to a number, which picks its shard and orders equally near entries."""
    return int(digest(json.dumps([source, image_id]))[:15], 16)


def default_id(content_hash: str) -> str:
    return content_hash[:16]


def facts_cell(facts: dict[str, str]) -> str | None:
    return json.dumps(facts, ensure_ascii=False, sort_keys=True) if facts else None


def facts_in(cell: str | None) -> dict[str, str]:
    return json.loads(cell) if cell else {}


def to_row(image: BankImage, entries: int) -> dict[str, object]:
    return {
        **vars(image),
        "facts": facts_cell(image.facts),
        "vector": image.vector.astype("<f2").tobytes(),
        "pixels": image.pixels if isinstance(image.pixels, bytes) else None,
        "serial": serial(image.source, image.id),
        "entries": entries,
    }


def from_row(row: dict) -> BankImage:
    """Read a row. One that was read without its vector gets an empty one."""
    fields = {name: value for name, value in row.items() if name in BankImage.__dataclass_fields__}
    vector = np.frombuffer(row.get("vector", b""), "<f2")
    fields.update(kind=Kind(row["kind"]), facts=facts_in(row["facts"]), vector=vector)
    return BankImage(**fields)


def with_split_captions(images: pa.Table, tag_separator: str | None) -> pa.Table:
    """Fill in the split captions of the rows that lack them."""
    lacking_I = images["sentence_starts"].is_null().to_numpy()
    if not lacking_I.any():
        return images
    rows = images.select(["captions", "facts"]).filter(lacking_I).to_pylist()
    split = [split_captions(row["captions"], tag_separator, facts_in(row["facts"])) for row in rows]
    # The new values are appended to each column, and then every row takes its old value or its new one.
    source_I = np.where(lacking_I, len(images) + np.cumsum(lacking_I) - 1, np.arange(len(images)))
    for name, arrays in zip(SPLIT_COLUMNS, zip(*split, strict=True), strict=True):
        field = images.field(name)
        column = pa.chunked_array([*images[name].chunks, pa.array(arrays, field.type)], field.type)
        images = images.set_column(images.column_names.index(name), field, column.take(source_I))
    return images


def bank_images(table: pa.Table) -> Iterator[BankImage]:
    for batch in table.to_batches(1024):
        yield from map(from_row, batch.to_pylist())
