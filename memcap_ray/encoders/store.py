"""Features on disk: fp16 Parquet inside the dataset's folder, keyed by encoder fingerprint and image content hash."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST, Manifest
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.dataset import Dataset, open_parquet
from memcap_ray.encoders.base import Features

GROUP_ROWS = 32
"""Rows in a Parquet row group: the smallest unit that is read, and that training shuffles."""

# Arrays are little-endian bytes, which Parquet reads many times faster than lists of numbers.
SCHEMA = pa.schema(
    [
        ("hash", pa.string()),
        ("regions", pa.int32()),
        ("vectors", pa.large_binary()),
        ("image", pa.binary()),
        ("boxes", pa.binary()),
        ("phrases", pa.list_(pa.string())),
        ("sketch", pa.binary()),  # older files lack it
    ]
)


class FeaturesManifest(Manifest):
    KIND = "feature store"

    encoder_fingerprint: str


class Address(NamedTuple):
    """The file and row of an image's features. A worker that is given addresses needs no index."""

    file: str
    row: int


class FeatureStore:
    """One encoder's features for one dataset."""

    def __init__(self, dataset: Dataset, fingerprint: str) -> None:
        self.location = dataset.location / "features" / fingerprint
        self.fingerprint = fingerprint
        if (self.location / MANIFEST).exists():
            FeaturesManifest.read(self.location)

    def _parts(self) -> list[Location]:
        return [file for file in self.location.children() if file.name.endswith(".parquet")]

    @cached_property
    def addresses(self) -> dict[str, Address]:
        """Each image's address by content hash. It is cached until this object writes."""
        found = {}
        for part in self._parts():
            name = part.name
            with _open_part(part) as parquet:
                for row, key in enumerate(parquet.read(["hash"])["hash"].to_pylist()):
                    found[key] = Address(name, row)
        return found

    def write(self, features: Mapping[str, Features]) -> None:
        """Publish one more file, of features by content hash. Any number of processes may write at once."""
        if not (self.location / MANIFEST).exists():
            FeaturesManifest(encoder_fingerprint=self.fingerprint).write(self.location)
        table = pa.Table.from_pylist([_row(key, one) for key, one in features.items()], SCHEMA)
        file = self.location / f"part-{digest(*features)[:16]}.parquet"
        file.write_table(
            table, row_group_size=GROUP_ROWS, compression="none", use_dictionary=False, write_statistics=False
        )
        self.__dict__.pop("addresses", None)

    def locate(self, hashes: Sequence[str]) -> list[Address]:
        try:
            return [self.addresses[key] for key in hashes]
        except KeyError:
            raise InputError(f"{self.location} lacks some images' features: run `memcap extract`") from None

    def read(self, hashes: Sequence[str]) -> list[Features]:
        return read_features(self.location, self.locate(hashes))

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
    found = {}
    for name, groups in wanted.items():
        with _open_part(folder / name) as parquet:
            for group, rows in groups.items():
                table = parquet.read_row_group(group, use_threads=False)
                for row in rows:
                    found[name, row] = _features(table.slice(row % GROUP_ROWS, 1).to_pylist()[0])
    return [found[name, row] for name, row in addresses]


def _open_part(file: Location) -> AbstractContextManager[pq.ParquetFile]:
    required = [name for name in SCHEMA.names if name != "sketch"]
    return open_parquet(file, required, "delete it and run `memcap extract`")


def _row(key: str, features: Features) -> dict[str, Any]:
    return {
        "hash": key,
        "regions": len(features.vectors_MD),
        "vectors": features.vectors_MD.astype("<f2").tobytes(),
        "image": features.image_G.astype("<f2").tobytes(),
        "boxes": None if features.boxes_M4 is None else features.boxes_M4.astype("<f4").tobytes(),
        "phrases": features.phrases,
        "sketch": features.sketch,
    }


def _features(row: dict[str, Any]) -> Features:
    return Features(
        np.frombuffer(row["vectors"], "<f2").reshape(row["regions"], -1),
        np.frombuffer(row["image"], "<f2"),
        None if row["boxes"] is None else np.frombuffer(row["boxes"], "<f4").reshape(-1, 4),
        row["phrases"],
        row.get("sketch"),
    )
