"""What `run` does in place of training, for a pretrained captioner or a backbone alone: name it in a folder."""

from memcap_ray.core.devices import choose_device
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset
from memcap_ray.encoders.config import backbone_alone
from memcap_ray.models.folder import TRAINED_ON, VOCABULARY, WEIGHTS, ModelManifest
from memcap_ray.models.store import Model
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime
from memcap_ray.tracking import Tracker
from memcap_ray.training.loop import MODEL


def pretrained_stage(config: RunConfig, dataset: Dataset, out: Location, tracker: Tracker, runtime: Runtime) -> Model:
    folder, wanted, encoder = out / MODEL, config.model.pretrained, config.encoder
    stored = ModelManifest.read(folder) if (folder / MANIFEST).exists() and not config.overwrite else None
    if stored and stored.architecture.model.pretrained.name.startswith(f"{wanted.name}@"):
        # A rerun keeps its revision, and so its bank, whatever has been published since.
        wanted = wanted.model_copy(update={"name": stored.architecture.model.pretrained.name})
    if stored and stored.encoder.backbone.startswith(f"{encoder.backbone}@"):
        encoder = encoder.model_copy(update={"backbone": stored.encoder.backbone})
    if stored and not stored.encoder.pooled:  # as an earlier release made it
        encoder = encoder.model_copy(update={"pooled": False})
    if config.model.kind == "ngram":
        model = Model.ngram(config.model, encoder, config.decode.model_dump(), choose_device(), runtime.precision)
    else:
        encoder = backbone_alone(encoder)
        model = Model.pretrained(wanted, encoder, config.decode.model_dump(), choose_device(), runtime.precision)
    if stored and stored.fingerprint != model.fingerprint:
        raise InputError(
            f"{folder} is another model, or has another prompt or backbone: give another folder as out=, or replace it "
            "with overwrite=true"
        )
    if stored != model.manifest:
        model.manifest.write(folder)
        for name in (WEIGHTS, VOCABULARY, TRAINED_ON):
            (folder / name).delete()

    model.source = str(folder)
    tracker.tags({"dataset": dataset.location, "model": model.source, "model_fingerprint": model.fingerprint})
    return model
