"""The papers' two experiments: IMAP's ablation (its Table 2), and Fei's score against the bank's size."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from memcap_ray.building.banks import add_dataset, build_bank
from memcap_ray.core.errors import InputError
from memcap_ray.core.ownership import OwnFolder
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.evaluation.report import scale_plot
from memcap_ray.evaluation.scoring import caption_split, diagnose, evaluate
from memcap_ray.evaluation.summary import text_table
from memcap_ray.memory.bank.store import Bank
from memcap_ray.metrics.coco import Scorer
from memcap_ray.models.store import Model, default_device
from memcap_ray.pipeline.memory import stored_settings
from memcap_ray.pipeline.run import Run, start
from memcap_ray.pipeline.splits import open_memory
from memcap_ray.pipeline.training import delete_checkpoints, pending_job
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime, Work
from memcap_ray.tracking import Tracker
from memcap_ray.training.job import Job
from memcap_ray.training.loop import MODEL, XE_MODEL, TrainingStopped, train
from memcap_ray.training.state import Workers

VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "IMAP": ("imap", {"attention": "key_value", "language": True}),
    "w/o memory": ("iap", {"attention": "plain", "language": True}),
    "w/o language": ("no-language", {"attention": "key_value", "language": False}),
    "coverage": ("icap", {"attention": "coverage", "language": True}),
}
"""Each variant's folder, and its switches."""
_SCORES = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "CIDEr")
_SHARES = ("objects_covered", "objects_invented", "repeated_sentences")


def ablation(config: RunConfig, runtime: Runtime) -> str:
    """Train every variant with every seed, one to a worker, and return the table. A rerun trains what is missing."""
    if config.model.kind != "imap" or config.train.init or not config.train.epochs:
        raise InputError("the ablation trains IMAP's variants from scratch: it needs model.kind=imap and no train.init")
    with start("study ablation", config, runtime, builds_memory=False, trains=False) as run:
        own = OwnFolder(run.out)
        own.check(["ablation.json", "ablation.md"])
        own.claim(["ablation"])
        cells: dict[tuple[str, int], Location] = {
            (variant, seed): run.out / "ablation" / f"{VARIANTS[variant][0]}-{seed}"
            for variant in config.study.variants
            for seed in config.study.seeds
        }
        pending = (pending_job(_variant(config, *cell), run.dataset, folder, runtime) for cell, folder in cells.items())
        jobs = {job.folder.name: job for job in pending if job}
        batches = [pa.table({"name": [name]}) for name in jobs]
        with runtime.mapper(Work(len(batches), 1, 1, gpu=config.train.gpu)) as mapper:
            for done in mapper.map(partial(_Trainer, jobs, run.tracker), batches):
                log.info("Trained %s", *done["name"].to_pylist())

        rows = _score_cells(run, cells)
        table = _ablation_table(rows)
        own.write("ablation.json", (json.dumps(rows, indent=2) + "\n").encode())
        own.write("ablation.md", f"{table}\n".encode())
        run.tracker.table("ablation", rows)
        run.tracker.artifact(run.out / "ablation.md")
        return table


def _variant(config: RunConfig, variant: str, seed: int) -> RunConfig:
    imap = config.model.imap.model_copy(update=VARIANTS[variant][1])
    return config.model_copy(update={"seed": seed, "model": config.model.model_copy(update={"imap": imap})})


class _Trainer:
    """Trains the job that each row names, and logs its curves under that name."""

    def __init__(self, jobs: dict[str, Job], tracker: Tracker, device: str | None) -> None:
        self.jobs, self.tracker, self.device = jobs, tracker, device or default_device()

    def __call__(self, batch: pa.Table) -> pa.Table:
        for name in batch["name"].to_pylist():
            try:
                with self.tracker:
                    train(self.jobs[name], Workers(self.device), partial(self._report, name))
            except TrainingStopped as stopped:
                raise TrainingStopped(f"{name}: {stopped}") from None
            delete_checkpoints(self.jobs[name])
        return batch

    def _report(self, name: str, values: Mapping[str, float], step: int) -> None:
        self.tracker.metrics({f"{name}/{key}": value for key, value in values.items()}, step)


def _score_cells(run: Run, cells: dict[tuple[str, int], Location]) -> list[dict[str, Any]]:
    stages = {"XE": XE_MODEL, "SCST": MODEL} if run.config.scst.epochs else {"XE": MODEL}
    split, rows = run.split(Model.load(next(iter(cells.values())) / MODEL)), []
    with Scorer(split.references) as scorer:
        for stage, name in stages.items():
            for (variant, seed), folder in cells.items():
                captions = caption_split(run.runtime.load(folder / name), split, None)
                scores = scorer.score(captions, run.config.evaluate.meteor).overall | diagnose(captions, split.examples)
                run.tracker.metrics({f"{VARIANTS[variant][0]}/{stage}/{key}": v for key, v in scores.items()}, seed)
                rows.append({"stage": stage, "variant": variant, "seed": seed, **scores})
    return rows


def _ablation_table(rows: list[dict[str, Any]]) -> str:
    """Tabulate the mean and standard deviation over seeds. Shares are in percent."""
    groups = defaultdict(list)
    for row in rows:
        groups[f"{row['variant']}, {row['stage']}"].append(row)
    columns = [name for name in (*_SCORES, *_SHARES) if name in rows[0]]

    def cell(values: list[float]) -> str:
        return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")

    header = ["", *(f"{name.replace('_', ' ')} %" if name in _SHARES else name for name in columns)]
    body = [
        [title, *(cell([row[name] * (100 if name in _SHARES else 1) for row in group]) for name in columns)]
        for title, group in groups.items()
    ]
    return text_table([header, *body])


def memory_scale(config: RunConfig, runtime: Runtime) -> str:
    """Do the run, then score nested parts of its bank, with the same model and the same mixing."""
    if not config.memory.enabled:
        raise InputError("this study is of the memory, but memory.enabled is false")
    with start("study memory-scale", config, runtime) as run:
        OwnFolder(run.out).check(["memory-scale.png"])
        OwnFolder(run.out).claim(["memory-scale-bank"])
        model, bank = run.captioner()
        assert bank is not None
        rows = _scale_rows(run, model, bank)
        OwnFolder(run.out).write("memory-scale.png", scale_plot(rows))
        run.tracker.artifact(run.out / "memory-scale.png")
        run.tracker.table("memory_scale", rows)
        run.report(model, bank, {"memory_scale": rows})
    body = [
        [
            str(row["images"]),
            f"{row['CIDEr']:.1f}",
            "{:+.1f} ({:+.1f} to {:+.1f})".format(row["gain"], *row["interval"]),
            f"{row['nearest_images']:.1f}",
        ]
        for row in rows
    ]
    return text_table([["Bank images", "CIDEr", "Gain (95% interval)", "Nearest images"], *body])


def _scale_rows(run: Run, model: Model, bank: Bank) -> list[dict[str, Any]]:
    whole = min(run.config.memory.images or run.dataset.count("train"), run.dataset.count("train"))
    sizes = sorted({max(1, round(share * whole)) for share in run.config.study.fractions})
    scratch, settings, split, rows = run.out / "memory-scale-bank", bank.manifest, run.split(model), []
    scratch.delete()
    no_memory = None
    try:
        for size in sizes:
            if size == sizes[0]:
                build_bank(
                    scratch,
                    model,
                    run.dataset,
                    "train",
                    settings.shards,
                    run.config.memory.key,
                    stored_settings(bank),
                    size,
                    settings.exact,
                    run.runtime,
                )
            elif size < whole:
                add_dataset(scratch, model, run.dataset, "train", limit=size, runtime=run.runtime)
            with open_memory(model, bank if size == whole else Bank(scratch), [split], run.runtime) as memory:
                evaluation = evaluate(model, split, memory, meteor=False, no_memory=no_memory, place=run.runtime.decode)
            scores, no_memory = evaluation.scores, evaluation.no_memory
            numbers = {
                "CIDEr": scores["CIDEr"],
                "gain": scores["gain"]["CIDEr"],
                "no_memory": scores["no_memory"]["CIDEr"],
                "nearest_images": scores["controls"]["nearest_images"],
            }
            images = memory.bank.manifest.counts.images
            run.tracker.metrics({f"memory_scale/{key}": value for key, value in numbers.items()}, images)
            rows.append({"images": images, **numbers, "interval": scores["gain"]["interval"]})
    finally:
        scratch.delete()
    return rows
