"""A run's first stage: its dataset."""

import tempfile

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.config import DataConfig, ImportOptions
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.importer import import_dataset
from memcap_ray.data.scenes import generate_scenes
from memcap_ray.recipe import RunConfig
from memcap_ray.training.loop import MODEL


def data_stage(config: RunConfig, out: Location) -> Dataset:
    if config.data.dataset:
        return Dataset(config.data.dataset)
    folder = out / "dataset"
    old = Dataset(folder) if (folder / MANIFEST).exists() else None
    name = config.data.name or (old and old.name) or None  # the bank knows the images by this name
    if old and (out / MODEL / MANIFEST).exists() and not config.overwrite:
        # The model was made from the old one, so other data must be refused before it replaces that.
        with tempfile.TemporaryDirectory() as scratch:
            if _make_dataset(config.data, Location(scratch), name).manifest.fingerprint != old.manifest.fingerprint:
                raise InputError(
                    f"{out} holds a model and a dataset made from other data: give another folder as out=, replace "
                    "them with overwrite=true, or add the new data to its bank with `memcap memory add`"
                )
        if not config.data.source or Location(next(old.examples()).image).exists():
            return old  # otherwise the images have moved, and importing again follows them
    dataset = _make_dataset(config.data, folder, name)
    log.info("Dataset %s: %s", dataset.name, ", ".join(f"{n} {split}" for split, n in dataset.manifest.splits.items()))
    return dataset


def _make_dataset(data: DataConfig, folder: Location, name: str | None) -> Dataset:
    if data.source:
        options = data.model_dump(include=set(ImportOptions.model_fields))
        return import_dataset(data.source, folder, data.images, data.format, name, **options)
    assert data.scenes is not None
    return generate_scenes(data.scenes, folder, name or "scenes")
