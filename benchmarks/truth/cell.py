"""One run of `auto` on some of a set's examples, and its results on images that it has never seen."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from benchmarks.truth.sets import is_claim
from memcap_ray.core.config import load_config
from memcap_ray.core.devices import choose_device
from memcap_ray.core.ownership import OwnFolder
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.evaluation.controls import consensus_captions, nearest_images, pasted_facts
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.evaluation.split import Split
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.reader import Memory
from memcap_ray.metrics.cider import Cider, bounded, most_typical
from memcap_ray.metrics.coco import paired_bootstrap
from memcap_ray.models.config import DECODE
from memcap_ray.models.store import Model
from memcap_ray.pipeline.memory import stored_settings
from memcap_ray.pipeline.run import run
from memcap_ray.pipeline.splits import split_of
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime
from memcap_ray.text.words import plain_words

LORA_VALIDATION = 32
PRETRAINED_IMAGES = 100
"""A pretrained captioner is slow on a CPU, so a run that chose it is scored on this many images."""


def run_auto(dataset: Dataset, examples: list[Example], facts: Sequence[str], out: Path, *overrides: str) -> dict:
    """Give `run auto` these examples as a user's table would, with no splits and no groups. Return its report."""
    shutil.rmtree(out, ignore_errors=True)
    (out / "dataset").mkdir(parents=True)
    OwnFolder(Location(out)).claim(["dataset"])
    (features := dataset.location.path / "features").mkdir(exist_ok=True)
    (out / "dataset" / "features").symlink_to(features.resolve())
    rows = (
        {"image": example.image, "captions": example.captions} | {name: example.facts.get(name) for name in facts}
        for example in examples
    )
    (out / "examples.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    settings = [f"data.source={out / 'examples.jsonl'}", f"data.name={dataset.name}", f"out={out}"]
    settings += ["evaluate.meteor=false", *overrides]
    return run(load_config(RunConfig, "auto", settings), Runtime())[1]


def unseen(dataset: Dataset, examples: list[Example], split: str, limit: int) -> list[Example]:
    """Return the images to score. A small validation split is filled up with other products' training rows."""
    scored = dataset.sample(split, limit)
    if split == "val":
        taken = {example.group or example.id for example in examples}
        spare = dataset.sample("train", len(examples) + 2 * limit)
        scored += [example for example in spare if (example.group or example.id) not in taken]
    return scored[:limit]


def results(dataset: Dataset, examples: list[Example], scored: list[Example], out: Path, lora: bool) -> dict:
    model, bank = Runtime().load(out / "model"), Bank(out / "memory")
    scored = scored[:PRETRAINED_IMAGES] if _kind(model) == "pretrained" else scored
    memory, split = Memory.of(model, bank), split_of(model, dataset, "scored", scored)
    views = {"facts": split} if bank.manifest.facts else {}
    views["photo"] = split.without_facts()
    rated = {view: _with_every_word(model, images, memory) for view, images in views.items()}
    captions = {f"{view}, omit": caption_split(model, images, memory) for view, images in views.items()}
    captions |= {f"{view}, keep": [caption.caption for caption in rated[view]] for view in views}
    copied = bank.manifest.tuning["copying_images"][dataset.name]
    captions["copying"] = consensus_captions(nearest_images(split, memory, copied))
    typical = examples[most_typical([example.captions for example in examples[:500]])[0]]
    captions["constant"] = [typical.captions[0]] * len(scored)
    if bank.manifest.facts:
        captions["pasting"] = pasted_facts(split, bank.manifest.facts, None)
    settings, view = stored_settings(bank), next(iter(views))
    if settings.METHOD != "ngram" or settings.pooled:
        captions["ngram"] = _ngram_alone(model, split, memory)
    if lora:
        captions["lora"] = _fine_tuned(dataset, examples, scored)

    scorer = Cider(split.references)
    ciders = {name: scorer.score(texts) for name, texts in captions.items()}
    return {
        "method": " with ".join([settings.METHOD if not model.has_decoder else _kind(model), *settings.pooled]),
        "view": view,
        "systems": {name: _measured(texts, scored, ciders[name]) for name, texts in captions.items()},
        "gains": {name: paired_bootstrap(ciders[f"{view}, keep"], ciders[name], resamples=2000) for name in ciders},
        "word_auc": {view: _word_auc(rated[view], scored) for view in views},
        "captions": captions | {"reference": [example.captions[0] for example in scored]},
    }


def _kind(model: Model) -> str:
    return model.manifest.architecture.model.kind


def _ngram_alone(model: Model, split: Split, memory: Memory) -> list[str]:
    """Return what the n-gram method says, as the race had tuned it before any pooling."""
    tuning = memory.bank.manifest.tuning
    fields = next(trial["fields"] for trial in tuning.get("earlier_race", tuning["race"]) if trial["method"] == "ngram")
    alone = replace(memory, method="ngram", settings=fields)
    return caption_split(model, split, alone, decode_config(model, {"unsure": "keep"}))


def _fine_tuned(dataset: Dataset, examples: list[Example], scored: list[Example]) -> list[str]:
    """Return what LoRA says. It gets some validation images too, which choose its settings."""
    from benchmarks.truth.lora import fine_tune  # it needs peft

    config = load_config(RunConfig, "auto", [f"data.dataset={dataset.location}"])
    base = Model.pretrained(config.model.pretrained, config.encoder, DECODE, choose_device())
    training, validation, test = (
        split_of(base, dataset, "lora", rows) for rows in (examples, dataset.sample("val", LORA_VALIDATION), scored)
    )
    return caption_split(fine_tune(base, training, validation).model, test, None)


def _true_words(example: Example) -> set[str]:
    """A word is true if a reference or another cell of the row has it."""
    return {word for text in (*example.captions, *example.facts.values()) for word in plain_words(text)}


def _measured(captions: list[str], examples: list[Example], cider_I: np.ndarray) -> dict[str, float]:
    right, said, claims = [], [], []
    for caption, example in zip(captions, examples, strict=True):
        ours = set(plain_words(caption))
        false = ours - _true_words(example)
        right.append(bool(ours) and not false)
        claims.append(any(map(is_claim, false)))
        said.append(max(np.mean([word in ours for word in plain_words(text)]) for text in example.captions))
    shares = {
        "no_false_word": right,
        "words_said": said,
        "false_claim": claims,
        "empty": [not text for text in captions],
    }
    return {"CIDEr": cider_I.mean(), "score": bounded(cider_I).mean()} | {
        name: 100 * np.mean(values) for name, values in shares.items()
    }


def _with_every_word(model: Model, split: Split, memory: Memory) -> list[Caption]:
    config = decode_config(model, {"unsure": "keep"})
    batches = (
        caption_features(model, features, config, memory, evidence=True, own_captions=False)
        for features in split.features(32)
    )
    return [caption for batch in batches for caption in batch]


def _word_auc(captions: list[Caption], examples: list[Example]) -> float:
    """Return how well the words' confidences tell the right ones from the wrong."""
    confidences, rights = [], []
    for caption, example in zip(captions, examples, strict=True):
        for word in (word for word in caption.words or () if word.confidence is not None):
            for term in plain_words(word.word):
                confidences.append(word.confidence)
                rights.append(term in _true_words(example))
    right, wrong = sum(rights), len(rights) - sum(rights)
    return (sum(compress(rankdata(confidences), rights)) - right * (right + 1) / 2) / max(1, right * wrong)
