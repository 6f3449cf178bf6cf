"""Splitting captions into words and sentences, and joining words again. Each word keeps its spelling."""

import unicodedata
from collections.abc import Iterable

import regex

# Scripts written without spaces count one character as one word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
_LETTERS = rf"(?:(?!{_UNSPACED})\w)+"
# Inner punctuation stays inside a word: AB-1234, 3.5, dog's, km/h, 10:30, 1,000.
_COMPOUND = rf"{_LETTERS}(?:(?:[-'’/&]|(?<=\d)[.,:](?=\d)|(?<=\b\p{{L}})\.){_LETTERS})*"
# The last dot of "U.S. flag" or "9 a.m., when" ends no sentence.
_INITIALS = r"(?:[\p{Lu}\p{Ll}]\.){2,8}(?=,| \p{Ll})"
_WORD = regex.compile(rf"{_INITIALS}|{_COMPOUND}|\X")
# A word as it was typed, less the marks that end a clause: Air+, 3/4 and (red) are one each.
_TYPED = regex.compile(rf"(?:(?!{_UNSPACED}|[\u3000-\u303f\uff00-\uff65]|[,.;:!?]+(?:\s|$))\S)+|\X")
_FULL_WIDTH = regex.compile(rf"{_UNSPACED}|[\u3000-\u303f\uff00-\uff65]")
_CLOSING = regex.compile(r"[\p{Pe}\p{Pf},.;:!?%°…]|['’]")
_BRACKET_END = regex.compile(r"[\p{Pe}”]")
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}$£#¿¡]")
_CLITIC = regex.compile(r"(?<=\w) (?=['’](?:s|re|ve|ll|d|m)\b|n['’]t\b)")
_HAS_LETTER = regex.compile(r"[\p{L}\p{N}]")

FULL_STOPS = (".", "。", "।")
EXCLAMATIONS = ("!", "?", "！", "？")


def words(text: str, as_typed: bool = False) -> list[str]:
    """Words and punctuation marks, in order. With `as_typed`, a word keeps the symbols that touch it."""
    joined = _CLITIC.sub("", unicodedata.normalize("NFC", text))  # pre-tokenised corpora write "dog 's"
    return [word for word in (_TYPED if as_typed else _WORD).findall(joined) if not word.isspace()]


def is_punctuation(word: str) -> bool:
    return not _HAS_LETTER.search(word)


def plain_words(text: str) -> list[str]:
    """Lower-case words with no punctuation: what a metric compares."""
    return [word.lower() for word in words(text) if not is_punctuation(word)]


def has_phrase(text: str, phrase: str) -> bool:
    """Return whether the text has these whole words in a row, in any case."""
    return f" {' '.join(plain_words(phrase))} " in f" {' '.join(plain_words(text))} "


def sentences(text: str) -> list[list[str]]:
    """The words of each sentence. A full stop is the boundary itself, so it is not among the words."""
    found: list[list[str]] = [[]]
    for word in words(text):
        if len(found) > 1 and not found[-1] and _closes(word, found[-2]):
            found[-2].append(word)
        elif word not in FULL_STOPS:
            found[-1].append(word)
        if word in FULL_STOPS or word in EXCLAMATIONS:
            found.append([])
    return [sentence for sentence in found if not all(map(is_punctuation, sentence))]


def exceeds(found: list[list[str]], max_sentences: int, max_words: int) -> bool:
    """Return whether these sentences pass either limit, so that training cuts the caption."""
    return len(found) > max_sentences or any(len(sentence) > max_words for sentence in found)


def _closes(word: str, sentence: list[str]) -> bool:
    """Whether a mark that follows the sentence's stop belongs to it, as in: A sign says "stop."."""
    return sentence.count('"') % 2 == 1 if word == '"' else bool(_BRACKET_END.fullmatch(word))


def join(parts: Iterable[str]) -> str:
    """Words back to text, with spaces where a writer would put them."""
    text, previous, quoted = "", "", False
    for word in parts:
        closes = _CLOSING.fullmatch(word) or (word == '"' and quoted)
        opened = _OPENING.fullmatch(previous) or (previous == '"' and quoted)
        unspaced = _FULL_WIDTH.match(word) or _FULL_WIDTH.match(previous)
        text += word if not text or closes or opened or unspaced else f" {word}"
        previous, quoted = word, quoted != (word == '"')
    return text
