"""The n-gram method's language model, which is made for one image from its similar examples.

After the words s1 (the last), s2 and s3, word w scores

    log(sum over the uses u of w of: share(u) * exp(fit(u))) + bonus(w)

    fit(u)   = like(s1, u1) * (same_word + context * like(s2, u2) * (1 + like(s3, u3)))
    like     = 1 for the same word, and otherwise clip(synonyms * the cosine of their text vectors, 0, most_alike)
    bonus(w) = tilt * log(estimated(w) / usual(w)) + image_match * the cosine of w's vector with the image's

u1, u2 and u3 are the words before that use, and a use counts only if like(s1, u1) is at least `least_alike`. So the
wording is the examples', but "blue" may stand for "black". estimated(w) is the probability, by kernel ridge regression,
that the caption has w. The last term needs no example of w on such a picture.

A given fact is one word with no vector, which stands wherever an example says its own value of that fact.

Shapes: I similar examples, N the uses of words in their captions, U their distinct words, G SigLIP's width, R rows,
K words that may come next, T tokens so far.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import compress
from typing import NamedTuple

import numpy as np
from pydantic import Field

from memcap_ray.core.config import Section
from memcap_ray.memory.regression import ridge_weights
from memcap_ray.memory.retrieval.neighbours import SimilarImage, unit
from memcap_ray.memory.word_vectors import WordVectors
from memcap_ray.memory.wording import STOP_TOKENS, Wording
from memcap_ray.text.lexicon import END, START

_COUNTS = 3
"""A word's earlier mentions are counted as 0, 1, or 2 and more."""


class Ngram(Section):
    """The terms of the formulas above. Tuning tries the first three; the rest were chosen on shop titles and UCM."""

    context: float = Field(0.3, ge=0, le=10)
    synonyms: float = Field(2.0, ge=0, le=10)
    image_match: float = Field(15.0, ge=0, le=100)
    ridge: float = Field(0.1, gt=0)
    kernel_width: float = Field(3.0, gt=0)
    caption_ridge: float = Field(1.0, gt=0)
    caption_weight: float = 1.5
    """A second regression, from the captions' own vectors, corrects the weights by this much."""
    text_sharpness: float = 50.0
    fit_sharpness: float = 10.0
    """Inverse temperatures: among the captions with no image, and between those and the images."""
    tilt: float = 0.5
    smoothing: float = Field(0.02, gt=0)
    same_word: float = 3.0
    most_alike: float = 0.9
    least_alike: float = 0.12
    repeat_penalty: float = 3.0
    """In nats, for saying a word again when the examples do not."""
    match_weight: float = 0.3
    """What the vote adds to a candidate's agreement, for its words' cosine with the image."""


class NextWords(NamedTuple):
    """Each row's likeliest words, the best first."""

    words_RK: np.ndarray
    probabilities_RK: np.ndarray
    uses_RK: np.ndarray
    """The use that supports each one most."""


class Use(NamedTuple):
    example: SimilarImage
    caption: str
    position: int
    fact: str | None
    """The image's own value, if the example says one of the given facts there."""


class Neighbourhood:
    """One image's similar examples, as a language model over their words.

    Words are numbered from 0: the examples' own first, and then START and the words that only the user gave.
    """

    def __init__(
        self,
        image_G: np.ndarray,
        similar: Sequence[SimilarImage],
        vectors: WordVectors,
        given: Sequence[int],
        settings: Ngram,
        slots: Mapping[int, str] | None = None,
    ) -> None:
        """`given` has the user's words by stored token, and `slots` the spelling of each given fact's token."""
        self.similar, self.settings, self.slots = similar, settings, slots or {}
        self._number_words(given)
        self._centre_vectors(image_G, vectors)
        self.weights_I, wording_I = self._example_weights()
        self.bonus_U3 = self._word_bonuses(wording_I)
        self._index_uses(wording_I, given)
        self._likeness = cache(partial(_likeness, self.vectors_UG, settings))
        self._supports: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        """What `_support` gave for each three words. The beams of a long caption meet the same ones many times."""

    def _number_words(self, given: Sequence[int]) -> None:
        wording = Wording(self.similar, self.slots)
        self.example_N, self.caption_N, self.position_N = wording.example_N, wording.caption_N, wording.position_N
        self.stored_U, self.word_N = wording.tokens_U, wording.word_N
        tokens = dict.fromkeys([*self.stored_U.tolist(), START, *given])
        self.numbers = {token: number for number, token in enumerate(tokens)}
        captions_I = np.array([len(example.captions) for example in self.similar])
        self.first_caption_I = np.cumsum(captions_I) - captions_I
        self.part_N = 1 / captions_I[self.example_N]
        """An example's captions share its weight."""

    def _centre_vectors(self, image_G: np.ndarray, vectors: WordVectors) -> None:
        """Subtract the mean from the words' vectors and from the image's, which leaves what tells them apart.

        A token that is no word gets a vector of zeros.
        """
        words_UG, is_word_U = vectors.of(np.array(list(self.numbers)))
        in_examples_U = is_word_U & (np.arange(len(is_word_U)) < len(self.stored_U))
        mean_G = words_UG[in_examples_U].sum(0) / max(1, in_examples_U.sum())
        self.vectors_UG = unit(words_UG - mean_G) * is_word_U[:, None]
        pictured = [example.vector for example in self.similar if not example.text_only]
        self.image_G = unit(unit(image_G) - (np.mean(pictured, 0) if len(pictured) > 1 else 0))

    def _example_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Return two weights for each example: the regression's, and a positive, flatter one for its wording."""
        settings, count, words = self.settings, len(self.similar), len(self.stored_U)
        bags_IU = np.bincount(self.example_N * words + self.word_N, minlength=count * words).reshape(count, words)
        captions_IG = unit(bags_IU.astype(np.float32) @ self.vectors_UG[:words])
        captions_IG = unit(captions_IG - captions_IG.mean(0))
        fits_I = captions_IG @ self.image_G

        # Images and captions with no image are weighted apart. Each group's share is how well its captions fit.
        similarities_I = np.array([example.similarity for example in self.similar])
        text_I = np.array([example.text_only for example in self.similar])
        shares_I = _softmax(settings.fit_sharpness * fits_I)
        weights_I = np.zeros(count)
        flat_I = np.zeros(count)
        for group_I in filter(np.any, (~text_I, text_I)):
            share, near_I = shares_I[group_I].sum(), similarities_I[group_I]
            if group_I is text_I:
                weights_I[group_I] = share * _softmax(settings.text_sharpness * near_I)
            else:
                images_IG = np.stack([example.point for example in compress(self.similar, group_I)])
                fitted_I = ridge_weights(images_IG, near_I, settings.kernel_width, settings.ridge, intercept=True)
                weights_I[group_I] = share * fitted_I
            flat_I[group_I] = share * _softmax(near_I / max(2 * near_I.std(), 1e-4))

        # The captions' vectors tell colours apart better than the images' do.
        correction_I = np.linalg.solve(captions_IG @ captions_IG.T + settings.caption_ridge * np.eye(count), fits_I)
        weights_I += settings.caption_weight * (correction_I - correction_I.mean())
        positive_I = np.maximum(weights_I, 0)
        return weights_I, (flat_I + positive_I / positive_I.sum()) / 2

    def _word_bonuses(self, wording_I: np.ndarray) -> np.ndarray:
        """Return bonus(w) for a word's first, second and later mentions."""
        settings, words = self.settings, len(self.stored_U)
        mention_N = self.word_N * _COUNTS + earlier_mentions(self.caption_N * words + self.word_N)
        estimated_U3, usual_U3 = (
            np.bincount(mention_N, weights_I[self.example_N] * self.part_N, words * _COUNTS).reshape(words, _COUNTS)
            for weights_I in (self.weights_I, wording_I)
        )
        ratio_U3 = (np.maximum(estimated_U3, 0) + settings.smoothing) / (usual_U3[:, :1] + settings.smoothing)
        bonus_U3 = settings.tilt * np.log(ratio_U3)
        bonus_U3[:, 1:] -= settings.repeat_penalty * (usual_U3[:, 1:] < settings.smoothing / 2)
        bonus_U3[self.numbers[END]] = 0
        return bonus_U3 + settings.image_match * (self.vectors_UG[:words] @ self.image_G)[:, None]

    def _index_uses(self, wording_I: np.ndarray, given: Sequence[int]) -> None:
        """Sort the uses by word, so that a word's total is a sum over one run."""
        self.order_N = self.word_N.argsort(kind="stable")
        self.runs_U = self.word_N[self.order_N].searchsorted(np.arange(len(self.stored_U)))
        self.share_N = (wording_I[self.example_N] * self.part_N)[self.order_N].astype(np.float32)
        words_before_N = np.arange(len(self.word_N)) - self.caption_N.searchsorted(self.caption_N)
        self.before_3N = [
            np.where(words_before_N >= back, np.roll(self.word_N, back), self.numbers[START])[self.order_N]
            for back in (1, 2, 3)
        ]
        # A caption or a sentence ends only on a word that ends one in an example, or on one of the user's.
        self.is_stop_U = np.isin(self.stored_U, STOP_TOKENS)
        self.may_end_U = np.arange(len(self.numbers)) >= len(self.stored_U)
        self.may_end_U[np.roll(self.word_N, 1)[self.is_stop_U[self.word_N]]] = True
        self.may_end_U[[self.numbers[token] for token in given]] = True

    def next_words(self, said_RT: np.ndarray, k: int, temperature: float) -> NextWords:
        """`said_RT` is each row's words so far, the latest first, and then START at least three times."""
        contexts, words = list(map(tuple, said_RT[:, :3].tolist())), len(self.stored_U)
        if new := [context for context in dict.fromkeys(contexts) if context not in self._supports]:
            self._supports.update(zip(new, zip(*self._support(np.array(new)), strict=True), strict=True))
        support_RU, uses_RU = map(np.array, zip(*(self._supports[context] for context in contexts), strict=True))

        mentions_RU = np.stack([np.bincount(said_T, minlength=words)[:words] for said_T in said_RT])
        scores_RU = support_RU + self.bonus_U3[np.arange(words), mentions_RU.clip(max=_COUNTS - 1)]
        scores_RU[~self.may_end_U[said_RT[:, 0], None] & self.is_stop_U] = -np.inf
        scores_RU[np.isinf(scores_RU).all(1), self.numbers[END]] = 0  # no word may follow, so the caption ends

        best_RK = np.argsort(-scores_RU, 1, kind="stable")[:, :k]
        uses_RK = self.order_N[np.take_along_axis(uses_RU, best_RK, 1)]
        return NextWords(best_RK, _softmax(np.take_along_axis(scores_RU, best_RK, 1) / temperature), uses_RK)

    def _support(self, contexts_R3: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the logarithm of each word's support after these three words, and the use that gives most of it."""
        settings = self.settings
        last_RN, second_RN, third_RN = (
            np.stack([self._likeness(word) for word in contexts_R3[:, back].tolist()]).take(before_N, 1)
            for back, before_N in enumerate(self.before_3N)
        )
        # If the last word is the user's and is like none of the examples', the most similar one stands in for it.
        follows_RN = last_RN >= np.minimum(settings.least_alike, last_RN.max(1, keepdims=True))
        fit_RN = last_RN * (settings.same_word + settings.context * second_RN * (1 + third_RN))
        support_RN = np.exp(fit_RN, out=fit_RN) * self.share_N * follows_RN
        with np.errstate(divide="ignore"):
            log_support_RU = np.log(np.add.reduceat(support_RN, self.runs_U, 1))
        return log_support_RU, argmax_by_run(support_RN, self.runs_U).astype(np.int32)

    def use(self, number: int) -> Use:
        example = self.example_N[number]
        caption = self.similar[example].captions[self.caption_N[number] - self.first_caption_I[example]]
        fact = self.slots.get(int(self.stored_U[self.word_N[number]]))
        return Use(self.similar[example], caption, int(self.position_N[number]), fact)

    def match(self, words: Sequence[int]) -> float:
        """Return what the vote adds for a caption of these words."""
        return self.settings.match_weight * float(unit(self.vectors_UG[list(words)].sum(0)) @ self.image_G)


def _softmax(logits: np.ndarray) -> np.ndarray:
    shares = np.exp(logits - logits.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def _likeness(vectors_UG: np.ndarray, settings: Ngram, word: int) -> np.ndarray:
    like_U = np.clip(settings.synonyms * (vectors_UG @ vectors_UG[word]), 0, settings.most_alike)
    like_U[word] = 1
    return like_U


def earlier_mentions(keys_N: np.ndarray) -> np.ndarray:
    """Count each key's earlier occurrences, up to `_COUNTS - 1`."""
    order_N, counts_N = keys_N.argsort(kind="stable"), np.empty_like(keys_N)
    counts_N[order_N] = np.arange(len(keys_N)) - keys_N[order_N].searchsorted(keys_N[order_N])
    return counts_N.clip(max=_COUNTS - 1)


def argmax_by_run(values_RN: np.ndarray, starts_U: np.ndarray) -> np.ndarray:
    """Return the column of the largest value in each run of columns. The values are float32, and not negative."""
    # Such a float's bits sort as it does, so with the column in the low bits, one maximum finds both.
    ranked_RN = values_RN.view(np.int32).astype(np.int64) << 32 | np.arange(values_RN.shape[1])
    return np.maximum.reduceat(ranked_RN, starts_U, 1) & 0xFFFFFFFF
