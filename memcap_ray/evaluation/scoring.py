"""Scoring a split: the metrics, the memory's gain, the controls, and what a reviewer would want to know.

Shapes: I images.
"""

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from memcap_ray.core.ownership import OwnFolder
from memcap_ray.core.progress import Progress, log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Example
from memcap_ray.data.placeholders import is_unfinished
from memcap_ray.data.scenes import coverage
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.evaluation.controls import (
    best_copying,
    consensus_captions,
    constant_captions,
    nearest_images,
    pasted_facts,
    shuffled,
)
from memcap_ray.evaluation.review import review
from memcap_ray.evaluation.split import Split
from memcap_ray.evaluation.truth import Measured
from memcap_ray.finishing import unsure_mode
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.confidence import FEW_IMAGES
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.facts import known_facts
from memcap_ray.memory.reader import Memory
from memcap_ray.metrics import diagnostics
from memcap_ray.metrics.cider import bounded
from memcap_ray.metrics.coco import Scorer, Scores, paired_bootstrap
from memcap_ray.models.endpoint import Usage, metered
from memcap_ray.models.store import Model
from memcap_ray.text.tags import separator_of_references

PREDICTIONS = ("predictions.json", "predictions-no-memory.json")


@dataclass
class Evaluation:
    scores: dict[str, Any]
    examples: list[Example]
    captions: list[str]
    no_memory: list[str] | None
    cider_I: np.ndarray

    def save_predictions(self, folder: Location) -> None:
        """Write the captions as COCO results. Numeric ids are written as integers, as COCO's tools expect."""
        ids = [int(e.id) if e.id.isdecimal() and str(int(e.id)) == e.id else e.id for e in self.examples]
        for name, captions in zip(PREDICTIONS, (self.captions, self.no_memory), strict=True):
            if captions is None:
                OwnFolder(folder).delete(name)
            else:
                rows = [{"image_id": image_id, "caption": text} for image_id, text in zip(ids, captions, strict=True)]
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
    return [caption.caption for caption in decode_split(model, split, memory, decode)]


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

    work = partial(_decode_metered, split, decode, no_memory)
    (decoded, no_memory, other_ways), usage = place(work, model, memory, split.dataset.location)
    captions = [caption.caption for caption in decoded]
    manifest = memory.bank.manifest if memory else None
    facts, separator = manifest.facts if manifest else [], separator_of_references(split.references)
    given = [known_facts(example.facts, facts) for example in split.examples]
    with Scorer(split.references) as scorer:

        def measure(texts: Sequence[str]) -> Measured:
            return Measured.of(texts, split.examples, scorer.cider(texts), facts, separator)

        scored, ours = scorer.score(captions, meteor), measure(captions)
        scores: dict[str, Any] = {
            **_all_scores(scored, captions, split),
            "tokenizer": scored.tokenizer,
            "dataset": split.dataset.name,
            "split": split.name,
            "images": len(captions),
            "unfinished": sum(map(is_unfinished, captions)),
            "reference_diagnostics": diagnostics.diagnose([texts[0] for texts in split.references]),
            "review": review(decoded, split.references, ours, given),
            "warnings": [],
            **({"endpoint_usage": dict(usage)} if usage else {}),
        }
        if no_memory:
            alone = scorer.score(no_memory, meteor)
            scores["no_memory"] = _all_scores(alone, no_memory, split)
            scores["gain"] = paired_gain(scored.per_image_cider, alone.per_image_cider)

        # It is the captions from the photo alone, with every word said, that show whether the image is looked at.
        unaided = other_ways.get("photo_alone_all_words") or other_ways.get("photo_alone")
        unaided = unaided or other_ways.get("all_words") or captions
        control_texts = {"shuffled_images": shuffled(unaided), "best_constant": constant_captions(split)}
        if memory:
            scores |= {"bank_version": memory.bank.version, "leaves_one_out": memory.leaves_one_out}
            if memory.bank.manifest.counts.searched > memory.bank.manifest.counts.texts:
                scores["copying_images"], control_texts["nearest_images"] = copying_control(scorer, split, memory)
        if split.has_facts(facts):
            control_texts["pasted_facts"] = pasted_facts(split, facts, separator)
        controls = {name: measure(texts) for name, texts in control_texts.items() if texts}
        scores["controls"] = {name: float(control.CIDEr.mean()) for name, control in controls.items()}
        scores["control_scores"] = {
            name: _all_scores(scorer.score(texts, meteor), texts, split)
            for name, texts in control_texts.items()
            if texts
        }
        for name in controls.keys() & {"nearest_images", "best_constant"}:
            scores[f"gain_over_{name}"] = paired_gain(ours.CIDEr, controls[name].CIDEr)
        if constant := control_texts["best_constant"]:
            scores["constant_caption"] = statistics.mode(constant)
        blind_I = controls.pop("shuffled_images").CIDEr
        scores["looks_at_images"] = paired_bootstrap(bounded(scorer.cider(unaided)), bounded(blind_I)).low > 0

        measured = {name: measure(texts) for name, texts in other_ways.items()}
        if memory and "variants" in measured:
            has_variant_I = np.array([example.hash in memory.variants for example in split.examples])
            measured["variants"] = measured["variants"].among(has_variant_I)
        scores["truth"] = {name: results.summary() for name, results in {"default": ours, **measured}.items()}
        scores["truth"] |= {name: control.summary(ours) for name, control in controls.items()}
        scores["facts"] = [fact.model_dump() for fact in facts] if split.has_facts(facts) else []
    scores |= _leaks(model, split, memory)
    if memory and memory.calibration and memory.calibration.coefficients is None:
        scores["warnings"].append(
            "the confidence has not been measured, so it is 0: that takes tuning on at least "
            f"{FEW_IMAGES} different images, whose captions are not all the same"
        )
    return Evaluation(scores, split.examples, captions, no_memory, scored.per_image_cider)


def _decode_metered(
    split: Split, decode: DecodeConfig | None, no_memory: list[str] | None, model: Model, memory: Memory | None
) -> tuple[tuple[list[Caption], list[str] | None, dict[str, list[str]]], Usage]:
    """An image has one prompt for each way of captioning it. Whether unsure words are kept changes no prompt."""
    prompts = len(split.examples)
    if memory:
        prompts *= 2 + split.has_facts(memory.bank.manifest.facts) + bool(memory.variants)
    with metered(model.endpoint, "Scoring", prompts) as usage:
        return _decode_all(split, decode, no_memory, model, memory), usage


def _decode_all(
    split: Split, decode: DecodeConfig | None, no_memory: list[str] | None, model: Model, memory: Memory | None
) -> tuple[list[Caption], list[str] | None, dict[str, list[str]]]:
    """Return the captions that a user gets, those of the model alone, and those of the other ways to use the bank."""
    config = decode or decode_config(model)
    decoded, other_ways = decode_split(model, split, memory, config), {}
    if memory is None:
        return decoded, None, {}
    all_words = config.model_copy(update={"unsure": "keep"})
    omits = unsure_mode(config, memory.bank.manifest) != "keep"
    if omits:
        other_ways["all_words"] = caption_split(model, split, memory, all_words)
    if split.has_facts(memory.bank.manifest.facts):
        other_ways["photo_alone"] = caption_split(model, split.without_facts(), memory, config)
        if omits:
            other_ways["photo_alone_all_words"] = caption_split(model, split.without_facts(), memory, all_words)
    if any(example.hash in memory.variants for example in split.examples):
        other_ways["variants"] = caption_split(model, split, memory.leaving_one_out(), config)
    if model.speaks:
        no_memory = no_memory or caption_split(model, split, None, config.model_copy(update={"unsure": None}))
    return decoded, no_memory if model.speaks else None, other_ways


def diagnose(captions: Sequence[str], examples: Sequence[Example]) -> dict[str, float]:
    measures = diagnostics.diagnose(captions)
    scenes = [coverage(text, example.truth) for text, example in zip(captions, examples, strict=True) if example.truth]
    if scenes:
        objects, covered, invented = (
            sum(getattr(scene, name) for scene in scenes) for name in ("objects", "covered", "invented")
        )
        measures |= {"objects_covered": covered / objects, "objects_invented": invented / max(1, covered + invented)}
    return measures


def _all_scores(scored: Scores, captions: Sequence[str], split: Split) -> dict[str, Any]:
    """Return one system's metrics, the 95% interval of its CIDEr, and its diagnostics."""
    _, *interval = paired_bootstrap(scored.per_image_cider, 0 * scored.per_image_cider, resamples=2000)
    return {**scored.overall, "interval": interval, "diagnostics": diagnose(captions, split.examples)}


def paired_gain(ours_I: np.ndarray, theirs_I: np.ndarray) -> dict[str, Any]:
    mean, low, high = paired_bootstrap(ours_I, theirs_I)
    return {"CIDEr": mean, "interval": [low, high]}


def copying_control(scorer: Scorer, split: Split, memory: Memory) -> tuple[int, list[str]]:
    """Copy from the nearest images, with the number of them that was best when the bank was tuned on this dataset.

    Failing that, it gets the number that does best on this very split, which can only favour it.
    """
    count = (memory.bank.manifest.tuning or {}).get("copying_images", {}).get(split.dataset.name)
    count = count or best_copying(nearest_images(split, memory), scorer.cider)[0]
    return count, consensus_captions(nearest_images(split, memory, count))


def _leaks(model: Model, split: Split, memory: Memory | None) -> dict[str, Any]:
    hashes = [example.hash for example in split.examples]
    counts = {"trained_on": model.trained_on(hashes).count(True)}
    if memory:
        counts["in_bank"] = 0 if memory.leaves_one_out else sum(memory.datastore.holds(hashes))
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
