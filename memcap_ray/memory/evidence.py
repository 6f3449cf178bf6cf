"""A caption with its evidence, and the spelling of the words that came from the memory.

The evidence for a word is enough to recompute the probability that the search used:

share of a neighbour = softmax(-distance / temperature)
p_memory = the shares of the neighbours whose `token` is this one
p = weight * p_memory + (1 - weight) * p_model

Shapes: R rows, K neighbours, S those with the chosen token, V vocabulary, T tokens, M regions, D their width.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from memcap_ray.decoding.search import Hypothesis
from memcap_ray.encoders.base import Features
from memcap_ray.memory.consensus import Vote
from memcap_ray.memory.mixing import Recall
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage, Source
from memcap_ray.text.lexicon import BREAK, END, SPECIAL_TOKENS, UNKNOWN, Lexicon, Piece, Span

SHOWN_REGIONS = 5
"""How many regions a word lists, or a quarter of the image's if that is more."""
_SPELLING_VOTES = 3
"""The most neighbours that decide a word's spelling."""


@dataclass
class Neighbour:
    source: str
    image_id: str
    caption: str
    position: int
    token: str
    """What came next in that caption. A whole word is in lower case."""
    distance: float
    """Squared, in units of the bank's scale."""
    share: float
    text_only: bool = False
    """Whether that caption was added with no image."""


@dataclass
class Token:
    token: str
    p: float
    p_model: float
    p_memory: float = 0.0
    weight: float = 0.0
    temperature: float | None = None
    neighbours: list[Neighbour] = field(default_factory=list)


@dataclass
class Region:
    index: int
    attention: float
    box: list[float] | None
    phrase: str | None


@dataclass
class Word:
    word: str
    sentence: int
    regions: list[Region]
    """The most attended, first."""
    tokens: list[Token]


@dataclass
class Pin:
    """The image's own record in the bank, which gave the caption."""

    id: str
    similarity: float
    kind: Literal["correction", "example"]


@dataclass
class Caption:
    caption: str
    words: list[Word] | None = None
    ends: list[Word] | None = None
    """The same for the decision to end each sentence."""
    pinned: Pin | None = None
    consensus: Vote | None = None
    """With evidence, when the nearest images chose the caption."""
    confidence: float = 1.0
    """From 0 to 1. With a tuned bank, the share of its words that can be expected to be right."""
    unfamiliar: bool = False
    """Whether the bank holds nothing like the image. The confidence is then 0, and there may be no caption."""
    truncated: bool = False
    """Whether the caption was cut off at `max_tokens`."""

    def to_dict(self, evidence: bool = True) -> dict[str, Any]:
        shown = self if evidence else replace(self, words=None, ends=None, consensus=None)
        return {key: _plain(value) for key, value in vars(shown).items() if value is not None}


def _plain(value: Any) -> Any:
    """As `dataclasses.asdict`, whose deep copy of every number takes longer than finding the evidence does."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, Neighbour):
        return vars(value).copy()
    return {key: _plain(one) for key, one in vars(value).items()} if is_dataclass(value) else value


def explain(
    vocabulary: Lexicon, path: Hypothesis, pieces: list[Piece], features: Features, memory: Memory | None
) -> list[Word]:
    """Return the evidence for each word of a hypothesis, and for each end of sentence, in order."""
    steps = list(zip(path.traces, path.rows, strict=True))
    entries = [trace.recall.values.entries_RK[row].tolist() for trace, row in steps if trace.recall]
    sources = memory.sources(entry for some in entries for entry in some) if memory else {}
    tokens = []
    for (trace, row), piece, log_prob in zip(steps, pieces, path.log_probs, strict=False):
        token = Token(vocabulary.label(piece.spelling), math.exp(log_prob), math.exp(log_prob))
        if memory and trace.recall:
            _add_recall(token, piece.token, trace.recall, row, memory)
            token.neighbours = _neighbours(vocabulary, trace.recall, row, sources)
        tokens.append(token)
    return _words(vocabulary.spans(pieces), tokens, path, features)


def _add_recall(token: Token, number: int, recall: Recall, row: int, memory: Memory) -> None:
    same_K = recall.values.tokens_RK[row] == number
    token.weight, token.temperature = float(recall.values.weight_R[row]), memory.mixing.temperature
    token.p_memory = float(recall.values.shares_RK[row, same_K].sum())
    assert recall.model_RV is not None
    token.p_model = math.exp(recall.model_RV[row, number]) if number < recall.model_RV.shape[1] else 0.0


def _neighbours(vocabulary: Lexicon, recall: Recall, row: int, sources: dict[int, Source]) -> list[Neighbour]:
    columns = recall.values.entries_RK[row], recall.values.distances_RK[row], recall.values.shares_RK[row]
    return [
        Neighbour(
            one.source,
            one.image_id,
            one.caption,
            one.position,
            vocabulary.label(one.spelling),
            distance,
            share,
            one.text_only,
        )
        for entry, distance, share in zip(*(column.tolist() for column in columns), strict=True)
        if (one := sources.get(entry))
    ]


def explain_pin(
    vocabulary: Lexicon, pin: SimilarImage, path: Hypothesis, pieces: list[Piece], features: Features
) -> list[Word]:
    """Return the evidence for a pinned caption. The model had no part in it; `p_model` is only what it would give."""
    tokens = []
    for place, (piece, log_prob) in enumerate(zip(pieces, path.log_probs, strict=True)):
        text, p_model = vocabulary.label(piece.spelling), 0.0 if piece.token == UNKNOWN else math.exp(log_prob)
        neighbour = Neighbour(pin.source, pin.image_id, pin.captions[0], place, text, 0.0, 1.0)
        tokens.append(Token(text, 1.0, p_model, p_memory=1.0, weight=1.0, temperature=1.0, neighbours=[neighbour]))
    return _words(vocabulary.spans(pieces), tokens, path, features)


def _words(spans: list[Span], tokens: list[Token], path: Hypothesis, features: Features) -> list[Word]:
    rows = [trace.attention_RM[row] for trace, row in zip(path.traces, path.rows, strict=True)]
    attention_TM = torch.stack(rows)[:, : len(features.vectors_MD)].float().cpu().numpy()
    words = []
    for word, sentence, places in spans:
        attention_M = attention_TM[places].mean(0)
        regions = [
            Region(
                index,
                float(attention_M[index]),
                None if features.boxes_M4 is None else [round(edge, 4) for edge in features.boxes_M4[index].tolist()],
                features.phrases[index] if features.phrases else None,
            )
            for index in np.argsort(-attention_M, kind="stable")[: max(SHOWN_REGIONS, len(attention_M) // 4)].tolist()
        ]
        words.append(Word(word, sentence, regions, [tokens[place] for place in places]))
    return words


def with_evidence(caption: Caption, words: list[Word]) -> Caption:
    ends = [word for word in words if word.word in SPECIAL_TOKENS]
    return replace(caption, words=[word for word in words if word.word not in SPECIAL_TOKENS], ends=ends)


def spell(
    found: Sequence[Hypothesis],
    vocabulary: Lexicon,
    memory: Memory | None,
    given: Mapping[int, str],
    prefix: Sequence[Piece],
) -> list[list[Piece]]:
    """Spell each hypothesis's tokens: as the user gave them or, if mostly from the memory, as the bank has them.

    `given` has the required words. The prefix's spelling holds only within the prefix. A word from the
    memory is also spaced as it was typed there.
    """
    supporters = [[_supporters(one, place, len(vocabulary)) for place in range(len(one.tokens))] for one in found]
    sources = memory.sources(entry for some in supporters for entries in some for entry in entries) if memory else {}
    spelt = []
    for one, caption in zip(found, supporters, strict=True):
        cited = [[sources[entry] for entry in entries] for entries in caption]
        pieces = []
        for place, (token, sources_of_token) in enumerate(zip(one.tokens, cited, strict=True)):
            if place < len(prefix):
                spelling = prefix[place].spelling
            elif token in given or sources_of_token or token < len(vocabulary):
                spelling = given.get(token) or _spelling(token, place, sources_of_token, vocabulary)
            else:  # a word that only the prefix has
                spelling = prefix[one.tokens.index(token)].spelling
            pieces.append(Piece(token, spelling))
        spelt.append(vocabulary.spaced_as(pieces, [[source.caption for source in some] for some in cited]))
    return spelt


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
    return list(entries_RK[row, same_K][near_S][:_SPELLING_VOTES].tolist())


def _spelling(token: int, place: int, sources: list[Source], vocabulary: Lexicon) -> str:
    # A capital that only began a caption must not move into the middle of one.
    alike = [source.spelling for source in sources if (source.position == 0) == (place == 0)]
    if token >= len(vocabulary):
        return alike[0] if alike else sources[0].spelling
    # One caption's stray capital does not overrule the model's spelling; agreement does.
    return alike[0] if len(set(alike)) == 1 else vocabulary.spelling(token)
