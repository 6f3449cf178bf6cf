"""Consensus reranking: the captions of the most similar images choose among an image's candidate captions.

A search finds the likeliest caption, which is often one person's wording. The caption that agrees best with all that
similar images were called is a better bet.

Shapes: I similar images, G whole-image width, C candidates, R distinct captions of those images, U n-grams.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress

import numpy as np

from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.memory.settings import Consensus
from memcap_ray.text.words import plain_words

RIDGE = 0.1
LENGTH_SIGMA = 6.0
"""In words, as in CIDEr-D."""


@dataclass
class Voter:
    source: str
    image_id: str
    caption: str
    """Its first."""
    similarity: float
    weight: float
    text_only: bool = False
    """A caption with no image. Its similarity is that of the text to the image."""


@dataclass
class Vote:
    """How the nearest images chose the caption."""

    quoted: bool
    """Whether it is one of their own captions, which the search had not found."""
    agreement: float
    """With their captions, weighted: 0 for no word in common, and 1 for the same words as every one."""
    first_choice: str
    """The search's likeliest caption."""
    voters: list[Voter]
    """The heaviest first."""


def vote_weights(similar: Sequence[SimilarImage]) -> np.ndarray:
    """Weight the similar images by kernel ridge regression, normalised to sum to 1. A weight can be negative.

    Unlike weights by distance alone, these do not count a cluster of near-duplicates many times over. Captions with no
    image are far from every image, so they are weighted apart, and the two groups have half of the vote each.
    """
    text_I = np.array([image.text_only for image in similar])
    if text_I.any() and not text_I.all():
        weights_I = np.zeros(len(similar))
        for group_I in (text_I, ~text_I):
            weights_I[group_I] = vote_weights(list(compress(similar, group_I))) / 2
        return weights_I
    units_IG = np.stack([image.vector for image in similar]).astype(np.float64)
    gaps_I = np.maximum(1 - np.array([image.similarity for image in similar]), 0)
    width = max(gaps_I.mean(), 1e-4)
    kernel_II = np.exp(np.minimum(units_IG @ units_IG.T - 1, 0) / width)
    weights_I = np.linalg.solve(kernel_II + RIDGE * np.eye(len(similar)), np.exp(-gaps_I / width))
    return weights_I / max(weights_I.sum(), 1e-6)


def agreement(candidates: Sequence[str], similar: Sequence[SimilarImage], weights_I: np.ndarray) -> np.ndarray:
    """Score each candidate against the images' captions: the weighted cosine of 1- to 4-grams, length-discounted."""
    shares: dict[str, float] = defaultdict(float)
    for image, weight in zip(similar, weights_I.tolist(), strict=True):
        for text in image.captions:
            shares[text] += weight / len(image.captions)
    ours, theirs = list(map(_ngrams, candidates)), list(map(_ngrams, shares))
    columns = {gram: column for column, gram in enumerate(dict.fromkeys(gram for grams, _ in ours for gram in grams))}

    def table(texts: list[tuple[dict[str, float], int]]) -> tuple[np.ndarray, np.ndarray]:
        values = np.zeros((len(texts), len(columns)))
        for row, (grams, _) in enumerate(texts):
            for gram in grams.keys() & columns.keys():
                values[row, columns[gram]] = grams[gram]
        return values, np.array([length for _, length in texts])

    (ours_CU, lengths_C), (theirs_RU, lengths_R) = table(ours), table(theirs)
    discount_CR = np.exp(-np.square(lengths_C[:, None] - lengths_R) / (2 * LENGTH_SIGMA**2))
    return (ours_CU @ theirs_RU.T * discount_CR) @ np.array(list(shares.values())) / 4


def elect(
    found: Sequence[tuple[str, float]],
    similar: Sequence[SimilarImage],
    settings: Consensus,
    quotable: Sequence[str],
    weights_I: np.ndarray | None = None,
    bonus: Callable[[str], float] = lambda text: 0.0,
) -> tuple[str, Vote]:
    """Choose a caption by consensus. `found` is the search's (caption, score) pairs, best first; earlier wins ties."""
    weights_I = vote_weights(similar) if weights_I is None else weights_I
    scores: dict[str, float] = {}
    for text, score in found:
        scores.setdefault(text, score)
    # A quotation is taken to be as likely as the search's best.
    searched = {tuple(plain_words(text)) for text in scores}
    quotes = {text: found[0][1] for text in quotable if tuple(plain_words(text)) not in searched}
    scores |= quotes
    agreement_C = agreement(list(scores), similar, weights_I)
    extra_C = np.array([settings.likelihood * score + bonus(text) for text, score in scores.items()])
    winner = int((agreement_C + extra_C).round(9).argmax())
    voters = [
        Voter(image.source, image.image_id, image.captions[0], image.similarity, weight, image.text_only)
        for image, weight in zip(similar, weights_I.tolist(), strict=True)
    ]
    voters.sort(key=lambda voter: -voter.weight)
    text = list(scores)[winner]
    return text, Vote(text in quotes, float(agreement_C[winner]), found[0][0], voters)


@lru_cache(8192)
def _ngrams(text: str) -> tuple[dict[str, float], int]:
    """Return the n-gram counts, scaled to unit length for each n, and the number of words."""
    words = plain_words(text)
    grams: dict[str, float] = {}
    for order in range(1, 5):
        counts = Counter(" ".join(words[start : start + order]) for start in range(len(words) - order + 1))
        norm = math.hypot(*counts.values())
        grams |= {gram: count / norm for gram, count in counts.items()}
    return grams, len(words)
