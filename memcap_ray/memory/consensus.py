"""Consensus reranking: the captions of the most similar images choose among an image's candidate captions.

A search finds the likeliest caption, which is often one person's wording. The candidate that agrees best with all the
similar images' captions is more often right.

Shapes: I similar images, R their captions, M those captions' terms, C candidates, S captions of either kind,
E distinct (caption, n-gram) pairs, U distinct n-grams.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from memcap_ray.memory.facts import GivenFacts
from memcap_ray.memory.regression import ridge_weights
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.text.lexicon import END
from memcap_ray.text.splitting import term_numbers

ORDERS = 4
LENGTH_SIGMA = 6.0
"""In words, as in CIDEr-D."""
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Voter:
    source: str
    image_id: str
    caption: str
    """Its first caption."""
    similarity: float
    weight: float
    text_only: bool = False
    """A caption with no image. Its similarity is that of the text to the image."""


@dataclass
class Vote:
    """How the nearest images chose the caption."""

    agreement: float
    """The caption's weighted agreement with theirs: 0 for no word in common, and 1 for the same words as all."""
    first_choice: str
    """The method's likeliest caption."""
    voters: list[Voter]
    """In order of weight, the largest first."""


def vote_weights(similar: Sequence[SimilarImage]) -> np.ndarray:
    """Return each example's weight in the vote.

    Captions with no image are far from every image. So they are weighted separately, and together get half the vote.
    """
    text_I = np.array([image.text_only for image in similar])
    if text_I.any() and not text_I.all():
        weights_I = np.zeros(len(similar))
        for group_I in (text_I, ~text_I):
            weights_I[group_I] = vote_weights(list(compress(similar, group_I))) / 2
        return weights_I
    vectors_IG = np.stack([image.point for image in similar])
    similarities_I = [image.similarity for image in similar]
    return ridge_weights(vectors_IG, np.array(similarities_I))


class Ngrams:
    """The 1- to 4-grams of some captions. For each order, a caption's counts are scaled to a vector of length 1."""

    def __init__(self, terms_M: np.ndarray) -> None:
        """`terms_M` has END after each caption."""
        ends_M = terms_M == END
        caption_M = np.cumsum(ends_M) - ends_M
        self.lengths_S = np.bincount(caption_M[~ends_M], minlength=ends_M.sum())
        words_left_M = np.flatnonzero(ends_M)[caption_M] - np.arange(len(terms_M))

        # An n-gram is a hash of its terms, and a group is one order of one caption.
        grams, groups, hashes_M = [], [], np.zeros(len(terms_M), np.uint64)
        for order in range(ORDERS):
            hashes_M = (hashes_M + np.roll(terms_M, -order).view(np.uint64)) * _MULTIPLIER
            hashes_M ^= hashes_M >> np.uint64(29)
            grams.append(hashes_M[words_left_M > order])
            groups.append(caption_M[words_left_M > order] * ORDERS + order)
        all_grams, all_groups = np.concatenate(grams), np.concatenate(groups)

        # Sort by n-gram and then by group, with the group in the hash's low bits, to count the repeats.
        bits = np.uint64((ORDERS * len(self.lengths_S)).bit_length())
        pairs_E, counts_E = np.unique(
            all_grams >> np.uint64(20) << bits | all_groups.view(np.uint64), return_counts=True
        )
        self.gram_E = pairs_E >> bits
        group_E = (pairs_E & ~(~np.uint64(0) << bits)).view(np.int64)
        self.caption_E = group_E // ORDERS
        self.value_E = counts_E / np.sqrt(np.bincount(group_E, counts_E**2))[group_E]

    def table(self, grams_U: np.ndarray) -> np.ndarray:
        """Return `values_SU`: each caption's value for each of these sorted n-grams."""
        values_SU = np.zeros((len(self.lengths_S), len(grams_U)))
        if len(grams_U):
            column_E = grams_U.searchsorted(self.gram_E).clip(max=len(grams_U) - 1)
            wanted_E = grams_U[column_E] == self.gram_E
            values_SU[self.caption_E[wanted_E], column_E[wanted_E]] = self.value_E[wanted_E]
        return values_SU


class Electorate:
    """An image's similar examples with their weights. The vote and the confidence both consult it."""

    def __init__(
        self,
        similar: Sequence[SimilarImage],
        weights_I: np.ndarray | None = None,
        tag_separator: str | None = None,
        facts: GivenFacts | None = None,
    ) -> None:
        """With `facts`, the examples' captions are read as if they had those values."""
        self.similar, self.tag_separator = similar, tag_separator
        self.weights_I = vote_weights(similar) if weights_I is None else weights_I
        counts_I = np.array([len(image.captions) for image in similar])
        self.shares_R = np.repeat(self.weights_I / counts_I, counts_I)
        """An example's captions share its weight."""
        self.terms_M = (facts or GivenFacts({})).restated_terms(similar)

    @cached_property
    def _ngrams(self) -> Ngrams:
        return Ngrams(self.terms_M)

    @cached_property
    def usual_length(self) -> float:
        """The mean number of words in the examples' captions."""
        return max(len(self.terms_M) / len(self.shares_R) - 1, 1.0)

    @cached_property
    def _own_captions(self) -> dict[str, tuple[SimilarImage, int]]:
        return {text: (image, place) for image in self.similar for place, text in enumerate(image.captions)}

    def terms_of(self, text: str) -> np.ndarray:
        """Return a caption's terms and then END. One that is an example's own has been split already."""
        if text not in self._own_captions:
            return term_numbers([text], self.tag_separator)
        image, place = self._own_captions[text]
        starts = np.append(0, np.flatnonzero(image.split.terms_M == END) + 1)
        return image.split.terms_M[starts[place] : starts[place + 1]]

    def agreement(self, candidates: Sequence[str]) -> np.ndarray:
        """Score each candidate: its weighted cosine with the examples' n-grams, discounted for another length."""
        ours = Ngrams(np.concatenate(list(map(self.terms_of, candidates))))
        theirs = self._ngrams
        grams_U = np.unique(ours.gram_E)
        discount_CR = np.exp(-np.square(ours.lengths_S[:, None] - theirs.lengths_S) / (2 * LENGTH_SIGMA**2))
        return (ours.table(grams_U) @ theirs.table(grams_U).T * discount_CR) @ self.shares_R / ORDERS

    def holders(self, terms_U: np.ndarray) -> np.ndarray:
        """Return `has_UR`: whether each of the examples' captions has each of these terms."""
        ends_M = self.terms_M == END
        has_UR = np.zeros((len(terms_U), len(self.shares_R)), bool)
        term_rows, places = np.nonzero(terms_U[:, None] == self.terms_M)
        has_UR[term_rows, (np.cumsum(ends_M) - ends_M)[places]] = True
        return has_UR

    def voters(self) -> list[Voter]:
        voters = [
            Voter(image.source, image.image_id, image.captions[0], image.similarity, weight, image.text_only)
            for image, weight in zip(self.similar, self.weights_I.tolist(), strict=True)
        ]
        return sorted(voters, key=lambda voter: -voter.weight)
