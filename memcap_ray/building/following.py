"""Keeping a bank equal to its run's table, as rows are added, edited and deleted."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from memcap_ray.building.banks import captioned_examples, store_examples
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.memory.bank import upgrades
from memcap_ray.memory.bank.adding import add_segments
from memcap_ray.memory.bank.examples import facts_cell, serial
from memcap_ray.memory.bank.removing import Ledger
from memcap_ray.memory.bank.store import Bank
from memcap_ray.models.store import Model
from memcap_ray.runtime import Runtime


@dataclass(frozen=True)
class TableChanges:
    """How a run's table differed from its bank."""

    added: int = 0
    edited: int = 0
    """Rows whose captions or facts have changed."""
    new_photo: int = 0
    moved: int = 0
    dropped: int = 0
    skipped: int = 0
    """Removed from the bank earlier, and so left out."""


def follow_table(
    bank: Bank, model: Model, dataset: Dataset, split: str, limit: int | None, runtime: Runtime
) -> TableChanges:
    """Make the examples that the run's table owns equal its rows, as one version. Other records stay as they are."""
    bank.check_model(model.fingerprint, model.source)
    held = _held_rows(bank)
    ledger, changes, wanted = Ledger.read(bank), Counter[str](), []
    for example in captioned_examples(dataset, split, limit, bank.manifest.facts):
        row = held.get(serial(dataset.name, example.id))
        if row is None and ledger.bars(dataset.name, example.id, example.hash):
            changes["skipped"] += 1
        elif change := _difference(bank, row, example):
            changes[change] += 1
            wanted.append(example)
    in_table = {serial(dataset.name, example.id) for example in dataset.examples() if example.captions}
    dropping = [number for number, row in held.items() if number not in in_table and _is_owned(row, bank, dataset)]
    store_examples(bank, model, dataset, wanted, runtime, dropping=dropping)
    return TableChanges(**changes, dropped=len(dropping))


def drop_outdated_rows(bank: Bank, dataset: Dataset) -> None:
    """Drop the table's examples whose rows or photos have gone, which a rebuild could not encode again."""
    hashes = {serial(dataset.name, example.id): example.hash for example in dataset.examples()}
    rows = _held_rows(bank).items()
    outdated = [number for number, row in rows if hashes.get(number) != row["hash"] and _is_owned(row, bank, dataset)]
    if dropped := add_segments(bank, [], dropping=outdated).dropped:
        log.info("Dropped %d examples whose rows or photos are no longer in the table", dropped)


def _held_rows(bank: Bank) -> dict[int, dict[str, Any]]:
    """Return the bank's live records by serial, with the columns that are compared with the table."""
    columns = ["serial", "source", "hash", "captions", "facts", "location", "dataset", "table"]
    tables = (bank.live(record).images(columns) for record in bank.manifest.segments)
    return {row["serial"]: row for table in tables for row in table.to_pylist()}


def _is_owned(row: dict[str, Any], bank: Bank, dataset: Dataset) -> bool:
    """Return whether a record came from the run's table. An older format did not say, so its dataset decides."""
    if row["table"]:
        return True
    from_run = row["dataset"] == str(dataset.location) or upgrades.was_imported_by_run(row["dataset"], bank.head.homes)
    return from_run and row["source"] == dataset.name


def _difference(bank: Bank, row: dict[str, Any] | None, example: Example) -> str | None:
    """Return the field of `TableChanges` under which an example differs from the bank's row for it."""
    if row is None:
        return "added"
    if row["hash"] != example.hash:
        return "new_photo"
    if (row["captions"], row["facts"]) != (example.captions, facts_cell(example.facts)):
        return "edited"
    if row["location"] != example.image and Location(example.image) not in bank.places(row["location"]):
        return "moved"
    return None
