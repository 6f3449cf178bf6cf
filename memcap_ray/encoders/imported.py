"""Encoders that look a dataset's images up in another tool's output, and the reader of bottom-up features.

Bottom-up features (Anderson et al. 2018) come as TSV or npz files, and are read one image at a time.
"""

import base64
import codecs
import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.dataset import Example
from memcap_ray.encoders.base import Features

_COCO_NUMBER = re.compile(r"^(?:COCO_[a-z]+\d{4}_)?0*(?=\d+$)")


class ImportedEncoder(ABC):
    """Encodes a dataset's examples by looking them up in the source. It cannot encode bare pixels."""

    fingerprint: str
    """A hash of the type of features and not of the file, so that a model fits any dataset with that type.

    `sync_with_source` detects changes to the file.
    """

    def __init__(self, kind: str, source: str, tag: str, max_regions: int) -> None:
        self.kind, self.source, self.max_regions = kind, Location(source).path, max_regions
        if not self.source.exists():
            raise InputError(f"the encoder's source {self.source} does not exist")
        self.feature_type = f"{kind} {max_regions} {tag!r}"

    @abstractmethod
    def encode_examples(self, examples: Sequence[Example]) -> list[Features | InputError]: ...

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        raise InputError(
            f"this model was trained on imported {self.kind} features, which memcap cannot compute from pixels: "
            "import the images' features into a dataset with `memcap extract`, and caption them by id"
        )

    def key_of(self, example: Example, keys: Container[str]) -> str:
        """Return the image's key in the source: its id, or else its file's name, stem or COCO number."""
        names = [example.id]
        for file in map(PurePosixPath, filter(None, [example.id, example.image])):
            names += [file.name, file.stem, _COCO_NUMBER.sub("", file.stem)]
        for name in names:
            if name in keys:
                return name
        tried = ", ".join(map(repr, dict.fromkeys(names)))
        raise InputError(f"{self.source} has nothing for image {example.id} (looked for {tried})")


def source_files(source: Path) -> list[Path]:
    """The source itself, or the visible files directly inside it."""
    if not source.is_dir():
        return [source]
    return sorted(file for file in source.iterdir() if file.is_file() and not file.name.startswith("."))


TSV_COLUMNS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
VECTOR_NAMES = ("features", "feat", "x")
BOX_NAMES = ("boxes", "bbox")
_READ_ERRORS = (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error)

Arrays = tuple[np.ndarray, np.ndarray | None]
"""An image's vectors, and its boxes as fractions of its size if the source has both."""


class TsvRow(NamedTuple):
    file: Path
    line: int
    offset: int

    def __str__(self) -> str:
        return f"{self.file} line {self.line}"

    def read(self) -> Arrays:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            fields = file.readline().strip().split(b"\t")
        if len(fields) != len(TSV_COLUMNS):
            raise ValueError(f"it has {len(fields)} columns, not the 6 of {', '.join(TSV_COLUMNS)}")
        width, height, count = float(fields[1]), float(fields[2]), int(fields[3])
        # The original script, run under Python 3, writes the arrays as b'...'.
        boxes, vectors = (np.frombuffer(base64.b64decode(text.removeprefix(b"b'")), "<f4") for text in fields[4:])
        if count < 1 or len(boxes) != 4 * count or len(vectors) % count:
            raise ValueError(f"num_boxes is {count}, but it holds {len(boxes)} coordinates and {len(vectors)} values")
        return vectors.reshape(count, -1), _fractions(boxes.reshape(count, 4), width, height)


class NpzFile(NamedTuple):
    """One image's own file."""

    file: Path

    def __str__(self) -> str:
        return str(self.file)

    def read(self) -> Arrays:
        with _open_npz(self.file) as arrays:
            vectors_MD, boxes_M4 = _first(arrays, VECTOR_NAMES), _first(arrays, BOX_NAMES)
            if vectors_MD is None:
                raise ValueError(f"it has no array named {' or '.join(VECTOR_NAMES)}, only {', '.join(arrays)}")
            if boxes_M4 is None or "image_w" not in arrays or "image_h" not in arrays:
                return vectors_MD, None
            return vectors_MD, _fractions(boxes_M4, arrays["image_w"].item(), arrays["image_h"].item())


class NpzMember(NamedTuple):
    """One image's array in a file that holds many."""

    file: Path
    name: str
    arrays: Mapping[str, np.ndarray]

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"

    def read(self) -> Arrays:
        return self.arrays[self.name], None


StoredArrays = TsvRow | NpzFile | NpzMember


class BottomUpEncoder(ImportedEncoder):
    def __init__(self, source: str, tag: str, max_regions: int) -> None:
        super().__init__("bottom_up", source, tag, max_regions)
        first = next(self._entries(), None)
        if first is None:
            raise InputError(f"{self.source} holds no features: expected .tsv or .npz files")
        self.width = _read(first[1])[0].shape[1]
        self.fingerprint = digest(f"{self.feature_type} {self.width}")

    def _entries(self) -> Iterator[tuple[str, StoredArrays]]:
        for file in source_files(self.source):
            try:
                if file.suffix == ".npz" and file == self.source:
                    arrays = _open_npz(file)
                    if any(name in arrays for name in VECTOR_NAMES):
                        raise ValueError("it holds one image's features; give the folder of such files")
                    yield from ((name, NpzMember(file, name, arrays)) for name in arrays)
                elif file.suffix == ".npz":
                    yield file.stem, NpzFile(file)
                elif ".tsv" in file.suffixes or file == self.source:  # the published shards end in .tsv.0 and .tsv.1
                    yield from _tsv_rows(file)
            except _READ_ERRORS as error:
                raise InputError(f"cannot read features from {file}: {error}") from None

    @cached_property
    def _index(self) -> dict[str, StoredArrays]:
        """Each image's entry, by key. An extraction that was resumed repeats rows, and the last one counts."""
        return dict(self._entries())

    def encode_examples(self, examples: Sequence[Example]) -> list[Features | InputError]:
        index = self._index
        results: list[Features | InputError] = []
        for example in examples:
            try:
                results.append(self._features(index[self.key_of(example, index)]))
            except InputError as error:
                results.append(error)
        return results

    def _features(self, entry: StoredArrays) -> Features:
        vectors_MD, boxes_M4 = _read(entry)
        if vectors_MD.shape[1] != self.width:
            raise InputError(f"{entry} has vectors of width {vectors_MD.shape[1]}, but the first had {self.width}")
        kept = slice(self.max_regions)
        return Features.of(vectors_MD[kept], boxes_M4=None if boxes_M4 is None else boxes_M4[kept])


def _read(entry: StoredArrays) -> Arrays:
    try:
        vectors_MD, boxes_M4 = entry.read()
        if vectors_MD.ndim != 2 or not vectors_MD.size or vectors_MD.dtype.kind not in "fiu":
            raise ValueError(f"expected numbers, a row for each region, but got {vectors_MD.dtype} {vectors_MD.shape}")
        if boxes_M4 is not None and len(boxes_M4) != len(vectors_MD):
            raise ValueError(f"it has {len(boxes_M4)} boxes for {len(vectors_MD)} vectors")
        if not (np.abs(vectors_MD) <= np.finfo(np.float16).max).all():
            raise ValueError("it has values that are NaN, or too large to store as fp16")
    except _READ_ERRORS as error:
        raise InputError(f"cannot read features from {entry}: {error}") from None
    return vectors_MD, boxes_M4


def _tsv_rows(path: Path) -> Iterator[tuple[str, TsvRow]]:
    offset = 0
    with path.open("rb", buffering=1 << 22) as file:
        for number, line in enumerate(file, 1):
            key = line[:1024].partition(b"\t")[0].removeprefix(codecs.BOM_UTF8).decode().strip()
            if key and key != TSV_COLUMNS[0]:
                yield key, TsvRow(path, number, offset)
            offset += len(line)


def _open_npz(file: Path) -> np.lib.npyio.NpzFile:
    return np.lib.npyio.NpzFile(file, allow_pickle=False)  # type: ignore[arg-type]  # it takes a path too


def _first(arrays: Mapping[str, np.ndarray], names: Sequence[str]) -> np.ndarray | None:
    return next((arrays[name] for name in names if name in arrays), None)


def _fractions(boxes_M4: np.ndarray, width: float, height: float) -> np.ndarray:
    if not (width > 0 and height > 0 and boxes_M4.shape[1:] == (4,) and np.isfinite(boxes_M4).all()):
        raise ValueError(f"its boxes must be rows of 4 numbers, in an image of positive size (got {width}x{height})")
    return (boxes_M4 / [width, height, width, height]).clip(0, 1)
