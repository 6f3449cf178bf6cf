"""The dataset store: its splits, a manifest, one Parquet row for each image, and export as JSON Lines."""

import heapq
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST, Manifest
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.data.pixels import USUAL_RULE, PixelRule

SPLITS = ("train", "val", "test")
SPELLINGS = {
    **dict.fromkeys(["train", "training", "restval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def hashed_split(key: str) -> str:
    """Choose a split by hash: 80% train, 10% val and 10% test. Adding images therefore never moves one."""
    return {8: "val", 9: "test"}.get(int(digest("split ", key), 16) % 10, "train")


def split_in_name(file_name: str) -> str | None:
    """The split that a name such as captions_val2017.json gives, if it gives exactly one."""
    named = {SPELLINGS[word] for word in re.findall("[a-z]+", file_name.lower()) if word in SPELLINGS}
    return named.pop() if len(named) == 1 else None


SKIPPED = "skipped.jsonl"
"""Lists the images that the import left out."""
SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("image", pa.string()),
        ("hash", pa.string()),
        ("captions", pa.list_(pa.string())),
        ("split", pa.string()),
        ("truth", pa.string()),
    ]
)


@dataclass(frozen=True)
class Example:
    id: str
    image: str
    """The file's absolute path or URI. Empty when the dataset has imported features and no pixels."""
    hash: str
    """`digest` of the file's bytes."""
    captions: list[str]
    split: str
    truth: dict[str, Any] | None = None
    """What a generated scene really holds."""


class DatasetManifest(Manifest):
    KIND = "dataset"
    IN_A_RUN = "dataset"

    name: str
    """The source name. A bank identifies an image by this and its id."""
    fingerprint: str
    splits: dict[str, int]
    captions: int
    table: str
    pixels: PixelRule = USUAL_RULE


class Dataset:
    """An imported dataset's folder."""

    def __init__(self, where: Where) -> None:
        self.location = Location(where)
        if self.location.exists() and not self.location.is_folder():
            raise InputError(
                f"{self.location} is a file, and a dataset is the folder that `memcap data import` makes of it"
            )
        self.manifest = DatasetManifest.read(self.location)

    @property
    def name(self) -> str:
        return self.manifest.name

    @classmethod
    def write(cls, where: Where, name: str, examples: Iterable[Example], pixels: PixelRule = USUAL_RULE) -> Self:
        """Store the examples, replacing the dataset that is there. Its features stay, being keyed by content."""
        location = Location(where)
        previous = DatasetManifest.read(location).table if (location / MANIFEST).exists() else None
        batches: list[pa.RecordBatch] = []
        splits: Counter[str] = Counter()
        fingerprint, captions = digest(name, "" if pixels == USUAL_RULE else pixels.model_dump_json()), 0
        for batch in batched(examples, 8192):
            batches.append(pa.RecordBatch.from_pylist([_row(example, location) for example in batch], SCHEMA))
            splits.update(example.split for example in batch)
            captions += sum(len(example.captions) for example in batch)
            fingerprint = digest(fingerprint, json.dumps([(e.id, e.hash, e.captions, e.split) for e in batch]))
        if not batches:
            raise InputError("the dataset would have no images")
        table = f"examples-{fingerprint[:12]}.parquet"
        (location / table).write_table(pa.Table.from_batches(batches), row_group_size=8192)
        manifest = DatasetManifest(
            name=name, fingerprint=fingerprint, splits=splits, captions=captions, table=table, pixels=pixels
        )
        manifest.write(location)
        if previous and previous != table:
            (location / previous).delete()
        return cls(location)

    def count(self, split: str | None = None) -> int:
        """How many images a split has; None or "all" means every split. An unknown split is an error."""
        splits = self.manifest.splits
        if split in (None, "all"):
            return sum(splits.values())
        if split not in splits:
            raise InputError(f"the dataset at {self.location} has no {split!r} split; it has {', '.join(splits)}")
        return splits[split]

    def examples(self, split: str | None = None) -> Iterator[Example]:
        """Stream a split's examples in their stored order."""
        self.count(split)
        with open_parquet(self.location / self.manifest.table, SCHEMA.names, "import the dataset again") as parquet:
            for batch in parquet.iter_batches(8192):
                rows = batch if split in (None, "all") else batch.filter(pc.field("split") == split)
                yield from (_example(row, self.location) for row in rows.to_pylist())

    def find(self, ids: Sequence[str]) -> list[Example]:
        """Return the examples with these ids, in this order."""
        wanted = set(ids)
        found = {example.id: example for example in self.examples() if example.id in wanted}
        if missing := [one for one in ids if one not in found]:
            raise InputError(f"the dataset at {self.location} has no image with id {missing[0]!r}")
        return [found[one] for one in ids]

    def sample(self, split: str | None, limit: int | None) -> list[Example]:
        """At most `limit` examples, chosen by content hash: spread over the file, and nested as `limit` grows."""
        if limit is None or limit >= self.count(split):
            return list(self.examples(split))
        return heapq.nsmallest(limit, self.examples(split), key=lambda example: (example.hash, example.id))


@contextmanager
def open_parquet(file: Location, columns: Sequence[str], remedy: str) -> Iterator[pq.ParquetFile]:
    """Open a stored Parquet file. Damage, found now or while reading, is an InputError that ends with `remedy`."""
    try:
        with file.open() as stream, file.naming_outages():
            parquet = pq.ParquetFile(stream)
            if missing := [name for name in columns if name not in parquet.schema_arrow.names]:
                raise ValueError(f"it has no column {missing[0]!r}")
            yield parquet
    except (pa.ArrowException, OSError, ValueError, LookupError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"cannot read {file} ({reason}). If it is damaged, {remedy}") from None


def _row(example: Example, folder: Location) -> dict[str, Any]:
    # Images inside the dataset's folder are stored relative to it, so that the folder can move.
    image = example.image.replace(f"{folder}/", "./", 1) if example.image.startswith(f"{folder}/") else example.image
    return {**vars(example), "image": image, "truth": example.truth and json.dumps(example.truth)}


def _example(row: dict[str, Any], folder: Location) -> Example:
    image = f"{folder}{row['image'][1:]}" if row["image"].startswith("./") else row["image"]
    return Example(**{**row, "image": image, "truth": row["truth"] and json.loads(row["truth"])})


def export_lines(dataset: Dataset, split: str | None = None) -> Iterator[str]:
    """Yield the dataset as JSON Lines. Importing them under the same name gives the same dataset."""
    for example in dataset.examples(split):
        fields = {"id": example.id, "image": example.image, "captions": example.captions, "split": example.split}
        yield json.dumps({**fields, "truth": example.truth} if example.truth else fields, ensure_ascii=False) + "\n"
