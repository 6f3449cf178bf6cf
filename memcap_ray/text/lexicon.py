"""The tokenizer interface that search, the bank and evidence use, for words and subwords alike."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

START, END, BREAK, UNKNOWN = range(4)
"""START is also the padding. BREAK ends a sentence that another follows; END ends the last one."""
MARKS = ["<start>", "<end>", "<sentence>", "<unknown>"]


class Piece(NamedTuple):
    """One token of a caption, with its original spelling, which an UNKNOWN token keeps too."""

    token: int
    spelling: str


class Span(NamedTuple):
    """A word or a sentence's end, and the positions of the caption's pieces that make it."""

    word: str
    sentence: int
    places: range


class Lexicon(Protocol):
    """Converts between text and tokens. The first four tokens are always the special ones."""

    def __len__(self) -> int: ...

    def spelling(self, token: int) -> str: ...

    def label(self, spelling: str) -> str:
        """Return the name that evidence shows for a token, which is the same for all of its spellings."""
        ...

    def pieces(self, caption: str) -> list[Piece]:
        """Tokenise a caption into the decoder's targets, END included."""
        ...

    def render(self, pieces: Iterable[Piece]) -> str: ...

    def spans(self, pieces: Sequence[Piece]) -> list[Span]:
        """Group the pieces into words, in order. Every piece is in exactly one span."""
        ...


def first_sentences(lexicon: Lexicon, pieces: list[Piece], count: int | None) -> list[Piece]:
    """Keep the first `count` sentences. This is for a decoder that has no BREAK token to be stopped at."""
    later = (span.places.start for span in lexicon.spans(pieces) if span.sentence >= count) if count else iter(())
    return pieces[: next(later, None)]
