"""The words of an image's similar examples, as arrays. The n-gram method and the ratings of words both read them.

Shapes: I examples, N the uses of words in their captions, U distinct words.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.text.lexicon import END
from memcap_ray.text.splitting import word_number
from memcap_ray.text.typed import STOPS

STOP_TOKENS = [END, *map(word_number, STOPS)]
_FIXED_FROM = 0.75


def collapse_slots(numbers_N: np.ndarray, slots_N: np.ndarray, slots: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
    """Put a slot's number in place of each of its words.

    Return the numbers, and a mask of those to keep, in which a slot of several words has only its first.
    """
    in_slot_N = np.isin(slots_N, list(slots))
    continues_N = in_slot_N & (slots_N == np.roll(slots_N, 1))
    return np.where(in_slot_N, slots_N, numbers_N), ~continues_N


def joined_slots(numbers: Sequence[np.ndarray], slots: Sequence[np.ndarray]) -> np.ndarray:
    """Join some examples' slot numbers. An example with no facts stores none."""
    pairs = zip(numbers, slots, strict=True)
    return np.concatenate([slots_N if len(slots_N) else np.zeros_like(numbers_N) for numbers_N, slots_N in pairs])


class Wording:
    """The examples' captions as arrays of tokens.

    Wherever an example says its value of a fact in `slots`, those words become the one token of that slot.
    """

    def __init__(self, similar: Sequence[SimilarImage], slots: Collection[int] = ()) -> None:
        tokens = [example.split.tokens_N for example in similar]
        tokens_N = np.concatenate(tokens)
        example_N = np.repeat(np.arange(len(similar)), list(map(len, tokens)))
        caption_N = np.cumsum(np.append(0, tokens_N[:-1] == END))
        position_N = np.arange(len(tokens_N)) - caption_N.searchsorted(caption_N)
        columns = [tokens_N, example_N, caption_N, position_N]
        if slots:
            slots_N = joined_slots(tokens, [example.split.token_slots_N for example in similar])
            columns[0], stays_N = collapse_slots(tokens_N, slots_N, slots)
            columns = [column[stays_N] for column in columns]
        self.examples = len(similar)
        self.tokens_N, self.example_N, self.caption_N, self.position_N = columns
        """`position_N` counts the words of the caption as it was typed."""
        self.tokens_U, self.word_N = np.unique(self.tokens_N, return_inverse=True)

    def rows_of(self, tokens_C: np.ndarray) -> np.ndarray:
        """Return each token's place among `tokens_U`, or -1 for a word that no example has."""
        rows_C = self.tokens_U.searchsorted(tokens_C).clip(max=len(self.tokens_U) - 1)
        return np.where(self.tokens_U[rows_C] == tokens_C, rows_C, -1)

    @cached_property
    def has_UI(self) -> np.ndarray:
        """Whether any caption of each example has each word. One more row, of zeros, is for the place -1."""
        has_UI = np.zeros((len(self.tokens_U) + 1, self.examples), np.float32)
        has_UI[self.word_N, self.example_N] = 1
        return has_UI

    @cached_property
    def endings(self) -> set[tuple[int, int]]:
        """The last two words of every sentence. A sentence of one word has a stop or END before it."""
        places = np.flatnonzero(np.isin(self.tokens_N, STOP_TOKENS))
        return set(zip(self.tokens_N[places - 2].tolist(), self.tokens_N[places - 1].tolist(), strict=True))

    @cached_property
    def last_words(self) -> set[int]:
        return {last for _, last in self.endings}

    @cached_property
    def fixed_pairs(self) -> set[tuple[int, int]]:
        """The neighbouring words of each set expression, such as "Flip Flops" or "Salt and Pepper".

        Its first and last word are used together at least twice, and seldom apart.
        """
        uses_U, pairs = np.bincount(self.word_N), set[tuple[int, int]]()
        for length in (2, 3):
            runs_NL = np.column_stack([np.roll(self.word_N, -step) for step in range(length)])
            codes_N = np.ravel_multi_index(tuple(runs_NL.T), (len(uses_U),) * length)
            _, places, counts = np.unique(codes_N, return_index=True, return_counts=True)
            runs = runs_NL[places]
            fixed = (counts > 1) & (counts >= _FIXED_FROM * uses_U[runs[:, [0, -1]]].max(1))
            pairs.update(pair for run in self.tokens_U[runs[fixed]].tolist() for pair in pairwise(run))
        return pairs
