"""Steady-state training and extraction under Ray, against bare loops on the same cores."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import torch

from benchmarks.speed.stored import open_run
from benchmarks.speed.timing import Row, Setup, race
from memcap_ray.building.extraction import FILE_IMAGES, extract
from memcap_ray.cluster.jobs.training import train_on_cluster
from memcap_ray.cluster.pool import ACTORS_PER_NODE
from memcap_ray.cluster.ray_runtime import RayRuntime
from memcap_ray.cluster.resources import planned
from memcap_ray.cluster.runtime import cluster
from memcap_ray.core.batches import batched
from memcap_ray.core.config import load_config
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.images import load_image
from memcap_ray.models.store import Model
from memcap_ray.pipeline.training import pending_job
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime
from memcap_ray.training.feed import load_here
from memcap_ray.training.job import TrainingJob
from memcap_ray.training.loop import CURVE_EVERY_STEPS
from memcap_ray.training.objectives import CrossEntropy
from memcap_ray.training.state import Workers

STEPS = 3 * CURVE_EVERY_STEPS


@dataclass
class Clock:
    """Takes the tracker's place, and notes when each step was reported."""

    file: Path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None: ...

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        if "xe/step/loss" in values:
            with self.file.open("a") as lines:
                print(json.dumps([step, time.time()]), file=lines)


def bare_training(job: TrainingJob, device: torch.device) -> float:
    """Steps a second, over the batches that are timed under Ray, already in memory."""
    windows = job.training.epoch((job.settings.seed, False, 0), job.settings.train.batch_images, 0, 1)
    batches, objective = list(chain.from_iterable(load_here(windows))), CrossEntropy(job.decoder().to(device), job)
    optimiser = torch.optim.AdamW(objective.parameters(), 1e-4, fused=True)
    for number, batch in enumerate(timed := batches[CURVE_EVERY_STEPS - 5 :]):
        if number == 5:
            started = time.perf_counter()
        with Workers(device).autocast():
            loss, counts = objective(batch)
        (loss / counts["tokens"]).backward()
        torch.nn.utils.clip_grad_norm_(objective.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
    return (len(timed) - 5) / (time.perf_counter() - started)


def bare_extraction(model: Model, files: list[str]) -> float:
    def encode() -> None:
        for batch in batched(files, 8):
            model.encoder.encode([load_image(file) for file in batch])

    model.encoder.encode([load_image(files[0])])
    return len(files) / race(encode, rounds=1, warm_up=0)[0]


def ray_training(job: TrainingJob, clock: Clock) -> float:
    with cluster():
        train_on_cluster(job, clock)
    (first, began), *_, (last, ended) = map(json.loads, clock.file.read_text().splitlines())
    return (last - first) / (ended - began)


def ray_extraction(model: Model, dataset: Dataset, folder: Path) -> float:
    """Each worker writes two files. Its first includes starting up, so the second is what is timed."""
    with cluster():
        with planned(per_node=ACTORS_PER_NODE) as plan:
            workers = plan.workers
        fresh = Dataset.write(folder, "fresh", dataset.sample("all", 2 * workers * FILE_IMAGES[0]))
        store = extract(fresh, model.manifest.encoder, model.manifest.encoder_fingerprint, runtime=RayRuntime())
    written = sorted(file.stat().st_mtime for file in store.location.path.glob("*.parquet"))
    return workers * FILE_IMAGES[0] / ((sum(written[workers:]) - sum(written[:workers])) / workers)


def between(what: str, unit: str, bare: Callable[[], float], under_ray: Callable[[], float]) -> Row:
    """The bare loop runs before and after, with no cluster up, since a shared machine's speed drifts."""
    before, ours, after = bare(), under_ray(), bare()
    detail = f"{ours:.2f} {unit}/s against {before:.2f} before and {after:.2f} after"
    return Row(f"{what} under Ray / bare", 2 * ours / (before + after), detail)


def measure(setup: Setup) -> Iterator[Row]:
    model, _, dataset = open_run(setup)
    batch = min(model.manifest.training["settings"]["train"]["batch_images"], dataset.count("train") // STEPS)
    train = f"train={{epochs: 1, images: {STEPS * batch}, batch_images: {batch}, validation_images: 2, workers: 1}}"
    sections = {"encoder": model.manifest.encoder, "model": model.manifest.architecture.model}
    config = load_config(RunConfig, None, [train]).model_copy(update=sections)
    job = pending_job(config, dataset, Location(setup.scratch), Runtime())
    clock = Clock(setup.scratch / "steps.jsonl")
    yield between("Training", "steps", lambda: bare_training(job, model.device), lambda: ray_training(job, clock))

    files, fresh = [example.image for example in dataset.sample("train", FILE_IMAGES[0])], setup.scratch / "fresh"
    yield between(
        "Extraction", "images", lambda: bare_extraction(model, files), lambda: ray_extraction(model, dataset, fresh)
    )
