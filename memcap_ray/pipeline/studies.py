"""The papers' two experiments: IMAP's ablation (its Table 2), and Fei's score against the bank's size."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from memcap_ray.core.devices import choose_device
from memcap_ray.core.errors import InputError
from memcap_ray.core.ownership import OwnFolder
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.evaluation.scoring import caption_split, diagnose
from memcap_ray.evaluation.summary import text_table
from memcap_ray.evaluation.truth import Measured
from memcap_ray.metrics.coco import Scorer, paired_bootstrap
from memcap_ray.models.store import Model
from memcap_ray.pipeline.run import Run, start
from memcap_ray.pipeline.training import check_config, delete_checkpoints, pending_job
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime, Work
from memcap_ray.tracking import Tracker
from memcap_ray.training.job import TrainingJob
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
_SHARES = ("objects_covered", "objects_invented", "words_said", "distinct_captions", "restated_sentences")


def ablation(config: RunConfig, runtime: Runtime) -> str:
    """Train every variant with every seed, one to a worker, and return the table. A rerun trains what is missing."""
    if config.model.kind != "imap" or config.train.init or not config.train.epochs:
        raise InputError("the ablation trains IMAP's variants from scratch: it needs model.kind=imap and no train.init")
    for variant in config.study.variants:
        check_config(_variant(config, variant, config.seed))
    with start("study ablation", config, runtime, builds_memory=False, trains=False) as run:
        own = OwnFolder(run.out)
        own.check(["ablation.json", "ablation.md"])
        own.claim(["ablation"])
        cells: dict[tuple[str, int], Location] = {
            (variant, seed): run.out / "ablation" / f"{VARIANTS[variant][0]}-{seed}"
            for variant in config.study.variants
            for seed in config.study.seeds
        }
        pending = (
            pending_job(_variant(run.config, *cell), run.dataset, folder, runtime) for cell, folder in cells.items()
        )
        jobs = {job.folder.name: job for job in pending if job}
        batches = [pa.table({"name": [name]}) for name in jobs]
        with runtime.mapper(Work(len(batches), 1, 1, gpu=config.train.gpu)) as mapper:
            for done in mapper.map(partial(_Trainer, jobs, run.tracker), batches):
                log.info("Trained %s", *done["name"].to_pylist())

        rows, by_image = _score_cells(run, cells)
        table = _ablation_table(rows, by_image)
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

    def __init__(self, jobs: dict[str, TrainingJob], tracker: Tracker, device: str | None) -> None:
        self.jobs, self.tracker, self.device = jobs, tracker, device or choose_device()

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


def _score_cells(run: Run, cells: dict[tuple[str, int], Location]) -> tuple[list[dict[str, Any]], list[np.ndarray]]:
    """Return each model's scores and its CIDEr for each image."""
    stages = {"XE": XE_MODEL, "SCST": MODEL} if run.config.scst.epochs else {"XE": MODEL}
    split, rows, by_image = run.split(Model.load(next(iter(cells.values())) / MODEL)), [], []
    with Scorer(split.references) as scorer:
        for stage, name in stages.items():
            for (variant, seed), folder in cells.items():
                captions = caption_split(run.runtime.load(folder / name), split, None)
                scored = scorer.score(captions, run.config.evaluate.meteor)
                said_I = Measured.of(captions, split.examples, scored.per_image_cider, (), None).words_said
                scores = scored.overall | diagnose(captions, split.examples) | {"words_said": float(said_I.mean())}
                run.tracker.metrics({f"{VARIANTS[variant][0]}/{stage}/{key}": v for key, v in scores.items()}, seed)
                rows.append({"stage": stage, "variant": variant, "seed": seed, **scores})
                by_image.append(scored.per_image_cider)
    return rows, by_image


def _ablation_table(rows: list[dict[str, Any]], by_image: list[np.ndarray]) -> str:
    """Tabulate the mean and standard deviation over seeds, with shares in percent.

    The last column is the difference from the stage's first variant, paired by image after averaging the seeds.
    """
    groups, ciders = defaultdict(list), defaultdict(list)
    for row, cider_I in zip(rows, by_image, strict=True):
        groups[row["variant"], row["stage"]].append(row)
        ciders[row["variant"], row["stage"]].append(cider_I)
    columns, first = [name for name in (*_SCORES, *_SHARES) if name in rows[0]], rows[0]["variant"]

    def cell(values: list[float]) -> str:
        return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")

    def difference(variant: str, stage: str) -> str:
        interval = paired_bootstrap(np.mean(ciders[variant, stage], 0), np.mean(ciders[first, stage], 0))
        return "" if variant == first else "{:+z.1f} ({:+z.1f} to {:+z.1f})".format(*interval)

    header = ["", *(f"{name.replace('_', ' ')} %" if name in _SHARES else name for name in columns)]
    body = [
        [
            f"{variant}, {stage}",
            *(cell([row[name] * (100 if name in _SHARES else 1) for row in group]) for name in columns),
            difference(variant, stage),
        ]
        for (variant, stage), group in groups.items()
    ]
    return text_table([[*header, f"CIDEr against {first} (95% interval)"], *body])


def memory_scale(config: RunConfig, runtime: Runtime) -> str:
    """Do the run with `study.fractions` as its `evaluate.bank_fractions`, and return those scores as a table."""
    if not config.memory.enabled:
        raise InputError("this study is of the memory, but memory.enabled is false")
    evaluate = config.evaluate.model_copy(update={"bank_fractions": config.study.fractions})
    with start("study memory-scale", config.model_copy(update={"evaluate": evaluate}), runtime) as run:
        rows = run.report(*run.captioner())["memory_scale"]
    body = [
        [
            str(row["images"]),
            f"{row['CIDEr']:.1f}",
            "{:+.1f} ({:+.1f} to {:+.1f})".format(row["gain"], *row["interval"]) if "gain" in row else "",
            f"{row['nearest_images']:.1f}",
        ]
        for row in rows
    ]
    return text_table([["Bank images", "CIDEr", "Gain (95% interval)", "Nearest images"], *body])
