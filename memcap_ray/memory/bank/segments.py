"""A segment: some images, their entries and their keys, in three immutable files.

Shapes: N entries, I images, D key width, G whole-image width.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, digest
from memcap_ray.memory.bank.records import BankImage, Entries

IMAGES, ENTRIES, KEYS = FILES = ("images.parquet", "entries.parquet", "keys.safetensors")

IMAGE_SCHEMA = pa.schema(
    [
        ("source", pa.string()),
        ("id", pa.string()),
        ("hash", pa.string()),
        ("captions", pa.list_(pa.string())),
        ("location", pa.string()),
        ("dataset", pa.string()),
        ("vector", pa.binary()),
        ("pin", pa.float64()),
        ("pixels", pa.large_binary()),
        ("thumbnail", pa.large_binary()),
        ("serial", pa.int64()),
        ("entries", pa.int32()),
        ("sketch", pa.binary()),
    ]
)
# Entries lie image by image, so the images' `entries` column says whose each one is.
ENTRY_SCHEMA = pa.schema(
    [("token", pa.int64()), ("spelling", pa.string()), ("caption", pa.int32()), ("position", pa.int32())]
)
CHUNK_KEYS = 16_384


def serial(source: str, image_id: str) -> int:
    """A number that depends on the image's identity alone. It picks the shard, and orders equally near entries."""
    return int(digest(json.dumps([source, image_id]))[:15], 16)


class Segment:
    def __init__(self, folder: Location, name: str) -> None:
        self.folder, self.name = folder, name
        self._mapped: dict[str, pa.Buffer] = {}

    def __reduce__(self) -> tuple[type, tuple[Location, str]]:
        return Segment, (self.folder, self.name)

    def file(self, kind: str) -> Location:
        return self.folder / f"{self.name}.{kind}"

    def data(self, kind: str) -> pa.Buffer:
        """A local file is mapped, which reads nothing yet, and keeps it readable after a compaction deletes it."""
        file = self.file(kind)
        if not file.is_local:
            with file.open() as stream:
                return stream.read_buffer()
        if kind not in self._mapped:
            try:
                with pa.memory_map(file.uri) as mapping:
                    self._mapped[kind] = mapping.read_buffer()
            except FileNotFoundError:
                raise InputError(f"the bank is damaged: {file} is missing") from None
        return self._mapped[kind]

    def _table(self, kind: str, columns: Sequence[str] | None) -> pa.Table:
        data = self.data(kind)
        try:
            parquet = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            return parquet.read(columns, use_threads=False)
        except (pa.ArrowException, OSError):
            raise InputError(f"the bank is damaged: {self.file(kind)} cannot be read") from None

    def images(self, columns: Sequence[str] | None = None) -> pa.Table:
        table, wanted = self._table(IMAGES, columns), list(columns or IMAGE_SCHEMA.names)
        if "sketch" in wanted and "sketch" not in table.column_names:  # written in format 1
            table = table.append_column("sketch", pa.nulls(len(table), pa.binary()))
        return table.select(wanted)

    def entries(self) -> pa.Table:
        return self._table(ENTRIES, None)

    def keys(self) -> np.ndarray:
        # The safetensors library would copy the tensor into memory.
        data = memoryview(self.data(KEYS))
        start = 8 + int.from_bytes(data[:8], "little")
        try:
            return np.frombuffer(data[start:], "<f2").reshape(json.loads(bytes(data[8:start]))["keys"]["shape"])
        except (ValueError, KeyError):
            raise InputError(f"the bank is damaged: {self.file(KEYS)} cannot be read") from None

    def checksum(self, kind: str) -> str:
        return digest(memoryview(self.data(kind)))

    def write(self, slices: Sequence["Slice"]) -> None:
        """Store the slices one after another. Keys are streamed, and never all in memory."""
        options = {"compression": "zstd", "write_statistics": False, "write_page_checksum": True}
        self.file(IMAGES).write_table(pa.concat_tables(part.images() for part in slices), **options)
        self.file(ENTRIES).write_table(pa.concat_tables(part.entries() for part in slices), **options)
        count, width = sum(part.size for part in slices), slices[0].segment.keys().shape[1]
        header = json.dumps({"keys": {"dtype": "F16", "shape": [count, width], "data_offsets": [0, 2 * count * width]}})
        header += " " * (-(8 + len(header)) % 64)
        with self.file(KEYS).publish() as file:
            file.write(len(header).to_bytes(8, "little") + header.encode())
            for part in slices:
                for keys_ND in part.key_chunks():
                    file.write(keys_ND.tobytes())


class Unsaved(Segment):
    """Entries in memory, readable as a segment is."""

    def __init__(self, entries: Entries) -> None:
        order_N = np.lexsort((entries.position_N, entries.caption_N, entries.image_N))
        sizes_I = np.bincount(np.asarray(entries.image_N, np.int64), minlength=len(entries.images))
        rows = [
            {
                **vars(image),
                "vector": image.vector.astype("<f2").tobytes(),
                "serial": serial(image.source, image.id),
                "entries": size,
            }
            for image, size in zip(entries.images, sizes_I.tolist(), strict=True)
        ]
        self._images = pa.Table.from_pylist(rows, IMAGE_SCHEMA)
        columns = [entries.tokens_N, entries.spellings, entries.caption_N, entries.position_N]
        self._entries = pa.table(columns, schema=ENTRY_SCHEMA).take(order_N)
        self._keys_ND = np.asarray(entries.keys_ND, "<f2")[order_N]
        if not (np.isfinite(self._keys_ND).all() and all(np.isfinite(one.vector).all() for one in entries.images)):
            raise InputError("the model gave keys or image vectors that are not finite: has its training diverged?")

    def images(self, columns: Sequence[str] | None = None) -> pa.Table:
        return self._images.select(columns or IMAGE_SCHEMA.names)

    def entries(self) -> pa.Table:
        return self._entries

    def keys(self) -> np.ndarray:
        return self._keys_ND


@dataclass(frozen=True)
class Slice:
    """Some of a segment's images, with their entries."""

    segment: Segment
    rows_I: np.ndarray
    starts_I: np.ndarray
    sizes_I: np.ndarray
    serials_I: np.ndarray

    @classmethod
    def of(cls, segment: Segment, without: Sequence[int] = ()) -> Self:
        table = segment.images(["entries", "serial"])
        sizes_I = table["entries"].to_numpy().astype(np.int64)
        whole = cls(segment, np.arange(len(table)), np.cumsum(sizes_I) - sizes_I, sizes_I, table["serial"].to_numpy())
        return whole.where(~np.isin(whole.rows_I, without))

    def where(self, chosen_I: np.ndarray) -> Self:
        arrays = (self.rows_I, self.starts_I, self.sizes_I, self.serials_I)
        return type(self)(self.segment, *(array[chosen_I] for array in arrays))

    @property
    def size(self) -> int:
        return int(self.sizes_I.sum())

    def entry_rows(self) -> np.ndarray:
        shifts_I = self.starts_I - (np.cumsum(self.sizes_I) - self.sizes_I)
        return np.arange(self.size) + np.repeat(shifts_I, self.sizes_I)

    def images(self, columns: Sequence[str] | None = None) -> pa.Table:
        return self.segment.images(columns).take(self.rows_I)

    def entries(self) -> pa.Table:
        return self.segment.entries().take(self.entry_rows())

    def key_chunks(self) -> Iterator[np.ndarray]:
        keys_ND, rows_N = self.segment.keys(), self.entry_rows()
        for start in range(0, len(rows_N), CHUNK_KEYS):
            yield keys_ND[rows_N[start : start + CHUNK_KEYS]]


def bank_images(table: pa.Table) -> Iterator[BankImage]:
    for batch in table.drop_columns(["serial", "entries"]).to_batches(1024):
        for row in batch.to_pylist():
            yield BankImage(**{**row, "vector": np.frombuffer(row["vector"], "<f2")})
