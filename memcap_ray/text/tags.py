"""Captions that are lists of tags, such as "red,high heels,studio". Each tag is one unit, whatever spaces it has."""

import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

import regex

from memcap_ray.text.words import fold, is_unspaced

MARKS = ",;|，、；"
"""What may separate tags. Of two that a text uses equally, the earlier one counts."""
STYLE_SAMPLE = 2000
"""How many captions are enough to tell whether they are lists."""
_NUMBER = r"(?<![\w.])\d+(?:(?:,\d{3})+|,\d{1,2})(?:\p{L}{1,2})?(?!\w)"
"""A number whose comma separates nothing: 1,000 and 19,99 and 1,5kg, but not 2023,2024 or 10,1girl."""
_SENTENCE_END = regex.compile(r"\w\w[.!?](?: |$)|[。！？]")
_LEAST_TAGS, _LONGEST_USUAL_TAG = 3, 2.5
"""A list usually has at least this many tags, of at most this many words on average."""


def _pattern(mark: str) -> regex.Pattern:
    return regex.compile(rf"{_NUMBER}(*SKIP)(*FAIL)|\s*{regex.escape(mark)}\s*|\s*\n\s*")


_SPLITTERS = {mark: _pattern(mark) for mark in MARKS}


def split_tags(text: str, separator: str | None = None) -> list[str]:
    """Return the tags in order. With no `separator`, they are split at the mark that the text uses most."""
    text = unicodedata.normalize("NFC", text)
    mark = separator.strip() if separator else max(MARKS, key=text.count)
    return [" ".join(tag.split()) for tag in _SPLITTERS[mark].split(text) if tag.strip()]


def tag_separator(captions: Iterable[str]) -> str | None:
    """Return the tags' separator, with its spaces, if these captions are lists of tags. Otherwise return None."""
    captions = list(captions)
    mark = max(MARKS, key=lambda mark: sum(mark in caption for caption in captions))
    lists = [split_tags(caption, mark) for caption in captions]
    if not lists or statistics.median_low(map(len, lists)) < _LEAST_TAGS:
        return None
    if statistics.mean(_length(tag) for tags in lists for tag in tags) > _LONGEST_USUAL_TAG:
        return None
    with_sentences = sum(bool(_SENTENCE_END.search(caption)) for caption in captions)
    if with_sentences > len(captions) / 5:
        return None
    typed = Counter(match for caption in captions for match in _SPLITTERS[mark].findall(caption) if mark in match)
    return regex.sub(r"\s+", " ", typed.most_common(1)[0][0]) if typed else None


def separator_of_references(references: Iterable[Sequence[str]]) -> str | None:
    return tag_separator(islice((caption for captions in references for caption in captions), STYLE_SAMPLE))


def _length(tag: str) -> float:
    """Return the number of words, taking a word to be two characters in a script that has no spaces."""
    return len(tag) / 2 if is_unspaced(tag) else len(tag.split())


def distinct_tags(tags: Iterable[str]) -> list[str]:
    """Drop each tag that came before, in any case."""
    first_spellings: dict[str, str] = {}
    for tag in tags:
        first_spellings.setdefault(fold(tag), tag)
    return list(first_spellings.values())


def edit_tags(caption: str, separator: str, prefix: str | None, require: Sequence[str], ban: Sequence[str]) -> str:
    """Apply a user's rules to a list: the prefix's tags lead, required ones are added, and banned ones are dropped."""
    banned = {fold(tag) for phrase in ban for tag in split_tags(phrase, separator)}
    parts = (prefix or "", caption, *require)
    tags = distinct_tags(tag for part in parts for tag in split_tags(part, separator))
    return separator.join(tag for tag in tags if fold(tag) not in banned)
