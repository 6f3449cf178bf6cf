"""Vectorised CIDEr-D (Vedantam et al. 2015): the SCST reward, and the score that validation and tuning use.

Shapes: T token positions, S sequences, U distinct n-grams, E (n-gram, sequence) entries, H hypotheses, P pairs of a
hypothesis's entry and a reference's entry for the same n-gram.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, count, repeat

import numpy as np

from memcap_ray.text.splitting import terms
from memcap_ray.text.tags import separator_of_references

Tokens = Sequence[Hashable]

ORDERS = 4
SIGMA = 6.0
# An n-gram's key is the number of its first n-1 tokens, then its last token: exact for any vocabulary, unlike a hash.
_SHIFT = 32
_LOW = (1 << _SHIFT) - 1
_FAINT = 5.0
"""The knee of the logarithm in `bounded`: a CIDEr below this scores little more than 0 does."""


class CiderD:
    """CIDEr-D with fixed document frequencies, from `corpus`: each image's references, as ints or strings.

    An end token counts only if the caller appends it, to the corpus, the hypotheses and the references alike.
    """

    def __init__(self, corpus: Iterable[Sequence[Tokens]]) -> None:
        images = list(corpus)
        if not images:
            raise ValueError("CIDEr-D needs at least one image's references")
        self._numbers, tokens_T, lengths_S = _flatten(list(chain.from_iterable(images)))
        image_S = np.repeat(np.arange(len(images)), [len(references) for references in images])
        self._keys: list[np.ndarray] = []
        self._idf: list[np.ndarray] = []
        for keys_U, gram_T, sequence_T in _ngrams(tokens_T, lengths_S):
            seen, _ = _runs(gram_T << _SHIFT | image_S[sequence_T])
            # One more row, which sorts last, stands for every n-gram outside the corpus: it counts as seen once.
            frequency_U = np.bincount(seen >> _SHIFT, minlength=len(keys_U) + 1).clip(min=1)
            self._keys.append(np.append(keys_U, np.iinfo(np.int64).max))
            self._idf.append(np.log(len(images) / frequency_U))

    def score(self, hypotheses: Sequence[Tokens], references: Sequence[Sequence[Tokens]]) -> np.ndarray:
        """One score for each hypothesis, against its own references, on pycocoevalcap's scale of 0 to 10."""
        if len(hypotheses) != len(references):
            raise ValueError(f"got {len(hypotheses)} hypotheses, but references for {len(references)}")
        if len(hypotheses) == 0:
            return np.zeros(0)
        sequences, first_H, last_H = _deduplicate(references)
        offset = len(sequences)
        numbers, tokens_T, lengths_S = _flatten([*sequences, *hypotheses])
        bigrams_S = np.maximum(lengths_S - 1, 0)  # the published code measures length in bigrams
        total_H = np.zeros(len(hypotheses))
        corpus_tokens = np.fromiter(map(self._numbers.get, numbers, repeat(_LOW)), np.int64, len(numbers))
        # Numbered in the corpus's order, the keys come sorted for its tables too, which are then searched much faster.
        tokens_T, corpus_tokens = corpus_tokens.argsort().argsort()[tokens_T], np.sort(corpus_tokens)
        rows_U = np.zeros(1, np.int64)
        for order, (keys_U, gram_T, sequence_T) in enumerate(_ngrams(tokens_T, lengths_S)):
            rows_U = _find(self._keys[order], rows_U[keys_U >> _SHIFT] << _SHIFT | corpus_tokens[keys_U & _LOW])
            entries_E, counts_E = _runs(gram_T << _SHIFT | sequence_T)
            gram_E, sequence_E = entries_E >> _SHIFT, entries_E & _LOW
            weight_E = counts_E * self._idf[order][rows_U][gram_E]
            norm_S = np.sqrt(np.bincount(sequence_E, weight_E**2, len(lengths_S)))
            norm_S[norm_S == 0] = 1

            # Entries are sorted by n-gram and then sequence, so the ones that a hypothesis's entry meets are one run.
            own = np.flatnonzero(sequence_E >= offset)
            grams, rows = gram_E[own] << _SHIFT, sequence_E[own] - offset
            starts = entries_E.searchsorted(grams | first_H[rows])
            sizes = entries_E.searchsorted(grams | last_H[rows]) - starts
            ours_P, theirs_P = np.repeat(own, sizes), _ranges(starts, sizes)
            hypothesis_P, reference_P = sequence_E[ours_P], sequence_E[theirs_P]
            clipped_P = np.minimum(weight_E[ours_P], weight_E[theirs_P]) * weight_E[theirs_P]
            penalty_P = np.exp(-((bigrams_S[hypothesis_P] - bigrams_S[reference_P]) ** 2) / (2 * SIGMA**2))
            cosine_P = clipped_P / (norm_S[hypothesis_P] * norm_S[reference_P])
            total_H += np.bincount(hypothesis_P - offset, cosine_P * penalty_P, len(hypotheses))
        return 10 * total_H / (ORDERS * (last_H - first_H))


class Cider:
    """CIDEr of whole splits against the same references, which are tokenised and counted once. It needs no Java."""

    def __init__(self, references: Sequence[Sequence[str]], tag_separator: str | None = None) -> None:
        """If the references are lists of tags, each tag counts as one word."""
        self._separator = tag_separator or separator_of_references(references)
        self._references = [[terms(text, self._separator) for text in texts] for texts in references]
        self._metric = CiderD(self._references)

    def score(self, captions: Sequence[str]) -> np.ndarray:
        """One score for each image, on the papers' scale (x100)."""
        return 100 * self._metric.score([terms(caption, self._separator) for caption in captions], self._references)


def cider(captions: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """One score for each image (x100). Document frequencies come from these references, so one image alone scores 0."""
    return Cider(references).score(captions)


def _deduplicate(references: Sequence[Sequence[Tokens]]) -> tuple[list[Tokens], np.ndarray, np.ndarray]:
    """Flatten the references, keeping a group that repeats only once. Also return each hypothesis's span in them."""
    sequences: list[Tokens] = []
    spans = []
    previous = None
    for group in references:
        if len(group) == 0:
            raise ValueError("every hypothesis needs at least one reference")
        if group is not previous:
            sequences.extend(group)
            previous = group
        spans.append((len(sequences) - len(group), len(sequences)))
    first_H, last_H = np.array(spans, np.int64).T
    return sequences, first_H, last_H


def _flatten(sequences: Sequence[Tokens]) -> tuple[dict[Hashable, int], np.ndarray, np.ndarray]:
    """Number the tokens as they first appear. Return the numbering, every token's number, and the lengths."""
    numbers: dict[Hashable, int] = defaultdict(count().__next__)
    lengths_S = np.fromiter(map(len, sequences), np.int64, len(sequences))
    tokens_T = np.fromiter(map(numbers.__getitem__, chain.from_iterable(sequences)), np.int64, int(lengths_S.sum()))
    return dict(numbers), tokens_T, lengths_S


def _ngrams(tokens_T: np.ndarray, lengths_S: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each order: the sorted distinct keys, and each occurrence's row among them and its sequence, sorted too."""
    sequence_T = np.repeat(np.arange(len(lengths_S)), lengths_S)
    left_T = lengths_S.cumsum()[sequence_T] - np.arange(len(tokens_T))
    start_T, gram_T = np.arange(len(tokens_T)), np.zeros_like(tokens_T)
    width = tokens_T.max(initial=0) + 1
    for extra in range(ORDERS):
        fits = left_T[start_T] > extra
        start_T, gram_T = start_T[fits], gram_T[fits]
        last_T = tokens_T[start_T + extra]
        order = _stable_order(gram_T * width + last_T)
        keys_U, counts_U = _runs((gram_T << _SHIFT | last_T)[order])
        start_T, gram_T = start_T[order], np.repeat(np.arange(len(keys_U)), counts_U)
        yield keys_U, gram_T, sequence_T[start_T]


def _stable_order(values: np.ndarray) -> np.ndarray:
    """Return a stable argsort. Where they fit, the places go into the values' low bits, since sorting is faster."""
    bits = len(values).bit_length()
    if int(values.max(initial=0)).bit_length() + bits > 63:
        return values.argsort(kind="stable")
    return np.sort(values << bits | np.arange(len(values))) & ((1 << bits) - 1)


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of a sorted array, and how often each occurs."""
    is_edge = np.ones(len(values) + 1, bool)
    is_edge[1:-1] = values[1:] != values[:-1]
    edges = np.flatnonzero(is_edge)
    return values[edges[:-1]], np.diff(edges)


def _find(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key's row in a sorted table, or the last row if it is not there."""
    rows = table.searchsorted(keys)
    return np.where(table[rows] == keys, rows, len(table) - 1)


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`range(start, start + size)` for each pair, end to end."""
    return np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())


def most_typical(references: Sequence[Sequence[str]]) -> list[int]:
    """Order some images by how well each one's first caption scores when it is given for all the others."""
    if not references:
        return []
    separator = separator_of_references(references)
    judges = [[terms(text, separator) for text in texts] for texts in references]
    metric, totals = CiderD(judges), np.zeros(len(judges))
    hypotheses = [texts[0] for texts in judges]
    for row, texts in enumerate(judges):
        scores = metric.score(hypotheses, [texts] * len(hypotheses))
        totals += np.where(np.arange(len(scores)) == row, 0, scores)
    return np.argsort(-totals, kind="stable").tolist()


def bounded(cider_I: np.ndarray) -> np.ndarray:
    """Turn each image's CIDEr into a score from 0 to 100, by its logarithm.

    Mean CIDEr is too noisy to choose by on a few hundred images: one exact match outweighs fifty near misses.
    """
    return 100 * np.log1p(np.maximum(cider_I, 0) / _FAINT) / np.log1p(1000 / _FAINT)
