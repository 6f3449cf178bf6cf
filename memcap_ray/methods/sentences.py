"""The sentence method: a paragraph is put together from whole sentences of similar images, and nothing is trained.

Kernel ridge regression gives each similar example a weight. A beam search then picks the set of sentences with the best

    sum over the examples e of: weight(e) * CIDEr(paragraph, e) + detail * sum over its sentences s of: news(s)

    news(s) = sum over the words w of s of: max(0, estimated(w) - max(0.1, 1.5 * usual(w))) / (1 + 0.3 * unlikely(s))

estimated(w) is the weighted share of the examples that have w, usual(w) is its share in the whole bank, and unlikely(s)
counts the words that hardly any of the examples have. The first term alone would say only what is typical. The second
covers what sets this image apart. No two sentences may restate each other, or conflict (see `ParagraphStatistics`).

Shapes: R the examples' captions, A all their sentences, D the distinct ones, S those that are searched, U distinct
n-grams, O orders, N the sentences that may come next.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import combinations, compress, pairwise
from typing import NamedTuple

import numpy as np
from pydantic import Field

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.consensus import LENGTH_SIGMA
from memcap_ray.memory.evidence import Word, quoted_words
from memcap_ray.memory.paragraphs import (
    SAMPLE,
    ParagraphStatistics,
    Sentence,
    count_ngrams,
    hashed_ngrams,
    holds_paragraphs,
    sample_captions,
    sentences_of,
    stored_sentences,
)
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.regression import ridge_weights
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.memory.settings import MethodSettings, TuneConfig
from memcap_ray.methods.base import Candidate, Method, Proposal, Query, TuningStep
from memcap_ray.methods.copying import copy_of
from memcap_ray.text.restating import restates
from memcap_ray.text.typed import STOPS
from memcap_ray.text.words import FULL_STOPS, has_phrase, is_unspaced, stops_in

_TYPICAL, _NEWSWORTHY = 32, 16
"""How many sentences are searched: the best by agreement, and the best with their news counted too."""
_BEAMS = 3
_OWN_SAY = 0.5
"""A sentence's agreement with its own caption is multiplied by this, since that agreement proves little."""
_UNFINISHED = 0.4
"""Stands for the length penalty of a paragraph that may yet grow."""
_NEWS_FROM, _NEWS_LIFT = 0.1, 1.5
_UNLIKELY_BELOW, _UNLIKELY_COST = 0.05, 0.3


class SentenceSettings(MethodSettings):
    METHOD = "sentences"

    nearest_images: int = Field(128, ge=1, le=1024)
    ridge: float = Field(3.0, gt=0)
    """Higher spreads the weight over more of the examples."""
    detail: float = Field(0.3, ge=0, le=100)
    """The weight of saying what is unusual. Tuning leaves it alone, since CIDEr would always choose 0."""


class Quote(NamedTuple):
    """A sentence, and the example with the largest weight among those that have it."""

    sentence: Sentence
    example: SimilarImage
    caption: str


def example_weights(similar: Sequence[SimilarImage], ridge: float) -> np.ndarray:
    """Return weights that sum to 1. Captions with no image are weighted separately, and together get half."""
    text_I = np.array([example.text_only for example in similar])
    weights_I = np.zeros(len(similar))
    for group_I in filter(np.any, (text_I, ~text_I)):
        points_IG = np.stack([example.point for example in compress(similar, group_I)])
        similarities_I = np.array([example.similarity for example in compress(similar, group_I)])
        weights_I[group_I] = ridge_weights(points_IG, similarities_I, ridge=ridge, intercept=True)
    return weights_I / weights_I.sum()


class SentencePool:
    """The distinct sentences of one image's similar examples, with what the score of any set of them is made from."""

    def __init__(self, similar: Sequence[SimilarImage], weights_I: np.ndarray, statistics: ParagraphStatistics) -> None:
        self.statistics = statistics
        self._quotes: dict[int, Quote] = {}
        shares_I = weights_I / [len(example.captions) for example in similar]
        order = np.argsort(-shares_I, kind="stable").tolist()
        self._captions = [(similar[row], caption) for row in order for caption in similar[row].captions]
        self.weights_R = np.array([shares_I[row] for row in order for _ in similar[row].captions])

        sentences, caption_A = stored_sentences([similar[row].split for row in order])
        numbers: dict[bytes, int] = {}
        distinct_A = np.array([numbers.setdefault(terms.tobytes(), len(numbers)) for terms in sentences])
        first_D = np.unique(distinct_A, return_index=True)[1]
        bounds_R = caption_A.searchsorted(np.arange(len(self._captions) + 1))
        number_A = np.arange(len(sentences)) - bounds_R[caption_A]
        self.source_D, self._number_D = caption_A[first_D], number_A[first_D]
        """The first caption that has each sentence, and the sentence's number in it."""
        self.holds_RD = count_ngrams([distinct_A[start:stop] for start, stop in pairwise(bounds_R.tolist())])[1]
        place_A = (number_A + 0.5) / np.diff(bounds_R)[caption_A]
        self.place_D = np.bincount(distinct_A, place_A) / self.holds_RD.sum(0)
        """Where each usually stands in a caption, from 0 to 1."""

        distinct = [sentences[row] for row in first_D.tolist()]
        self.length_D = np.array(list(map(len, distinct)))
        self.length_R = self.holds_RD @ self.length_D
        self._counts = list(map(count_ngrams, hashed_ngrams(distinct)))
        self.vectors = [
            (counts_DU * statistics.idf(order, ngrams_U)).tocsr()
            for order, (ngrams_U, counts_DU) in enumerate(self._counts)
        ]
        """For each order, `vectors_DU`. A paragraph's vector is taken to be the sum of its sentences'."""

    def quote(self, row: int) -> Quote:
        """Return a sentence as it was typed. Its caption is read as text only now, and once for this sentence."""
        if row not in self._quotes:
            example, caption = self._captions[self.source_D[row]]
            self._quotes[row] = Quote(sentences_of(caption)[self._number_D[row]], example, caption)
        return self._quotes[row]

    @cached_property
    def products_ODR(self) -> np.ndarray:
        """Each sentence's inner product with each caption's unit vector."""
        products = []
        for vectors_DU in self.vectors:
            captions_RU = self.holds_RD @ vectors_DU
            products.append((vectors_DU @ captions_RU.T).toarray() / _lengths(captions_RU.power(2).sum(1)))
        products_ODR = np.stack(products)
        products_ODR[:, np.arange(len(self.source_D)), self.source_D] *= _OWN_SAY
        return products_ODR

    @cached_property
    def agreement_D(self) -> np.ndarray:
        squares_OD = np.stack([vectors_DU.power(2).sum(1) for vectors_DU in self.vectors])
        return (self.products_ODR @ self.weights_R / _lengths(squares_OD)).mean(0)

    @cached_property
    def news_D(self) -> np.ndarray:
        words_U, counts_DU = self._counts[0]
        has_DU = (counts_DU > 0).astype(np.float32)
        estimated_U = self.weights_R @ (self.holds_RD @ has_DU > 0)
        surplus_U = np.maximum(estimated_U - np.maximum(_NEWS_FROM, _NEWS_LIFT * self.statistics.share(words_U)), 0)
        return has_DU @ surplus_U / (1 + _UNLIKELY_COST * (has_DU @ (estimated_U < _UNLIKELY_BELOW)))


def _lengths(squares: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(squares, 1e-9))  # a short sentence has no n-gram of the higher orders


class ParagraphSearch:
    """A beam search over sets of a pool's sentences. A set is a sorted tuple of rows among the S that are searched."""

    def __init__(self, pool: SentencePool, detail: float, config: DecodeConfig) -> None:
        self.pool, self.config = pool, config
        self.rows_S, self.required = self._shortlist(detail)
        sentences = [pool.quote(row).sentence for row in self.rows_S]
        self.products_OSR, self.bonus_S = pool.products_ODR[:, self.rows_S], detail * pool.news_D[self.rows_S]
        searched = (vectors_DU[self.rows_S] for vectors_DU in pool.vectors)
        self.gram_OSS = np.stack([(vectors_SU @ vectors_SU.T).toarray() for vectors_SU in searched])
        self.length_S, self.tokens_S = (
            pool.length_D[self.rows_S],
            np.array([len(sentence.span) for sentence in sentences]),
        )
        self.conflicts_SS = pool.statistics.conflicts(sentences) | np.eye(len(sentences), dtype=bool)
        for (row, first), (column, second) in combinations(enumerate(sentences), 2):
            if restates(first.content, second.content) or restates(second.content, first.content):
                self.conflicts_SS[row, column] = self.conflicts_SS[column, row] = True

    def _shortlist(self, detail: float) -> tuple[np.ndarray, tuple[int, ...]]:
        """Return the pool's rows to search, and the set of the best sentences for the required words."""
        pool, config = self.pool, self.config

        def having(rows: Sequence[int], phrase: str) -> list[int]:
            return [row for row in rows if has_phrase(pool.quote(row).sentence.text, phrase)]

        typical = np.argsort(-pool.agreement_D, kind="stable").tolist()
        banned = {row for phrase in config.ban or () for row in having(typical, phrase)}
        typical = [row for row in typical if row not in banned]
        worth_D = pool.agreement_D + detail * pool.news_D
        newsworthy = sorted(typical, key=lambda row: -worth_D[row])
        required: list[int] = []
        for phrase in config.require or ():
            if not having(required, phrase):
                required += having(typical, phrase)[:1]
        rows = dict.fromkeys([*required, *typical[:_TYPICAL], *newsworthy[:_NEWSWORTHY]])
        return np.array(list(rows), int), tuple(range(len(required)))

    def scores(self, chosen: tuple[int, ...], next_N: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Score a set with each next sentence added: as a whole paragraph, and as one that may go on."""
        rows = list(chosen)
        products_ONR = self.products_OSR[:, rows].sum(1, keepdims=True) + self.products_OSR[:, next_N]
        crossed_OS = self.gram_OSS[:, rows].sum(1)
        squares_ON = crossed_OS[:, rows].sum(1, keepdims=True) + 2 * crossed_OS[:, next_N]
        cosines_NR = (products_ONR / _lengths(squares_ON + self.gram_OSS[:, next_N, next_N])[..., None]).mean(0)
        surplus_NR = (self.length_S[rows].sum() + self.length_S[next_N])[:, None] - self.pool.length_R
        discount_NR = np.exp(-np.square(surplus_NR) / (2 * LENGTH_SIGMA**2))
        bonus_N = self.bonus_S[rows].sum() + self.bonus_S[next_N]
        weights_R = self.pool.weights_R
        return (cosines_NR * discount_NR) @ weights_R + bonus_N, _UNFINISHED * cosines_NR @ weights_R + bonus_N

    def _may_follow(self, chosen: tuple[int, ...]) -> np.ndarray:
        rows = list(chosen)
        fits_S = self.tokens_S[rows].sum() + self.tokens_S <= self.config.max_tokens
        return np.flatnonzero(fits_S & ~self.conflicts_SS[rows].any(0))

    def best(self, count: int, beams: int = _BEAMS) -> list[tuple[tuple[int, ...], float]]:
        """Return the best sets with their scores. None is longer than the examples' longest."""
        finished, growing = {}, [self.required]
        if self.required:
            finished[self.required] = float(self.scores(self.required[:-1], np.array(self.required[-1:]))[0][0])
        longest = int(self.pool.holds_RD.sum(1).max())
        for _ in range(len(self.required), min(longest, self.config.max_sentences or longest)):
            promise = {}
            for chosen in growing:
                next_N = self._may_follow(chosen)
                for row, whole, unfinished in zip(next_N.tolist(), *self.scores(chosen, next_N), strict=True):
                    longer = tuple(sorted((*chosen, row)))
                    finished[longer], promise[longer] = float(whole), unfinished
            growing = sorted(promise, key=lambda chosen: -promise[chosen])[:beams]
        return sorted(finished.items(), key=lambda pair: -pair[1])[:count]

    def quotes(self, chosen: tuple[int, ...]) -> list[Quote]:
        """Return a set's sentences in the order in which the examples usually have them."""
        rows = sorted(self.rows_S[list(chosen)].tolist(), key=lambda row: self.pool.place_D[row])
        return [self.pool.quote(row) for row in rows]


def paragraph(quotes: Sequence[Quote]) -> str:
    """Join the sentences. One that ended its caption with no stop gets one, unless it comes last here too."""
    text = ""
    for quote in quotes:
        if text and not text.rstrip("\"'”’)]」").endswith(STOPS):
            stops = stops_in(quote.caption)
            text += stops[0] if stops else FULL_STOPS[is_unspaced(text)]
        if text and not is_unspaced(text[-1]):
            text += " "
        text += quote.sentence.text
    return text


def _explain(quotes: Sequence[Quote]) -> list[Word]:
    words = []
    for number, (sentence, example, caption) in enumerate(quotes):
        *quoted, end = quoted_words(example, caption, None)
        ending = [end] if number == len(quotes) - 1 else []
        for word in [*quoted[sentence.span.start : sentence.span.stop], *ending]:
            word.sentence = number
            words.append(word)
    return words


class Sentences(Method):
    Settings = SentenceSettings

    def propose(self, settings: SentenceSettings, config: DecodeConfig, evidence: bool) -> list[Proposal]:
        assert self.memory
        derived = self.memory.datastore.derived
        if "statistics" not in derived:
            derived["statistics"] = ParagraphStatistics(sample_captions(self.memory.bank, SAMPLE))
        return [self._proposal(query, derived["statistics"], settings, config) for query in self.queries]

    def _proposal(
        self, query: Query, statistics: ParagraphStatistics, settings: SentenceSettings, config: DecodeConfig
    ) -> Proposal:
        similar = query.similar(settings.nearest_images)
        if not similar:
            return Proposal([])
        candidates = []
        if any(len(example.split.sentence_starts_S) for example in similar):
            pool = SentencePool(similar, example_weights(similar, settings.ridge), statistics)
            search = ParagraphSearch(pool, settings.detail, config)
            for chosen, score in search.best(config.beam):
                quotes = search.quotes(chosen)
                candidates.append(Candidate(paragraph(quotes), score, explain=partial(_explain, quotes)))
        # If every sentence is banned or too long, the nearest caption is cut and edited as copying's would be.
        return Proposal(candidates or [copy_of(similar[0], similar[0].captions[0], config, self.tag_separator)])

    @classmethod
    def suits(cls, bank: Bank) -> bool:
        return holds_paragraphs(bank)

    @classmethod
    def steps(cls, memory: Memory, config: TuneConfig) -> Sequence[TuningStep]:
        return [[{"ridge": ridge} for ridge in (3.0, 1.0, 0.3)], [{"nearest_images": 32}]]

    @classmethod
    def describe(cls, settings: SentenceSettings) -> str:
        return (
            f"sentences of the {settings.nearest_images} nearest images, with ridge {settings.ridge:g} "
            f"and detail {settings.detail:g}"
        )
