"""Deciding which words of a caption are too unsure to say, and which candidate then says most that is right.

A word's margin is how far its probability is above what it needs. `text/omission.py` turns margins into cuts.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress, takewhile

from memcap_ray.memory.settings import Calibration
from memcap_ray.methods.base import Candidate
from memcap_ray.rating import Rater
from memcap_ray.text.omission import FALSE, WeighedWord, kept_of_sentence, kept_of_title, kept_tags
from memcap_ray.text.slots import find_slots
from memcap_ray.text.splitting import slot_number, word_number
from memcap_ray.text.typed import PAUSES
from memcap_ray.text.words import is_punctuation
from memcap_ray.text.words import words as words_and_marks

LIKELY, SURE, STRONG = 0.5, 0.6, 0.85
"""The probabilities that a sentence's words need.

A common word need only be likely, since most such words are a matter of wording. A rare word, such as a material, is
what makes a claim, so it must be sure. A figure needs strong evidence.
"""
DOUBTFUL = 0.2
"""A word below this probability is never said, however sure the rest of its sentence is."""
RARE_BELOW = 0.1
"""The share of the similar examples below which a word is rare."""
TITLE_NEEDS = (0.5, 0.8)
"""One false word spoils a title. So a word is worth adding to n surer ones only from a probability of n / (n + 1),
which is kept within this range."""
NOUN_CAUTION = 1.25
"""A title's last word is nearly always its noun, without which it names nothing, so that word need only be likely.

A few examples may not have the right noun at all. So with n similar examples, the word needs a probability of
LIKELY + NOUN_CAUTION / sqrt(n).
"""
SHORTEST_CUT = 5
"""A sentence that is cut short keeps this many words, since fewer are seldom more than its subject: "The heart size."

The first sentence may stop sooner at a comma, where a listing has named its thing.
"""
PARTICULAR_FROM = 0.25
"""Words set an image apart if, on average, their probability is this far above their share of the bank's captions."""
_COUNTED_WORDS, _LONGEST_PARTICLE = 2, 3
"""A figure counts up to two words after it, as far as the next mark or short word such as "and"."""
_WORD_CREDIT = 0.1
"""When candidates are compared, what any word that stays is worth besides its margin."""
_VOTE_WEIGHT = 1 / 6


def best_caption(rater: Rater, calibration: Calibration | None, omits: bool) -> "WeighedCaption":
    """Weigh the vote's winner or, if unsure words are to go, the finalist of which most that is right remains."""
    finalists = rater.finalists if omits else rater.finalists[:1]
    chances = rater.probabilities(rater.own_words(candidate for candidate, _ in finalists), calibration)
    titles = bool(calibration and calibration.titles)
    winner, *rivals = [(WeighedCaption(rater, candidate, chances, titles), total) for candidate, total in finalists]
    if winner[0].is_paragraph:  # a rival that says only what is usual would hide that the winner had more to say
        rivals = [(rival, total) for rival, total in rivals if rival.is_particular]
    if not rivals:
        return winner[0]
    usual_length = rater.electorate.usual_length
    return max([winner, *rivals], key=lambda pair: pair[0].worth / usual_length + _VOTE_WEIGHT * pair[1])[0]


class WeighedCaption:
    def __init__(self, rater: Rater, candidate: Candidate, chances: dict[int, float], titles: bool) -> None:
        """`chances` has the probability of each word that the method chose, by its number. It is empty if unknown."""
        self.rater, self.candidate, self.titles = rater, candidate, titles
        self.typed, slots, _ = rater.facts.read(candidate.text)
        self.facts = {place: name for name, span in slots.items() for place in span}
        """The name of the fact that each place says."""
        self.given = self.facts.keys() | self._asked_for()
        words = list(enumerate(self.typed.words))
        self._own = [place for place, word in words if place not in self.given and not is_punctuation(word)]
        self._tokens = [
            slot_number(self.facts[place]) if place in self.facts else word_number(word) for place, word in words
        ]
        is_one_unit = titles or self.typed.tag_separator
        self._sentences = [range(len(words))] if is_one_unit else self.typed.sentences()

        self.probabilities: list[float | None] = [None] * len(words)
        """A mark has none, and nor has any word until the bank has been tuned."""
        for place in self._own:
            self.probabilities[place] = chances.get(self._tokens[place])
        for place in self.given:
            self.probabilities[place] = None if is_punctuation(self.typed.words[place]) else 1.0
        self._margins = {place: self._margin(place) for place in self._own}
        self._contradicting = self._contradictions()

    @cached_property
    def kept(self) -> list[bool]:
        """Which words stay if the unsure ones are left out."""
        return self._staying(self._margins | dict.fromkeys(self._contradicting, FALSE))

    @cached_property
    def allowed(self) -> list[bool]:
        """Which stay even if they are not: all but those that contradict the facts."""
        return self._staying(dict.fromkeys(self._own, 1.0) | dict.fromkeys(self._contradicting, FALSE))

    @property
    def is_paragraph(self) -> bool:
        return len(self._sentences) > 1

    @property
    def needs_marks(self) -> bool:
        """Whether this paragraph would mislead if its gaps were not shown.

        What is said of most images is always the surest. So a report would lose its findings, keep "The lungs are
        clear", and read as normal.
        """
        loses_words = any(self.kept) and self.kept != self.allowed
        return self.is_paragraph and loses_words and not self.is_particular

    @property
    def is_particular(self) -> bool:
        """Whether the words that stay set this image apart from the bank's others."""
        lifts = [
            chance - self.rater.usual_share(token)
            for token, chance, stays in zip(self._tokens, self.probabilities, self.kept, strict=True)
            if stays and chance is not None
        ]
        return sum(lifts) >= PARTICULAR_FROM * max(1, len(lifts))

    @property
    def worth(self) -> float:
        """The sum of the margins of the distinct words that stay."""
        margins = {self._tokens[place]: margin for place, margin in self._margins.items() if self.kept[place]}
        return sum(margin + _WORD_CREDIT for margin in margins.values() if margin != FALSE)

    def _margin(self, place: int) -> float:
        token, chance = self._tokens[place], self.probabilities[place]
        if chance is None:
            return 0.0
        if chance < (STRONG if token in self._quantities else DOUBTFUL):  # no other word can make up for it
            return FALSE
        if self.typed.tag_separator:
            return chance - SURE
        if self.titles:
            return FALSE if token in self._tokens[:place] else chance - self._title_needs(place, chance)
        return chance - (LIKELY if self.rater.prevalence(token) >= RARE_BELOW else SURE)

    @cached_property
    def _quantities(self) -> set[int]:
        """The figures and, in a sentence, the words that they count.

        So when "10 year guarantee" is too unsure to say, the next sentence cannot speak of "the guarantee" either.
        """
        words, places = self.typed.words, set[int]()
        for figure in (place for place in self._own if any(map(str.isdigit, words[place]))):
            following = () if self.titles else range(figure + 1, min(figure + 1 + _COUNTED_WORDS, len(words)))
            places.update([figure, *takewhile(lambda place: len(words[place]) > _LONGEST_PARTICLE, following)])
        return {self._tokens[place] for place in places}

    def _title_needs(self, place: int, chance: float) -> float:
        surer = sum(other is not None and other > chance for other in self.probabilities)
        needed = min(max(surer / (surer + 1), TITLE_NEEDS[0]), TITLE_NEEDS[1])
        if place < len(self._tokens) - 1:
            return needed
        return min(needed, LIKELY + NOUN_CAUTION / math.sqrt(len(self.rater.electorate.similar)))

    def _contradictions(self) -> set[int]:
        """Return the places of other values of the given facts, and of unsure names that are another value's."""
        facts = self.rater.facts
        if not facts:
            return set()
        places = {place for span in facts.contradictions(self.candidate.text) for place in span} - self.given
        starts = set() if self.titles else {span.start for span in self._sentences}
        for place in (place for place in self._own if place not in starts and self.typed.words[place][0].isupper()):
            token = self._tokens[place]
            if self.probabilities[place] is None:  # with no ratings, only the word for the thing itself is trusted
                is_unsure = token not in self.rater.wording.last_words
            else:
                is_unsure = self._margins[place] < 0 and token not in self._tokens[:place]
            holders = list(compress(self.rater.electorate.similar, self.rater.holders(token))) if is_unsure else []
            if is_unsure and facts.belongs_to_another(holders):
                places.add(place)
        return places

    def _staying(self, margins: dict[int, float]) -> list[bool]:
        if min(margins.values(), default=0) >= 0:
            return [True] * len(self._tokens)
        keep = kept_tags if self.typed.tag_separator else kept_of_title if self.titles else kept_of_sentence
        words = [replace(word, margin=margins.get(place, 0.0)) for place, word in enumerate(self._usage)]
        return [stays for span in self._sentences for stays in keep(words[span.start : span.stop])]

    @cached_property
    def _usage(self) -> Sequence[WeighedWord]:
        """Each word, with how the examples use it."""
        wording, words, usage = self.rater.wording, self.typed.words, []
        too_early = {place for span in self._sentences for place in span[: SHORTEST_CUT - 1]}
        for place, pair in enumerate(zip([0, *self._tokens], self._tokens, strict=False)):
            ends_clause = self.titles or (place + 1 < len(words) and words[place + 1] in PAUSES)
            may_end = pair in wording.endings or (ends_clause and pair[1] in wording.last_words)
            precedes_figure = place + 1 < len(words) and words[place + 1][0].isdigit()
            if not self.titles and precedes_figure:  # a cut here would leave "a jersey with the number"
                may_end = False
            if not self.titles and place in too_early:
                may_end = may_end and ends_clause and place in self._sentences[0]
            joined = self.titles and pair in wording.fixed_pairs
            usage.append(WeighedWord(words[place], 0.0, place in self.given, may_end, joined))
        return usage

    def _asked_for(self) -> set[int]:
        """Return the places of the prefix and of the required words."""
        config, places = self.rater.config, set[int]()
        left = len(words_and_marks(config.prefix or ""))
        for place, word in enumerate(self.typed.words):
            if left <= 0:
                break
            places.add(place)
            left -= len(words_and_marks(word))
        for phrase in config.require or ():
            places.update(*find_slots(self.typed.words, {"": phrase}).values())
        return places
