"""What stands in for training when the model is pretrained: a folder that names it, and its tower's features."""

from dataclasses import replace

from memcap_ray.cluster.extraction import extract
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset
from memcap_ray.models.store import TRAINED_ON, VOCABULARY, WEIGHTS, Model, ModelManifest, default_device
from memcap_ray.recipe import RunConfig
from memcap_ray.tracking import Tracker
from memcap_ray.training.loop import MODEL


def pretrained_stage(config: RunConfig, dataset: Dataset, out: Location, tracker: Tracker) -> Model:
    folder, wanted = out / MODEL, config.model.pretrained
    stored = ModelManifest.read(folder) if (folder / MANIFEST).exists() else None
    if stored and not config.overwrite and stored.architecture.model.pretrained.name.startswith(f"{wanted.name}@"):
        # A rerun keeps its revision, and so its bank, whatever has been published since.
        wanted = wanted.model_copy(update={"name": stored.architecture.model.pretrained.name})
    model = Model.pretrained(wanted, config.encoder, config.decode.model_dump(), default_device())
    if stored and stored.fingerprint != model.fingerprint and not config.overwrite:
        raise InputError(
            f"{folder} is another model, or has another prompt or backbone: give another folder as out=, or replace it "
            "with overwrite=true"
        )
    if stored != model.manifest:
        model.manifest.write(folder)
        for name in (WEIGHTS, VOCABULARY, TRAINED_ON):
            (folder / name).delete()

    # Every stage's images at once, so that the workers load the model once.
    memory, examples = config.memory, dataset.sample(config.evaluate.split, config.evaluate.images)
    if memory.enabled:
        examples += dataset.sample("train", memory.images)
        examples += dataset.sample("val", memory.tune.images) if memory.tune.enabled else []
    extract(dataset, model.manifest.encoder, model.manifest.encoder_fingerprint, examples)
    tracker.tags({"dataset": dataset.location, "model": model.source, "model_fingerprint": model.fingerprint})
    return replace(model, source=str(folder))
