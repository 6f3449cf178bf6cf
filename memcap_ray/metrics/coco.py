"""The scores that papers report, from pycocoevalcap: CIDEr, BLEU-1 to 4, METEOR and ROUGE-L."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np
import regex
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.metrics.cider import CiderD
from memcap_ray.metrics.java import JavaError, Meteor, ptb_tokenize
from memcap_ray.text.words import plain_words

PTB, PLAIN = "PTB", "plain"
_OTHER_SCRIPT = regex.compile(r"(?![\p{Latin}\p{Common}])\p{L}")


@dataclass(frozen=True)
class Scores:
    """One system's scores, on the papers' scale (x100)."""

    overall: dict[str, float]
    """CIDEr, BLEU-1 to BLEU-4, METEOR and ROUGE-L. METEOR is absent if it was not asked for, or could not be had."""
    per_image_cider: np.ndarray
    tokenizer: str
    """Either "PTB", as in papers, or "plain" (`plain_words`). Their scores are not comparable."""


class Scorer:
    """Scores any number of systems against the same references, which it tokenises once.

    METEOR starts when first needed and stays up until `close`, or the end of a `with` block.
    """

    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        if not references or not all(references):
            raise InputError("scoring needs at least one image, and a reference caption for every image")
        texts = [text for group in references for text in group]
        self.tokenizer, tokenized = _tokenize_references(texts)
        if not any(tokenized):
            raise InputError("the reference captions hold no words")
        remaining = iter(tokenized)
        self._references = [list(islice(remaining, len(group))) for group in references]
        self._meteor: Meteor | None = None
        self._has_meteor = self.tokenizer == PTB

    def score(self, captions: Sequence[str], meteor: bool = True) -> Scores:
        """Score one caption for each image, in the references' order."""
        tokenized = self._tokenize(captions)
        truth, said = dict(enumerate(self._references)), {image: [text] for image, text in enumerate(tokenized)}
        cider, per_image = Cider().compute_score(truth, said)
        bleu, _ = Bleu(4).compute_score(truth, said, verbose=0)
        overall = {
            "CIDEr": cider,
            **{f"BLEU-{order}": value for order, value in enumerate(bleu, 1)},
            "METEOR": self._score_meteor(tokenized) if meteor and self._has_meteor else None,
            "ROUGE-L": Rouge().compute_score(truth, said)[0],
        }
        known = {name: 100 * float(value) for name, value in overall.items() if value is not None}
        return Scores(known, 100 * per_image, self.tokenizer)

    def cider(self, captions: Sequence[str]) -> np.ndarray:
        """Return each image's CIDEr as `score` does, but much faster, by the vectorised implementation."""
        metric, references = self._fast_cider
        return 100 * metric.score([text.split() for text in self._tokenize(captions)], references)

    @cached_property
    def _fast_cider(self) -> tuple[CiderD, list[list[list[str]]]]:
        references = [[text.split() for text in group] for group in self._references]
        return CiderD(references), references

    def _tokenize(self, captions: Sequence[str]) -> list[str]:
        if len(captions) != len(self._references):
            raise ValueError(f"got {len(captions)} captions for {len(self._references)} images")
        return ptb_tokenize(captions) if self.tokenizer == PTB else _plain_tokenize(captions)

    def _score_meteor(self, tokenized: list[str]) -> float | None:
        if self._meteor is None:
            self._meteor = Meteor()
            weakref.finalize(self, self._meteor.close)
        try:
            return self._meteor.score(tokenized, self._references)
        except JavaError as error:
            log.warning("Leaving METEOR out: %s", error)
            self._has_meteor = False
            self.close()
            return None

    def close(self) -> None:
        if self._meteor:
            self._meteor.close()
            self._meteor = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def score_captions(captions: Sequence[str], references: Sequence[Sequence[str]], meteor: bool = True) -> Scores:
    """Score one system: a caption and its references for each image."""
    with Scorer(references) as scorer:
        return scorer.score(captions, meteor)


def _tokenize_references(texts: list[str]) -> tuple[str, list[str]]:
    if sum(bool(_OTHER_SCRIPT.search(text)) for text in texts) > len(texts) / 2:
        # PTB would take a whole Chinese sentence for one word, and METEOR is set up for English.
        reason = "most references are not in Latin script"
    else:
        try:
            return PTB, ptb_tokenize(texts)
        except JavaError as error:
            reason = f"{error}; papers' scores need Java"
    log.warning("Scoring with the plain tokenizer instead of PTB, and without METEOR: %s", reason)
    return PLAIN, _plain_tokenize(texts)


def _plain_tokenize(texts: Sequence[str]) -> list[str]:
    return [" ".join(plain_words(text)) for text in texts]
