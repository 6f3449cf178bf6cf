"""Choosing each image's caption among a method's candidates: by the facts, by the user's rules, and then by a vote.

Shapes: C candidates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.constraints import beam_for
from memcap_ray.memory.consensus import Electorate, Vote
from memcap_ray.memory.evidence import Word
from memcap_ray.memory.facts import ALWAYS_SAID_FROM, GivenFacts
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import Consensus, MethodSettings
from memcap_ray.methods import method_named, settings_of
from memcap_ray.methods.base import Candidate, Method, Proposal, Query
from memcap_ray.text.editing import with_rules_applied
from memcap_ray.text.restating import restated
from memcap_ray.text.tags import edit_tags
from memcap_ray.text.typed import TypedCaption
from memcap_ray.text.words import plain_words

_COMPLETED = 4
"""If every candidate lacks a fact, it is put into this many of them."""


def judges_needed(memory: Memory | None) -> int:
    """Return how many examples rate a caption. Words' vectors are compared across the examples, which takes more."""
    return 128 if memory and memory.bank.manifest.has_word_vectors else 32


class Ballot:
    """One image's candidates from a method, and the examples that can judge them."""

    def __init__(self, method: Method, query: Query, proposal: Proposal) -> None:
        self.query, self.proposal, self.tag_separator = query, proposal, method.tag_separator
        self._judges, self._electorates = judges_needed(method.memory), dict[int, Electorate | None]()

    def electorate(self, count: int | None = None) -> Electorate | None:
        """Return the method's own voters, or else this many of the nearest examples. None if the bank has none."""
        count = 0 if self.proposal.voters else count or self._judges
        if count not in self._electorates:
            similar, weights_I = self.proposal.voters or (self.query.similar(count), None)
            facts = self.query.facts
            self._electorates[count] = Electorate(similar, weights_I, self.tag_separator, facts) if similar else None
        return self._electorates[count]


@dataclass
class Choice:
    """An image's allowed candidates, and how the vote went."""

    ballot: Ballot
    candidates: list[Candidate]
    totals_C: np.ndarray
    """Each one's score in the vote. With no vote, the first alone has any."""
    voted: tuple[Electorate, np.ndarray] | None = None
    """If there was a vote: who voted, and their agreement with each candidate."""

    @cached_property
    def winner(self) -> Candidate:
        return self.candidates[int(self.totals_C.round(9).argmax())]  # the earlier wins a tie

    def vote(self, chosen: Candidate) -> Vote | None:
        if not self.voted:
            return None
        electorate, agreement_C = self.voted
        agreement = float(agreement_C[self.candidates.index(chosen)])
        return Vote(agreement, self.ballot.proposal.candidates[0].text, electorate.voters())


def vote_of(settings: MethodSettings, config: DecodeConfig) -> Consensus | None:
    return None if config.sample else settings.consensus


def search_config(settings: MethodSettings, config: DecodeConfig, tag_separator: str | None) -> DecodeConfig:
    """Return what a method is asked for. A vote and the rules widen its beam; a list's rules are applied afterwards."""
    config, vote = config.without_rules() if tag_separator else config, vote_of(settings, config)
    return config.model_copy(update={"beam": max(beam_for(config), vote.beams if vote else 1)})


def propose(method: Method, settings: MethodSettings, config: DecodeConfig, evidence: bool = False) -> list[Ballot]:
    proposals = method.propose(settings, search_config(settings, config, method.tag_separator), evidence)
    return ballots_of(method, proposals, settings, config, evidence)


def ballots_of(
    method: Method, proposals: list[Proposal], settings: MethodSettings, config: DecodeConfig, evidence: bool = False
) -> list[Ballot]:
    """Add the candidates of any pooled methods to a method's own proposals."""
    for name, fields in settings.pooled.items():
        if not (other := method_named(name)).why_not(method.model):
            theirs, guest = settings_of(name, fields), other(method.model, method.memory, method.queries)
            more = guest.propose(theirs, search_config(theirs, config, method.tag_separator), evidence)
            proposals = [_pooled(*pair, theirs) for pair in zip(proposals, more, strict=True)]
    return [Ballot(method, *pair) for pair in zip(method.queries, proposals, strict=True)]


def _pooled(own: Proposal, other: Proposal, settings: MethodSettings) -> Proposal:
    """Two methods' scores cannot be compared, so the other's best candidate is put level with our first."""
    likelihood = settings.consensus.likelihood if settings.consensus else 0.0
    extras = [likelihood * candidate.score + candidate.bonus for candidate in other.candidates]
    first = own.candidates[0] if own.candidates else Candidate("")
    levelled = [
        replace(candidate, score=first.score, bonus=first.bonus + extra - max(extras), is_pooled=True)
        for candidate, extra in zip(other.candidates, extras, strict=True)
    ]
    return Proposal([*own.candidates, *levelled], own.voters or other.voters, own.failure)


def choose(ballot: Ballot, settings: MethodSettings, config: DecodeConfig) -> Choice:
    candidates, vote = ballot.proposal.candidates, vote_of(settings, config)
    if config.drop_repeats and not ballot.tag_separator:
        candidates = [without_repeats(candidate, config) for candidate in candidates]
    if ballot.query.facts and (judges := ballot.electorate()):
        candidates = saying_facts(candidates, ballot.query.facts, judges)
    candidates = obeying_rules(candidates, config, ballot.tag_separator)
    if not (vote and (electorate := ballot.electorate(vote.images))):
        return Choice(ballot, candidates[:1], np.zeros(1))
    agreement_C = electorate.agreement([candidate.text for candidate in candidates])
    extra_C = np.array([vote.likelihood * candidate.score + candidate.bonus for candidate in candidates])
    extra_C -= vote.lead * np.array([candidate.is_pooled for candidate in candidates])
    return Choice(ballot, candidates, agreement_C + extra_C, (electorate, agreement_C))


def without_repeats(candidate: Candidate, config: DecodeConfig) -> Candidate:
    """Leave out the sentences that restate earlier ones, with their evidence, unless a rule needs them."""
    typed = TypedCaption(candidate.text)
    spans = typed.sentences()
    repeats = restated([plain_words(typed.text_of(span)) for span in spans])
    text = typed.edited(dict.fromkeys(compress(spans, repeats), ""))[0]
    if not any(repeats) or (config.allows(candidate.text) and not config.allows(text)):
        return candidate
    kept = [number for number, is_repeat in enumerate(repeats) if not is_repeat]

    def explain() -> list[Word]:
        words = (word for word in candidate.explain() if word.sentence in kept)
        return [replace(word, sentence=kept.index(word.sentence)) for word in words]

    return replace(candidate, text=text, truncated=candidate.truncated and not repeats[-1], explain=explain)


def saying_facts(candidates: Sequence[Candidate], facts: GivenFacts, judges: Electorate) -> list[Candidate]:
    """Put the given values in place of others, and keep the candidates that say most and contradict least."""
    candidates = [replace(candidate, text=facts.put_in_place(candidate.text)) for candidate in candidates]
    faults = [
        (len(facts.unsaid(candidate.text)), len(facts.contradictions(candidate.text))) for candidate in candidates
    ]
    best = [candidate for candidate, fault in zip(candidates, faults, strict=True) if fault == min(faults)]
    if not (best and any(fact.share >= ALWAYS_SAID_FROM for fact in facts.unsaid(best[0].text))):
        return best
    return [replace(candidate, text=_completed(candidate.text, facts, judges)) for candidate in best[:_COMPLETED]]


def _completed(text: str, facts: GivenFacts, judges: Electorate) -> str:
    """Put in each missing fact at the place where the examples agree with it most."""
    for fact in facts.unsaid(text):
        if fact.share >= ALWAYS_SAID_FROM:
            texts = facts.with_inserted(text, fact.name)
            text = texts[int(judges.agreement(texts).argmax())]
    return text


def obeying_rules(candidates: Sequence[Candidate], config: DecodeConfig, tag_separator: str | None) -> list[Candidate]:
    """Keep the distinct candidates that have the prefix and the required words, and no banned one.

    If none has, the first is edited until it does. A list of tags is always edited, since its tags stand alone.
    """
    rules = config.prefix, config.require or (), config.ban or ()
    if tag_separator:
        candidates = [replace(tags, text=edit_tags(tags.text, tag_separator, *rules)) for tags in candidates]
    elif config.has_rules:
        allowed = [candidate for candidate in candidates if config.allows(candidate.text)]
        whole = [candidate for candidate in allowed if not candidate.truncated]
        candidates = (
            whole
            or allowed
            or [replace(first, text=with_rules_applied(first.text, *rules)) for first in candidates[:1]]
        )
    distinct: dict[str, Candidate] = {}
    for candidate in candidates:
        if candidate.text:
            distinct.setdefault(candidate.text, candidate)
    return list(distinct.values()) or [Candidate("")]
