"""A record's captions as arrays of numbers. They are made once, and a bank stores them.

A word's number is a hash of it, so every shard agrees on it without sharing a table.

Shapes: N tokens, M terms, S sentences.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from memcap_ray.text.lexicon import END, UNKNOWN, OpenVocabulary, Piece
from memcap_ray.text.slots import find_slots
from memcap_ray.text.tags import split_tags
from memcap_ray.text.typed import TypedCaption
from memcap_ray.text.words import fold, plain_words


class SplitCaptions(NamedTuple):
    """The arrays have END after each caption."""

    tokens_N: np.ndarray
    """The words and marks as they were typed, from which a caption can be composed."""
    terms_M: np.ndarray
    """The words alone, which are what a metric or a vote compares."""
    token_slots_N: np.ndarray
    term_slots_M: np.ndarray
    """For each token or term, the `slot_number` of the record's fact that it says, or 0. Empty with no facts."""
    sentence_starts_S: np.ndarray
    """The place among the terms at which each sentence begins."""


@lru_cache(1 << 16)
def word_number(word: str) -> int:
    """Return a negative number that is the same for a word in any case."""
    return -1 - int.from_bytes(hashlib.blake2b(fold(word).encode(), digest_size=7).digest())


def slot_number(fact: str) -> int:
    """Return the token that stands for any value of a fact. No word has it."""
    return word_number(f"\0{fact}")


def stored_token(piece: Piece) -> int:
    """Return what a bank keeps for a piece of a caption: its token or, if the model lacks the word, its number."""
    return word_number(piece.spelling) if piece.token == UNKNOWN else piece.token


def terms(text: str, tag_separator: str | None = None) -> list[str]:
    """Return the units that are compared, in lower case: a list's tags, or else the words."""
    return [fold(tag) for tag in split_tags(text, tag_separator)] if tag_separator else plain_words(text)


def term_numbers(captions: Sequence[str], tag_separator: str | None) -> np.ndarray:
    numbered = ([*map(word_number, terms(caption, tag_separator)), END] for caption in captions)
    return np.array([number for numbers in numbered for number in numbers], np.int64)


def split_captions(
    captions: Sequence[str], tag_separator: str | None = None, facts: Mapping[str, str] | None = None
) -> SplitCaptions:
    lexicon = OpenVocabulary(tag_separator)
    pieces = [lexicon.unspaced_pieces(caption) for caption in captions]
    tokens_N = np.array([stored_token(piece) for of_caption in pieces for piece in of_caption], np.int64)
    terms_M = term_numbers(captions, tag_separator)
    starts_S = _sentence_starts(captions, terms_M)
    if not facts:
        return SplitCaptions(tokens_N, terms_M, tokens_N[:0], terms_M[:0], starts_S)
    typed = [[piece.spelling for piece in of_caption[:-1]] for of_caption in pieces]
    plain = [terms(caption, tag_separator) for caption in captions]
    return SplitCaptions(tokens_N, terms_M, _slot_numbers(typed, facts), _slot_numbers(plain, facts), starts_S)


def _sentence_starts(captions: Sequence[str], terms_M: np.ndarray) -> np.ndarray:
    starts, place = [], 0
    for caption, end in zip(captions, np.flatnonzero(terms_M == END).tolist(), strict=True):
        typed = TypedCaption(caption)
        *earlier, _ = typed.sentences()
        lengths = filter(None, (len(plain_words(typed.text_of(span))) for span in earlier))
        starts += [start for start in accumulate(lengths, initial=place) if start < end]
        place = end + 1
    return np.array(starts, np.int64)


def _slot_numbers(captions: Sequence[Sequence[str]], facts: Mapping[str, str]) -> np.ndarray:
    numbers = [np.zeros(len(words) + 1, np.int64) for words in captions]
    for slots_N, words in zip(numbers, captions, strict=True):
        for name, span in find_slots(words, facts).items():
            slots_N[span.start : span.stop] = slot_number(name)
    return np.concatenate(numbers)
