"""Spelling the tokens that a search chose."""

import math
from collections.abc import Sequence

from memcap_ray.decoding.rows import Hypothesis
from memcap_ray.memory.mixing import Recall
from memcap_ray.memory.neighbours import Source
from memcap_ray.memory.reader import Memory
from memcap_ray.text.lexicon import BREAK, END, Lexicon, Piece

_VOTES = 3


def spell(found: Sequence[Hypothesis], vocabulary: Lexicon, memory: Memory | None) -> list[list[Piece]]:
    """A word that came mostly from the memory is spelt as the bank's captions spell it."""
    supporters = [[_supporters(one, place, len(vocabulary)) for place in range(len(one.tokens))] for one in found]
    sources = memory.sources(entry for some in supporters for entries in some for entry in entries) if memory else {}
    return [
        [
            Piece(token, _spelling(token, place, [sources[entry] for entry in entries], vocabulary))
            for place, (token, entries) in enumerate(zip(one.tokens, caption, strict=True))
        ]
        for one, caption in zip(found, supporters, strict=True)
    ]


def _supporters(one: Hypothesis, place: int, known: int) -> list[int]:
    recall: Recall | None = one.traces[place].recall
    token, row = one.tokens[place], one.rows[place]
    if recall is None or token in (END, BREAK):
        return []
    _, tokens_RK, entries_RK, shares_RK, weight_R = recall.values
    needed = math.exp(one.log_probs[place]) / 2 if token < known else 0
    if weight_R[row] < needed:
        return []
    same_K = tokens_RK[row] == token
    shares_S = shares_RK[row, same_K]
    if weight_R[row] * shares_S.sum() < needed:
        return []
    near_S = shares_S >= shares_S.max(initial=0) / 4  # far ones have no vote
    return list(entries_RK[row, same_K][near_S][:_VOTES].tolist())


def _spelling(token: int, place: int, sources: list[Source], vocabulary: Lexicon) -> str:
    # A capital that only began a caption must not move into the middle of one.
    alike = [source.spelling for source in sources if (source.position == 0) == (place == 0)]
    if token >= len(vocabulary):
        return alike[0] if alike else sources[0].spelling
    # One caption's stray capital does not overrule the model's spelling; agreement does.
    return alike[0] if len(set(alike)) == 1 else vocabulary.spelling(token)
