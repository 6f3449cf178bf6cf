"""Which words of a caption to leave out, so that what remains is still well formed.

Any word may go from a title. A sentence is only cut short, at a place where the examples end sentences, or dropped
whole: taking a word from its middle could break its grammar, or turn "no fracture" into "fracture".
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, groupby

from memcap_ray.text.typed import PAUSES, STOPS
from memcap_ray.text.words import is_punctuation, plain_words

FALSE = float("-inf")
"""The margin of a word that may not be said."""
_LONGEST_CONNECTOR = 3
_LONGEST_PLAIN_TITLE = 5


@dataclass
class WeighedWord:
    text: str
    margin: float
    """How far its probability is above what it needs. 0 for a mark."""
    given: bool = False
    """Whether it belongs to a fact, the prefix or a required phrase. Such a word always stays."""
    may_end: bool = False
    """Whether a sentence could end on it."""
    joined: bool = False
    """Whether it makes one expression with the word before it."""


def are_titles(captions: Sequence[str]) -> bool:
    """Return whether the captions are titles: mostly without a full stop, and either in capitals or very short."""
    if sum(caption.rstrip().endswith(STOPS) for caption in captions) >= len(captions) / 2:
        return False
    initials = [word[0] for caption in captions for word in caption.split()[1:] if word[0].isalpha()]
    in_capitals = sum(map(str.isupper, initials)) > 0.6 * len(initials)
    return in_capitals or statistics.median(len(plain_words(caption)) for caption in captions) <= _LONGEST_PLAIN_TITLE


def kept_tags(words: Sequence[WeighedWord]) -> list[bool]:
    return [word.given or word.margin >= 0 for word in words]


def kept_of_title(words: Sequence[WeighedWord]) -> list[bool]:
    """Return which words stay. Each expression stays or goes whole, and a mark or an "and" only between kept words."""
    starts = (not (word.joined or inside) for word, inside in zip(words, _in_brackets(words), strict=True))
    kept: list[bool] = []
    for _, numbered in groupby(zip(accumulate(starts), words, strict=True), key=lambda pair: pair[0]):
        expression = [word for _, word in numbered]
        is_sure = sum(word.margin for word in expression if not word.given) >= 0
        kept += [is_sure or word.given for word in expression]
    connects = [_connects(word, words) for word in words]
    for place in (place for place in range(1, len(words) - 1) if connects[place]):
        said_before = any(kept[earlier] and not connects[earlier] for earlier in range(place))
        if is_punctuation(words[place].text):  # it separates two phrases, and either may have lost a word
            kept[place] = said_before and kept[place + 1]
        else:
            kept[place] = kept[place - 1] and kept[place + 1]
    says_a_word = any(not is_punctuation(word.text) for word in compress(words, kept))
    return kept if says_a_word else [False] * len(words)


def _connects(word: WeighedWord, title: Sequence[WeighedWord]) -> bool:
    """Return whether a word only links others: a mark, or a short lower-case word in a title that has capitals."""
    if word.given or word.may_end or word.margin == FALSE:
        return False
    is_small = word.text.islower() and len(word.text) <= _LONGEST_CONNECTOR
    return is_punctuation(word.text) or (is_small and any(other.text.istitle() for other in title[1:]))


def kept_of_sentence(words: Sequence[WeighedWord]) -> list[bool]:
    """Return which words stay: the beginning whose margins add up to most, which may be the whole sentence or none."""
    body = len(words)
    while body and is_punctuation(words[body - 1].text):
        body -= 1
    needed = max((place + 1 for place in range(body) if words[place].given), default=0)
    inside = _in_brackets(words)
    ends = [
        end
        for end in range(needed, body + 1)
        if end in (needed, body) or (words[end - 1].may_end and not inside[end] and not words[end].joined)
    ]
    end = max(reversed(ends), key=lambda end: sum(word.margin for word in words[needed:end]))
    if not end:
        return [False] * len(words)
    return [
        *_kept_before_a_fact(words[:needed]),
        *(place < end or place >= body for place in range(needed, len(words))),
    ]


def _kept_before_a_fact(words: Sequence[WeighedWord]) -> list[bool]:
    """Return which words stay up to a fact. They go clause by clause, as "low pile" may in "Rug, low pile, grey"."""
    numbers = accumulate(word.text in PAUSES and not word.given for word in words)
    kept: list[bool] = []
    for _, numbered in groupby(zip(numbers, words, strict=True), key=lambda pair: pair[0]):
        clause = [word for _, word in numbered]
        stays = any(word.given for word in clause) or sum(word.margin for word in clause) >= 0
        is_first = not any(kept)
        kept += [
            word.given or (stays and word.margin != FALSE and not (is_first and word.text in PAUSES)) for word in clause
        ]
    return kept


def _in_brackets(words: Sequence[WeighedWord]) -> list[bool]:
    """Return whether a bracket or a quotation is open before each word."""
    opened = (sum(map(word.text.count, "([“«（")) - sum(map(word.text.count, ")]”»）")) for word in words)
    quotes = (0 if word.text[0].isdigit() else word.text.count('"') for word in words)  # 12" is a length
    before = zip(words, accumulate(opened, initial=0), accumulate(quotes, initial=0), strict=False)
    return [depth > 0 or count % 2 == 1 for _, depth, count in before]
