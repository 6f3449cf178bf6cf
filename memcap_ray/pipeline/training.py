"""The stages from a dataset to a model: features and training. Each is skipped when it is already done."""

from dataclasses import replace
from typing import Any, NamedTuple

from memcap_ray.building.extraction import extract
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset
from memcap_ray.encoders.base import Encoder
from memcap_ray.encoders.config import with_image_size
from memcap_ray.memory.bank.store import Bank
from memcap_ray.models.config import is_pretrained
from memcap_ray.models.decoder import TrainableDecoder
from memcap_ray.models.folder import SIZES, ModelManifest
from memcap_ray.models.store import Model
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime
from memcap_ray.tracking import Tracker
from memcap_ray.training.job import TrainingJob, TrainingSettings, job_examples, prepare_job
from memcap_ray.training.loop import MODEL, XE_MODEL

_NOT_TRAINED_WITH = ("decode.", "model.fallback")
"""A model that differs only in these settings takes the new ones, and is not trained again."""


def check_config(config: RunConfig) -> None:
    """Refuse a config that cannot work, before anything is started or written."""
    if not (config.data.dataset or config.data.source or config.data.scenes):
        raise InputError(
            "say where the data is: data.source=FILE with data.images=DIR, or data.dataset=DATASET for one "
            "that is already imported"
        )
    if not config.model.is_trained:
        if config.train.init or config.scst.epochs:
            raise InputError(
                f"a model of kind {config.model.kind} is not trained here: leave out train.init and scst.epochs"
            )
        if config.model.kind != "pretrained" and not config.memory.enabled:
            raise InputError(f"model.kind={config.model.kind} captions from its memory, so memory.enabled must be true")
    elif not config.train.epochs and not (config.train.init and config.scst.epochs):
        needed = "train.init=MODEL, the XE model to continue from" if config.scst.epochs else "train.epochs above 0"
        raise InputError(f"there is nothing to train: this config needs {needed}")
    init = config.train.init
    if init and (is_pretrained(init) or not ModelManifest.read(Location(init)).architecture.model.is_trained):
        raise InputError(f"train.init must be a model that memcap trained, and {init} is a pretrained one")
    if config.model.reads_phrases and config.encoder.lacks_phrases and not init:
        raise InputError(
            f"IMAP attends to region phrases, and encoder.kind={config.encoder.kind} gives none: use "
            "encoder.kind=detector, or train with model.imap.language=false"
        )
    if config.decode.unsure in ("omit", "mark") and not (config.memory.enabled and config.memory.tune.enabled):
        raise InputError(f"decode.unsure={config.decode.unsure} needs a tuned bank, which this config does not make")
    if config.model.custom and not init:
        config.model.custom.find(TrainableDecoder, SIZES)  # type: ignore[type-abstract]
    if config.encoder.custom and not init:
        config.encoder.custom.find(Encoder, ["device"])  # type: ignore[type-abstract]


class TrainingPlan(NamedTuple):
    settings: TrainingSettings
    init: Model | None
    stored: ModelManifest | None
    """The model in `out`, if it is the one that these settings would give."""


def stored_model(config: RunConfig, out: Location) -> ModelManifest | None:
    """Return the model that `out` holds, unless the config is to overwrite it."""
    return ModelManifest.read(out / MODEL) if (out / MODEL / MANIFEST).exists() and not config.overwrite else None


def _has_erased_images(config: RunConfig, out: Location) -> bool:
    has_erased = (out / "memory" / MANIFEST).exists() and Bank(out / "memory").manifest.erased_up_to
    return bool(has_erased and not config.data.dataset)


def wanted_model(config: RunConfig, dataset: Dataset, out: Location, follows_table: bool = False) -> TrainingPlan:
    """Compare the config with the model in `out`, and refuse to replace another one without `overwrite`.

    Other data does not outdate a model whose bank `follows_table`, and nor do images that were erased.
    """
    init = Model.load(config.train.init) if config.train.init else None
    if init and init.location in (out / MODEL, out / XE_MODEL):
        raise InputError(f"training would replace train.init, {init.location}: give another folder as out=")
    encoder = init.manifest.encoder if init else with_image_size(config.encoder)
    model = init.manifest.architecture.model if init else config.model
    settings = TrainingSettings(encoder, model, config.train, config.scst, config.decode, config.seed)
    if (out / MODEL / MANIFEST).exists():
        stored = ModelManifest.read(out / MODEL)
        changed = _differences(
            stored.training.get("settings", {"model": "pretrained"}), settings.identity(dataset, init)
        )
        if not config.overwrite and (follows_table or _has_erased_images(config, out)):
            changed = [key for key in changed if key != "data"]
        if all(key.startswith(_NOT_TRAINED_WITH) for key in changed):
            return TrainingPlan(settings, init, stored)
        if not config.overwrite:
            raise InputError(
                f"{out / MODEL} was trained with other settings ({', '.join(changed[:5])}): give another folder as "
                "out=, or replace it with overwrite=true"
            )
    return TrainingPlan(settings, init, None)


def pending_job(
    config: RunConfig, dataset: Dataset, out: Location, runtime: Runtime | None = None, follows_table: bool = False
) -> TrainingJob | None:
    """Extract the features and return the training job, or None when `out` already holds its model."""
    settings, init, stored = wanted_model(config, dataset, out, follows_table)
    if stored:
        log.info("The model at %s is already trained", out / MODEL)
        updated = stored.model_copy(deep=True, update={"decode": config.decode.model_dump()})
        updated.architecture.model = stored.architecture.model.model_copy(update={"fallback": config.model.fallback})
        if updated != stored:
            log.info("Its decoding settings are now this config's")
            updated.write(out / MODEL)
        return None
    training, validation = job_examples(dataset, config.train)
    known = init.manifest.encoder_fingerprint if init else None
    store = extract(dataset, settings.encoder, known, [*training, *validation], runtime)
    job = prepare_job(out, settings, dataset, store, init, training, validation)
    return replace(job, precision=(runtime or Runtime()).precision)


def train_stage(
    config: RunConfig, dataset: Dataset, out: Location, tracker: Tracker, runtime: Runtime, follows_table: bool = False
) -> Model:
    if job := pending_job(config, dataset, out, runtime, follows_table):
        runtime.train(job, tracker)
        delete_checkpoints(job)
    model = runtime.load(out / MODEL)
    tracker.tags({"dataset": dataset.location, "model": model.source, "model_fingerprint": model.fingerprint})
    return model


def delete_checkpoints(job: TrainingJob) -> None:
    """Delete a finished job's checkpoints. Those of other settings stay, since their job may yet be resumed."""
    job.checkpoints.delete()
    if not job.checkpoints.parent.children():
        job.checkpoints.parent.delete()


def _differences(stored: dict[str, Any], wanted: dict[str, Any], prefix: str = "") -> list[str]:
    """List the stored keys whose values differ. A setting that a later release adds does not outdate a model."""
    changed = []
    for key, value in stored.items():
        if isinstance(value, dict) and isinstance(wanted.get(key), dict):
            changed += _differences(value, wanted[key], f"{prefix}{key}.")
        elif value != wanted.get(key):
            changed.append(prefix + key)
    return changed
