"""Scoring a split: the metrics, the memory's gain, and the controls to compare them with.

The controls are shuffled images, the best constant caption, and the consensus of the nearest images' captions.

Shapes: I images.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memcap_ray.core.progress import Progress, log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Example
from memcap_ray.data.scenes import coverage
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.evaluation.split import Split
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.metrics import diagnostics
from memcap_ray.metrics.cider import CiderD
from memcap_ray.metrics.coco import Scorer, paired_bootstrap
from memcap_ray.models.store import Model
from memcap_ray.text.words import plain_words

CONSENSUS_IMAGES = (5, 10)
_CONSTANT_CANDIDATES, _CONSTANT_JUDGES = 500, 500


@dataclass
class Evaluation:
    scores: dict[str, Any]
    examples: list[Example]
    captions: list[str]
    no_memory: list[str] | None

    def save_predictions(self, folder: Location) -> None:
        """Write the captions as COCO results. Numeric ids are written as integers, as COCO's tools expect."""
        ids = [int(e.id) if e.id.isdecimal() and str(int(e.id)) == e.id else e.id for e in self.examples]
        for name, captions in (("predictions", self.captions), ("predictions-no-memory", self.no_memory)):
            file = folder / f"{name}.json"
            if captions is None:
                file.delete()
            else:
                rows = [{"image_id": one, "caption": text} for one, text in zip(ids, captions, strict=True)]
                file.write_text(json.dumps(rows, indent=0) + "\n")
        self.scores["predictions"] = str(folder / "predictions.json")

    def samples(self, count: int = 24) -> list[dict[str, Any]]:
        rows = sorted(range(len(self.examples)), key=lambda row: self.examples[row].hash)[:count]
        return [
            {"id": self.examples[row].id, "caption": self.captions[row], "references": self.examples[row].captions}
            | ({"no_memory": self.no_memory[row]} if self.no_memory else {})
            for row in rows
        ]


def caption_split(model: Model, split: Split, memory: Memory | None, decode: DecodeConfig | None = None) -> list[str]:
    config, captions = decode or decode_config(model), []
    progress = Progress("Captioned", len(split.examples))
    for features in split.features():
        captions += [one.caption for one in caption_features(model, features, config, memory)]
        progress.advance(len(features))
    return captions


def evaluate(
    model: Model,
    split: Split,
    memory: Memory | None = None,
    decode: DecodeConfig | None = None,
    meteor: bool = True,
    no_memory: list[str] | None = None,
) -> Evaluation:
    """Caption and score a split. Pass an earlier evaluation's `no_memory` captions to save decoding them again."""
    log.info("Evaluating on the %d %s images of %s", len(split.examples), split.name, split.dataset.name)
    captions = caption_split(model, split, memory, decode)
    no_memory = (no_memory or caption_split(model, split, None, decode)) if memory else None
    with Scorer(split.references) as scorer:
        scored = scorer.score(captions, meteor)
        scores: dict[str, Any] = {
            **scored.overall,
            "tokenizer": scored.tokenizer,
            "dataset": split.dataset.name,
            "split": split.name,
            "images": len(captions),
            "diagnostics": diagnose(captions, split.examples),
            "controls": _blind_controls(scorer, captions, split),
            "warnings": [],
        }
        if memory and no_memory:
            alone = scorer.score(no_memory, meteor)
            scores["bank_version"] = memory.bank.version
            scores["no_memory"] = {**alone.overall, "diagnostics": diagnose(no_memory, split.examples)}
            scores["gain"] = _gain(scored.per_image_cider, alone.per_image_cider)
            if memory.bank.manifest.counts.images:
                control_I = _consensus(scorer, split, memory)
                scores["controls"]["nearest_images"] = float(control_I.mean())
                scores["gain_over_nearest_images"] = _gain(scored.per_image_cider, control_I)
    scores |= _leaks(model, split, memory)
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


def _consensus(scorer: Scorer, split: Split, memory: Memory) -> np.ndarray:
    """Score the nearest-images control with whichever count does better on this split, which can only favour it."""
    similar = []
    for features in split.features():
        similar += memory.similar_images(features, max(CONSENSUS_IMAGES))
    tries = (scorer.cider(consensus_captions([images[:count] for images in similar])) for count in CONSENSUS_IMAGES)
    return max(tries, key=lambda scores_I: scores_I.mean())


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


def consensus_captions(similar: Sequence[Sequence[SimilarImage]]) -> list[str]:
    """For each image, the caption of its nearest images that agrees best with all of their captions."""
    words = {text: plain_words(text) for images in similar for image in images for text in image.captions}
    corpus = {(image.source, image.image_id): image.captions for images in similar for image in images}
    if not corpus:
        return [""] * len(similar)
    cider = CiderD([words[text] for text in texts] for texts in corpus.values())
    chosen = []
    for images in similar:
        texts = [text for image in images for text in image.captions]
        pool = [words[text] for text in texts]
        chosen.append(texts[int(cider.score(pool, [pool] * len(pool)).argmax())])
    return chosen


def best_constant_caption(training: Sequence[Sequence[str]]) -> str:
    """The training caption that scores best when given for every other training image."""
    judges = [[plain_words(text) for text in texts] for texts in training[:_CONSTANT_JUDGES]]
    candidates = judges[:_CONSTANT_CANDIDATES]
    cider, totals = CiderD(judges), np.zeros(len(candidates))
    hypotheses = [texts[0] for texts in candidates]
    for row, references in enumerate(judges):
        scores = cider.score(hypotheses, [references] * len(hypotheses))
        totals += np.where(np.arange(len(scores)) == row, 0, scores)
    return training[int(totals.argmax())][0]


def shuffled(captions: Sequence[str], seed: int = 0) -> list[str]:
    """Move every caption to another image, to measure what fluent text scores when it ignores its picture."""
    order = np.random.default_rng(seed).permutation(len(captions))
    source = dict(zip(order.tolist(), np.roll(order, 1).tolist(), strict=True))
    return [captions[source[row]] for row in range(len(captions))]
