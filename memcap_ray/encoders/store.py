"""A dataset's features: encoding its examples, and storing them as fp16 Parquet by encoder and image content hash.

For imported features, a model records their type and each store records its own source file. So the model works on any
dataset with that type, and a store whose source has changed is emptied.
"""

import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST, Manifest
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, digest
from memcap_ray.core.threads import map_ahead
from memcap_ray.data.dataset import Dataset, Example, open_parquet
from memcap_ray.encoders.base import Encoder, Features, encode_images, load_for
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.encoders.imported import ImportedEncoder, source_files
from memcap_ray.encoders.misread import misread_among

GROUP_ROWS = 32
"""Rows in a Parquet row group: the smallest unit that is read, and that training shuffles."""

_PARQUET = {"row_group_size": GROUP_ROWS, "compression": "none", "use_dictionary": False, "write_statistics": False}
_BY_PIXEL_RULE = b"pixel rule"
"""Marks a file whose images were read by the pixel rule. Earlier releases misread some."""
MISREAD = "misread.json"

# Arrays are little-endian bytes, which Parquet reads many times faster than lists of numbers.
SCHEMA = pa.schema(
    [
        ("hash", pa.string()),
        ("regions", pa.int32()),
        ("vectors", pa.large_binary()),
        ("image", pa.binary()),
        ("boxes", pa.binary()),
        ("phrases", pa.list_(pa.string())),
        ("sketch", pa.binary()),  # older files lack this column
        ("crc", pa.uint32()),  # and this one
    ],
    {_BY_PIXEL_RULE: b"yes"},
)


class FeaturesManifest(Manifest):
    KIND = "feature store"

    encoder_fingerprint: str


class MisreadRecord(Manifest):
    KIND = "list of misread images"

    checked: str
    """A hash of the dataset and of the files that were checked."""
    hashes: list[str]


class Address(NamedTuple):
    """The file and row of an image's features. A worker that is given addresses needs no index."""

    file: str
    row: int


class FeatureStore:
    """One encoder's features for one dataset."""

    def __init__(self, dataset: Dataset, fingerprint: str) -> None:
        self.location = dataset.location / "features" / fingerprint
        self.dataset, self.fingerprint = dataset, fingerprint
        if (self.location / MANIFEST).exists():
            FeaturesManifest.read(self.location)

    def _parts(self) -> list[Location]:
        return [file for file in self.location.children() if file.name.endswith(".parquet")]

    @cached_property
    def addresses(self) -> dict[str, Address]:
        """Each image's address by content hash. It is cached until this object writes."""
        current: dict[str, Address] = {}
        older: dict[str, Address] = {}
        for part in self._parts():
            name = part.name
            with _open_part(part) as parquet:
                table = current if _BY_PIXEL_RULE in (parquet.schema_arrow.metadata or ()) else older
                for row, key in enumerate(parquet.read(["hash"])["hash"].to_pylist()):
                    table[key] = Address(name, row)
        for key in self._misread(older) if older else ():
            older.pop(key, None)
        return older | current if older else current

    def _misread(self, older: dict[str, Address]) -> list[str]:
        """Return the hashes of the images whose features an earlier release made from the wrong pixels."""
        names = sorted({address.file for address in older.values()})
        checked = digest(self.dataset.manifest.fingerprint, *names)
        with suppress(InputError):
            if (record := MisreadRecord.read(self.location, MISREAD)).checked == checked:
                return record.hashes
        log.info("Checking the %d images whose features an earlier release stored in %s", len(older), self.location)
        files = {example.hash: example.image for example in self.dataset.examples() if example.image}
        hashes = []
        for name in names:
            with _open_part(self.location / name) as parquet:
                rows = parquet.read(["hash", "sketch"]).to_pylist()
            hashes += misread_among(
                {row["hash"]: (files[row["hash"]], row.get("sketch")) for row in rows if row["hash"] in files}
            )
        if hashes:
            log.warning(
                "Warning: an earlier release misread %d images, such as %s, so their stored features are not used. "
                "Train a model that learnt from them again, and run `memcap memory rebuild` on a bank that holds them",
                *(len(hashes), files[hashes[0]]),
            )
        with suppress(OSError):  # a store that cannot be written is checked each time
            MisreadRecord(checked=checked, hashes=hashes).write(self.location, MISREAD)
        return hashes

    def write(self, features: Mapping[str, Features]) -> None:
        """Publish one more file, of features by content hash. Any number of processes may write at once."""
        if not (self.location / MANIFEST).exists():
            FeaturesManifest(encoder_fingerprint=self.fingerprint).write(self.location)
        table = pa.Table.from_pylist([to_row(key, image) for key, image in features.items()], SCHEMA)
        file = self.location / f"part-{digest(*features)[:16]}.parquet"
        file.write_table(table, **_PARQUET)
        vars(self).pop("addresses", None)

    def keep_only(self, hashes: set[str]) -> None:
        """Erase the features of every other image."""
        for part in self._parts():
            with _open_part(part) as parquet:
                kept_I = pc.is_in(parquet.read(["hash"])["hash"], pa.array(list(hashes), pa.string()))
                if pc.all(kept_I).as_py():
                    continue
                kept = parquet.read().filter(kept_I)
            if len(kept):
                part.write_table(kept, **_PARQUET)
            else:
                part.delete()
        vars(self).pop("addresses", None)

    def locate(self, hashes: Sequence[str]) -> list[Address]:
        try:
            return [self.addresses[key] for key in hashes]
        except KeyError:
            raise InputError(f"{self.location} lacks some images' features: run `memcap extract`") from None

    def read(self, hashes: Sequence[str]) -> list[Features]:
        return read_features(self.location, self.locate(hashes))

    def of_examples(self, examples: Sequence[Example]) -> list[Features]:
        """Return the examples' features, each with its image's file, content hash and facts."""
        pairs = zip(examples, self.read([example.hash for example in examples]), strict=True)
        return [
            replace(features, source=example.image or None, hash=example.hash, facts=example.facts)
            for example, features in pairs
        ]

    def phrases(self, hashes: set[str]) -> Iterator[str]:
        """Yield every region phrase of these images."""
        for part in self._parts():
            with _open_part(part) as parquet:
                rows = parquet.read(["hash", "phrases"]).to_pylist()
            yield from (phrase for row in rows if row["hash"] in hashes for phrase in row["phrases"] or ())


def read_features(folder: Location, addresses: Sequence[Address]) -> list[Features]:
    """Return the features at these addresses, reading each row group once."""
    wanted: dict[str, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for name, row in addresses:
        wanted[name][row // GROUP_ROWS].add(row)
    by_address = {}
    for name, groups in wanted.items():
        with _open_part(folder / name) as parquet:
            for group, rows in groups.items():
                table = parquet.read_row_group(group, use_threads=False)
                for row in rows:
                    by_address[name, row] = from_row(table.slice(row % GROUP_ROWS, 1).to_pylist()[0])
    return [by_address[name, row] for name, row in addresses]


def _open_part(file: Location) -> AbstractContextManager[pq.ParquetFile]:
    required = [name for name in SCHEMA.names if name not in ("sketch", "crc")]
    return open_parquet(file, required, "delete it and run `memcap extract`")


def to_row(key: str, features: Features) -> dict[str, Any]:
    row = {
        "hash": key,
        "regions": len(features.vectors_MD),
        "vectors": features.vectors_MD.astype("<f2").tobytes(),
        "image": features.image_G.astype("<f2").tobytes(),
        "boxes": None if features.boxes_M4 is None else features.boxes_M4.astype("<f4").tobytes(),
        "phrases": features.phrases,
        "sketch": features.sketch,
    }
    return row | {"crc": _crc(row)}


def _crc(row: dict[str, Any]) -> int:
    crc = zlib.crc32(json.dumps([row["hash"], row["regions"], row["phrases"]]).encode())
    for name in ("vectors", "image", "boxes", "sketch"):
        crc = zlib.crc32(row[name] or b"", crc)
    return crc


def from_row(row: dict[str, Any]) -> Features:
    """Raises `ValueError` if the row is not what was written."""
    if "crc" in row and row["crc"] != _crc(row):
        raise ValueError("an image's features fail their checksum")
    return Features(
        np.frombuffer(row["vectors"], "<f2").reshape(row["regions"], -1),
        np.frombuffer(row["image"], "<f2"),
        None if row["boxes"] is None else np.frombuffer(row["boxes"], "<f4").reshape(-1, 4),
        row["phrases"],
        row.get("sketch"),
    )


def encode_examples(encoder: Encoder, examples: Sequence[Example]) -> list[Features | InputError]:
    """Return each example's features or its error, for any kind of encoder. A bad image fails alone."""
    if isinstance(encoder, ImportedEncoder):
        return encoder.encode_examples(examples)

    def load(example: Example) -> Image.Image | InputError:
        if not example.image:
            return InputError(f"image {example.id} has no file, so only encoder.kind=bottom_up can serve it")
        try:
            return load_for(encoder, example.image)
        except InputError as error:
            return error

    loaded = list(map_ahead(load, examples))
    features = iter(encode_images(encoder, [image for image in loaded if not isinstance(image, InputError)]))
    return [image if isinstance(image, InputError) else next(features) for image in loaded]


RECORD = "source.json"


class SourceRecord(Manifest):
    KIND = "feature source"

    source: str
    stamp: str
    """A hash of the files' sizes and times. While it is unchanged, their contents are not hashed again."""
    content: str


def sync_with_source(store: FeatureStore, config: EncoderConfig, *, from_model: bool) -> EncoderConfig:
    """Empty the store if its source has changed, and return the config with which to fill it.

    Call this before asking what the store holds. `from_model` says that the config came from a model. It then names the
    source of that model's training set, so the store's own source is used instead. A config that the user gave replaces
    the store's source.
    """
    if config.reads_pixels_alone:
        return config
    recorded = SourceRecord.read(store.location, RECORD) if (store.location / RECORD).exists() else None
    source = recorded.source if recorded and from_model else str(config.source)
    path = Location(source).path
    if path.exists():
        _refresh(store, path, recorded)
    elif recorded is None or recorded.source != source:  # a dataset that moved away from its source keeps its features
        raise InputError(
            f"{source} does not exist: import this dataset's {config.kind} features with "
            "`memcap extract DATASET --config CONFIG`, where the config's encoder.source names their file"
        )
    return config.model_copy(update={"source": source})


def _refresh(store: FeatureStore, source: Path, recorded: SourceRecord | None) -> None:
    """Record the source's state, and delete the stored features if its contents have changed."""
    files = source_files(source)
    stamp = digest(str(source), *(f"{file.name} {file.stat().st_size} {file.stat().st_mtime_ns}\n" for file in files))
    if recorded and recorded.stamp == stamp:
        return
    log.info("Reading this dataset's features from %s", source)
    # In a folder, a file's name can be its image's id.
    content = digest(*(f"{file.relative_to(source)} {_file_digest(file)}\n" for file in files))
    if recorded is None or recorded.content != content:
        if recorded:
            log.info("It is not what the stored features were imported from, so they are imported again")
        for part in store.location.children():
            if part.name.endswith(".parquet"):
                part.delete()
        vars(store).pop("addresses", None)
    SourceRecord(source=str(source), stamp=stamp, content=content).write(store.location, RECORD)


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
