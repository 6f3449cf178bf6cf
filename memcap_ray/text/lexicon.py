"""The tokenizer interface, and its kinds: a trained model's words, the bank's words alone, and subwords."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, Self

import regex
from pydantic import BaseModel

from memcap_ray.text.words import EXCLAMATIONS, FULL_STOPS, is_punctuation, join, sentences, words

START, END, BREAK, UNKNOWN = range(4)
"""START is also the padding. BREAK ends a sentence that another follows; END ends the last one."""
SPECIAL_TOKENS = ["<start>", "<end>", "<sentence>", "<unknown>"]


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
            words=SPECIAL_TOKENS + [spellings[word] for word in kept],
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
            found.append(Piece(BREAK, SPECIAL_TOKENS[BREAK]))
        return [*found[:-1], Piece(END, SPECIAL_TOKENS[END])]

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


class OpenVocabulary:
    """Knows no word, so that every word, capital and full stop of a caption comes from the bank, as it was typed."""

    def __len__(self) -> int:
        return len(SPECIAL_TOKENS)

    def spelling(self, token: int) -> str:
        return SPECIAL_TOKENS[token]

    def label(self, spelling: str) -> str:
        return spelling.lower()

    def pieces(self, caption: str) -> list[Piece]:
        return [*(Piece(UNKNOWN, word) for word in words(caption, as_typed=True)), Piece(END, SPECIAL_TOKENS[END])]

    def render(self, pieces: Iterable[Piece]) -> str:
        return join(piece.spelling for piece in pieces if piece.token != END)

    def spans(self, pieces: Sequence[Piece]) -> list[Span]:
        spans: list[Span] = []
        for place, (token, word) in enumerate(pieces):
            begins = spans and spans[-1].word in FULL_STOPS + EXCLAMATIONS and token != END and not is_punctuation(word)
            spans.append(Span(word, spans[-1].sentence + bool(begins) if spans else 0, range(place, place + 1)))
        return spans


SUBWORD_OFFSET = len(SPECIAL_TOKENS)
# Corpora that were tokenised write "A dog 's toy ." A model that never does would not agree with them on any stop.
_STRAY_SPACE = regex.compile(r" (?=[.,;:!?](?: |$)|['’](?:s|re|ve|ll|d|m)\b|n['’]t\b)")


class Subwords:
    def __init__(self, tokenizer: Any, size: int, answer_prefix: str) -> None:
        """`size` is the model's number of outputs. Its chat template puts `answer_prefix` before an answer."""
        self._tokenizer, self._size, self._answer_prefix = tokenizer, size, answer_prefix
        self._spelling = cache(self._spell)

    def __len__(self) -> int:
        return SUBWORD_OFFSET + self._size

    def spelling(self, token: int) -> str:
        return SPECIAL_TOKENS[token] if token < SUBWORD_OFFSET else self._spelling(token - SUBWORD_OFFSET)

    @cached_property
    def continuations(self) -> list[int]:
        """The tokens that would lengthen the word before them."""
        names = enumerate(self._tokenizer.convert_ids_to_tokens(list(range(self._size))), SUBWORD_OFFSET)
        return [token for token, name in names if name and name[0].isascii() and name[0].isalnum()]

    def _spell(self, number: int) -> str:
        """Return the tokenizer's unique name for a token, with its word-start symbol shown as a space."""
        name = self._tokenizer.convert_ids_to_tokens(number) or f"<{number}>"
        text = self._tokenizer.decode([number])
        return text if text.startswith(" ") and "\ufffd" not in text else name

    def label(self, spelling: str) -> str:
        return spelling

    def pieces(self, caption: str) -> list[Piece]:
        text = self._answer_prefix + _STRAY_SPACE.sub("", " ".join(caption.split()))
        # A caption that holds "<image>" means those seven characters.
        numbers = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return [Piece(token, self.spelling(token)) for token in [*(SUBWORD_OFFSET + number for number in numbers), END]]

    def _text(self, pieces: Iterable[Piece]) -> str:
        numbers = [piece.token - SUBWORD_OFFSET for piece in pieces if piece.token >= SUBWORD_OFFSET]
        return str(self._tokenizer.decode(numbers, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def render(self, pieces: Iterable[Piece]) -> str:
        return self._text(pieces).strip()

    def spans(self, pieces: Sequence[Piece]) -> list[Span]:
        """Group subwords into words. A subword that covers two words makes one span of both."""
        body = [piece for piece in pieces if piece.token != END]
        text = self._text(body)
        word_ends = set(accumulate(len(word.encode()) for word in words(text)))
        spans: list[Span] = []
        first = shown = sentence = 0
        for last in range(1, len(body) + 1):
            start = text if last == len(body) else self._text(body[:last])
            word = start[shown:].strip()
            whole = text.startswith(start) and len("".join(words(start)).encode()) in word_ends
            if last == len(body) or (word and whole):
                ended = spans and spans[-1].word.rstrip("\"”')").endswith(FULL_STOPS + EXCLAMATIONS)
                sentence += bool(ended and not is_punctuation(word) and not word[0].islower())
                spans.append(Span(word, sentence, range(first, last)))
                first, shown = last, len(start)
        return spans + [Span(SPECIAL_TOKENS[END], sentence, range(len(body), len(pieces)))] * (len(body) < len(pieces))
