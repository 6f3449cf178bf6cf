"""`memcap run` and `memcap train`: the stages in order, as one MLflow run."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from filelock import FileLock, Timeout

from memcap_ray.cluster.runtime import cluster, shared_address
from memcap_ray.cluster.sharing import require_shared
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.precision import default_precision
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, durable
from memcap_ray.data.config import ImportOptions
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.importer import import_dataset
from memcap_ray.data.scenes import generate_scenes
from memcap_ray.encoders.config import with_pixel_rule
from memcap_ray.evaluation.report import HTML, JSON, read_report, write_report
from memcap_ray.evaluation.scoring import evaluate, flat_scores
from memcap_ray.evaluation.split import Split, scored_examples
from memcap_ray.memory.bank.commits import check_editable
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model, ModelManifest
from memcap_ray.pipeline.auto import choose_method, keep_few_together
from memcap_ray.pipeline.memory import memory_stage
from memcap_ray.pipeline.pretrained import pretrained_stage
from memcap_ray.pipeline.splits import open_memory, open_split, own_examples, split_of, where_best
from memcap_ray.pipeline.training import check_config, train_stage, wanted_model
from memcap_ray.recipe import RunConfig
from memcap_ray.tracking import Tracker
from memcap_ray.training.loop import MODEL

_LEFT_OUT_IMAGES = 1000


@dataclass
class Run:
    """A job that has started. Its methods are the stages, each of which skips what is already done."""

    config: RunConfig
    out: Location
    dataset: Dataset
    tracker: Tracker
    seconds: dict[str, float]
    method: str | None = None
    """What `model.kind=auto` chose, and why."""

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[stage] = round(time.monotonic() - started, 1)

    def train(self) -> Model:
        if not self.config.model.is_trained:
            with self._timed("extract"):
                return pretrained_stage(self.config, self.dataset, self.out, self.tracker)
        with self._timed("extract and train"):
            return train_stage(self.config, self.dataset, self.out, self.tracker)

    def build_memory(self, model: Model) -> Bank | None:
        if not self.config.memory.enabled:
            return None
        with self._timed("memory"):
            return memory_stage(
                self.config.memory, model, self.dataset, self.out / "memory", self.config.overwrite, self.tracker
            )

    def split(self, model: Model) -> Split:
        return open_split(model, self.dataset, self.config.evaluate.split, self.config.evaluate.images)

    def _scored(self, model: Model, memory: Memory | None) -> tuple[Split, Memory | None]:
        """Return what the report scores: the split or, with none, the bank's own examples, each left out in turn."""
        if not memory or _can_score(self.dataset, self.config.evaluate.split):
            return self.split(model), memory
        examples = own_examples(self.dataset, memory, self.config.evaluate.images or _LEFT_OUT_IMAGES)
        return split_of(model, self.dataset, "train", examples), memory.leaving_one_out()

    def report(self, model: Model, bank: Bank | None, studies: dict[str, Any] | None = None) -> dict[str, Any]:
        """Evaluate and write the report, unless the one in `out` is for the same model, bank and data."""
        subject = [
            model.fingerprint,
            model.manifest.decode,
            bank and bank.digest,
            self.dataset.manifest.fingerprint,
            self.config.evaluate.model_dump(),
        ]
        report = read_report(self.out)
        current = report.get("subject") == subject and "review" in report and (self.out / HTML).exists()
        if current and not studies:
            log.info("The report at %s is up to date", self.out / HTML)
        else:
            with open_memory(model, bank) if bank else nullcontext() as opened:
                with self._timed("evaluate"):
                    split, memory = self._scored(model, opened)
                    if not current:
                        report = self._evaluate(model, split, memory) | {"subject": subject, "seconds": self.seconds}
                report |= studies or {}
                write_report(self.out, report, model, split, memory)
        scores = {key: value for key, value in report.items() if key not in ("config", "training", "mixing")}
        self.tracker.metrics(flat_scores(scores, f"{report['split']}/"))
        self.tracker.table("samples", report["samples"])
        self.tracker.tags({"report": self.out / HTML, "predictions": report["predictions"]})
        for name in (JSON, HTML):
            self.tracker.artifact(self.out / name)
        return report

    def _evaluate(self, model: Model, split: Split, memory: Memory | None) -> dict[str, Any]:
        evaluation = evaluate(model, split, memory, meteor=self.config.evaluate.meteor, place=where_best)
        evaluation.save_predictions(self.out)
        return evaluation.scores | {
            "method": self.method,
            "model": model.source,
            "memory": memory and str(memory.bank.location),
            "mixing": memory and memory.mixing.model_dump(),
            "training": {
                stage: model.manifest.training[stage] for stage in ("xe", "scst") if stage in model.manifest.training
            },
            "samples": evaluation.samples(),
            "config": self.config.model_dump(mode="json"),
        }


@contextmanager
def start(
    job: str, config: RunConfig, evaluates: bool = True, builds_memory: bool = True, trains: bool = True
) -> Iterator[Run]:
    """Lock `out`, import and check the data, then start the tracked run and the cluster. Bad data starts neither.

    A running cluster is joined first, to check that its nodes share the job's storage.
    """
    check_config(config)
    out, started = durable(config.out or "runs/memcap"), time.monotonic()
    if builds_memory and config.memory.enabled:
        check_editable(out / "memory")
    with cluster() if shared_address() else nullcontext(), _lock(out), default_precision(config.precision):
        require_shared(out, writes=True)
        require_shared(
            config.data.dataset, config.train.init, None if (out / "dataset").exists() else config.data.images
        )
        dataset = data_stage(config, out)
        config, method = config.model_copy(update={"encoder": with_pixel_rule(config.encoder, dataset)}), None
        if config.model.kind == "auto" and "train" in dataset.manifest.splits:
            config, method = choose_method(config, dataset, out)
            log.info("Chose %s", method)
        _check_splits(config, dataset, config.evaluate.split if evaluates else None)
        if trains and config.model.is_trained:
            wanted_model(config, dataset, out)
        seconds = {"data": round(time.monotonic() - started, 1)}
        workers = nullcontext() if config.model.kind == "ngram" else cluster()  # its stages start one if they need it
        with Tracker.start(job, config.model_dump(mode="json"), out) as tracker, workers:
            tracker.dataset(dataset, "training")
            yield Run(config, out, dataset, tracker, seconds, method)


@contextmanager
def _lock(out: Location) -> Iterator[None]:
    """Refuse a second job in `out`. The system frees the lock of a killed job. Object storage has no locks."""
    if not out.is_local:
        yield
        return
    file, new_folders = out.path / ".run.lock", [one for one in (out.path, *out.path.parents) if not one.exists()]
    try:
        held = FileLock(file, timeout=0).acquire()
    except Timeout:
        raise InputError(f"another job is writing to {out}: wait for it, or give another folder as out=") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # a job that wrote nothing leaves no empty folder
                file.unlink()
                for folder in new_folders:
                    folder.rmdir()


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


def train(config: RunConfig) -> Model:
    if not config.model.is_trained:
        raise InputError(f"a model of kind {config.model.kind} is not trained here: `memcap run` gives it a memory")
    with start("train", config, evaluates=False, builds_memory=False) as job:
        return job.train()


def run(config: RunConfig) -> tuple[Location, dict[str, Any]]:
    with start("run", config) as job:
        model = job.train()
        return job.out, job.report(model, job.build_memory(model))


def data_stage(config: RunConfig, out: Location) -> Dataset:
    if config.data.dataset:
        return Dataset(config.data.dataset)
    folder = out / "dataset"
    old = Dataset(folder) if (folder / MANIFEST).exists() else None
    name = config.data.name or (old and old.name) or None  # the bank knows the images by this name
    earlier = None
    with suppress(InputError) if config.overwrite else nullcontext():  # a damaged model can be overwritten
        earlier = ModelManifest.read(out / MODEL) if old and (out / MODEL / MANIFEST).exists() else None
    untrained = earlier and not earlier.architecture.model.is_trained
    remembered = {one.id for one in old.examples() if one.split == "train"} if old and untrained else set()
    if old and earlier and not config.overwrite:
        # The model was made from the old one, so other data must be refused before it replaces that.
        with tempfile.TemporaryDirectory() as scratch:
            new = _make_dataset(config, Location(scratch), name, remembered)
            same = new.manifest.fingerprint == old.manifest.fingerprint
            grown = remembered and remembered <= {one.id for one in new.examples() if one.split == "train"}
        if not (same or grown):
            raise InputError(
                f"{out} holds a model and a dataset made from other data: give another folder as out=, replace "
                "them with overwrite=true, or add the new data to its bank with `memcap memory add`"
            )
        if same and (not config.data.source or Location(next(old.examples()).image).exists()):
            return old  # otherwise the images have moved, and importing again follows them
    dataset = _make_dataset(config, folder, name, remembered)
    log.info("Dataset %s: %s", dataset.name, ", ".join(f"{n} {split}" for split, n in dataset.manifest.splits.items()))
    return dataset


def _make_dataset(config: RunConfig, folder: Location, name: str | None, remembered: set[str]) -> Dataset:
    data = config.data
    if data.source:
        options = data.model_dump(include=set(ImportOptions.model_fields))
        dataset = import_dataset(data.source, folder, data.images, data.format, name, **options)
        untrained = config.model.kind in ("auto", "ngram") and config.method != "lstm"
        return keep_few_together(dataset, remembered) if untrained and not data.split else dataset
    assert data.scenes is not None
    return generate_scenes(data.scenes, folder, name or "scenes")
