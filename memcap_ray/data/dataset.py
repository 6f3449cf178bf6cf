"""The dataset store: its splits, a manifest, one Parquet row for each image, and export as JSON Lines."""

import heapq
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic_core import to_json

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
    return {8: "val", 9: "test"}.get(hashed_number(key) % 10, "train")


def hashed_number(key: str) -> int:
    return int(digest("split ", key), 16)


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
FACTS_SCHEMA = pa.schema([("facts", pa.string()), ("group", pa.string())])
"""Two more nullable columns, the first of JSON. They have a file of their own, with the same rows in the same order,
because a memcap that does not know them would fail at an extra column, but ignores an extra file."""
_REMEDY = "import the dataset again"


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
    facts: dict[str, str] = field(default_factory=dict)
    """The other cells of its row in the source, such as its brand, by their column's name."""
    group: str | None = None
    """Its cell in the group column or, without one, the product or record whose other photos share its split."""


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
    facts: list[str] = []  # noqa: RUF012
    """The names of the examples' facts, in the order of their columns."""
    facts_table: str | None = None
    """None if no example has a fact or a group."""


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
        previous = DatasetManifest.read(location) if (location / MANIFEST).exists() else None
        batches: list[pa.RecordBatch] = []
        fact_batches: list[pa.RecordBatch] = []
        splits: Counter[str] = Counter()
        fact_names: dict[str, str] = {}
        fingerprint, captions = digest(name, "" if pixels == USUAL_RULE else pixels.model_dump_json()), 0
        for batch in batched(examples, 8192):
            batches.append(pa.RecordBatch.from_pylist([_row(example, location) for example in batch], SCHEMA))
            facts = [to_json(example.facts) if example.facts else None for example in batch]
            fact_batches.append(pa.record_batch([facts, [example.group for example in batch]], FACTS_SCHEMA))
            splits.update(example.split for example in batch)
            captions += sum(len(example.captions) for example in batch)
            identities = [(example.id, example.hash, example.captions, example.split) for example in batch]
            fingerprint = digest(fingerprint, json.dumps(identities))
            if any(facts):
                fingerprint = digest(fingerprint, b"\n".join(fact or b"" for fact in facts))
                for example in batch:
                    fact_names |= example.facts
        if not batches:
            raise InputError("the dataset would have no images")
        table, facts_table = f"examples-{fingerprint[:12]}.parquet", None
        (location / table).write_table(pa.Table.from_batches(batches), row_group_size=8192)
        if any(column.null_count < len(column) for batch in fact_batches for column in batch.columns):
            facts_table = f"facts-{fingerprint[:12]}.parquet"
            (location / facts_table).write_table(pa.Table.from_batches(fact_batches), row_group_size=8192)
        DatasetManifest(
            name=name,
            fingerprint=fingerprint,
            splits=splits,
            captions=captions,
            table=table,
            pixels=pixels,
            facts=list(fact_names),
            facts_table=facts_table,
        ).write(location)
        for old in (previous.table, previous.facts_table) if previous else ():
            if old and old not in (table, facts_table):
                (location / old).delete()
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
        self.count(split)  # refuses an unknown split
        fact_batches = self._facts_and_groups()
        with open_parquet(self.location / self.manifest.table, SCHEMA.names, _REMEDY) as parquet:
            for batch in parquet.iter_batches(8192):
                columns = batch.schema.names
                if (facts := next(fact_batches)) is not None:
                    batch = pa.record_batch([*batch.columns, *facts.columns], [*columns, *FACTS_SCHEMA.names])
                rows = batch if split in (None, "all") else batch.filter(pc.field("split") == split)
                yield from (_example(row, self.location) for row in rows.to_pylist())

    def _facts_and_groups(self) -> Iterator[pa.RecordBatch | None]:
        """Yield the facts and groups for each batch of the main table, or None for each if there are none."""
        if self.manifest.facts_table is None:
            yield from repeat(None)
            return
        with open_parquet(self.location / self.manifest.facts_table, FACTS_SCHEMA.names, _REMEDY) as parquet:
            if parquet.metadata.num_rows != self.count():
                raise ValueError("it does not have a row for each image")
            yield from parquet.iter_batches(8192)

    def find(self, ids: Sequence[str]) -> list[Example]:
        """Return the examples with these ids, in this order."""
        wanted = set(ids)
        by_id = {example.id: example for example in self.examples() if example.id in wanted}
        if missing := [id for id in ids if id not in by_id]:
            raise InputError(f"the dataset at {self.location} has no image with id {missing[0]!r}")
        return [by_id[id] for id in ids]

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
    return vars(example) | {"image": image, "truth": example.truth and json.dumps(example.truth)}


def _example(row: dict[str, Any], folder: Location) -> Example:
    image = f"{folder}{row['image'][1:]}" if row["image"].startswith("./") else row["image"]
    truth = row["truth"] and json.loads(row["truth"])
    facts = json.loads(row["facts"]) if row.get("facts") else {}
    return Example(row["id"], image, row["hash"], row["captions"], row["split"], truth, facts, row.get("group"))


def export_lines(dataset: Dataset, split: str | None = None) -> Iterator[str]:
    """Yield the dataset as JSON Lines. Importing them under the same name gives the same dataset."""
    for example in dataset.examples(split):
        fields = {"id": example.id, "image": example.image, "captions": example.captions, "split": example.split}
        optional = {"truth": example.truth, "facts": example.facts, "group": example.group}
        yield json.dumps(fields | {key: value for key, value in optional.items() if value}, ensure_ascii=False) + "\n"
