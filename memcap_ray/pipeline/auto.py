"""`model.kind=auto`: choosing a run's method from its examples, and saying why.

Shapes: I examples, G whole-image width.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from memcap_ray.cluster.jobs.extraction import extract
from memcap_ray.core.config import validate
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset, Example, hashed_split
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.metrics.cider import cider
from memcap_ray.models.config import PretrainedConfig
from memcap_ray.models.store import ModelManifest
from memcap_ray.recipe import RunConfig
from memcap_ray.text.words import plain_words
from memcap_ray.training.loop import MODEL

HOLD_OUT_FROM = 300
"""With fewer examples, a tenth of them is too few to score on, and too many to spare."""
TRAIN_FROM = 5000
PRETRAINED_UP_TO = 1000
"""The pretrained captioner takes several times as long over each example, and is overtaken by then."""
REPETITIVE_FROM = 45.0
"""The CIDEr of copying the most similar other example, from which the examples' own words are enough."""
STYLE_CAPTIONS = 4
_PROBED = 300
_ENGLISH = frozenset(["a", "an", "the", "of", "on", "with", "is", "are", "and", "to"])


def keep_few_together(dataset: Dataset) -> Dataset:
    """Put a small dataset wholly into the training split, unless its source gave it splits."""
    if dataset.count() >= HOLD_OUT_FROM or any(one.split != hashed_split(one.id) for one in dataset.examples()):
        return dataset
    log.info("With only %d examples, none is held back: each is left out in turn to tune and score", dataset.count())
    return Dataset.write(dataset.location, dataset.name, [replace(one, split="train") for one in dataset.examples()])


def choose_method(config: RunConfig, dataset: Dataset, out: Location) -> tuple[RunConfig, str]:
    """Return the config with its kind of model filled in, and the reason in a sentence."""
    count = min(config.memory.images or dataset.count("train"), dataset.count("train"))
    examples = [one for one in dataset.sample("train", min(count, _PROBED)) if one.captions]
    if count >= TRAIN_FROM and "val" in dataset.manifest.splits:
        kind, why = "lstm", f"{count:,} examples are enough to train a small model, which then does best"
    elif (
        count <= PRETRAINED_UP_TO
        and _is_english_prose(examples)
        and (score := _copying_cider(config, dataset, examples)) < REPETITIVE_FROM
    ):
        kind = "pretrained"
        why = f"the {count:,} examples are varied English sentences, too few to cover new images"
        why += f" (copying from one to another scores a CIDEr of {score:.0f})"
    else:
        kind, why = "ngram", f"the {count:,} examples are too few to train on, but their words can be put together anew"
    if (out / MODEL / MANIFEST).exists() and not config.overwrite:
        earlier = ModelManifest.read(out / MODEL).architecture.model.kind
        if earlier != kind and earlier in _NAMES:
            kind, why = earlier, f"{out} already holds one; overwrite=true chooses afresh"
    return configured(config, kind, examples), f"{_NAMES[kind]}, because {why}"


_NAMES = {
    "ngram": "an n-gram memory over SigLIP, with no training",
    "pretrained": "a pretrained captioner with a memory, with no training",
    "lstm": "a trained LSTM with a memory",
}


def configured(config: RunConfig, kind: str, examples: list[Example]) -> RunConfig:
    """Give the config this kind of model, and the settings that suit it wherever the user has set none."""
    suited: dict[str, Any] = {"model": {}, "decode": {"beam": 3 if kind == "lstm" else 1}}
    longest = max((len(plain_words(text)) for one in examples for text in one.captions), default=0)
    suited["decode"]["max_tokens"] = min(max(64, 2 * longest), 400)
    if kind == "pretrained":
        suited["model"] = {"pretrained": {"prompt": style_prompt(examples)}}
        tune = {"images": 64, "weights": [0.2, 0.4, 0.7], "temperatures": [0.1, 0.3], "ks": [32]}
        suited |= {"memory": {"mixing": {"weight": 0.4}, "tune": tune}, "evaluate": {"images": 100}}
    fields = _merged(suited, config.model_dump(exclude_unset=True))
    fields["model"]["kind"] = kind
    return validate(RunConfig, fields)


def style_prompt(examples: list[Example]) -> str:
    """Ask for a caption like a few fixed ones of the usual length, so that the model starts in the user's style."""
    texts = sorted((text for one in examples for text in one.captions[:1]), key=lambda text: (len(text), text))
    middle = max(0, (len(texts) - STYLE_CAPTIONS) // 2)
    shown = "\n".join(text[:300] for text in texts[middle : middle + STYLE_CAPTIONS])
    return (
        f"Captions of other images:\n{shown}\nWrite one caption for this image in the same style."
        if texts
        else PretrainedConfig().prompt
    )


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = (key for key in under.keys() & over.keys() if isinstance(under[key], dict) and isinstance(over[key], dict))
    return under | over | {key: _merged(under[key], over[key]) for key in both}


def _is_english_prose(examples: list[Example]) -> bool:
    words = [word for one in examples for text in one.captions for word in plain_words(text)]
    return len(examples) > 1 and 8 * sum(word in _ENGLISH for word in words) >= len(words)


def _copying_cider(config: RunConfig, dataset: Dataset, examples: list[Example]) -> float:
    """Score each example's captions against the first caption of the most similar other one."""
    features = extract(dataset, config.encoder, examples=examples).of_examples(examples)
    units_IG = unit(np.stack([one.image_G for one in features]))
    nearest_I = (units_IG @ units_IG.T - 3 * np.eye(len(examples))).argmax(1)
    return float(cider([examples[row].captions[0] for row in nearest_I], [one.captions for one in examples]).mean())
