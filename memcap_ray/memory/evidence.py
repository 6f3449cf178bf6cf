"""Why each word was chosen, in enough detail to recompute the probability that the search used.

share of a neighbour = softmax(-distance / temperature)
p_memory = the shares of the neighbours whose `token` is this one
p = weight * p_memory + (1 - weight) * p_model
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from memcap_ray.decoding.search import Hypothesis
from memcap_ray.encoders.base import Features
from memcap_ray.memory.mixing import Recall
from memcap_ray.memory.neighbours import SimilarImage, Source
from memcap_ray.memory.reader import Memory
from memcap_ray.text.vocabulary import BREAK, END, MARKS, Piece, Vocabulary

SHOWN_REGIONS = 5
_VOTES = 3


@dataclass
class Neighbour:
    source: str
    image_id: str
    caption: str
    position: int
    token: str
    """What came next in that caption, in lower case."""
    distance: float
    """Squared, in units of the bank's scale."""
    share: float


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
    """The correction that gave the caption."""

    id: str
    similarity: float
    threshold: float


@dataclass
class Caption:
    caption: str
    words: list[Word] | None = None
    ends: list[Word] | None = None
    """The same for the decision to end each sentence."""
    pinned: Pin | None = None

    def to_dict(self, evidence: bool = True) -> dict[str, Any]:
        shown = self if evidence else Caption(self.caption, pinned=self.pinned)
        return {key: value for key, value in asdict(shown).items() if value is not None}


def spell(found: Sequence[Hypothesis], vocabulary: Vocabulary, memory: Memory | None) -> list[list[Piece]]:
    """A word that came mostly from the memory is spelt as the bank's captions spell it."""
    supporters = [[_supporters(one, place, len(vocabulary)) for place in range(len(one.tokens))] for one in found]
    sources = _describe(memory, [entry for caption in supporters for entries in caption for entry in entries])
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
    same_K = recall.tokens_RK[row] == token
    if (
        token < known
        and recall.weight_R[row] * recall.shares_RK[row, same_K].sum() < math.exp(one.log_probs[place]) / 2
    ):
        return []
    same_K &= recall.shares_RK[row] >= recall.shares_RK[row, same_K].max(initial=0) / 4  # far ones have no vote
    return list(recall.neighbours.entries_QK[row, same_K][:_VOTES].tolist())


def _spelling(token: int, place: int, sources: list[Source], vocabulary: Vocabulary) -> str:
    # A capital that only began a caption must not move into the middle of one.
    alike = [source.spelling for source in sources if (source.position == 0) == (place == 0)]
    if token >= len(vocabulary):
        return alike[0] if alike else sources[0].spelling
    # One caption's stray capital does not overrule the model's spelling; agreement does.
    return alike[0] if len(set(alike)) == 1 else vocabulary.words[token]


def _describe(memory: Memory | None, entries: Sequence[int]) -> dict[int, Source]:
    """One call to the shards for a whole batch."""
    wanted = sorted(set(entries) - {-1})
    return dict(zip(wanted, memory.search.describe(wanted), strict=True)) if memory and wanted else {}


def explain(one: Hypothesis, pieces: list[Piece], features: Features, memory: Memory | None) -> list[Word]:
    """One for each token, the ends of sentences included."""
    steps = list(zip(one.traces, one.rows, strict=True))
    entries = [trace.recall.neighbours.entries_QK[row].tolist() for trace, row in steps if trace.recall]
    sources = _describe(memory, [entry for some in entries for entry in some])
    tokens = []
    for (trace, row), piece, log_prob in zip(steps, pieces, one.log_probs, strict=True):
        token = Token(piece.spelling.lower(), math.exp(log_prob), math.exp(log_prob))
        if memory and trace.recall:
            _add_recall(token, piece.token, trace.recall, row, sources, memory)
        tokens.append(token)
    return _words(pieces, tokens, [trace.attention_RM[row].float().cpu().numpy() for trace, row in steps], features)


def _add_recall(
    token: Token, number: int, recall: Recall, row: int, sources: dict[int, Source], memory: Memory
) -> None:
    same_K = recall.tokens_RK[row] == number
    token.weight, token.temperature = float(recall.weight_R[row]), memory.mixing.temperature
    token.p_memory = float(recall.shares_RK[row, same_K].sum())
    assert recall.model_RV is not None
    token.p_model = math.exp(recall.model_RV[row, number]) if number < recall.model_RV.shape[1] else 0.0
    distances_K = recall.neighbours.distances_QK[row] / memory.transform.scale
    columns = recall.neighbours.entries_QK[row], distances_K, recall.shares_RK[row]
    for entry, distance, share in zip(*(column.tolist() for column in columns), strict=True):
        if one := sources.get(entry):
            place = one.source, one.image_id, one.caption, one.position
            token.neighbours.append(Neighbour(*place, one.spelling.lower(), distance, share))


def explain_pin(
    pin: SimilarImage, pieces: list[Piece], p_model: list[float], attention: list[np.ndarray], features: Features
) -> list[Word]:
    """A pinned caption owes nothing to the model, though `p_model` shows how far the model was from saying it."""
    tokens = []
    for place, (piece, p) in enumerate(zip(pieces, p_model, strict=True)):
        text = piece.spelling.lower()
        neighbour = Neighbour(pin.source, pin.image_id, pin.captions[0], place, text, 0.0, 1.0)
        tokens.append(Token(text, 1.0, p, p_memory=1.0, weight=1.0, temperature=1.0, neighbours=[neighbour]))
    return _words(pieces, tokens, attention, features)


def _words(pieces: list[Piece], tokens: list[Token], attention: list[np.ndarray], features: Features) -> list[Word]:
    words, sentence = [], 0
    for piece, token, attention_M in zip(pieces, tokens, attention, strict=True):
        best = np.argsort(-attention_M[: len(features.vectors_MD)], kind="stable")[:SHOWN_REGIONS].tolist()
        regions = [
            Region(
                index,
                float(attention_M[index]),
                None if features.boxes_M4 is None else [round(edge, 4) for edge in features.boxes_M4[index].tolist()],
                features.phrases[index] if features.phrases else None,
            )
            for index in best
        ]
        words.append(Word(piece.spelling, sentence, regions, [token]))
        sentence += piece.token == BREAK
    return words


def with_evidence(caption: Caption, words: list[Word]) -> Caption:
    ends = [word for word in words if word.word in MARKS]
    return Caption(caption.caption, [word for word in words if word.word not in MARKS], ends, caption.pinned)
