"""The training loop, as each worker runs it: XE, then SCST, with the validation captions choosing the weights."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from memcap_ray.core.errors import MemcapError
from memcap_ray.core.progress import Progress, log
from memcap_ray.core.storage import Location
from memcap_ray.decoding.search import beam_search
from memcap_ray.metrics.cider import cider
from memcap_ray.metrics.diagnostics import diagnose, soundness
from memcap_ray.models.decoder import Regions, TrainableDecoder
from memcap_ray.models.folder import save_model
from memcap_ray.training.config import StageConfig
from memcap_ray.training.feed import Batch, Loader, load_here
from memcap_ray.training.job import TrainingJob
from memcap_ray.training.objectives import CrossEntropy, Objective, SelfCritical
from memcap_ray.training.state import TrainingState, Workers, suits_cpu_bf16

MODEL, XE_MODEL = "model", "model-xe"
MAX_DEAD_STEPS = 20
CURVE_EVERY_STEPS = 25

Report = Callable[[Mapping[str, float], int], None]
"""Takes metrics and their step."""


class TrainingStopped(MemcapError):
    """The loss is not finite, or SCST has no signal. Every worker raises it, and a retry would not help."""


def train(job: TrainingJob, workers: Workers, report: Report, loader: Loader = load_here) -> None:
    """Run XE and then SCST, and write `model` into the job's folder. If both run, XE's result is `model-xe`."""
    decoder, settings = job.decoder().to(workers.device), job.settings
    stages: list[tuple[str, StageConfig, type[Objective]]] = [
        ("xe", settings.train, CrossEntropy),
        ("scst", settings.scst, SelfCritical),
    ]
    results: dict[str, Any] = {}
    for name, config, objective in stages:
        if not config.epochs:
            continue
        steps = job.training.steps(config.batch_images, workers.count)
        state = TrainingState(decoder, config, steps)
        _Stage(name, job, state, objective(decoder, job), workers, report, loader).run()
        decoder.load_state_dict(state.best.state_dict())
        results[name] = state.position.model_dump(include={"best_cider", "best_epoch", "curve"})
        if workers.rank == 0:
            folder = XE_MODEL if name == "xe" and settings.scst.epochs else MODEL
            manifest = job.manifest.model_copy(update={"training": job.manifest.training | results})
            save_model(job.folder / folder, manifest, job.vocabulary, state.best.state_dict(), job.trained_on())


@dataclass
class _Stage:
    """The loop over the epochs of XE or SCST, with checkpoints and validation."""

    name: str
    job: TrainingJob
    state: TrainingState
    objective: Objective
    workers: Workers
    report: Report
    loader: Loader

    @property
    def checkpoint(self) -> Location:
        # A checkpoint's place in its epoch means nothing once the epoch is cut into another number of steps.
        return self.job.checkpoints / f"{self.name}-{self.state.steps_per_epoch}.safetensors"

    def info(self, message: str, *values: object) -> None:
        if self.workers.rank == 0:
            log.info(f"{self.name.upper()} {message}", *values)

    def run(self) -> None:
        state, steps = self.state, self.state.steps_per_epoch
        if self.checkpoint.exists():
            state.restore(self.checkpoint)
            self.info("resumes after step %d of %d", state.position.step, steps * state.config.epochs)
        elif self.name == "scst":
            self.end_epoch(0)  # the XE model is a candidate too
        self.parallel = self.workers.parallel(self.objective)
        self.saved = time.monotonic()
        for epoch in range(state.position.step // steps, state.config.epochs):
            skip = state.position.step % steps
            seed = (self.job.settings.seed, self.name == "scst", epoch)
            windows = self.job.training.epoch(
                seed, state.config.batch_images, self.workers.rank, self.workers.count, skip
            )
            progress = Progress(f"{self.name.upper()} epoch {epoch + 1}, steps", steps - skip, every_seconds=60)
            for batch in chain.from_iterable(self.loader(windows)):
                self.step(batch)
                progress.advance(1 if self.workers.rank == 0 else 0)
                overdue = time.monotonic() - self.saved > 60 * self.job.settings.train.checkpoint_minutes
                ends_epoch = state.position.step % steps == 0  # and then `end_epoch` saves
                if overdue and not ends_epoch:
                    self.save()
            self.end_epoch(epoch + 1)
        if state.position.best_epoch:
            self.info(
                "keeps epoch %d, with validation CIDEr %.1f", state.position.best_epoch, state.position.best_cider
            )
        else:
            self.info("was no better on validation than the XE model, which is kept")

    def step(self, batch: Batch) -> None:
        position = self.state.position
        seed = np.random.SeedSequence([self.job.settings.seed, position.step, self.workers.rank])
        torch.manual_seed(int(seed.generate_state(1)[0]))
        with self.workers.autocast(self.job.precision, self.name == "xe" and suits_cpu_bf16(self.state.decoder)):
            loss, counts = self.parallel(batch)
        sums = self.workers.total({"loss": loss.item(), **counts})
        self.check(sums)
        # DDP averages over workers; this makes it the mean over every token of the joined batch.
        (loss * self.workers.count / sums["tokens"]).backward()
        rate = self.state.learning_rate()
        self.state.update()
        position.sums = {key: position.sums.get(key, 0) + value for key, value in sums.items()}
        if position.step % CURVE_EVERY_STEPS == 0:
            self.log(
                {f"step/{key}": value for key, value in (_means(sums) | {"learning_rate": rate}).items()}, position.step
            )

    def check(self, sums: dict[str, float]) -> None:
        position, key = self.state.position, "train" if self.name == "xe" else "scst"
        if not math.isfinite(sums["loss"]):
            raise TrainingStopped(f"the loss is {sums['loss']} at step {position.step + 1}: lower {key}.learning_rate")
        position.dead_steps = position.dead_steps + 1 if sums.get("advantage", 1) < 1e-9 else 0
        if position.dead_steps >= min(MAX_DEAD_STEPS, self.state.config.epochs * self.state.steps_per_epoch):
            raise TrainingStopped(
                f"SCST stopped on a dead reward: for {position.dead_steps} steps no sample scored differently from its "
                f"baseline (mean reward {_means(sums)['reward']:.2f}). CIDEr gives nothing for words that every image "
                f"has or that no reference has, and a collapsed model draws one caption only. "
                f"The XE model is {self.job.folder / XE_MODEL if self.job.settings.train.epochs else self.job.init}"
            )

    def end_epoch(self, epoch: int) -> None:
        position = self.state.position
        scores = (_means(position.sums) if epoch else {}) | validate(self.state.average, self.job, self.workers)
        position.curve.append({"epoch": epoch, **scores})
        position.sums = {}
        if scores["val_score"] > position.best_score:
            position.best_score = scores["val_score"]
            position.best_cider, position.best_epoch = scores["val_CIDEr"], epoch
            self.state.best.load_state_dict(self.state.average.state_dict())
        self.save()
        self.log(scores, epoch)
        shown = ", ".join(f"{key} {value:.4g}" for key, value in scores.items())
        self.info("epoch %d of %d: %s", epoch, self.state.config.epochs, shown)

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        if self.workers.rank == 0:
            self.report({f"{self.name}/{key}": value for key, value in metrics.items()}, step)

    def save(self) -> None:
        if self.workers.rank == 0:
            self.state.save(self.checkpoint)
        self.saved = time.monotonic()


def _means(sums: Mapping[str, float]) -> dict[str, float]:
    others = {key: value / sums["captions"] for key, value in sums.items() if key not in ("loss", "tokens", "captions")}
    return {"loss": sums["loss"] / sums["tokens"], **others}


def validate(decoder: TrainableDecoder, job: TrainingJob, workers: Workers) -> dict[str, float]:
    """Score the validation split. Each worker decodes its share, and all of them score the gathered captions."""
    mine: dict[int, str] = {}
    for rows, batch in job.validation.in_order(128, workers.rank, workers.count):
        hypotheses = beam_search(
            decoder, Regions.collate(batch.features, job.vocabulary, workers.device), job.settings.decode
        )
        mine.update(
            zip(rows.tolist(), (job.vocabulary.decode(hypothesis.tokens) for hypothesis in hypotheses), strict=True)
        )
    by_row = {row: caption for share in workers.gather(mine) for row, caption in share.items()}
    captions = [by_row[row] for row in range(len(job.validation))]
    references = job.validation.captions.to_pylist()
    ours = diagnose(captions)
    of_references = diagnose([texts[0] for texts in references])
    score = float(cider(captions, references).mean())
    return {
        "val_CIDEr": score,
        "val_score": score * soundness(ours, of_references),
        "val_distinct": ours["distinct_captions"],
        "val_restated": ours["restated_sentences"],
        "val_dangling": ours["dangling_endings"],
    }
