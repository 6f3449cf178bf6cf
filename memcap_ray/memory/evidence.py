"""A caption with its evidence.

Where a method gives probabilities, a token's evidence is enough to recompute the one that its search used:

p_memory = the shares of the neighbours whose `token` is this one
p = weight * p_memory + (1 - weight) * p_model
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, Literal

from memcap_ray.core.errors import NoCaption
from memcap_ray.core.storage import Location
from memcap_ray.memory.consensus import Vote
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.text.lexicon import SPECIAL_TOKENS, Lexicon, OpenVocabulary, Piece


@dataclass
class Neighbour:
    source: str
    image_id: str
    caption: str
    position: int
    token: str
    """What came next in that caption. A whole word is in lower case."""
    distance: float
    """The squared distance between the keys, in units of the bank's scale.

    With no keys, the images' cosine distance.
    """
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
    confidence: float | None = None
    """The chance that the word is right, if the bank has been tuned."""
    reason: str | None = None
    """Why it was said, in plain words."""
    fact: str | None = None
    """The name of the given fact that it says. Its tokens are then the slot's, where examples have other values."""


@dataclass
class Gap:
    """Words that are too unsure to say."""

    start: int
    end: int
    """With `start`, its span in the caption: empty if it was left out, the mark if it was marked, or else the words."""
    text: str
    confidence: float
    fillers: list[str]
    """The likeliest words for the place, the best first. Only a marked gap has them."""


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
    """The evidence for the decision to end each sentence."""
    pinned: Pin | None = None
    consensus: Vote | None = None
    """The vote by which the nearest images chose the caption, if evidence was asked for."""
    confidence: float = 1.0
    """From 0 to 1. With a tuned bank, the expected overlap (F1) of its words with those that a person would write."""
    unfamiliar: bool = False
    """Whether the bank holds nothing like the image. The confidence is then 0, and there may be no caption."""
    truncated: bool = False
    """Whether the caption was cut off at `max_tokens`."""
    unsure: list[Gap] | None = None
    """None if it has no unsure words, or if they cannot be told."""
    failure: str | None = None
    """Why the model gave no caption. Scoring counts that as an empty one, and a user gets `as_error` in its place."""

    def as_error(self, image: object = None) -> NoCaption | None:
        """Return the failure as an error, or None if there was none. `image` is named in it if it is a path."""
        name = image if isinstance(image, str | os.PathLike | Location) else "the image"
        return NoCaption(f"cannot caption {name}: {self.failure}") if self.failure else None

    def to_dict(self, evidence: bool = True) -> dict[str, Any]:
        shown = self if evidence else replace(self, words=None, ends=None, consensus=None)
        return {key: _plain(value) for key, value in vars(shown).items() if value is not None}


def _plain(value: Any) -> Any:
    """As `dataclasses.asdict`, whose deep copy of every number takes longer than finding the evidence does."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, Neighbour):
        return vars(value).copy()
    return {key: _plain(member) for key, member in vars(value).items()} if is_dataclass(value) else value


def cite(record: SimilarImage, caption: str, position: int, token: str, share: float) -> Neighbour:
    """Return a word of a similar example's caption as a neighbour, for a method that has no keys."""
    distance = max(1 - record.similarity, 0)
    return Neighbour(record.source, record.image_id, caption, position, token, distance, share, record.text_only)


def whole_image() -> list[Region]:
    return [Region(0, 1.0, [0.0, 0.0, 1.0, 1.0], None)]


def whole_image_words(lexicon: Lexicon, pieces: Sequence[Piece], tokens: Sequence[Token]) -> list[Word]:
    """Group tokens into words, for a method that looks at the image as a whole."""
    return [
        Word(word, sentence, whole_image(), [tokens[place] for place in places])
        for word, sentence, places in lexicon.spans(pieces)
    ]


def quoted_words(record: SimilarImage, caption: str, tag_separator: str | None) -> list[Word]:
    """Return the evidence for one of a record's own captions, in which every word comes from that record."""
    lexicon = OpenVocabulary(tag_separator)
    pieces, tokens = lexicon.pieces(caption), []
    for position, piece in enumerate(pieces):
        label = lexicon.label(piece.spelling)
        neighbour = cite(record, caption, position, label, share=1.0)
        tokens.append(Token(label, p=1.0, p_model=0.0, p_memory=1.0, weight=1.0, neighbours=[neighbour]))
    return whole_image_words(lexicon, pieces, tokens)


def with_evidence(caption: Caption, words: list[Word]) -> Caption:
    ends = [word for word in words if word.word in SPECIAL_TOKENS]
    return replace(caption, words=[word for word in words if word.word not in SPECIAL_TOKENS], ends=ends)
