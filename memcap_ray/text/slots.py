"""Finding a fact's value among a caption's words, in any case and in forms such as "Men's" for "Men"."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile

from memcap_ray.text.words import fold

_LEAST_STEM = 3
_ENDING_DROPPED, _ENDING_ADDED = 1, 2
"""Another form of a value may lack this many of its last letters, and have this many others."""
_NO_VALUE = frozenset(["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>"])


@lru_cache(1 << 16)
def letters(text: str) -> str:
    """Return the form in which values are compared, so that "T-shirt" equals "tshirt"."""
    return "".join(filter(str.isalnum, fold(text)))


def is_missing(value: str) -> bool:
    """Return whether a cell has no letter or digit, or is how a program writes that it has no value."""
    return not letters(value) or value in _NO_VALUE


def is_form_of(spelt: str, value: str) -> bool:
    """Return whether two results of `letters` differ only by an ending. A figure has no other form."""
    stem = sum(takewhile(bool, map(str.__eq__, spelt, value)))
    dropped, added = value[stem:], spelt[stem:]
    if not (dropped or added):
        return bool(value)
    fits = stem >= _LEAST_STEM and len(dropped) <= _ENDING_DROPPED and len(added) <= _ENDING_ADDED
    return fits and (value[stem - 1] + dropped + added).isalpha()


class Values:
    """Some values, as their letters, in which a run of words can be looked up."""

    def __init__(self, values: Iterable[str]) -> None:
        self._sorted = sorted(filter(None, values))
        self._openings = {value[:length] for value in self._sorted for length in range(1, _LEAST_STEM + 1)}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for value in self._sorted:
            self._by_stem[value[: max(_LEAST_STEM, len(value) - _ENDING_DROPPED)]].append(value)

    def starts_in(self, parts: Sequence[str]) -> list[int]:
        """Return the places at which a value may begin."""
        return [start for start, part in enumerate(parts) if part[:_LEAST_STEM] in self._openings]

    def said_from(self, parts: Sequence[str], start: int) -> Iterator[tuple[range, str, str]]:
        """Yield each run of words from `start` that is a form of a value, with its letters and that value.

        `parts` are the words' letters. The shortest run comes first.
        """
        spelt = ""
        for end in (place for place in range(start, len(parts)) if parts[place]):
            spelt += parts[end]
            for cut in range(min(_ENDING_DROPPED + _ENDING_ADDED + 1, len(spelt))):
                for value in self._by_stem.get(spelt[: len(spelt) - cut], ()):
                    if is_form_of(spelt, value):
                        yield range(start, end + 1), spelt, value
            following = bisect_right(self._sorted, spelt)
            if following == len(self._sorted) or not self._sorted[following].startswith(spelt):
                return


@lru_cache(4096)
def _one_value(value: str) -> Values:
    return Values([value])


def find_slots(words: Sequence[str], facts: Mapping[str, str]) -> dict[str, range]:
    """Return the place of each fact's first exact mention or, failing that, of its first mention in another form.

    No two places overlap, and the longer value has the first claim.
    """
    parts, slots = list(map(letters, words)), dict[str, range]()
    for name in sorted(facts, key=lambda name: (-len(facts[name]), name)):
        values = _one_value(value := letters(facts[name]))
        mentions = [
            (span, spelt)
            for start in values.starts_in(parts)
            for span, spelt, _ in values.said_from(parts, start)
            if not any(_overlap(span, taken) for taken in slots.values())
        ]
        exact = [span for span, spelt in mentions if spelt == value]
        if spans := exact or [span for span, _ in mentions]:
            slots[name] = spans[0]
    return slots


def _overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop
