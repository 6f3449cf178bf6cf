"""Scoring a split: the metrics, the memory's gain, the controls, and what a reviewer would want to know.

Shapes: I images.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memcap_ray.core.ownership import OwnFolder
from memcap_ray.core.progress import Progress, log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Example
from memcap_ray.data.scenes import coverage
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.evaluation.controls import (
    best_constant_caption,
    best_copying,
    consensus_captions,
    nearest_images,
    shuffled,
)
from memcap_ray.evaluation.review import review
from memcap_ray.evaluation.split import Split
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.confidence import FEW_IMAGES
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.reader import Memory
from memcap_ray.metrics import diagnostics
from memcap_ray.metrics.coco import Scorer, paired_bootstrap
from memcap_ray.models.store import Model

PREDICTIONS = ("predictions.json", "predictions-no-memory.json")


@dataclass
class Evaluation:
    scores: dict[str, Any]
    examples: list[Example]
    captions: list[str]
    no_memory: list[str] | None

    def save_predictions(self, folder: Location) -> None:
        """Write the captions as COCO results. Numeric ids are written as integers, as COCO's tools expect."""
        ids = [int(e.id) if e.id.isdecimal() and str(int(e.id)) == e.id else e.id for e in self.examples]
        for name, captions in zip(PREDICTIONS, (self.captions, self.no_memory), strict=True):
            if captions is None:
                OwnFolder(folder).delete(name)
            else:
                rows = [{"image_id": one, "caption": text} for one, text in zip(ids, captions, strict=True)]
                OwnFolder(folder).write(name, (json.dumps(rows, indent=0) + "\n").encode())
        self.scores["predictions"] = str(folder / "predictions.json")

    def samples(self, count: int = 24) -> list[dict[str, Any]]:
        rows = sorted(range(len(self.examples)), key=lambda row: self.examples[row].hash)[:count]
        return [
            {"id": self.examples[row].id, "caption": self.captions[row], "references": self.examples[row].captions}
            | ({"no_memory": self.no_memory[row]} if self.no_memory else {})
            for row in rows
        ]


def decode_split(
    model: Model, split: Split, memory: Memory | None, decode: DecodeConfig | None = None
) -> list[Caption]:
    config, captions = decode or decode_config(model), []
    progress = Progress("Captioned", len(split.examples))
    for features in split.features():
        captions += caption_features(model, features, config, memory, own_captions=False)
        progress.advance(len(features))
    return captions


def caption_split(model: Model, split: Split, memory: Memory | None, decode: DecodeConfig | None = None) -> list[str]:
    return [one.caption for one in decode_split(model, split, memory, decode)]


def evaluate(
    model: Model,
    split: Split,
    memory: Memory | None = None,
    decode: DecodeConfig | None = None,
    meteor: bool = True,
    no_memory: list[str] | None = None,
    place: Callable[..., Any] = lambda work, model, memory, dataset: work(model, memory),
) -> Evaluation:
    """Caption and score a split. Pass an earlier evaluation's `no_memory` captions to save decoding them again.

    `place` runs the decoding, perhaps on another machine. The scoring stays here, so that one Java does all of it.
    """
    log.info("Evaluating on the %d %s images of %s", len(split.examples), split.name, split.dataset.name)

    def decode_both(model: Model, memory: Memory | None) -> tuple[list[Caption], list[str] | None]:
        decoded = decode_split(model, split, memory, decode)
        if not (memory and model.has_decoder):
            return decoded, None
        return decoded, no_memory or caption_split(model, split, None, decode)

    decoded, no_memory = place(decode_both, model, memory, split.dataset.location)
    captions = [one.caption for one in decoded]
    leaves_one_out = bool(memory and memory.leaves_one_out)
    with Scorer(split.references) as scorer:
        scored = scorer.score(captions, meteor)
        scores: dict[str, Any] = {
            **scored.overall,
            "tokenizer": scored.tokenizer,
            "dataset": split.dataset.name,
            "split": split.name,
            "images": len(captions),
            "diagnostics": diagnose(captions, split.examples),
            # With one left out, these controls would be made of the very references that score them.
            "controls": {} if leaves_one_out else _blind_controls(scorer, captions, split),
            "review": review(decoded, split.references, scored.per_image_cider),
            "warnings": [],
        }
        if no_memory:
            alone = scorer.score(no_memory, meteor)
            scores["no_memory"] = {**alone.overall, "diagnostics": diagnose(no_memory, split.examples)}
            scores["gain"] = _gain(scored.per_image_cider, alone.per_image_cider)
        if memory:
            scores |= {"bank_version": memory.bank.version, "leaves_one_out": memory.leaves_one_out}
            if memory.bank.manifest.counts.searched > memory.bank.manifest.counts.texts:
                scores["copying_images"], control_I = _copying(scorer, split, memory)
                scores["controls"]["nearest_images"] = float(control_I.mean())
                scores["gain_over_nearest_images"] = _gain(scored.per_image_cider, control_I)
    scores |= _leaks(model, split, None if leaves_one_out else memory)
    if memory and memory.calibration and memory.calibration.coefficients is None:
        scores["warnings"].append(
            "the confidence has not been measured, so it is 0: that takes tuning on at least "
            f"{FEW_IMAGES} different images, whose captions are not all the same"
        )
    return Evaluation(scores, split.examples, captions, no_memory)


def diagnose(captions: Sequence[str], examples: Sequence[Example]) -> dict[str, float]:
    found = diagnostics.diagnose(captions)
    scenes = [coverage(text, example.truth) for text, example in zip(captions, examples, strict=True) if example.truth]
    if scenes:
        objects, covered, invented = (
            sum(getattr(one, name) for one in scenes) for name in ("objects", "covered", "invented")
        )
        found |= {"objects_covered": covered / objects, "objects_invented": invented / max(1, covered + invented)}
    return found


def _gain(ours_I: np.ndarray, theirs_I: np.ndarray) -> dict[str, Any]:
    mean, low, high = paired_bootstrap(ours_I, theirs_I)
    return {"CIDEr": mean, "interval": [low, high]}


def _blind_controls(scorer: Scorer, captions: list[str], split: Split) -> dict[str, float]:
    controls = {"shuffled_images": float(scorer.cider(shuffled(captions)).mean())}
    if "train" in split.dataset.manifest.splits:
        training = [example.captions for example in split.dataset.sample("train", 500) if example.captions]
        if training:
            controls["best_constant"] = float(scorer.cider([best_constant_caption(training)] * len(captions)).mean())
    return controls


def _copying(scorer: Scorer, split: Split, memory: Memory) -> tuple[int, np.ndarray]:
    """Score the nearest-images control, with the number of them that was best when the bank was tuned on this dataset.

    Failing that, it gets the number that does best on this very split, which can only favour it.
    """
    if count := (memory.bank.manifest.tuning or {}).get("copying_images", {}).get(split.dataset.name):
        return count, scorer.cider(consensus_captions(nearest_images(split, memory, count)))
    return best_copying(nearest_images(split, memory), scorer.cider)


def _leaks(model: Model, split: Split, memory: Memory | None) -> dict[str, Any]:
    hashes = [example.hash for example in split.examples]
    counts = {"trained_on": model.trained_on(hashes).count(True)} | (
        {"in_bank": sum(memory.datastore.holds(hashes))} if memory else {}
    )
    places = {"trained_on": "were in the model's training data", "in_bank": "are in the bank"}
    warnings = [
        f"{count} of the {len(hashes)} evaluated images {places[name]}, which inflates the scores"
        for name, count in counts.items()
        if count
    ]
    for warning in warnings:
        log.warning("Warning: %s", warning)
    return {**counts, "warnings": warnings}


def flat_scores(scores: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Flatten nested scores into numbers keyed by path, such as no_memory/CIDEr."""
    flat: dict[str, float] = {}
    for key, value in scores.items():
        if isinstance(value, Mapping):
            flat |= flat_scores(value, f"{prefix}{key}/")
        elif key == "interval":
            flat |= {f"{prefix}low": value[0], f"{prefix}high": value[1]}
        elif isinstance(value, int | float):
            flat[prefix + key] = value
    return flat
