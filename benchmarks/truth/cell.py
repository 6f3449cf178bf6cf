"""One run of `auto` on some of a set's examples, and its results on images that it has never seen."""

import json
import shutil
from itertools import compress
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from benchmarks.truth.sets import SOURCES, is_claim
from memcap_ray.core.config import load_config
from memcap_ray.core.ownership import OwnFolder
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.evaluation.controls import consensus_captions, nearest_images, pasted_facts
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.evaluation.split import Split
from memcap_ray.evaluation.tuning import describe
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.metrics.cider import Cider, bounded, most_typical
from memcap_ray.metrics.coco import paired_bootstrap
from memcap_ray.models.store import Model
from memcap_ray.pipeline.memory import stored_settings
from memcap_ray.pipeline.run import run
from memcap_ray.pipeline.splits import split_of
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime
from memcap_ray.text.words import plain_words


def run_auto(dataset: Dataset, examples: list[Example], out: Path, *overrides: str) -> dict:
    """Give `run auto` these examples as a user's table would, with no splits and no groups. Return its report."""
    shutil.rmtree(out, ignore_errors=True)
    (out / "dataset").mkdir(parents=True)
    OwnFolder(Location(out)).claim(["dataset"])
    (features := dataset.location.path / "features").mkdir(exist_ok=True)
    (out / "dataset" / "features").symlink_to(features.resolve())
    known = SOURCES[dataset.name].facts
    rows = (
        {"image": example.image, "captions": example.captions} | {name: example.facts.get(name) for name in known}
        for example in examples
    )
    (out / "examples.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    settings = [f"data.source={out / 'examples.jsonl'}", f"data.name={dataset.name}", f"out={out}", *overrides]
    return run(load_config(RunConfig, "auto", settings), Runtime())[1]


def unseen(dataset: Dataset, examples: list[Example], split: str, limit: int) -> list[Example]:
    """Return the images to score. A small validation split is filled up with other products' training rows."""
    scored = dataset.sample(split, limit)
    if split == "val":
        taken = {example.group or example.id for example in examples}
        spare = dataset.sample("train", len(examples) + 2 * limit)
        scored += [example for example in spare if (example.group or example.id) not in taken]
    return scored[:limit]


def results(dataset: Dataset, examples: list[Example], scored: list[Example], out: Path) -> dict:
    model, bank = Runtime().load(out / "model"), Bank(out / "memory")
    memory, split = Memory.of(model, bank), split_of(model, dataset, "scored", scored)
    views = {"facts": split} if bank.manifest.facts else {}
    views["photo"] = split.without_facts()
    captions = {
        f"{view}, {mode}": caption_split(model, images, memory, decode_config(model, {"unsure": mode}))
        for view, images in views.items()
        for mode in ("omit", "keep")
    }
    copied = bank.manifest.tuning["copying_images"][dataset.name]
    captions["copying"] = consensus_captions(nearest_images(split, memory, copied))
    typical = examples[most_typical([example.captions for example in examples[:500]])[0]]
    captions["constant"] = [typical.captions[0]] * len(scored)
    if bank.manifest.facts:
        captions["pasting"] = pasted_facts(split, bank.manifest.facts, None)

    scorer = Cider(split.references)
    ciders = {name: scorer.score(texts) for name, texts in captions.items()}
    control = max(("copying", "constant"), key=lambda name: ciders[name].mean())
    return {
        "method": describe(stored_settings(bank)),
        "systems": {name: _measured(texts, scored, ciders[name]) for name, texts in captions.items()},
        "over_control": {name: paired_bootstrap(ciders[name], ciders[control], resamples=2000) for name in ciders},
        "word_auc": {view: _word_auc(model, images, scored, memory) for view, images in views.items()},
        "captions": captions | {"reference": [example.captions[0] for example in scored]},
    }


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


def _word_auc(model: Model, split: Split, examples: list[Example], memory: Memory) -> float:
    """Return how well the words' confidences tell the right ones from the wrong, when every word is said."""
    config, confidences, rights = decode_config(model, {"unsure": "keep"}), [], []
    batches = (caption_features(model, features, config, memory, evidence=True) for features in split.features(32))
    for caption, example in zip((caption for batch in batches for caption in batch), examples, strict=True):
        for word in (word for word in caption.words or () if word.confidence is not None):
            for term in plain_words(word.word):
                confidences.append(word.confidence)
                rights.append(term in _true_words(example))
    right, wrong = sum(rights), len(rights) - sum(rights)
    return (sum(compress(rankdata(confidences), rights)) - right * (right + 1) / 2) / max(1, right * wrong)
