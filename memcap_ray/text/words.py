"""Splitting captions into words and sentences, and joining words again. Each word keeps its spelling."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

import regex

# Scripts written without spaces count one character as one word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
_LETTERS = rf"(?:(?!{_UNSPACED})\w)+"
# Inner punctuation stays inside a word: AB-1234, 3.5, dog's, km/h, 10:30, 1,000, example.org, ASP.NET.
_INNER = r"[-'’/&@]|(?<=\d)[.,:](?=\d)|(?<=\b\p{L})\.|\.(?=\p{Ll}|\p{Lu}{2})"
# So do a number's sign and point, and the end of a name: -5, .5, C++, C#.
_COMPOUND = rf"(?:(?<![^\s(])[-+−±]?\.?(?=\d))?{_LETTERS}(?:(?:{_INNER}){_LETTERS})*(?:(?:\+\+?|#)(?![\w+]))?"
_ADDRESS = r"\b(?:[a-z]{3,5}://|www\.)[!#-;=?-~]*[\w/]"
# The last dot of "U.S. flag", "9 a.m., when" or "12 oz. bottle" ends no sentence.
_ABBREVIATION = r"(?:[\p{Lu}\p{Ll}]\.){2,8}(?=,| \p{Ll})|(?<=\d )\p{Ll}{2,3}\.(?= \p{Ll})"
_WORD = regex.compile(rf"{_ADDRESS}|{_ABBREVIATION}|{_COMPOUND}|\X")
# A word as it was typed, less the marks that end a clause: Air+, 3/4 and (red) are one each.
_TYPED = regex.compile(rf"(?:(?!{_UNSPACED}|[\u3000-\u303f\uff00-\uff65]|[,.;:!?]+(?:\s|$))\S)+|\X")
_FULL_WIDTH = regex.compile(rf"{_UNSPACED}|[\u3000-\u303f\uff00-\uff65]")
_CLOSING = regex.compile(r"[\p{Pe}\p{Pf},.;:!?%°…،؛؟।॥۔]|['’]")
_BRACKET_END = regex.compile(r"[\p{Pe}”]")
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}$£¥₹#¿¡]")
_CLITIC = regex.compile(r"(?<=\w) (?=['’](?:s|re|ve|ll|d|m)\b|n['’]t\b)")
_HAS_LETTER = regex.compile(r"[\p{L}\p{N}]")
_TOKENISED = regex.compile(r" [.,](?: |$)")
_FIRST_DOTLESS = regex.compile(r"\bı")

FULL_STOPS = (".", "。", "।")
EXCLAMATIONS = ("!", "?", "！", "？")


def words(text: str, as_typed: bool = False) -> list[str]:
    """Words and punctuation marks, in order. With `as_typed`, a word keeps the symbols that touch it."""
    joined = _CLITIC.sub("", unicodedata.normalize("NFC", text))  # pre-tokenised corpora write "dog 's"
    return [word for word in (_TYPED if as_typed else _WORD).findall(joined) if not word.isspace()]


def typed_spans(text: str) -> tuple[list[str], list[str]]:
    """Return the words and marks as they were typed, and the white space before each."""
    typed, spaces = [], [""]
    for word in _TYPED.findall(_CLITIC.sub("", unicodedata.normalize("NFC", text))):
        if word.isspace():
            spaces[-1] += word
        else:
            typed.append(word)
            spaces.append("")
    return typed, spaces[:-1]


def is_punctuation(word: str) -> bool:
    return not _HAS_LETTER.search(word)


def is_unspaced(text: str) -> bool:
    """Return whether the text has a script that is written without spaces."""
    return bool(_FULL_WIDTH.search(text))


def is_turkish(texts: Sequence[str]) -> bool:
    """Return whether the texts pair İ with i and I with ı, as Turkish and Azerbaijani do."""
    return sum("ı" in text or "İ" in text for text in texts) > len(texts) / 4


def settle_i(text: str, turkish: bool = False) -> str:
    """Prepare text for lower-casing. An I that starts a word could be i or ı, so there the two count as one."""
    return _FIRST_DOTLESS.sub("i", (text.replace("I", "ı") if turkish else text).replace("İ", "i"))


def fold(word: str, turkish: bool = False) -> str:
    """Return the form in which a word is compared, whatever its case."""
    return (word if word.isascii() and not turkish else settle_i(word, turkish)).lower()


def plain_words(text: str) -> list[str]:
    """Folded words with no punctuation: what a metric compares."""
    return [fold(word) for word in words(text) if not is_punctuation(word)]


def has_phrase(text: str, phrase: str) -> bool:
    """Return whether the text has these whole words in a row, in any case."""
    return f" {' '.join(plain_words(phrase))} " in f" {' '.join(plain_words(text))} "


def starts_with(text: str, prefix: str) -> bool:
    """Return whether the text begins with these whole words and marks, in any case."""
    leading = list(map(fold, words(prefix)))
    return list(map(fold, words(text)[: len(leading)])) == leading


def stops_in(text: str) -> list[str]:
    """Return the full stops that the text uses. Beside a script's own, a dot only marks an abbreviation."""
    dot, *own = FULL_STOPS
    if own_stops := [stop for stop in own if stop in text]:
        return own_stops
    return [dot] if dot in text else []


def sentences(text: str) -> list[list[str]]:
    """The words of each sentence. A full stop is the boundary itself, so it is not among the words."""
    parts: list[list[str]] = [[]]
    stops = stops_in(text)
    for word in words(text):
        if len(parts) > 1 and not parts[-1] and _closes(word, parts[-2]):
            parts[-2].append(word)
        elif word not in stops:
            parts[-1].append(word)
        if word in stops or word in EXCLAMATIONS:
            parts.append([])
    return [sentence for sentence in parts if not all(map(is_punctuation, sentence))]


def are_paragraphs(captions: Sequence[str]) -> bool:
    """Return whether most of the captions have several sentences."""
    return sum(len(sentences(caption)) > 1 for caption in captions) > len(captions) / 2


def exceeds(parts: list[list[str]], max_sentences: int, max_words: int) -> bool:
    """Return whether these sentences pass either limit, so that training cuts the caption."""
    return len(parts) > max_sentences or any(len(sentence) > max_words for sentence in parts)


def _closes(word: str, sentence: list[str]) -> bool:
    """Whether a mark that follows the sentence's stop belongs to it, as in: A sign says "stop."."""
    return sentence.count('"') % 2 == 1 if word == '"' else bool(_BRACKET_END.fullmatch(word))


def join(parts: Iterable[str], spaced: Iterable[bool | None] | None = None) -> str:
    """Words back to text. `spaced` says whether each follows a space, or is None to leave that to the usual rule."""
    parts = list(parts)
    usual = _usual_spaces(parts)
    spaces = [rule if typed is None else typed for rule, typed in zip(usual, spaced or usual, strict=True)]
    return "".join(f" {word}" if space else word for space, word in zip(spaces, parts, strict=True)).lstrip(" ")


def _usual_spaces(parts: Sequence[str]) -> list[bool]:
    """Return whether a writer would put a space before each word."""
    spaces: list[bool] = []
    previous, opened, quotes = "", True, set[str]()
    for place, word in enumerate(parts):
        opens, closes = bool(_OPENING.fullmatch(word)), bool(_CLOSING.fullmatch(word))
        if word in ("'", '"'):
            inches = previous[-1:].isdigit()
            opens = word not in quotes and not inches and (word == '"' or word in parts[place + 1 :])
            closes = not opens
            quotes = quotes | {word} if opens else quotes - {word}
        spaces.append(not (closes or opened or _FULL_WIDTH.match(word) or _FULL_WIDTH.match(previous)))
        previous, opened = word, opens
    return spaces


@lru_cache(8192)
def typed_spaces(text: str, as_typed: bool = False) -> dict[tuple[str, str], bool]:
    """Return whether a space was typed between each two folded words, for the pairs that the usual rule may get wrong.

    A corpus that was tokenised has spaces around every mark, which say nothing of how its writers typed.
    """
    text = "" if _TOKENISED.search(text) else unicodedata.normalize("NFC", text)
    matches = [match for match in (_TYPED if as_typed else _WORD).finditer(text) if not match[0].isspace()]
    pairs = ((before[0], word[0], before.end() < word.start()) for before, word in pairwise(matches))
    return {
        (fold(before), fold(word)): space
        for before, word, space in pairs
        if not space or is_punctuation(before) or is_punctuation(word) or is_unspaced(before + word)
    }
