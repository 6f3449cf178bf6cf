"""A run's model, bank and data."""

from benchmarks.speed.timing import Setup
from memcap_ray.building.banks import build_bank
from memcap_ray.data.dataset import Dataset
from memcap_ray.evaluation.race import Entrant
from memcap_ray.memory.bank.edits import set_method
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.settings import KeyRecipe, MethodSettings, TuneConfig
from memcap_ray.methods.mixture import Mixing
from memcap_ray.models.store import Model
from memcap_ray.pipeline.memory import run_race
from memcap_ray.runtime import Runtime

CALIBRATED_ON = 48


def open_run(setup: Setup) -> tuple[Model, Bank, Dataset]:
    model, dataset = Model.load(setup.run / "model"), setup.run / "dataset"
    return (
        model,
        Bank(setup.run / "memory"),
        Dataset(dataset if dataset.exists() else model.manifest.training["dataset"]),
    )


def calibrated_bank(
    setup: Setup, model: Model, dataset: Dataset, settings: MethodSettings, images: int, key: KeyRecipe
) -> Bank:
    """Return a bank with these settings that rates every word. It is made once, and `--banks` keeps it."""
    folder = (setup.banks or setup.scratch) / f"{dataset.name}-{settings.METHOD}-{images}-{key.kind}"
    if folder.exists():
        return Bank(folder)
    bank = build_bank(folder, model, dataset, recipe=key, settings=settings, limit=images)
    entrants, tuning = [Entrant(settings, is_tuned=True)], TuneConfig(images=CALIBRATED_ON)
    result = run_race(bank, model, [dataset], "val", tuning, Runtime(), entrants)
    return set_method(bank, settings, result.record, result.calibration)


def searching(bank: Bank) -> Mixing:
    """Its mixing over the whole bank, with no vote, which would widen the search, and never at weight 0."""
    stored = Mixing(**bank.manifest.settings.get(Mixing.METHOD, {}))
    return Mixing(k=stored.k, temperature=stored.temperature, weight=stored.weight or 0.2)
