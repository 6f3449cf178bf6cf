"""A pretrained model's subword tokenizer as a lexicon. Its ids follow the special tokens, and none is unknown."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import regex

from memcap_ray.text.lexicon import END, MARKS, Piece, Span
from memcap_ray.text.words import EXCLAMATIONS, FULL_STOPS, is_punctuation, words

OFFSET = len(MARKS)
# Corpora that were tokenised write "A dog 's toy ." A model that never does would not agree with them on any stop.
_STRAY_SPACE = regex.compile(r" (?=[.,;:!?](?: |$)|['’](?:s|re|ve|ll|d|m)\b|n['’]t\b)")


class Subwords:
    def __init__(self, tokenizer: Any, size: int, answer_prefix: str) -> None:
        """`size` is the model's number of outputs. Its chat template puts `answer_prefix` before an answer."""
        self._tokenizer, self._size, self._answer_prefix = tokenizer, size, answer_prefix
        self._spelling = cache(self._spell)

    def __len__(self) -> int:
        return OFFSET + self._size

    def spelling(self, token: int) -> str:
        return MARKS[token] if token < OFFSET else self._spelling(token - OFFSET)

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
        return [Piece(token, self.spelling(token)) for token in [*(OFFSET + number for number in numbers), END]]

    def _text(self, pieces: Iterable[Piece]) -> str:
        numbers = [piece.token - OFFSET for piece in pieces if piece.token >= OFFSET]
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
        return spans + [Span(MARKS[END], sentence, range(len(body), len(pieces)))] * (len(body) < len(pieces))
