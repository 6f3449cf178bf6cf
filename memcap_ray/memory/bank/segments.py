"""A segment: a table of some examples and, where the bank has them, their word index and their words' vectors.

Its files never change, and nothing is used unverified. A table is checked against its file's checksum when it is first
read. The keys may be many gigabytes of which a search reads little, so each has a CRC-32 of its own in the entries'
table.

Shapes: N entries, I images, D key width, G whole-image width.
"""

import json
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, digest
from memcap_ray.memory.bank import cache, upgrades
from memcap_ray.memory.bank.examples import IMAGE_SCHEMA, BankImage, to_row, with_split_captions
from memcap_ray.memory.bank.manifest import (
    Damaged,
    Provenance,
    SegmentRecord,
    VersionGone,
    named_checksum,
    read_file,
    read_head,
    read_kept,
)

IMAGES, ENTRIES, KEYS, WORDS = "images.parquet", "entries.parquet", "keys.safetensors", "words.parquet"
PIXELS = "pixels"
"""The folder of uploaded files, each named by its content hash. No merge copies them."""

# Entries lie image by image, so the images' `entries` column says whose each one is.
ENTRY_SCHEMA = pa.schema(
    {"token": pa.int64(), "spelling": pa.string(), "caption": pa.int32(), "position": pa.int32(), "crc": pa.uint32()}
)
CHUNK_KEYS = 16_384
_PARQUET = {"compression": "zstd", "write_statistics": False, "write_page_checksum": True}


WORD_SCHEMA = pa.schema({"token": pa.int64(), "vector": pa.binary()})


@dataclass(frozen=True)
class WordKeys:
    """Some images' part of the word index: an entry for each token of their captions."""

    keys_ND: np.ndarray
    """fp16."""
    tokens_N: np.ndarray
    """int64, negative for a word outside the model's vocabulary."""
    spellings: np.ndarray
    image_N: np.ndarray
    """The place of the entry's image among them."""
    caption_N: np.ndarray
    """The place of its caption among that image's."""
    position_N: np.ndarray


@dataclass(frozen=True)
class Entries:
    """Records for a bank, with what it derives from them."""

    images: list[BankImage]
    word_keys: WordKeys | None = None
    word_vectors: Mapping[int, np.ndarray] = field(default_factory=dict)
    """The text tower's vector of each word, by its number."""

    def of_images(self, rows: Sequence[int]) -> Self:
        """Return the entries of these rows of `images` alone. The rows must be in rising order."""
        keys = self.word_keys
        if keys:
            kept = WordKeys(*(column[np.isin(keys.image_N, rows)] for column in vars(keys).values()))
            keys = replace(kept, image_N=np.searchsorted(rows, kept.image_N))
        return replace(self, images=[self.images[row] for row in rows], word_keys=keys)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        images: list[BankImage] = []
        keys, vectors = [], dict[int, np.ndarray]()
        for part in parts:
            if part.word_keys:
                keys.append(vars(replace(part.word_keys, image_N=part.word_keys.image_N + len(images))).values())
            images += part.images
            vectors |= part.word_vectors
        return cls(images, WordKeys(*map(np.concatenate, zip(*keys, strict=True))) if keys else None, vectors)


def key_crcs(keys_ND: np.ndarray) -> np.ndarray:
    return np.fromiter(map(zlib.crc32, keys_ND), np.uint32, len(keys_ND))


def unit_vectors(column: pa.ChunkedArray) -> np.ndarray:
    """Turn the image table's `vector` column into float32 rows of length 1."""
    vectors_IG = np.frombuffer(b"".join(column.to_pylist()), "<f2").reshape(len(column), -1).astype(np.float32)
    return vectors_IG / np.maximum(np.linalg.norm(vectors_IG, axis=1, keepdims=True), 1e-12)


def read_upload(bank: Location, upload: str) -> bytes:
    return read_file(bank / PIXELS / upload, upload)


def write_upload(bank: Location, data: bytes) -> None:
    """Store a file under its content hash, unless an intact copy is there."""
    with suppress(Damaged):
        read_upload(bank, digest(data))
        return
    (bank / PIXELS / digest(data)).write_bytes(data)


class Segment:
    files: Mapping[str, Callable[[], bytes]] = MappingProxyType({})
    """The uploads, by content hash, that its images name and that have yet to be read into the bank."""

    def __init__(
        self, folder: Location, name: str, checksums: dict[str, str] | None = None, centred_by: str | None = None
    ) -> None:
        """Name a segment's files. Without `checksums`, its tables are checked only by Parquet's page checksums."""
        self.folder, self.name, self.checksums, self.centred_by = folder, name, checksums or {}, centred_by
        self._mapped: dict[str, pa.Buffer] = {}
        self._verified: set[str] = set()

    @classmethod
    def of(cls, bank: Location, record: SegmentRecord) -> Self:
        return cls(bank / "segments", record.name, record.checksums, record.centred_by)

    def __reduce__(self) -> tuple[type, tuple[Location, str, dict[str, str], str | None]]:
        return Segment, (self.folder, self.name, self.checksums, self.centred_by)

    def file(self, kind: str) -> Location:
        return self.folder / f"{self.name}.{kind}"

    def data(self, kind: str) -> pa.Buffer:
        """The file's bytes, unverified. They are mapped, which keeps them readable after the file is deleted."""
        if kind not in self._mapped:
            file, published = self.file(kind), self.folder.name == "segments"
            try:
                self._mapped[kind] = cache.mapped(file, keep=published)
            except (FileNotFoundError, InputError):
                if file.exists():  # its copy was pruned as it arrived, or it may not be read
                    self._mapped[kind] = cache.mapped(file, keep=False)
                elif published and not file.is_local and self._is_dropped():
                    raise VersionGone(f"the bank at {self.folder.parent} changed while it was being read") from None
                else:
                    raise Damaged(f"{file} is missing") from None
        return self._mapped[kind]

    def _is_dropped(self) -> bool:
        bank = self.folder.parent
        return all(record.name != self.name for kept in read_kept(bank, read_head(bank)) for record in kept.segments)

    def _damaged(self, kind: str, fault: str) -> Damaged:
        """Return the error to raise. This machine's copy is deleted too, since the fault may be in it alone."""
        cache.evict(self.file(kind))
        return Damaged(f"{self.file(kind)} {fault}")

    def verified(self, kind: str) -> pa.Buffer:
        """The file's bytes, once they have passed its checksum."""
        data = self.data(kind)
        if self.checksums and kind not in self._verified:
            if digest(memoryview(data)) != self.checksums.get(kind):
                raise self._damaged(kind, "fails its checksum")
            self._verified.add(kind)
        return data

    def audit(self, kind: str) -> None:
        """Verify the stored file itself, and never a copy of it."""
        if not self.folder.is_local:
            cache.evict(self.file(kind))
            self._mapped.pop(kind, None)
            self._verified.discard(kind)
        self.verified(kind)

    def _table(self, kind: str, columns: Sequence[str], by_page: bool = False) -> pa.Table:
        """Read those of the columns that the file has."""
        data = self.data(kind) if by_page else self.verified(kind)
        try:
            parquet = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            return parquet.read(columns, use_threads=False)
        except (pa.ArrowException, OSError, UnicodeDecodeError):
            raise self._damaged(kind, "cannot be read") from None

    def images(self, columns: Sequence[str] | None = None, by_page: bool = False) -> pa.Table:
        """Read columns of the image table.

        With `by_page`, only what is read is verified, by Parquet's page checksums.
        """
        wanted = list(columns or IMAGE_SCHEMA.names)
        table = self._table(IMAGES, wanted, by_page)
        columns_read = dict(zip(table.column_names, table.columns, strict=True))
        for name in set(wanted) - columns_read.keys():
            columns_read[name] = upgrades.missing_column(name, partial(self._table, IMAGES, by_page=by_page))
        return pa.table([columns_read[name] for name in wanted], names=wanted)

    def has_split_captions(self) -> bool:
        """Return False for an older format, whose captions must be split each time that they are read."""
        return bool(self._table(IMAGES, ["sentence_starts"]).num_columns)

    def uploads(self) -> set[str]:
        """The files in `pixels/` that its images name, live or not."""
        return set(self.images(["upload"])["upload"].drop_null().to_pylist())

    def word_vectors(self) -> Mapping[int, np.ndarray]:
        """Return the stored vector of each word. They only save work, so damaged ones are passed over."""
        return self._stored_word_vectors

    @cached_property
    def _stored_word_vectors(self) -> Mapping[int, np.ndarray]:
        try:
            if self.centred_by:
                transform = read_file(self.folder.parent / self.centred_by, named_checksum(self.centred_by))
                tokens_N = self._table(ENTRIES, ["token"])["token"].to_numpy()
                return upgrades.word_vectors(tokens_N, self._keys_in(self.verified(KEYS)), transform)
            rows = self._table(WORDS, WORD_SCHEMA.names).to_pylist() if WORDS in self.checksums else []
        except Damaged as error:
            log.warning("Warning: %s, so its words are encoded again. `memcap memory rebuild` mends it", error.args[0])
            return {}
        return {row["token"]: np.frombuffer(row["vector"], "<f2") for row in rows}

    def entries(self) -> pa.Table:
        return self._table(ENTRIES, ENTRY_SCHEMA.names[:-1]).append_column("crc", pa.array(self.crcs_N))

    @cached_property
    def crcs_N(self) -> np.ndarray:
        """Each key's checksum. Formats 1 and 2 stored none, so theirs are computed from the verified file."""
        table = self._table(ENTRIES, ["crc"])
        return table["crc"].to_numpy() if table.num_columns else key_crcs(self._keys_in(self.verified(KEYS)))

    def keys(self) -> np.ndarray:
        """All the keys, unverified: pass the rows that are used to `check_keys`."""
        keys_ND = self._keys_in(self.data(KEYS))
        if len(keys_ND) != len(self.crcs_N):
            raise self._damaged(KEYS, f"has {len(keys_ND)} keys, not {len(self.crcs_N)}")
        return keys_ND

    def key_width(self) -> int | None:
        """Read the keys' width, if it has any. In object storage a job's driver reads only their header."""
        if KEYS not in self.checksums:
            return None
        if self.folder.is_local:
            return self.keys().shape[1]
        with self.file(KEYS).open() as file, self.folder.naming_outages():
            return int(json.loads(file.read(int.from_bytes(file.read(8), "little")))["keys"]["shape"][1])

    def _keys_in(self, buffer: pa.Buffer) -> np.ndarray:
        data = memoryview(buffer)  # the safetensors library would copy the tensor into memory
        start = 8 + int.from_bytes(data[:8], "little")
        try:
            return np.frombuffer(data[start:], "<f2").reshape(json.loads(bytes(data[8:start]))["keys"]["shape"])
        except (ValueError, KeyError, TypeError):
            raise self._damaged(KEYS, "cannot be read") from None

    def check_keys(self, keys_ND: np.ndarray, rows_N: np.ndarray) -> np.ndarray:
        """Return `keys_ND`, which were read from these rows, if they pass their checksums."""
        if (key_crcs(keys_ND) != self.crcs_N[rows_N]).any():
            raise self._damaged(KEYS, "fails its checksum")
        return keys_ND

    def write(self, slices: Sequence["Slice"], provenance: Provenance, bank: Location | None = None) -> None:
        """Store the slices one after another. Given the `bank`, pixels go to its `pixels/`."""
        images = with_split_captions(pa.concat_tables(part.images() for part in slices), provenance.tag_separator)
        self._write_images(images, slices, bank)
        kinds = [IMAGES]
        if provenance.word_index:
            self._write_word_keys(slices)
            kinds += [ENTRIES, KEYS]
        if provenance.has_word_vectors:
            known = ChainMap(*(dict(segment.word_vectors()) for segment in {part.segment for part in slices}))
            tokens = [
                token for token in sorted(pc.unique(pc.list_flatten(images["tokens"])).to_pylist()) if token in known
            ]
            vectors = [known[token].astype("<f2").tobytes() for token in tokens]
            self.file(WORDS).write_table(pa.table([tokens, vectors], schema=WORD_SCHEMA), **_PARQUET)
            kinds.append(WORDS)
        self.checksums = {kind: digest(memoryview(self.data(kind))) for kind in kinds}

    def _write_images(self, images: pa.Table, slices: Sequence["Slice"], bank: Location | None) -> None:
        pixels = images["pixels"].drop_null() if bank else []
        if len(pixels):
            pairs = zip(images["pixels"], images["upload"].to_pylist(), strict=True)
            uploads = [digest(file_bytes.as_py()) if file_bytes.is_valid else upload for file_bytes, upload in pairs]
            changed = {"pixels": pa.nulls(len(images), pa.large_binary()), "upload": uploads}
            images = pa.table(dict(zip(images.column_names, images.columns, strict=True)) | changed, IMAGE_SCHEMA)
        self.file(IMAGES).write_table(images, **_PARQUET)
        # The files come after the table. If this writer dies, the table tells the clean-up which files were its own.
        for cell in pixels:
            assert bank
            write_upload(bank, cell.as_py())
        files = {upload: file for part in slices for upload, file in part.segment.files.items()}
        for upload in files.keys() & set(images["upload"].drop_null().to_pylist()):
            if digest(data := files[upload]()) != upload:
                raise InputError("an image's file changed while it was being stored; the bank is as it was")
            assert bank
            write_upload(bank, data)

    def _write_word_keys(self, slices: Sequence["Slice"]) -> None:
        entries = pa.concat_tables(part.entries() for part in slices)
        self.file(ENTRIES).write_table(entries, use_dictionary=ENTRY_SCHEMA.names[:-1], **_PARQUET)
        count, width = sum(part.size for part in slices), slices[0].segment.keys().shape[1]
        header = json.dumps({"keys": {"dtype": "F16", "shape": [count, width], "data_offsets": [0, 2 * count * width]}})
        header += " " * (-(8 + len(header)) % 64)
        with self.file(KEYS).publish() as file:
            file.write(len(header).to_bytes(8, "little") + header.encode())
            for part in slices:
                for keys_ND in part.key_chunks():
                    file.write(keys_ND.tobytes())


class BufferedSegment(Segment):
    """A segment that is held in memory and not yet written."""

    def __init__(self, entries: Entries) -> None:
        keys, self._word_vectors = entries.word_keys, entries.word_vectors
        self._keys_ND = np.zeros((0, 0), "<f2")
        if keys:
            order_N = np.lexsort((keys.position_N, keys.caption_N, keys.image_N))
            sizes = np.bincount(np.asarray(keys.image_N, np.int64), minlength=len(entries.images)).tolist()
            keys_ND = np.ascontiguousarray(keys.keys_ND, "<f2")
            columns = [keys.tokens_N, keys.spellings, keys.caption_N, keys.position_N, key_crcs(keys_ND)]
            self._entries = pa.table(columns, schema=ENTRY_SCHEMA).take(order_N)
            self._keys_ND = keys_ND[order_N]
        else:
            sizes = [sum(len(caption.split()) + 1 for caption in image.captions) for image in entries.images]
        self.files = {str(image.upload): image.pixels for image in entries.images if callable(image.pixels)}
        self._images = pa.Table.from_pylist(list(map(to_row, entries.images, sizes)), IMAGE_SCHEMA)
        if not (np.isfinite(self._keys_ND).all() and all(np.isfinite(image.vector).all() for image in entries.images)):
            raise InputError("the model gave keys or image vectors that are not finite: has its training diverged?")

    @classmethod
    def with_uploads(cls, part: "Slice", files: Mapping[str, Callable[[], bytes]], uploads: list[str | None]) -> Self:
        """Copy a slice, with its images naming these files in `pixels/`. `files` reads those that are new."""
        copy = cls(Entries([], word_vectors=part.segment.word_vectors()))
        place = IMAGE_SCHEMA.names.index("upload")
        copy._images = part.images().set_column(place, "upload", pa.array(uploads, pa.string()))
        copy.files = files
        if part.segment.key_width():
            copy._entries = part.entries()
            copy._keys_ND = np.concatenate(list(part.key_chunks()))
        return copy

    def word_vectors(self) -> Mapping[int, np.ndarray]:
        return self._word_vectors

    def images(self, columns: Sequence[str] | None = None, by_page: bool = False) -> pa.Table:
        return self._images.select(columns or IMAGE_SCHEMA.names)

    def entries(self) -> pa.Table:
        return self._entries

    def keys(self) -> np.ndarray:
        return self._keys_ND

    def key_width(self) -> int | None:
        return self._keys_ND.shape[1] or None

    def check_keys(self, keys_ND: np.ndarray, rows_N: np.ndarray) -> np.ndarray:
        return keys_ND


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
        """Return the segment's row of each of these images' entries."""
        shifts_I = self.starts_I - (np.cumsum(self.sizes_I) - self.sizes_I)
        return np.arange(self.size) + np.repeat(shifts_I, self.sizes_I)

    def images(self, columns: Sequence[str] | None = None) -> pa.Table:
        return self.segment.images(columns).take(self.rows_I)

    def entries(self) -> pa.Table:
        return self.segment.entries().take(self.entry_rows())

    def key_chunks(self) -> Iterator[np.ndarray]:
        """Its keys, verified, a few thousand at a time."""
        keys_ND, rows_N = self.segment.keys(), self.entry_rows()
        for chunk_N in np.split(rows_N, range(CHUNK_KEYS, len(rows_N), CHUNK_KEYS)):
            yield self.segment.check_keys(keys_ND[chunk_N], chunk_N)
