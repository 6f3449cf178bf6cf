"""What search, the bank and evidence know about a model's tokens, be they words or subwords."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

START, END, BREAK, UNKNOWN = range(4)
"""START is also the padding. BREAK ends a sentence that another follows; END ends the last one."""
MARKS = ["<start>", "<end>", "<sentence>", "<unknown>"]


class Piece(NamedTuple):
    """One token of a caption, with the spelling that it had there. UNKNOWN keeps its spelling too."""

    token: int
    spelling: str


class Span(NamedTuple):
    """A word, or a mark that ends a sentence, and which of the caption's pieces make it."""

    word: str
    sentence: int
    places: range


class Lexicon(Protocol):
    """The first four tokens are always the marks."""

    def __len__(self) -> int: ...

    def spelling(self, token: int) -> str: ...

    def label(self, spelling: str) -> str:
        """What evidence calls a token: the same for all of its spellings."""
        ...

    def pieces(self, caption: str) -> list[Piece]:
        """A caption as a decoder should say it, END included."""
        ...

    def render(self, pieces: Iterable[Piece]) -> str: ...

    def spans(self, pieces: Sequence[Piece]) -> list[Span]:
        """In order. Every piece is in exactly one."""
        ...


def first_sentences(lexicon: Lexicon, pieces: list[Piece], count: int | None) -> list[Piece]:
    """For a decoder that never says BREAK, and so cannot be stopped at one."""
    later = (span.places.start for span in lexicon.spans(pieces) if span.sentence >= count) if count else iter(())
    return pieces[: next(later, None)]
