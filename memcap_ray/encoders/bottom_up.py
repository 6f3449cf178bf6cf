"""Precomputed region features in the bottom-up formats (Anderson et al. 2018), read one image at a time."""

import base64
import codecs
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import digest
from memcap_ray.data.dataset import Example
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.encoders.imported import ImportedEncoder, source_files

TSV_COLUMNS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
VECTOR_NAMES = ("features", "feat", "x")
BOX_NAMES = ("boxes", "bbox")
_DAMAGE = (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error)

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


Entry = TsvRow | NpzFile | NpzMember


class BottomUpFeatures(ImportedEncoder):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        first = next(self._entries(), None)
        if first is None:
            raise InputError(f"{self.source} holds no features: expected .tsv or .npz files")
        self.width = _read(first[1])[0].shape[1]
        self.fingerprint = digest(f"{self.sort} {self.width}")

    def _entries(self) -> Iterator[tuple[str, Entry]]:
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
            except _DAMAGE as error:
                raise InputError(f"cannot read features from {file}: {error}") from None

    @cached_property
    def _index(self) -> dict[str, Entry]:
        """Where each image lies. An extraction that was resumed repeats rows, and the last one counts."""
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

    def _features(self, entry: Entry) -> Features:
        vectors_MD, boxes_M4 = _read(entry)
        if vectors_MD.shape[1] != self.width:
            raise InputError(f"{entry} has vectors of width {vectors_MD.shape[1]}, but the first had {self.width}")
        kept = slice(self.config.max_regions)
        return Features.of(vectors_MD[kept], boxes_M4=None if boxes_M4 is None else boxes_M4[kept])


def _read(entry: Entry) -> Arrays:
    try:
        vectors_MD, boxes_M4 = entry.read()
        if vectors_MD.ndim != 2 or not vectors_MD.size or vectors_MD.dtype.kind not in "fiu":
            raise ValueError(f"expected numbers, a row for each region, but got {vectors_MD.dtype} {vectors_MD.shape}")
        if boxes_M4 is not None and len(boxes_M4) != len(vectors_MD):
            raise ValueError(f"it has {len(boxes_M4)} boxes for {len(vectors_MD)} vectors")
        if not (np.abs(vectors_MD) <= np.finfo(np.float16).max).all():
            raise ValueError("it has values that are NaN, or too large to store as fp16")
    except _DAMAGE as error:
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
