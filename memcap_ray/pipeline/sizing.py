"""Choosing a trained model's size, its epochs and its limits on length from the data and the hardware."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from memcap_ray.core.config import validate
from memcap_ray.data.dataset import Dataset
from memcap_ray.methods import merged
from memcap_ray.models.folder import ModelManifest
from memcap_ray.recipe import RunConfig
from memcap_ray.text.words import plain_words, sentences

SENTENCES_SEEN, SENTENCE_EPOCHS = 45_000, (8, 60)
"""A sentence model trains for as many epochs, within this range, as show it that many captions."""
PARAGRAPHS_SEEN, PARAGRAPH_EPOCHS = 20_000, (10, 30)
_SAMPLE = 300
_WHOLE_SHARE = 0.97
"""IMAP's limits leave this share of the paragraphs, and of the sentences, uncut. A batch waits for its longest."""
_WRITTEN_SHARE = 0.9
"""IMAP writes no more sentences than this share of the paragraphs have."""


def fitted(config: RunConfig, dataset: Dataset, has_gpu: bool, stored: ModelManifest | None = None) -> RunConfig:
    """Fill in the settings that the config leaves unset.

    Those that a `stored` model was trained with stay, so that neither another machine nor a few more rows outdate it.
    """
    sample = [example.captions for example in dataset.sample("train", _SAMPLE) if example.captions]
    images = min(config.train.images or dataset.count("train"), dataset.count("train"))
    texts = [text for captions in sample for text in captions] or [""]
    captions = max(1, len(texts) * images // max(1, len(sample)))
    suited = _for_imap(texts, captions, has_gpu) if config.model.kind == "imap" else _for_sentences(captions)
    if stored and stored.architecture.model.kind == config.model.kind:
        suited = _as_trained(suited, stored.training.get("settings", {}))
    suited["decode"] = {"max_tokens": token_limit(texts)}
    if config.model.kind == "imap":  # where no sentence is likelier than not to be the last, a search would never stop
        suited["decode"]["max_sentences"] = _quantile([len(sentences(text)) for text in texts], _WRITTEN_SHARE)
    return validate(RunConfig, merged(suited, config.model_dump(exclude_unset=True)))


def token_limit(captions: Sequence[str]) -> int:
    """Return a `decode.max_tokens` that no caption like these would reach."""
    longest = max((len(plain_words(text)) for text in captions), default=0)
    return min(max(64, 2 * longest), 400)


def _for_sentences(captions: int) -> dict[str, Any]:
    return {
        "model": {"min_count": int(np.clip(captions // 6000, 1, 5))},  # in a small set, a rare word is a brand
        "train": {"epochs": int(np.clip(round(SENTENCES_SEEN / captions), *SENTENCE_EPOCHS))},
    }


def _for_imap(texts: Sequence[str], captions: int, has_gpu: bool) -> dict[str, Any]:
    """The paper's widths suit its 14,575 paragraphs, and a GPU. On a CPU, each attention step costs as much again."""
    paragraphs = list(map(sentences, texts))
    width = 128 if captions < 5000 else 512 if has_gpu and captions >= 10_000 else 256
    widths = {"hidden": width, "topic": width, "embedding": width // 2, "slot": width // 4, "attention": width // 4}
    model = {
        "min_count": 2 if captions < 1000 else 3,
        "max_sentences": _quantile([len(paragraph) for paragraph in paragraphs], _WHOLE_SHARE),
        "max_words": _quantile([len(words) for paragraph in paragraphs for words in paragraph], _WHOLE_SHARE),
        "imap": {f"{name}_width": size for name, size in widths.items()}
        | {"max_attention_steps": 4 if has_gpu else 1, "dropout": 0.1 if width == 128 else 0.3},
    }
    train = {
        "epochs": int(np.clip(round(PARAGRAPHS_SEEN / captions), *PARAGRAPH_EPOCHS)),
        "batch_images": 24 if captions < 1000 else 48,
        "learning_rate": {128: 1e-2, 256: 3e-3, 512: 1e-3}[width],
        "threads": 1 if width == 128 else None,
    }
    return {"model": model, "train": train}


def _quantile(lengths: Sequence[int], share: float) -> int:
    return max(1, int(np.quantile(lengths or [1], share, method="higher")))


def _as_trained(suited: Mapping[str, Any], trained: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _as_trained(value, trained.get(key, {})) if isinstance(value, dict) else trained.get(key, value)
        for key, value in suited.items()
    }
