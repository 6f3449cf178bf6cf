"""Growing a bank with the weights frozen, and measuring what that changed."""

from dataclasses import asdict
from typing import Any, NamedTuple

from memcap_ray.building.banks import add_dataset
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.importer import import_dataset
from memcap_ray.evaluation.scoring import Evaluation, evaluate, flat_scores, paired_gain
from memcap_ray.evaluation.split import Split
from memcap_ray.evaluation.tuning import describe
from memcap_ray.inference import method_for
from memcap_ray.memory.bank.commits import check_editable
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.settings import TuneConfig
from memcap_ray.models.store import Model
from memcap_ray.pipeline.auto import is_split_by_hash
from memcap_ray.pipeline.memory import tune_bank
from memcap_ray.pipeline.splits import open_memory
from memcap_ray.runtime import Runtime
from memcap_ray.tracking import Tracker


class Growth(NamedTuple):
    dataset: Dataset
    split: str
    scored: Dataset


def added_datasets(bank: Location) -> Location:
    """Return the folder, beside a bank, that holds a dataset for each source that the bank was grown from."""
    return bank.parent / f"{bank.name}-added"


def plan_growth(bank: Bank, data: Where, images: Where | None, split: str | None, scored: Where | None) -> Growth:
    """Open the dataset to add, importing it if it is a source, and choose its split and what to score."""
    source, scored_dataset = Location(data), Dataset(scored) if scored else None
    if source.is_folder() and (source / MANIFEST).exists():
        if images:
            raise InputError(f"{source} is an imported dataset, which knows where its images are: leave out --images")
        dataset, split = Dataset(source), split or "train"
        scored_dataset = scored_dataset or dataset
    else:
        check_editable(bank.location)
        folder = added_datasets(bank.location) / digest(str(source))[:12]
        dataset = import_dataset(source, folder, images, **bank.manifest.pixel_rule.model_dump())
        runs_own = bank.location.parent / "dataset"
        scored_dataset = scored_dataset or (Dataset(runs_own) if (runs_own / MANIFEST).exists() else dataset)
        split = split or ("all" if scored_dataset is not dataset and is_split_by_hash(dataset) else "train")
    dataset.count(split)
    return Growth(dataset, split, scored_dataset)


def grow_bank(
    where: Where,
    model: Model,
    dataset: Dataset,
    split: str,
    scored: Split,
    tune: bool,
    tracker: Tracker,
    runtime: Runtime,
) -> dict[str, Any]:
    """Add a dataset, scoring before and after, and show that the weights on disk did not change.

    With `tune`, the bank is tuned before as well as after, so that the difference is what the new images gave.
    """

    def measure(when: str) -> Evaluation:
        if tune:
            tune_bank(where, model, [scored.dataset], "val", TuneConfig(), tracker, runtime)
        with open_memory(model, Bank(where), [scored], runtime) as memory:
            evaluation = evaluate(model, scored, memory, meteor=False, place=runtime.decode)
        checksum = Model.load(model.source).fingerprint  # loading checks it against the files
        tracker.metrics(flat_scores(evaluation.scores, f"{when}/"))
        tracker.tags({f"weights_checksum_{when}": checksum, f"bank_version_{when}": memory.bank.version})
        evaluation.scores |= {"weights_checksum": checksum, "settings": describe(method_for(model, memory)[1])}
        return evaluation

    before = measure("before")
    added = add_dataset(where, model, dataset, split, runtime=runtime)
    after = measure("after")
    change = {
        "changed": sum(old != new for old, new in zip(before.captions, after.captions, strict=True)),
        "gain": paired_gain(after.cider_I, before.cider_I),
    }
    tracker.metrics(flat_scores(change))
    unchanged = before.scores["weights_checksum"] == after.scores["weights_checksum"]
    tracker.tags({"memory": where, "model": model.source, "weights_unchanged": unchanged})
    scores = {"before": before.scores, "after": after.scores}
    return {"added": asdict(added), **scores, **change, "weights_unchanged": unchanged}
