"""A run's model, bank and data."""

from benchmarks.speed.timing import Setup
from memcap_ray.data.dataset import Dataset
from memcap_ray.memory.bank.store import Bank
from memcap_ray.methods.mixture import Mixing
from memcap_ray.models.store import Model


def open_run(setup: Setup) -> tuple[Model, Bank, Dataset]:
    model, dataset = Model.load(setup.run / "model"), setup.run / "dataset"
    return (
        model,
        Bank(setup.run / "memory"),
        Dataset(dataset if dataset.exists() else model.manifest.training["dataset"]),
    )


def searching(bank: Bank) -> Mixing:
    """Its mixing over the whole bank, with no vote, which would widen the search, and never at weight 0."""
    stored = Mixing(**bank.manifest.settings.get(Mixing.METHOD, {}))
    return Mixing(k=stored.k, temperature=stored.temperature, weight=stored.weight or 0.2)
