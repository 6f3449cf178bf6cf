"""Choosing each image's caption among a method's candidates: by the user's rules, and then by a vote."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.constraints import beam_for
from memcap_ray.memory import confidence
from memcap_ray.memory.consensus import Electorate, Vote
from memcap_ray.memory.settings import Consensus, MethodSettings
from memcap_ray.methods.base import Candidate, Method, Proposal, Query
from memcap_ray.text.editing import with_rules_applied
from memcap_ray.text.tags import edit_tags


@dataclass
class Choice:
    """An image's caption, and how it was chosen."""

    winner: Candidate
    query: Query
    proposal: Proposal
    tag_separator: str | None
    voted: tuple[Electorate, float] | None = None
    """If there was a vote: who voted, and their agreement with the winner."""

    @cached_property
    def electorate(self) -> Electorate | None:
        """The examples by which the caption is rated. None if the bank has none."""
        if self.proposal.voters and self.voted:
            return self.voted[0]
        return electorate_of(self.query, self.proposal, confidence.SIMILAR_IMAGES, self.tag_separator)

    def signals(self) -> dict[str, float]:
        """Return the inputs to the confidence."""
        return confidence.signals(self.winner.text, self.winner.log_probs, self.electorate) if self.electorate else {}

    def vote(self) -> Vote | None:
        if not self.voted:
            return None
        electorate, agreement = self.voted
        return Vote(agreement, self.proposal.candidates[0].text, electorate.voters())


def electorate_of(query: Query, proposal: Proposal, count: int, tag_separator: str | None) -> Electorate | None:
    similar, weights_I = proposal.voters or (query.similar(count), None)
    return Electorate(similar, weights_I, tag_separator) if similar else None


def vote_of(settings: MethodSettings, config: DecodeConfig) -> Consensus | None:
    return None if config.sample else settings.consensus


def search_config(settings: MethodSettings, config: DecodeConfig, tag_separator: str | None) -> DecodeConfig:
    """Return what a method is asked for. A vote and the rules widen its beam; a list's rules are applied afterwards."""
    config, vote = config.without_rules() if tag_separator else config, vote_of(settings, config)
    return config.model_copy(update={"beam": max(beam_for(config), vote.beams if vote else 1)})


def propose(method: Method, settings: MethodSettings, config: DecodeConfig, evidence: bool = False) -> list[Proposal]:
    return method.propose(settings, search_config(settings, config, method.tag_separator), evidence)


def choose(
    method: Method, proposals: Sequence[Proposal], settings: MethodSettings, config: DecodeConfig
) -> list[Choice]:
    vote, separator, choices = vote_of(settings, config), method.tag_separator, []
    for query, proposal in zip(method.queries, proposals, strict=True):
        candidates = obeying_rules(proposal.candidates, config, separator)
        choice = Choice(candidates[0], query, proposal, separator)
        if vote and (electorate := electorate_of(query, proposal, vote.images, separator)):
            agreement_C = electorate.agreement([candidate.text for candidate in candidates])
            extra_C = np.array([vote.likelihood * candidate.score + candidate.bonus for candidate in candidates])
            winner = int((agreement_C + extra_C).round(9).argmax())  # the earlier wins a tie
            choice.winner, choice.voted = candidates[winner], (electorate, float(agreement_C[winner]))
        choices.append(choice)
    return choices


def obeying_rules(candidates: Sequence[Candidate], config: DecodeConfig, tag_separator: str | None) -> list[Candidate]:
    """Keep the distinct candidates that have the prefix and the required words, and no banned one.

    If none has, the first is edited until it does. A list of tags is always edited, since its tags stand alone.
    """
    rules = config.prefix, config.require or (), config.ban or ()
    if tag_separator:
        candidates = [replace(one, text=edit_tags(one.text, tag_separator, *rules)) for one in candidates]
    elif config.has_rules:
        allowed = [candidate for candidate in candidates if config.allows(candidate.text)]
        whole = [candidate for candidate in allowed if not candidate.truncated]
        candidates = (
            whole or allowed or [replace(one, text=with_rules_applied(one.text, *rules)) for one in candidates[:1]]
        )
    distinct: dict[str, Candidate] = {}
    for candidate in candidates:
        if candidate.text:
            distinct.setdefault(candidate.text, candidate)
    return list(distinct.values()) or [Candidate("")]
