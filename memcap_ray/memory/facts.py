"""What the user knows of one image, such as its brand, and how its similar examples say such things.

Shapes: N tokens, M terms.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from memcap_ray.core.errors import InputError
from memcap_ray.data.readers.column_names import listed, normalise_name
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.memory.settings import Fact
from memcap_ray.memory.wording import collapse_slots, joined_slots
from memcap_ray.text.slots import Values, find_slots, is_form_of, is_missing, letters
from memcap_ray.text.splitting import slot_number, term_numbers, word_number
from memcap_ray.text.typed import PAUSES, TypedCaption
from memcap_ray.text.words import fold, is_unspaced

MAX_VALUE = 500
ALWAYS_SAID_FROM = 0.5
"""If at least this share of the examples say a fact, it is put into any caption that lacks it."""
_SPELLERS = 8
"""How many examples decide how a value is written."""

_CASES: list[Callable[[str], str]] = [
    lambda value: value,
    lambda value: value[:1].lower() + value[1:] if value[1:2].islower() else value,
    str.lower,
    lambda value: " ".join(word[:1].upper() + word[1:] for word in value.split()),
    str.upper,
]
"""The ways in which a caption may change the capitals of a table's cell. The earlier wins a tie."""


def known_facts(given: Mapping[str, str], facts: Sequence[Fact]) -> dict[str, str]:
    """Keep the given facts that the bank knows, under its names for them. A cell such as "N/A" is left out."""
    if not (given and facts):
        return {}
    names = {normalise_name(fact.name): fact.name for fact in facts}
    values = ((names.get(normalise_name(name)), value) for name, value in given.items())
    return {name: value for name, value in values if name and not is_missing(value) and len(value) <= MAX_VALUE}


def checked_facts(given: Mapping[str, object], facts: Sequence[Fact]) -> dict[str, str]:
    """As `known_facts`, but raise for an unknown name or a bad value, since the user named each of these."""
    names, values = [fact.name for fact in facts], {}
    for name, value in given.items():
        if normalise_name(str(name)) not in map(normalise_name, names):
            has = f"its facts are {listed(names)}" if names else "`memcap run auto` finds them in a table's columns"
            raise InputError(f"the bank has no fact {name!r}: {has}")
        if not isinstance(value, str | int | float | None):
            raise InputError(f"the fact {name!r} must be text or a number, not {type(value).__name__}")
        values[name] = "" if value is None else " ".join(str(value).split())
        if len(values[name]) > MAX_VALUE:
            raise InputError(f"the fact {name!r} has more than {MAX_VALUE} characters")
        if any(character < " " or "\ud800" <= character <= "\udfff" for character in values[name]):
            raise InputError(f"the fact {name!r} has a control character, or one that is not Unicode")
    return known_facts(values, facts)


def parsed_facts(pairs: Iterable[str]) -> dict[str, str]:
    """Read facts that are written as NAME=VALUE."""
    values: dict[str, str] = {}
    for pair in pairs:
        name, has_value, value = pair.partition("=")
        if not has_value:
            raise InputError(f"a fact is written NAME=VALUE, such as brand=Puma, not {pair[:80]!r}")
        if normalise_name(name) in map(normalise_name, values):
            raise InputError(f"the fact {name[:80]!r} is given twice")
        values[name] = value
    return values


def agree(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Return whether every fact that both have has the same value in both."""
    return all(letters(first[name]) == letters(second[name]) for name in first.keys() & second.keys())


class Mention(NamedTuple):
    """How one example says its value of a fact."""

    value: str
    spelling: str
    mark_before: str


class Reading(NamedTuple):
    """Where a caption speaks of the facts."""

    caption: TypedCaption
    slots: dict[str, range]
    """Where it says the given values."""
    rivals: list[tuple[str, range]]
    """Where it says another example's value of a given fact."""


class GivenFacts:
    """One image's facts, and the finding, spelling and inserting of their values in captions."""

    def __init__(
        self,
        values: Mapping[str, str],
        facts: Sequence[Fact] = (),
        similar: Sequence[SimilarImage] = (),
        tag_separator: str | None = None,
    ) -> None:
        """`similar` has the examples that were looked up, the nearest first."""
        self.values, self.similar, self.tag_separator = values, similar, tag_separator
        self.facts = [fact for fact in facts if fact.name in values]
        self._readings: dict[str, Reading] = {}

    def __bool__(self) -> bool:
        return bool(self.values)

    @cached_property
    def spellings(self) -> dict[str, str]:
        """Each value as the caption is to say it."""
        return {name: self._spelling(name) for name in self.values}

    def slots(self, said_already: str = "") -> dict[int, str]:
        """Return each fact's spelling by its slot's token. Facts that `said_already` contains are left out."""
        skipped = self.read(said_already).slots if said_already and self else {}
        return {slot_number(name): text for name, text in self.spellings.items() if name not in skipped}

    def restated_terms(self, similar: Sequence[SimilarImage]) -> np.ndarray:
        """Return `terms_M` of these examples' captions, as they would be if the examples had the given values."""
        terms = [example.split.terms_M for example in similar]
        if not self:
            return np.concatenate(terms)
        slots_M = joined_slots(terms, [example.split.term_slots_M for example in similar])
        terms_M, stays_M = collapse_slots(np.concatenate(terms), slots_M, self.slots())
        terms_M = terms_M[stays_M]
        for slot, spelling in self.slots().items():
            value_terms = term_numbers([spelling], self.tag_separator)[:-1]
            terms_M = np.repeat(terms_M, np.where(terms_M == slot, len(value_terms), 1))
            terms_M[terms_M == slot] = np.resize(value_terms, (terms_M == slot).sum())
        return terms_M

    def read(self, text: str) -> Reading:
        if not self:
            return Reading(TypedCaption(text, self.tag_separator), {}, [])
        if text not in self._readings:
            caption = TypedCaption(text, self.tag_separator)
            slots = find_slots(caption.words, self.spellings)
            self._readings[text] = Reading(caption, slots, list(self._rivals(caption, slots)))
        return self._readings[text]

    def put_in_place(self, text: str) -> str:
        """Replace another value of a fact by the given one, unless the text already says the given one."""
        caption, slots, rivals = self.read(text)
        first_rivals = {name: span for name, span in reversed(rivals) if name not in slots}
        changes = {span: self.spellings[name] for name, span in first_rivals.items()}
        return caption.edited(changes)[0] if changes else text

    def unsaid(self, text: str) -> list[Fact]:
        return [fact for fact in self.facts if fact.name not in self.read(text).slots]

    def with_inserted(self, text: str, name: str) -> list[str]:
        """Return one version of the text for each place in its first sentence where the fact could go."""
        caption, slots, _ = self.read(text)
        marks = Counter(mention.mark_before for mention in self._mentions(name))
        mark = marks.most_common(1)[0][0] if marks else ""
        inside = {place for span in slots.values() for place in span[1:]}
        places = [place for place in range(caption.sentences()[0].stop + 1) if place not in inside]
        after_mark = f"{mark}{'' if is_unspaced(mark) else ' '}{self.spellings[name]}".lstrip()
        return [
            caption.edited({range(place, place): after_mark if place else self.spellings[name]})[0] for place in places
        ]

    def contradictions(self, text: str) -> list[range]:
        """Return the spans that say another value of a given fact.

        A span counts only if the examples use one of its words mostly for that fact.
        """
        caption, _, rivals = self.read(text)
        return [span for name, span in rivals if self._says_mostly(name, [caption.words[place] for place in span])]

    def belongs_to_another(self, holders: Sequence[SimilarImage]) -> bool:
        """Return whether all the examples that use a word share another value of the main fact, such as the brand.

        Such a word may well be the other brand's name for a product. `holders` are those examples.
        """
        name = self._naming_fact
        values = {letters(example.facts.get(name, "")) for example in holders}
        return len(values) <= 1 and values.isdisjoint({"", letters(self.values[name])})

    @cached_property
    def _naming_fact(self) -> str:
        """The main fact: the given one with the highest weight or, among equals, with the most distinct values."""

        def telling(fact: Fact) -> tuple[float, int]:
            return fact.weight, len({example.facts.get(fact.name) for example in self.similar})

        return max(self.facts, key=telling).name

    def _mentions(self, name: str, same_value: bool = False) -> list[Mention]:
        """Return how the nearest examples say a fact or, with `same_value`, the given value of it."""
        wanted = letters(self.values[name])
        having = (example for example in self.similar if name in example.facts)
        having = (example for example in having if not same_value or letters(example.facts[name]) == wanted)
        mentions = []
        for example in islice(having, _SPELLERS):
            caption = TypedCaption(example.captions[0], self.tag_separator)
            if span := find_slots(caption.words, example.facts).get(name):
                before = caption.words[span.start - 1] if span.start else ""
                mark_before = before if before in PAUSES else ""
                mentions.append(Mention(example.facts[name], caption.text_of(span), mark_before))
        return mentions

    def _spelling(self, name: str) -> str:
        """Return a given value as the caption is to write it.

        Examples with the same value decide, if they write it as it was given or all agree on another form. Otherwise
        the value gets the capitals, and any ending, that the examples give to their own values of this fact.
        """
        value = self.values[name]
        known = Counter(mention.spelling for mention in self._mentions(name, same_value=True))
        if as_given := [spelling for spelling, _ in known.most_common() if fold(spelling) == fold(value)]:
            return as_given[0]
        if len(set(map(fold, known))) == 1 and known.total() > 1:
            return known.most_common(1)[0][0]
        mentions = self._mentions(name)
        if not mentions:
            return value
        # A value in lower case gets the captions' capitals, even if the examples' own cells had them already.
        cells = [mention.value.lower() if value.islower() else mention.value for mention in mentions]
        pairs = set(zip(cells, mentions, strict=True))
        case = max(_CASES, key=lambda case: sum(mention.spelling.startswith(case(cell)) for cell, mention in pairs))
        endings = {mention.spelling.lower().removeprefix(mention.value.lower()) for mention in mentions}
        has_usual_ending = len(endings) == 1 and len({mention.value for mention in mentions}) > 1
        return case(value) + (endings.pop() if has_usual_ending else "")

    @cached_property
    def _other_values(self) -> tuple[Values, dict[str, str]]:
        """The letters of the examples' other values of the given facts, and the fact that each is a value of."""
        given = list(map(letters, self.values.values()))
        initials, names = {value[0] for value in given}, {}
        for name in self.values:
            for value in map(letters, {example.facts.get(name, "") for example in self.similar}):
                if value[:1] not in initials or not any(is_form_of(value, ours) for ours in given):
                    names[value] = name
        return Values(names), names

    def _rivals(self, caption: TypedCaption, slots: Mapping[str, range]) -> Iterator[tuple[str, range]]:
        (values, names), parts = self._other_values, list(map(letters, caption.words))
        taken = {place for span in slots.values() for place in span}
        own_words = {letters(word) for value in self.values.values() for word in value.split()}
        for start in values.starts_in(parts):
            matches = [
                (names[value], span)
                for span, _, value in values.said_from(parts, start)
                if taken.isdisjoint(span) and not own_words.issuperset(parts[span.start : span.stop])
            ]
            if matches:
                yield matches[-1]  # the longest
                taken.update(matches[-1][1])

    @cached_property
    def _uses(self) -> tuple[np.ndarray, np.ndarray]:
        tokens = [example.split.tokens_N for example in self.similar]
        return np.concatenate(tokens), joined_slots(tokens, [example.split.token_slots_N for example in self.similar])

    def _says_mostly(self, name: str, words: Sequence[str]) -> bool:
        """Return whether any of these words is used by no example, or at least half the time as this fact's value."""
        tokens_N, slots_N = self._uses
        uses = (slots_N[tokens_N == word_number(word)] == slot_number(name) for word in words)
        return any(not len(in_slot) or in_slot.mean() >= 0.5 for in_slot in uses)
