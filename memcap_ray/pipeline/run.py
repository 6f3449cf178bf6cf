"""`memcap run` and `memcap train`: the stages in order, as one MLflow run."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from memcap_ray.core.errors import InputError
from memcap_ray.core.locks import job_lock
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.ownership import RECORD, OwnFolder
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, durable
from memcap_ray.data.config import ImportOptions
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.importer import import_dataset
from memcap_ray.data.scenes import generate_scenes
from memcap_ray.encoders.config import with_pixel_rule
from memcap_ray.evaluation.report import HTML, JSON, read_report, scale_plot, write_report
from memcap_ray.evaluation.scoring import PREDICTIONS, evaluate, flat_scores
from memcap_ray.evaluation.split import Split, scored_examples
from memcap_ray.evaluation.tuning import describe
from memcap_ray.inference import method_for
from memcap_ray.memory.bank.commits import check_editable, check_vacant
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.methods import default_method, settings_of
from memcap_ray.models.folder import ModelManifest
from memcap_ray.models.store import Model
from memcap_ray.pipeline.auto import CHALLENGER, Auto, first_config, is_split_by_hash, keep_few_together
from memcap_ray.pipeline.bank_size import scores_by_size
from memcap_ray.pipeline.erasing import IsErased, erase_from_dataset, erased_by, log_samples
from memcap_ray.pipeline.memory import memory_stage, own_examples, tuning_examples
from memcap_ray.pipeline.pretrained import pretrained_stage
from memcap_ray.pipeline.sizing import fitted
from memcap_ray.pipeline.splits import open_memory, open_split, split_of
from memcap_ray.pipeline.training import check_config, stored_model, train_stage, wanted_model
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime
from memcap_ray.tracking import Tracker
from memcap_ray.training.loop import MODEL, XE_MODEL

SCALE_PLOT = "memory-scale.png"
_LEFT_OUT_IMAGES = 500
_FRESH_IMAGES = 80
"""With fewer images than this that tuning has not seen, a report scores those that it has seen too."""


@dataclass
class Run:
    """A job that has started. Its methods are the stages, each of which skips what is already done."""

    config: RunConfig
    out: Location
    dataset: Dataset
    tracker: Tracker
    runtime: Runtime
    seconds: dict[str, float]
    asked: RunConfig
    """The config as the user gave it. With `model.kind=auto`, `config` is that of the model that the run has."""

    @property
    def is_auto(self) -> bool:
        return self.asked.model.kind == "auto"

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[stage] = round(time.monotonic() - started, 1)

    def captioner(self) -> tuple[Model, Bank | None]:
        if not self.is_auto:
            model = self.train()
            return model, self.build_memory(model)
        with self._timed("model and memory"):
            auto = Auto(self.asked, self.config, self.out, self.dataset, self.tracker, self.runtime)
            model, bank = auto.captioner()
        self.config, self.dataset = auto.config, auto.dataset
        return model, bank

    def train(self) -> Model:
        if not self.config.model.is_trained:
            with self._timed("model"):
                return pretrained_stage(self.config, self.dataset, self.out, self.tracker, self.runtime)
        with self._timed("extract and train"):
            return train_stage(self.config, self.dataset, self.out, self.tracker, self.runtime)

    def build_memory(self, model: Model) -> Bank | None:
        if not self.config.memory.enabled:
            return None
        with self._timed("memory"):
            config, where, overwrite = self.config.memory, self.out / "memory", self.config.overwrite
            settings = settings_of(default_method(model).Settings.METHOD, config.mixing)
            return memory_stage(
                config, settings, model, self.dataset, "train", where, overwrite, self.tracker, self.runtime
            )

    def split(self, model: Model) -> Split:
        return open_split(model, self.dataset, self.config.evaluate.split, self.config.evaluate.images, self.runtime)

    def _scored(self, model: Model, bank: Bank | None) -> tuple[Split, bool]:
        """Return what the report scores, and whether it was tuned on.

        That is the split. A model that was not trained can be scored on the bank's own examples too, so they fill up a
        small split that memcap dealt itself, and stand in for a missing one.
        """
        limit, name = min(self.config.evaluate.images or _LEFT_OUT_IMAGES, _LEFT_OUT_IMAGES), self.config.evaluate.split
        has_split = _can_score(self.dataset, name)
        examples = scored_examples(self.dataset, name, self.config.evaluate.images) if has_split or not bank else []
        fills_up = not has_split or (self.is_auto and name == "test" and is_split_by_hash(self.dataset))
        was_tuned_on = False
        if bank and fills_up and not model.is_trained and len(examples) < limit:
            tuned_on = tuning_examples(self.dataset, "val", bank, self.config.memory.tune.images)
            own = own_examples(self.dataset, bank, limit + len(tuned_on))
            tuned_ids = {example.id for example in tuned_on}
            fresh = [example for example in own if example.id not in tuned_ids]
            was_tuned_on = len(examples) + len(fresh) < min(_FRESH_IMAGES, limit)
            examples = [*examples, *(own if was_tuned_on else fresh)][:limit]
        if self.is_auto:  # a photo that was renamed may have left the training split after the model learnt it
            seen = model.trained_on([example.hash for example in examples])
            unseen = [example for example, was_seen in zip(examples, seen, strict=True) if not was_seen]
            examples = unseen if len(unseen) > 1 else examples
        return split_of(model, self.dataset, name if has_split else "train", examples, self.runtime), was_tuned_on

    def report(self, model: Model, bank: Bank | None) -> dict[str, Any]:
        """Evaluate and write the report, unless the one in `out` is for the same model, bank and data."""
        subject = [
            model.fingerprint,
            model.manifest.decode,
            bank and bank.digest,
            self.dataset.manifest.fingerprint,
            self.config.evaluate.model_dump(mode="json"),
        ]
        report = read_report(self.out)
        if report.get("subject") == subject and "control_scores" in report and (self.out / HTML).exists():
            log.info("The report at %s is up to date", self.out / HTML)
        else:
            split, was_tuned_on = self._scored(model, bank)
            with open_memory(model, bank, [split], self.runtime) if bank else nullcontext() as memory:
                with self._timed("evaluate"):
                    report = self._evaluate(model, bank, split, memory)
                report |= {"subject": subject, "seconds": self.seconds, "was_tuned_on": was_tuned_on}
                write_report(self.out, report, model, split, memory)
        if "memory_scale" in report:
            self._log_bank_sizes(report["memory_scale"])
        scores = {key: value for key, value in report.items() if key not in ("config", "training", "mixing", "race")}
        self.tracker.metrics(flat_scores(scores, f"{report['split']}/"))
        log_samples(self.tracker, report["samples"], bank)
        self.tracker.tags({"report": self.out / HTML, "predictions": report["predictions"]})
        return report

    def _log_bank_sizes(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            self.tracker.metrics(flat_scores(row, "memory_scale/"), row["images"])
        self.tracker.table("memory_scale", rows)
        OwnFolder(self.out).write(SCALE_PLOT, scale_plot(rows))
        self.tracker.artifact(self.out / SCALE_PLOT)

    def _evaluate(self, model: Model, bank: Bank | None, split: Split, memory: Memory | None) -> dict[str, Any]:
        evaluation = evaluate(model, split, memory, meteor=self.config.evaluate.meteor, place=self.runtime.decode)
        evaluation.save_predictions(self.out)
        if bank and (fractions := self.config.evaluate.bank_fractions):
            by_size = scores_by_size(model, bank, split, fractions, evaluation.no_memory, self.runtime)
            evaluation.scores["memory_scale"] = by_size
        return evaluation.scores | {
            "method": describe(method_for(model, memory)[1]) if memory and self.is_auto else None,
            "race": memory and (memory.bank.manifest.tuning or {}).get("race"),
            "model": model.source,
            "memory": memory and str(memory.bank.location),
            "mixing": memory and method_for(model, memory)[1].model_dump(),
            "training": {
                stage: model.manifest.training[stage] for stage in ("xe", "scst") if stage in model.manifest.training
            },
            "samples": evaluation.samples(),
            "config": self.config.model_dump(mode="json"),
        }


@contextmanager
def start(
    job: str,
    config: RunConfig,
    runtime: Runtime,
    evaluates: bool = True,
    builds_memory: bool = True,
    trains: bool = True,
) -> Iterator[Run]:
    """Lock `out`, import and check the data, then start the tracked run and the cluster. Bad data starts neither.

    A running cluster is joined first, to check that its nodes share the job's storage.
    """
    check_config(config)
    out, started = durable(config.out or "runs/memcap"), time.monotonic()
    if builds_memory and config.memory.enabled:
        check_editable(out / "memory")
        if not (out / "memory" / MANIFEST).exists():
            check_vacant(out / "memory")
    if config.memory.mixing and config.model.kind != "auto":
        is_remote = config.model.kind == "pretrained" and config.model.pretrained.is_remote
        own_method = "ngram" if config.model.kind == "ngram" else "prompted" if is_remote else "mixture"
        settings_of(own_method, config.memory.mixing)
    reads = config.data.dataset, config.train.init, None if (out / "dataset").exists() else config.data.images
    with runtime.joined(out, *reads), job_lock(out / ".run.lock", out), _claimed(config, out, evaluates):
        dataset = data_stage(config, out)
        asked = config = config.model_copy(update={"encoder": with_pixel_rule(config.encoder, dataset)})
        is_auto = asked.model.kind == "auto"
        if is_auto and "train" in dataset.manifest.splits:
            config = first_config(asked, dataset, out, runtime.has_gpu())
        _check_splits(config, dataset, config.evaluate.split if evaluates else None)
        if config.fit_to_data and config.model.is_trained and not is_auto:
            config = fitted(config, dataset, runtime.has_gpu(), stored_model(config, out))
        if trains and config.model.is_trained and not is_auto:
            wanted_model(config, dataset, out)
        seconds = {"data": round(time.monotonic() - started, 1)}
        # The papers' recipes train on Ray Train. Other runs start a cluster only for a stage that outgrows a process.
        workers = runtime.started() if config.model.is_trained and not is_auto else nullcontext()
        with Tracker.start(job, config.model_dump(mode="json"), out) as tracker, workers:
            tracker.dataset(dataset, "training")
            yield Run(config, out, dataset, tracker, runtime, seconds, asked)


@contextmanager
def _claimed(config: RunConfig, out: Location, evaluates: bool) -> Iterator[None]:
    """Refuse a folder in which the run would replace something that memcap did not make."""
    folders = [MODEL, XE_MODEL, "checkpoints", CHALLENGER, *([] if config.data.dataset else ["dataset"])]
    plots = [SCALE_PLOT] if config.evaluate.bank_fractions else []
    OwnFolder(out).check([JSON, HTML, *PREDICTIONS, *plots] if evaluates else [])
    OwnFolder(out).claim(folders)
    out.clear_drafts()
    for name in (*folders, "memory"):
        (out / name).clear_drafts(deep=True)
    try:
        yield
    finally:
        if not any((out / name).exists() for name in (*folders, "memory")) and not out.names():
            (out / RECORD).unlink()


def _can_score(dataset: Dataset, split: str) -> bool:
    return split != "test" or dataset.manifest.splits.get(split, 0) > 1


def _check_splits(config: RunConfig, dataset: Dataset, scored: str | None) -> None:
    """A model that is not trained can be tuned and scored on its own examples, and so needs no other split."""
    leaves_out = not config.model.is_trained and config.memory.enabled
    scored = "train" if leaves_out and scored and not _can_score(dataset, scored) else scored
    for split in filter(None, ("train", None if leaves_out else "val", scored)):
        try:
            dataset.count(split)
        except InputError as error:
            raise InputError(
                f"{error}. A run needs one: name each image's split in the source, or use more images. "
                "`memcap run auto` needs only training images"
            ) from None
    if scored:
        scored_examples(dataset, scored, 2)


def train(config: RunConfig, runtime: Runtime) -> Model:
    if not config.model.is_trained:
        raise InputError(f"a model of kind {config.model.kind} is not trained here: `memcap run` gives it a memory")
    with start("train", config, runtime, evaluates=False, builds_memory=False) as job:
        return job.train()


def run(config: RunConfig, runtime: Runtime) -> tuple[Location, dict[str, Any]]:
    with start("run", config, runtime) as job:
        return job.out, job.report(*job.captioner())


def data_stage(config: RunConfig, out: Location) -> Dataset:
    if config.data.dataset:
        return Dataset(config.data.dataset)
    folder = out / "dataset"
    old = Dataset(folder) if (folder / MANIFEST).exists() else None
    name = config.data.name or (old and old.name) or None  # the bank knows the images by this name
    is_erased, earlier = erased_by(out / "memory"), None
    with suppress(InputError) if config.overwrite else nullcontext():  # a damaged model can be overwritten
        earlier = ModelManifest.read(out / MODEL) if old and (out / MODEL / MANIFEST).exists() else None
    must_match = earlier and earlier.architecture.model.is_trained and config.model.kind != "auto"
    if old and must_match and not config.overwrite:
        # The model was made from the old one, so other data must be refused before it replaces that.
        with tempfile.TemporaryDirectory() as scratch:
            new = _make_dataset(config, Location(scratch), name)
            if _contents(new, is_erased) != _contents(old, is_erased):
                raise InputError(
                    f"{out} holds a model and a dataset made from other data: give another folder as out=, replace "
                    "them with overwrite=true, or add the new data to its bank with `memcap memory add`"
                )
        if not config.data.source or Location(next(old.examples()).image).exists():
            return old  # otherwise the images have moved, and importing again follows them
    dataset = _make_dataset(config, folder, name)
    if is_erased and (count := erase_from_dataset(dataset, is_erased)):
        log.info(
            "Rows left out, since they were erased from the bank: %d. Delete them from %s too",
            count,
            config.data.source,
        )
        dataset = Dataset(folder)
    log.info("Dataset %s: %s", dataset.name, ", ".join(f"{n} {split}" for split, n in dataset.manifest.splits.items()))
    return dataset


def _contents(dataset: Dataset, is_erased: IsErased | None) -> list[object]:
    """Return all of a dataset that a model learns from."""
    kept = (example for example in dataset.examples() if not (is_erased and is_erased(dataset.name, example)))
    rows = ((example.id, example.hash, example.captions, example.split) for example in kept)
    return [dataset.name, dataset.manifest.pixels, *rows]


def _make_dataset(config: RunConfig, folder: Location, name: str | None) -> Dataset:
    data = config.data
    if data.source:
        options = data.model_dump(include=set(ImportOptions.model_fields))
        dataset = import_dataset(data.source, folder, data.images, data.format, name, **options)
        untrained = config.model.kind in ("auto", "ngram") and config.method not in ("lstm", "imap")
        return keep_few_together(dataset) if untrained and not data.split else dataset
    assert data.scenes is not None
    return generate_scenes(data.scenes, folder, name or "scenes")
