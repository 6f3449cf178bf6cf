"""A bank's captions as sentences, and what a sample of them shows of how its paragraphs are written.

Shapes: P sampled paragraphs, S sentences, U distinct n-grams, F common phrases of one or two words.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from memcap_ray.memory.bank.examples import UNTAUGHT, of_kinds
from memcap_ray.memory.bank.store import Bank
from memcap_ray.text.restating import content_words
from memcap_ray.text.splitting import word_number
from memcap_ray.text.typed import TypedCaption
from memcap_ray.text.words import are_paragraphs, plain_words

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


class Sentence(NamedTuple):
    text: str
    span: range
    """Its places among its caption's words and marks."""
    place: float
    """Where it stands in its caption, from 0 to 1."""
    words: tuple[int, ...]
    ngrams: tuple[np.ndarray, ...]
    """The hashes of its n-grams, for each order. A word's hash is its number."""
    content: frozenset[str]


@lru_cache(1 << 14)
def sentences_of(caption: str) -> tuple[Sentence, ...]:
    typed, sentences = TypedCaption(caption), []
    spans = typed.sentences()
    for number, span in enumerate(spans):
        text = typed.text_of(span)
        if spelt := plain_words(text):
            words = tuple(map(word_number, spelt))
            ngrams = tuple(_hashed_ngrams(words, order) for order in range(1, ORDERS + 1))
            sentences.append(Sentence(text, span, (number + 0.5) / len(spans), words, ngrams, content_words(spelt)))
    return tuple(sentences)


def _hashed_ngrams(words: tuple[int, ...], order: int) -> np.ndarray:
    starts = range(len(words) - order + 1)
    return np.array(words if order == 1 else [hash(words[start : start + order]) for start in starts], np.int64)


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
        self._frequencies = []
        for order in range(ORDERS):
            ngrams_U, counts_PU = count_ngrams([_joined(sentences, order) for sentences in paragraphs])
            self._frequencies.append((ngrams_U, (counts_PU > 0).sum(0)))
        self._repeatable = _repeatable_words(paragraphs)
        self._phrases_F, self._excludes_FF = _exclusions(paragraphs)

    def idf(self, order: int, ngrams_U: np.ndarray) -> np.ndarray:
        """Return CIDEr's weights, smoothed so that an n-gram that every paragraph has still counts."""
        return np.log((self.paragraphs + 1) / _look_up(*self._frequencies[order], ngrams_U, missing=1))

    def share(self, words_U: np.ndarray) -> np.ndarray:
        """Return the share of the paragraphs that have each word."""
        return _look_up(*self._frequencies[0], words_U, missing=0) / max(1, self.paragraphs)

    def conflicts(self, sentences: Sequence[Sentence]) -> np.ndarray:
        """Return `conflicts_SS`: whether two sentences share a word that is said once, or hold exclusive phrases."""
        words_U, counts_SU = count_ngrams([sentence.ngrams[0] for sentence in sentences])
        once_SU = counts_SU.toarray()[:, ~np.isin(words_U, self._repeatable)]
        phrases_U, counts_SU = count_ngrams([np.concatenate(sentence.ngrams[:2]) for sentence in sentences])
        _, common, rows = np.intersect1d(phrases_U, self._phrases_F, assume_unique=True, return_indices=True)
        has_SF = counts_SU.toarray()[:, common]
        return (once_SU @ once_SU.T + has_SF @ self._excludes_FF[np.ix_(rows, rows)] @ has_SF.T) > 0


def _joined(sentences: Sequence[Sentence], order: int) -> np.ndarray:
    return np.concatenate([sentence.ngrams[order] for sentence in sentences])


def _repeatable_words(paragraphs: Sequence[Sequence[Sentence]]) -> np.ndarray:
    said: Counter[int] = Counter()
    repeated: Counter[int] = Counter()
    for sentences in paragraphs:
        mentions = Counter(word for sentence in sentences for word in set(sentence.words))
        said.update(mentions.keys())
        repeated.update(word for word, count in mentions.items() if count > 1)
    return np.array([word for word, count in repeated.items() if count >= _SAID_ONCE_BELOW * said[word]], np.int64)


def _exclusions(paragraphs: Sequence[Sequence[Sentence]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the commonest phrases, sorted, and which pairs of them the paragraphs avoid."""
    rows = [np.concatenate([_joined(sentences, 0), _joined(sentences, 1)]) for sentences in paragraphs]
    phrases_U, counts_PU = count_ngrams(rows)
    has_PU = (counts_PU > 0).astype(np.float32)
    common_F = np.sort(np.argsort(-has_PU.sum(0), kind="stable")[:_COMMON_PHRASES])
    together_FF = (has_PU[:, common_F].T @ has_PU[:, common_F]).toarray()
    expected_FF = np.outer(together_FF.diagonal(), together_FF.diagonal()) / max(1, len(paragraphs))
    return phrases_U[common_F], (expected_FF >= _EXPECTED_TOGETHER) & (together_FF <= _SEEN_SHARE * expected_FF)
