"""The word vocabulary of a trained model, with its training captions' style of capitals and full stops."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Self

from pydantic import BaseModel

from memcap_ray.text.lexicon import BREAK, END, MARKS, UNKNOWN, Piece, Span
from memcap_ray.text.words import EXCLAMATIONS, FULL_STOPS, join, sentences


class Vocabulary(BaseModel):
    words: list[str]
    """The usual spelling of each token, the special tokens first. Looking a word up ignores its case."""
    capitals: bool = True
    """Whether sentences start with a capital."""
    full_stop: str = "."
    """What ends a sentence."""
    final_stop: bool = True
    """Whether the last sentence has one too."""

    @classmethod
    def build(cls, captions: Iterable[str], min_count: int = 1, phrases: Iterable[str] = ()) -> Self:
        """Keep the words seen at least `min_count` times in captions and region phrases together."""
        inner: Counter[str] = Counter()
        first: Counter[str] = Counter()
        endings: Counter[str] = Counter()
        stops: Counter[str] = Counter()
        for caption in captions:
            endings[caption.rstrip()[-1:]] += 1
            stops.update(stop for stop in FULL_STOPS if stop in caption)
            for sentence in sentences(caption):
                first[sentence[0]] += 1
                inner.update(sentence[1:])
        inner.update(word for phrase in phrases for sentence in sentences(phrase) for word in sentence)

        counts: Counter[str] = Counter()
        spellings: dict[str, str] = {}
        # A capital at the start of a sentence says nothing about the word, so inner spellings come first.
        for word, count in inner.most_common() + [(uncapitalised(word), count) for word, count in first.most_common()]:
            counts[word.lower()] += count
            spellings.setdefault(word.lower(), word)
        kept = sorted((word for word in counts if counts[word] >= min_count), key=lambda word: (-counts[word], word))
        return cls(
            words=MARKS + [spellings[word] for word in kept],
            capitals=2 * sum(count for word, count in first.items() if word[0].islower()) <= first.total(),
            full_stop=max(FULL_STOPS, key=lambda stop: stops[stop]),
            final_stop=2 * sum(endings[stop] for stop in FULL_STOPS + EXCLAMATIONS) >= endings.total(),
        )

    def __len__(self) -> int:
        return len(self.words)

    def spelling(self, token: int) -> str:
        return self.words[token]

    def label(self, spelling: str) -> str:
        return spelling.lower()

    @cached_property
    def _tokens(self) -> dict[str, int]:
        return {word.lower(): token for token, word in enumerate(self.words)}

    def extended(self, other: "Vocabulary") -> "Vocabulary":
        """Append the other vocabulary's new words, keeping these tokens' ids, and take its style."""
        new = [word for word in other.words if word.lower() not in self._tokens]
        return Vocabulary(**{**other.model_dump(), "words": self.words + new})

    def pieces(self, caption: str, max_sentences: int | None = None, max_words: int | None = None) -> list[Piece]:
        """Tokenise a caption into the decoder's targets, END included. `max_words` applies to each sentence."""
        found: list[Piece] = []
        for sentence in sentences(caption)[:max_sentences]:
            found += [Piece(self._tokens.get(word.lower(), UNKNOWN), word) for word in sentence[:max_words]]
            found.append(Piece(BREAK, MARKS[BREAK]))
        return [*found[:-1], Piece(END, MARKS[END])]

    def encode(self, caption: str, max_sentences: int | None = None, max_words: int | None = None) -> list[int]:
        return [piece.token for piece in self.pieces(caption, max_sentences, max_words)]

    def render(self, pieces: Iterable[Piece]) -> str:
        """Tokens back to text, with capitals and full stops as the training captions have them."""
        parts: list[str] = []
        fresh = True
        for token, spelling in pieces:
            if token not in (BREAK, END):
                capital = fresh and self.capitals and spelling.islower()
                parts.append(spelling[0].upper() + spelling[1:] if capital else spelling)
            elif not fresh and parts[-1] not in EXCLAMATIONS and (token == BREAK or self.final_stop):
                parts.append(self.full_stop)
            fresh = token in (BREAK, END)
        return join(parts)

    def spans(self, pieces: Sequence[Piece]) -> list[Span]:
        before = accumulate((piece.token == BREAK for piece in pieces), initial=0)
        return [Span(piece.spelling, next(before), range(place, place + 1)) for place, piece in enumerate(pieces)]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.render(Piece(token, self.words[token]) for token in tokens)


def uncapitalised(word: str) -> str:
    """Undo the capital of a sentence's first word, but leave AB-1234, NASA and McCoy alone."""
    return word.lower() if word == word.capitalize() and not any(map(str.isdigit, word)) else word
