"""A bank's captions as sentences, and what a sample of them shows of how its paragraphs are written.

Shapes: P sampled paragraphs, S sentences, M terms, U distinct n-grams, F common phrases of one or two words.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice, pairwise
from typing import TYPE_CHECKING

import numpy as np

from memcap_ray.memory.bank.examples import UNTAUGHT, of_kinds
from memcap_ray.memory.bank.store import Bank
from memcap_ray.text.lexicon import END
from memcap_ray.text.restating import content_words
from memcap_ray.text.splitting import SplitCaptions, word_number
from memcap_ray.text.typed import TypedCaption
from memcap_ray.text.words import are_paragraphs, is_punctuation, plain_words

if TYPE_CHECKING:
    from scipy.sparse import csr_array

ORDERS = 4
SAMPLE = 2000
"""The most captions of a bank that its `ParagraphStatistics` is counted on."""
_SAID_ONCE_BELOW = 0.12
"""A word counts as said only once if, of the paragraphs that have it, under this share repeat it."""
_EXPECTED_TOGETHER, _SEEN_SHARE = 40, 0.15
"""Two phrases exclude each other if they stand together far less often than chance would have it.

Chance must put both in at least `_EXPECTED_TOGETHER` paragraphs, and at most `_SEEN_SHARE` of that number may have
both. With less evidence, two writers' wordings would be kept apart too, which leaves too few sentences to choose from.
"""
_COMMON_PHRASES = 1000
_MULTIPLIER = 0x2545F4914F6CDD1D


@dataclass
class Sentence:
    typed: TypedCaption
    span: range
    """Its places among its caption's words and marks."""

    @cached_property
    def text(self) -> str:
        return self.typed.text_of(self.span)

    @cached_property
    def words(self) -> list[str]:
        return plain_words(self.text)

    @cached_property
    def terms_M(self) -> np.ndarray:
        return np.array(list(map(word_number, self.words)), np.int64)

    @cached_property
    def content(self) -> frozenset[str]:
        return content_words(self.words)


def sentences_of(caption: str) -> list[Sentence]:
    typed = TypedCaption(caption)
    spans = (span for span in typed.sentences() if not all(is_punctuation(typed.words[place]) for place in span))
    return [Sentence(typed, span) for span in spans]


def stored_sentences(splits: Sequence[SplitCaptions]) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the terms of every sentence of some examples, and the number of its caption among all of theirs."""
    terms_M = np.concatenate([split.terms_M for split in splits])
    offsets = accumulate((len(split.terms_M) for split in splits), initial=0)
    starts_S = np.concatenate(
        [split.sentence_starts_S + offset for split, offset in zip(splits, offsets, strict=False)]
    )
    ends_P = np.flatnonzero(terms_M == END)
    caption_S = ends_P.searchsorted(starts_S)
    stops_S = np.minimum(np.append(starts_S[1:], len(terms_M)), ends_P[caption_S])
    return [terms_M[start:stop] for start, stop in zip(starts_S.tolist(), stops_S.tolist(), strict=True)], caption_S


def hashed_ngrams(sentences: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """Return, for each order, the hashes of each sentence's n-grams. A word's hash is its number."""
    terms_M = np.concatenate([*sentences, np.zeros(0, np.int64)])
    bounds = list(pairwise(accumulate(map(len, sentences), initial=0)))
    by_order, hashes_M = [], np.zeros_like(terms_M)
    for order in range(ORDERS):
        hashes_M = hashes_M * _MULTIPLIER + np.roll(terms_M, -order)
        by_order.append([hashes_M[start : max(start, stop - order)] for start, stop in bounds])
    return by_order


def sample_captions(bank: Bank, limit: int) -> list[str]:
    """Return the bank's first captions, leaving out the corrections that do not teach."""
    tables = (bank.live(record).images(["captions", "kind"]) for record in bank.manifest.segments)
    teaching = (table["captions"].filter(~of_kinds(table, UNTAUGHT))[:limit].to_pylist() for table in tables)
    return list(islice((caption for rows in teaching for captions in rows for caption in captions), limit))


def usual_shares(bank: Bank) -> dict[int, float]:
    """Return the share of a sample of the bank's captions that have each word, by its number."""
    captions = sample_captions(bank, SAMPLE)
    counts = Counter(word for caption in captions for word in set(plain_words(caption)))
    return {word_number(word): count / len(captions) for word, count in counts.items()}


def holds_paragraphs(bank: Bank) -> bool:
    return not bank.manifest.tag_separator and are_paragraphs(sample_captions(bank, 200))


def count_ngrams(rows: Sequence[np.ndarray]) -> tuple[np.ndarray, "csr_array"]:
    """Return the sorted distinct n-grams of these rows, and how often each row has each of them."""
    from scipy.sparse import csr_array  # slow to import, and the other methods do without it

    ngrams_U, columns = np.unique(np.concatenate([*rows, np.zeros(0, np.int64)]), return_inverse=True)
    numbers = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    shape = len(rows), len(ngrams_U)
    return ngrams_U, csr_array((np.ones(len(columns), np.float32), (numbers, columns)), shape=shape)


def _look_up(keys_U: np.ndarray, values_U: np.ndarray, wanted: np.ndarray, missing: float) -> np.ndarray:
    if not len(keys_U):
        return np.full(len(wanted), missing)
    rows = keys_U.searchsorted(wanted).clip(max=len(keys_U) - 1)
    return np.where(keys_U[rows] == wanted, values_U[rows], missing)


class ParagraphStatistics:
    """How rare each n-gram is, which words a paragraph says only once, and which phrases never go together.

    All of it is counted, so it holds for any subject and language. A small sample shows few exclusions.
    """

    def __init__(self, captions: Sequence[str]) -> None:
        paragraphs = [sentences for sentences in map(sentences_of, captions) if sentences]
        self.paragraphs = len(paragraphs)
        bounds = list(pairwise(accumulate(map(len, paragraphs), initial=0)))
        ngrams = [
            [np.concatenate(by_sentence[start:stop]) for start, stop in bounds]
            for by_sentence in hashed_ngrams([sentence.terms_M for sentences in paragraphs for sentence in sentences])
        ]
        self._frequencies = []
        for by_paragraph in ngrams:
            ngrams_U, counts_PU = count_ngrams(by_paragraph)
            self._frequencies.append((ngrams_U, (counts_PU > 0).sum(0)))
        self._repeatable = _repeatable_words(paragraphs)
        self._phrases_F, self._excludes_FF = _exclusions(_phrases(ngrams))

    def idf(self, order: int, ngrams_U: np.ndarray) -> np.ndarray:
        """Return CIDEr's weights, smoothed so that an n-gram that every paragraph has still counts."""
        return np.log((self.paragraphs + 1) / _look_up(*self._frequencies[order], ngrams_U, missing=1))

    def share(self, words_U: np.ndarray) -> np.ndarray:
        """Return the share of the paragraphs that have each word."""
        return _look_up(*self._frequencies[0], words_U, missing=0) / max(1, self.paragraphs)

    def conflicts(self, sentences: Sequence[Sentence]) -> np.ndarray:
        """Return `conflicts_SS`: whether two sentences share a word that is said once, or hold exclusive phrases."""
        ngrams = hashed_ngrams([sentence.terms_M for sentence in sentences])
        words_U, counts_SU = count_ngrams(ngrams[0])
        once_SU = counts_SU.toarray()[:, ~np.isin(words_U, self._repeatable)]
        phrases_U, counts_SU = count_ngrams(_phrases(ngrams))
        _, common, rows = np.intersect1d(phrases_U, self._phrases_F, assume_unique=True, return_indices=True)
        has_SF = counts_SU.toarray()[:, common]
        return (once_SU @ once_SU.T + has_SF @ self._excludes_FF[np.ix_(rows, rows)] @ has_SF.T) > 0


def _phrases(ngrams: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Join each row's n-grams of one word and of two."""
    return [np.concatenate(pair) for pair in zip(ngrams[0], ngrams[1], strict=True)]


def _repeatable_words(paragraphs: Sequence[Sequence[Sentence]]) -> np.ndarray:
    said: Counter[int] = Counter()
    repeated: Counter[int] = Counter()
    for sentences in paragraphs:
        mentions = Counter(word for sentence in sentences for word in set(sentence.terms_M.tolist()))
        said.update(mentions.keys())
        repeated.update(word for word, count in mentions.items() if count > 1)
    return np.array([word for word, count in repeated.items() if count >= _SAID_ONCE_BELOW * said[word]], np.int64)


def _exclusions(paragraphs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the commonest phrases, sorted, and which pairs of them the paragraphs avoid."""
    phrases_U, counts_PU = count_ngrams(paragraphs)
    has_PU = (counts_PU > 0).astype(np.float32)
    common_F = np.sort(np.argsort(-has_PU.sum(0), kind="stable")[:_COMMON_PHRASES])
    together_FF = (has_PU[:, common_F].T @ has_PU[:, common_F]).toarray()
    expected_FF = np.outer(together_FF.diagonal(), together_FF.diagonal()) / max(1, len(paragraphs))
    return phrases_U[common_F], (expected_FF >= _EXPECTED_TOGETHER) & (together_FF <= _SEEN_SHARE * expected_FF)
