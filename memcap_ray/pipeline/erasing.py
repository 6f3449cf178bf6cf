"""Erasing removed images: from the bank's files, and from all else that memcap wrote of them and can reach."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from memcap_ray.core.errors import MemcapError
from memcap_ray.core.locks import OutputBusy, job_lock
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.ownership import OwnFolder
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.memory.bank import commits, edits
from memcap_ray.memory.bank.outputs import OutputNote, note_output, noted_outputs
from memcap_ray.memory.bank.removing import Ledger
from memcap_ray.memory.bank.store import Bank
from memcap_ray.models.answer_cache import answers_folder, erase_answers
from memcap_ray.pipeline.auto import CHALLENGER
from memcap_ray.pipeline.growing import added_datasets
from memcap_ray.tracking import Tracker, erase_samples, tracking_uri, without_password

IsErased = Callable[[str, Example], bool]
"""Takes a dataset's name and one of its examples."""

_QUOTING_FILES = ("report.html", "report.json", "predictions.json", "predictions-no-memory.json")


@dataclass
class Erasure:
    version: int = 0
    versions_dropped: int = 0
    bytes_freed: int = 0
    erased: list[str] = field(default_factory=list)
    """What was erased outside the bank."""
    out_of_reach: list[str] = field(default_factory=list)
    """What may still hold a removed image or its caption, each with the reason."""


def erase(where: Where) -> Erasure:
    """Compact a bank, and erase its removed images from the files that memcap wrote beside it."""
    receipt = Erasure()
    compacted = edits.compact(where, lambda bank: _erase_elsewhere(bank, receipt))
    vars(receipt).update(vars(compacted))
    location = Location(where)
    for folder in (location / commits.STAGING).children():
        if not commits.is_in_use(folder):
            raise MemcapError(f"{folder} holds a job's captions, and could not be deleted: delete it yourself")
        receipt.out_of_reach.append(f"{folder}: a running job's entries, which go when it ends")
    if (location / MANIFEST).is_versioned():
        receipt.out_of_reach.append(f"{location.parent}: its bucket keeps the old versions of deleted objects")
    return receipt


def log_samples(tracker: Tracker, samples: Sequence[Mapping[str, Any]], bank: Bank | None) -> None:
    """Log sample captions only where compacting the bank will find them again."""
    if bank and note_output(bank.location, OutputNote("tracker", without_password(tracker.uri))):
        tracker.tags({"memory": bank.location})
        tracker.table("samples", samples)


def erased_by(where: Location) -> IsErased | None:
    """Return the test for an example that the bank there has removed, if that bank has erased anything."""
    bank = Bank(where) if (where / MANIFEST).exists() else None
    return _removed_from(bank) if bank and bank.manifest.erased_up_to else None


def _removed_from(bank: Bank) -> IsErased:
    ledger = Ledger.read(bank)
    tables = (bank.live(record).images(["hash"]) for record in bank.manifest.segments)
    live = {content_hash for table in tables for content_hash in table["hash"].to_pylist()}
    return lambda name, example: example.hash not in live and ledger.bars(name, example.id, example.hash)


def erase_from_dataset(dataset: Dataset, is_erased: IsErased) -> int:
    """Take examples out of a run's dataset, with any features and image files that it keeps. Return how many."""
    kept: list[Example] = []
    erased: list[Example] = []
    for example in dataset.examples():
        (erased if is_erased(dataset.name, example) else kept).append(example)
    if erased and not kept:
        dataset.location.delete()
        return len(erased)
    hashes, files = {example.hash for example in kept}, {example.image for example in kept}
    # The rows go last, so that a job which is killed here finds them again.
    for folder in (dataset.location / "features").children():
        FeatureStore(dataset, folder.name).keep_only(hashes)
    for example in erased:
        if example.image.startswith(f"{dataset.location}/") and example.image not in files:
            Location(example.image).delete()
    if erased:
        (dataset.location / "contact-sheet.html").delete()
        Dataset.write(dataset.location, dataset.name, kept, dataset.manifest.pixels)
    return len(erased)


def _erase_elsewhere(bank: Bank, receipt: Erasure) -> None:
    run, outputs = bank.location.parent, noted_outputs(bank.location)
    is_run = bank.location.name == "memory"
    if is_run and (run / CHALLENGER / "started").exists():  # an interrupted race left it
        (run / CHALLENGER).delete()
        receipt.erased.append(str(run / CHALLENGER))
    own_datasets = [*[run / "dataset"] * is_run, *added_datasets(bank.location).children()]
    for folder in (folder for folder in own_datasets if (folder / MANIFEST).exists()):
        count = erase_from_dataset(Dataset(folder), _removed_from(bank))
        receipt.erased += [f"{folder}: the rows and features of {count} images"] if count else []
    if count := erase_answers(_removed_hashes(bank)):
        receipt.erased.append(f"{answers_folder()}: {count} of an endpoint's answers")
    receipt.out_of_reach += _sources_of_removed(bank, own_datasets)

    noted = (place for output in outputs if output.kind == "scores" for place in bank.places(output.place))
    for folder in dict.fromkeys([*([run, *(run / "evaluations").children()] if is_run else []), *noted]):
        for name in (name for name in _QUOTING_FILES if (folder / name).exists()):
            if OwnFolder(folder).delete(name):
                receipt.erased.append(str(folder / name))
            elif name.startswith("report") == (folder == run):
                receipt.out_of_reach.append(f"{folder / name}: it is not as memcap wrote it")

    for output in outputs:
        for place in bank.places(output.place) if output.kind == "captions" else ():
            _erase_progress(place, receipt)
            if place.exists():
                receipt.out_of_reach.append(f"{place}: captions that were written for you")
        if output.kind == "copy" and (not Location(output.place).is_local or Location(output.place).exists()):
            receipt.out_of_reach.append(f"{output.place}: a copy of the bank")

    # An address that is only in the bank's files is never contacted, but a store on this machine can be opened.
    trackers = {output.place for output in outputs if output.kind == "tracker"} - {without_password(tracking_uri())}
    for uri in [tracking_uri(), *sorted(trackers)]:
        try:
            if uri in trackers and not Tracker(uri).is_local:
                raise MemcapError("MLFLOW_TRACKING_URI does not name it")
            receipt.erased += erase_samples(uri, bank.head.homes)
        except MemcapError as error:
            receipt.out_of_reach.append(f"{without_password(uri)}: the sample captions of this bank's runs ({error})")


def _removed_hashes(bank: Bank) -> set[str]:
    removed = ((name, rows) for name, rows in bank.manifest.removed.items() if name in bank.segments)
    tables = (bank.segments[name].images(["hash"]).take(rows) for name, rows in removed)
    return {content_hash for table in tables for content_hash in table["hash"].to_pylist()}


def _sources_of_removed(bank: Bank, own_datasets: Sequence[Location]) -> Iterator[str]:
    """Name the removed images' own files, and the datasets that are not the run's."""
    recorded: dict[str, str] = {}
    for name, rows in bank.manifest.removed.items():
        if name in bank.segments:
            for row in bank.segments[name].images(["location", "dataset"]).take(rows).to_pylist():
                recorded |= {row["location"]: "the image's own file", row["dataset"]: "a dataset that you imported"}
    for path, what in recorded.items():
        for place in bank.places(path):
            if place not in own_datasets and (not place.is_local or place.exists()):
                yield f"{place}: {what}"


def _erase_progress(out: Location, receipt: Erasure) -> None:
    """Delete the captions in a bulk job's journal. Its manifest stays, so that the output is still known as ours."""
    folder = Location(f"{out}.progress")
    if not (parts := [file for file in folder.children() if file.name.endswith(".parquet")]):
        return
    try:
        with job_lock(folder / ".lock", out):
            for part in parts:
                part.delete()
        receipt.erased.append(str(folder))
    except (OutputBusy, OSError) as error:
        why = "a job is writing there, so delete it when that ends" if isinstance(error, OutputBusy) else error
        receipt.out_of_reach.append(f"{folder}: {why}")
