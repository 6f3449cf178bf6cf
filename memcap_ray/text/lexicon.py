"""The tokenizer interface, and its kinds: a trained model's words, the bank's words alone, and subwords."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, Self

import regex
from pydantic import BaseModel

from memcap_ray.text.tags import STYLE_SAMPLE, split_tags, tag_separator
from memcap_ray.text.words import (
    EXCLAMATIONS,
    FULL_STOPS,
    fold,
    is_punctuation,
    is_turkish,
    join,
    sentences,
    stops_in,
    typed_spaces,
    words,
)

START, END, BREAK, UNKNOWN = range(4)
"""START is also the padding. BREAK ends a sentence that another follows; END ends the last one."""
SPECIAL_TOKENS = ["<start>", "<end>", "<sentence>", "<unknown>"]


class Piece(NamedTuple):
    """One token of a caption, with its original spelling, which an UNKNOWN token keeps too."""

    token: int
    spelling: str
    spaced: bool | None = None
    """Whether it was typed after a space, where that is known and the usual rule might say otherwise."""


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

    def spaced_as(self, pieces: Sequence[Piece], captions: Sequence[Sequence[str]]) -> list[Piece]:
        """Give each piece the spacing that it has after the same word, in the first of its captions with that pair."""
        ...

    def render(self, pieces: Iterable[Piece]) -> str: ...

    def spans(self, pieces: Sequence[Piece]) -> list[Span]:
        """Group the pieces into words, in order. Every piece is in exactly one span."""
        ...


def first_sentences(lexicon: Lexicon, pieces: list[Piece], count: int | None) -> list[Piece]:
    """Keep the first `count` sentences. This is for a decoder that has no BREAK token to be stopped at."""
    if count:
        for span in lexicon.spans(pieces):
            if span.sentence >= count:
                return pieces[: span.places.start]
    return pieces[:]


def _spaced_as(pieces: Sequence[Piece], captions: Sequence[Sequence[str]], as_typed: bool) -> list[Piece]:
    folded, spaced = [fold(piece.spelling) for piece in pieces], []
    for piece, pair, texts in zip(pieces, pairwise(["", *folded]), captions, strict=True):
        tables = (typed_spaces(text, as_typed) for text in texts)
        spaced.append(
            Piece(piece.token, piece.spelling, next((table[pair] for table in tables if pair in table), None))
        )
    return spaced


class Vocabulary(BaseModel):
    words: list[str]
    """The usual spelling of each token, the special tokens first. Looking a word up ignores its case."""
    capitals: bool = True
    """Whether sentences start with a capital."""
    full_stop: str = "."
    """What ends a sentence."""
    final_stop: bool = True
    """Whether the last sentence has one too."""
    turkish: bool = False
    """Whether the capital of i is İ, and that of ı is I."""
    tag_separator: str | None = None
    """What separates the tags, if the captions are lists of them. Each tag is then one word, spelt as it was typed."""

    @classmethod
    def build(cls, captions: Iterable[str], min_count: int = 1, phrases: Iterable[str] = ()) -> Self:
        """Keep the words seen at least `min_count` times in captions and region phrases together."""
        inner: Counter[str] = Counter()
        first: Counter[str] = Counter()
        endings: Counter[str] = Counter()
        stops: Counter[str] = Counter()
        turkish = is_turkish(captions := list(captions))
        if separator := tag_separator(captions[:STYLE_SAMPLE]):
            return cls._of_tags(captions, separator, min_count)
        for caption in captions:
            endings[caption.rstrip()[-1:]] += 1
            stops.update(stops_in(caption))
            for sentence in sentences(caption):
                first[sentence[0]] += 1
                inner.update(sentence[1:])
        inner.update(word for phrase in phrases for sentence in sentences(phrase) for word in sentence)

        counts: Counter[str] = Counter()
        spellings: dict[str, str] = {}
        # A capital at the start of a sentence says nothing about the word, so inner spellings come first.
        starts = [(uncapitalised(word, turkish), count) for word, count in first.most_common()]
        for word, count in inner.most_common() + starts:
            counts[fold(word, turkish)] += count
            spellings.setdefault(fold(word, turkish), word)
        kept = sorted((word for word in counts if counts[word] >= min_count), key=lambda word: (-counts[word], word))
        lower_case_starts = sum(count for word, count in first.items() if word[0].islower())
        final_stops = sum(endings[stop] for stop in FULL_STOPS + EXCLAMATIONS)
        return cls(
            words=SPECIAL_TOKENS + [spellings[word] for word in kept],
            capitals=lower_case_starts <= first.total() / 2,
            full_stop=max(FULL_STOPS, key=lambda stop: stops[stop]),
            final_stop=final_stops >= endings.total() / 2,
            turkish=turkish,
        )

    @classmethod
    def _of_tags(cls, captions: Sequence[str], separator: str, min_count: int) -> Self:
        typed = Counter(tag for caption in captions for tag in split_tags(caption, separator))
        counts: Counter[str] = Counter()
        spellings: dict[str, str] = {}
        for tag, count in typed.most_common():
            counts[fold(tag)] += count
            spellings.setdefault(fold(tag), tag)
        kept = [spellings[tag] for tag, count in counts.most_common() if count >= min_count]
        return cls(words=SPECIAL_TOKENS + kept, tag_separator=separator)

    def __len__(self) -> int:
        return len(self.words)

    def spelling(self, token: int) -> str:
        return self.words[token]

    def label(self, spelling: str) -> str:
        return fold(spelling)

    @cached_property
    def _tokens(self) -> dict[str, int]:
        return {fold(word, self.turkish): token for token, word in reversed(list(enumerate(self.words)))}

    def _token(self, word: str) -> int:
        return self._tokens.get(fold(word, self.turkish), UNKNOWN)

    def extended(self, other: "Vocabulary") -> "Vocabulary":
        """Append the other vocabulary's new words, keeping these tokens' ids, and take its style."""
        new = [word for word in other.words if self._token(word) == UNKNOWN and word not in SPECIAL_TOKENS]
        return Vocabulary(**{**other.model_dump(), "words": self.words + new})

    def pieces(self, caption: str, max_sentences: int | None = None, max_words: int | None = None) -> list[Piece]:
        """Tokenise a caption into the decoder's targets, END included. `max_words` applies to each sentence."""
        pieces: list[Piece] = []
        parts = [split_tags(caption, self.tag_separator)] if self.tag_separator else sentences(caption)
        for sentence in parts[:max_sentences]:
            pieces += [Piece(self._token(word), word) for word in sentence[:max_words]]
            pieces.append(Piece(BREAK, SPECIAL_TOKENS[BREAK]))
        pieces = [*pieces[:-1], Piece(END, SPECIAL_TOKENS[END])]
        return self.spaced_as(pieces, [[caption]] * len(pieces)) if typed_spaces(caption) else pieces

    def spaced_as(self, pieces: Sequence[Piece], captions: Sequence[Sequence[str]]) -> list[Piece]:
        return _spaced_as(pieces, captions, False)

    def encode(self, caption: str, max_sentences: int | None = None, max_words: int | None = None) -> list[int]:
        return [piece.token for piece in self.pieces(caption, max_sentences, max_words)]

    def render(self, pieces: Iterable[Piece]) -> str:
        """Tokens back to text, with capitals and full stops as the training captions have them."""
        if self.tag_separator:
            return self.tag_separator.join(piece.spelling for piece in pieces if piece.token not in (BREAK, END))
        parts: list[Piece] = []
        starts_sentence = True
        for piece in pieces:
            token, spelling, _ = piece
            if token not in (BREAK, END):
                can_have_capital = spelling.islower() and spelling[0].isalpha() and "://" not in spelling
                if starts_sentence and self.capitals and can_have_capital:
                    initial = "İ" if self.turkish and spelling[0] == "i" else spelling[0].upper()
                    piece = piece._replace(spelling=initial + spelling[1:])
                parts.append(piece)
            elif not starts_sentence:
                needs_stop = token == BREAK or self.final_stop
                if needs_stop and parts[-1].spelling not in EXCLAMATIONS:
                    parts.append(Piece(token, self.full_stop))
            starts_sentence = token in (BREAK, END)
        return _joined(parts)

    def spans(self, pieces: Sequence[Piece]) -> list[Span]:
        before = accumulate((piece.token == BREAK for piece in pieces), initial=0)
        return [Span(piece.spelling, next(before), range(place, place + 1)) for place, piece in enumerate(pieces)]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.render(Piece(token, self.words[token]) for token in tokens)


def _joined(pieces: Sequence[Piece]) -> str:
    return join([piece.spelling for piece in pieces], [piece.spaced for piece in pieces])


def uncapitalised(word: str, turkish: bool) -> str:
    """Undo the capital of a sentence's first word, but leave AB-1234, NASA and McCoy alone."""
    if word[1:] != word[1:].lower() or any(map(str.isdigit, word)):
        return word
    return (word.replace("I", "ı") if turkish else word).replace("İ", "i").lower()


class OpenVocabulary:
    """Knows no word, so that every word, capital and full stop of a caption comes from the bank, as it was typed.

    With a `tag_separator`, each tag of a list is one word.
    """

    def __init__(self, tag_separator: str | None = None) -> None:
        self.tag_separator = tag_separator

    def __len__(self) -> int:
        return len(SPECIAL_TOKENS)

    def spelling(self, token: int) -> str:
        return SPECIAL_TOKENS[token]

    def label(self, spelling: str) -> str:
        return fold(spelling)

    def unspaced_pieces(self, caption: str) -> list[Piece]:
        typed = split_tags(caption, self.tag_separator) if self.tag_separator else words(caption, as_typed=True)
        return [*(Piece(UNKNOWN, word) for word in typed), Piece(END, SPECIAL_TOKENS[END])]

    def pieces(self, caption: str) -> list[Piece]:
        pieces = self.unspaced_pieces(caption)
        return self.spaced_as(pieces, [[caption]] * len(pieces))

    def spaced_as(self, pieces: Sequence[Piece], captions: Sequence[Sequence[str]]) -> list[Piece]:
        return _spaced_as(pieces, captions, True)

    def render(self, pieces: Iterable[Piece]) -> str:
        body = [piece for piece in pieces if piece.token != END]
        return self.tag_separator.join(piece.spelling for piece in body) if self.tag_separator else _joined(body)

    def spans(self, pieces: Sequence[Piece]) -> list[Span]:
        spans: list[Span] = []
        sentence = 0
        for place, (token, word, _) in enumerate(pieces):
            follows_stop = spans and spans[-1].word in FULL_STOPS + EXCLAMATIONS
            if follows_stop and token != END and not is_punctuation(word):
                sentence += 1
            spans.append(Span(word, sentence, range(place, place + 1)))
        return spans


SUBWORD_OFFSET = len(SPECIAL_TOKENS)
# Tokenised corpora write "A dog 's toy ." A model that does not would disagree with the memory at every stop.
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
        if self._tokenizer.tokenize("qzxqz")[-1].startswith("##"):  # WordPiece marks these, and not a word's start
            return [token for token, name in names if name and name.startswith("##")]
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

    def spaced_as(self, pieces: Sequence[Piece], captions: Sequence[Sequence[str]]) -> list[Piece]:
        return list(pieces)  # a subword holds its own space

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
        if len(body) < len(pieces):
            spans.append(Span(SPECIAL_TOKENS[END], sentence, range(len(body), len(pieces))))
        return spans
