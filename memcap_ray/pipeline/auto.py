"""`model.kind=auto`: choosing a run's method from its examples, and saying why.

Shapes: I examples, G whole-image width.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from memcap_ray.building.extraction import extract
from memcap_ray.core.config import validate
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset, Example, hashed_split
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.methods import merged, method_named
from memcap_ray.metrics.cider import cider
from memcap_ray.models.store import ModelManifest
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime
from memcap_ray.text.words import plain_words
from memcap_ray.training.loop import MODEL

HOLD_OUT_FROM = 300
"""With fewer examples, a tenth of them is too few to score on, and too many to spare."""
TRAIN_FROM = 1000
CAPTIONS_SEEN, EPOCHS = 45_000, (8, 60)
"""The LSTM trains for as many epochs, within this range, as show it that many captions."""
REPETITIVE_FROM = 45.0
"""The CIDEr of copying the most similar other example, from which the examples' own words are enough."""
SCORED_IMAGES = 2000
_PROBED = 300
_ENGLISH = frozenset(["a", "an", "the", "of", "on", "with", "is", "are", "and", "to"])


def is_split_by_hash(dataset: Dataset) -> bool:
    """Return whether memcap itself dealt the examples into splits, since their source named none."""
    split_of_file: dict[str, str] = {}
    for example in dataset.examples():
        own = hashed_split(example.group or example.id)
        if example.split not in (own, split_of_file.setdefault(example.hash, own)):  # a copy follows its first
            return False
    return True


def keep_few_together(dataset: Dataset) -> Dataset:
    """Unless its source gave it splits, put a small dataset wholly into the training split."""
    if dataset.count() >= HOLD_OUT_FROM or not is_split_by_hash(dataset):
        return dataset
    log.info("But %d examples are too few to hold any back: each is left out in turn instead", dataset.count())
    examples = [replace(example, split="train") for example in dataset.examples()]
    return Dataset.write(dataset.location, dataset.name, examples, dataset.manifest.pixels)


def choose_method(config: RunConfig, dataset: Dataset, out: Location, runtime: Runtime) -> tuple[RunConfig, str]:
    """Return the config with its kind of model filled in, and the reason in a sentence."""
    count = min(config.memory.images or dataset.count("train"), dataset.count("train"))
    examples = [one for one in dataset.sample("train", min(count, _PROBED)) if one.captions]
    kind: str
    if config.method:
        kind, why = config.method, f"method={config.method} asks for it"
    elif count >= TRAIN_FROM and "val" in dataset.manifest.splits:
        kind, why = "lstm", f"{count:,} examples are enough to train a small model, which then does best"
    elif (
        count < TRAIN_FROM
        and _is_english_prose(examples)
        and (score := _copying_cider(config, dataset, examples, runtime)) < REPETITIVE_FROM
    ):
        kind = "pretrained"
        why = f"the {count:,} examples are varied English sentences, too few to cover new images"
        why += f" (copying from one to another scores a CIDEr of {score:.0f})"
    else:
        lack = "are too few to train on" if count < TRAIN_FROM else "have no validation split to train by"
        kind, why = "ngram", f"the {count:,} examples {lack}, but their words can be put together anew"
    stored = ModelManifest.read(out / MODEL) if (out / MODEL / MANIFEST).exists() and not config.overwrite else None
    if stored and not config.method and (earlier := stored.architecture.model.kind) != kind and earlier in _NAMES:
        kind, why = earlier, f"{out} already holds one; overwrite=true chooses afresh"
    name = _NAMES.get(kind) or f"the method {method_named(kind).Settings.METHOD}"
    return _configured(config, kind, examples, count, stored), f"{name}, because {why}"


_NAMES = {
    "ngram": "an n-gram memory over SigLIP, with no training",
    "pretrained": "a pretrained captioner with a memory, with no training",
    "lstm": "a trained LSTM with a memory",
}


def _configured(
    config: RunConfig, kind: str, examples: list[Example], count: int, stored: ModelManifest | None
) -> RunConfig:
    """Give the config this kind of model, and settings that suit it where the user has set none.

    `examples` is a sample of the `count` that there are.
    """
    suited: dict[str, Any] = {"model": {}, "decode": {"beam": 3 if kind == "lstm" else 1}}
    longest = max((len(plain_words(text)) for one in examples for text in one.captions), default=0)
    suited["decode"]["max_tokens"] = min(max(64, 2 * longest), 400)
    suited["evaluate"] = {"images": SCORED_IMAGES}
    if stored and (trained_with := stored.training.get("settings")):  # a table that has changed does not outdate it
        suited["model"] = {"min_count": trained_with["model"]["min_count"]}
        suited["train"] = {"epochs": trained_with["train"]["epochs"]}
    elif kind == "lstm":
        captions = max(1, count * sum(len(one.captions) for one in examples) // max(1, len(examples)))
        suited["model"] = {"min_count": int(np.clip(captions // 6000, 1, 5))}  # in a small set, a rare word is a brand
        suited["train"] = {"epochs": int(np.clip(round(CAPTIONS_SEEN / captions), *EPOCHS))}
    suited["model"]["fallback"] = kind == "pretrained"  # the others know only the examples' words
    if kind == "pretrained":
        tune: dict[str, Any] = {"images": 64, "weights": [0.2, 0.4, 0.7], "temperatures": [], "ks": []}
        tune["consensus"] = [{"beams": 5, "likelihood": 0.1}]
        suited |= {"memory": {"mixing": {"weight": 0.4}, "tune": tune}, "evaluate": {"images": 100}}
    fields = merged(suited, config.model_dump(exclude_unset=True))
    fields["model"]["kind"], fields["method"] = kind if kind in _NAMES else "ngram", kind
    return validate(RunConfig, fields)


def _is_english_prose(examples: list[Example]) -> bool:
    words = [word for one in examples for text in one.captions for word in plain_words(text)]
    return len(examples) > 1 and 8 * sum(word in _ENGLISH for word in words) >= len(words)


def _copying_cider(config: RunConfig, dataset: Dataset, examples: list[Example], runtime: Runtime) -> float:
    """Score each example's captions against the first caption of the most similar other one."""
    features = extract(dataset, config.encoder, None, examples, runtime).of_examples(examples)
    units_IG = unit(np.stack([one.image_G for one in features]))
    nearest_I = (units_IG @ units_IG.T - 3 * np.eye(len(examples))).argmax(1)
    return float(cider([examples[row].captions[0] for row in nearest_I], [one.captions for one in examples]).mean())
