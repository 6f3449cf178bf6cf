"""What the user already knows, as rules of the search: a prefix, required words and banned words.

Required words use dynamic beam allocation (Post and Vilar, 2018). Hypotheses are grouped by their progress, which is
the number of required tokens that they have said, and the groups share the beam. So a word lands where it reads best. A
token is "due" if it begins or continues a required phrase that is still missing.

Shapes: R rows, T tokens so far, V vocabulary, C required phrases, B images, X an image's candidates.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from memcap_ray.core.errors import InputError
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.models.decoder import Decoder, Step
from memcap_ray.text.lexicon import END, START, UNKNOWN, Lexicon, Piece
from memcap_ray.text.words import has_phrase

Tokens = tuple[int, ...]

LEAST_LOG_PROBABILITY = -12.0
"""A required token scores at least this, since the model and the memory may both lack it."""
DEAD_END = -70.0
"""The score of ending where every next word is banned. Any caption that goes on ranks above it."""
MAX_BEAM = 16
"""Constraints widen the beam, to at most this."""


class TooLong(InputError):
    """The prefix and the required words leave no room within `max_tokens`."""


class Constraints:
    def __init__(self, config: DecodeConfig, lexicon: Lexicon, number: Callable[[Piece], int]) -> None:
        """`number` gives a piece's token, and a new one beyond the vocabulary for a word that the model lacks."""
        self.config, self.lexicon, self._number = config, lexicon, number
        self.progress = cache(self._progress)
        self.prefix = tuple(map(number, prefix_pieces(lexicon, config.prefix)))
        self.required = [self._spellings(phrase) for phrase in config.require or ()]
        self.banned = [tokens for phrase in config.ban or () for tokens in self._spellings(phrase)]
        self.required_tokens = sum(len(spellings[0]) for spellings in self.required)
        if (needed := len(self.prefix) + self.required_tokens) >= config.max_tokens:
            raise TooLong(
                f"the prefix and the required words take {needed} tokens, and max_tokens is {config.max_tokens}"
            )

    def _spellings(self, phrase: str) -> list[Tokens]:
        """Tokenise a phrase in its usual cases, within a caption and at its start. The typed form comes first."""
        cases = phrase, phrase.lower(), phrase.title(), phrase.capitalize(), phrase.upper()
        forms = (pieces for text in cases for pieces in (_inner(self.lexicon, text), self.lexicon.pieces(text)[:-1]))
        return list(dict.fromkeys(tuple(map(self._number, pieces)) for pieces in forms))

    def _progress(self, said: Tokens) -> tuple[int, dict[int, int]]:
        """Return a hypothesis's progress, and for each due token the progress that saying it would reach.

        The first counts only the phrases that are complete.
        """
        missing = [forms[0] for forms in self.required if not any(_contains(said, tokens) for tokens in forms)]
        met, due = self.required_tokens - sum(map(len, missing)), {}
        for tokens in missing:
            begun = max(length for length in range(len(tokens)) if _ends_with(said, tokens[:length]))
            due[tokens[begun]] = met + begun + 1
        return met, due

    def apply(self, scores_RV: Tensor, history_RT: Tensor) -> Tensor:
        """Return the scores of the next token, with what would break a constraint ruled out."""
        length = history_RT.shape[1]
        if length < len(self.prefix):
            return torch.full_like(scores_RV, -torch.inf).index_fill_(1, history_RT.new_tensor(self.prefix[length]), 0)
        scores_RV = scores_RV.clone()
        for scores_V, said in zip(scores_RV, map(tuple, history_RT.tolist()), strict=True):
            scores_V[[tokens[-1] for tokens in self.banned if _ends_with(said, tokens[:-1])]] = -torch.inf
            just_said_phrase = any(_ends_with(said, tokens) for forms in self.required for tokens in forms)
            just_said_prefix = length == len(self.prefix) > 0
            if just_said_phrase or just_said_prefix:  # the word must end here, or "Puma" could become "Pumas"
                scores_V[getattr(self.lexicon, "continuations", [])] = -torch.inf
            met, due = self.progress(said)
            if not due:
                if scores_V.max() == -torch.inf:  # every word that an n-gram model offers here is banned
                    scores_V[END] = DEAD_END
                continue
            # A sampler has no other hypotheses, so it says a missing word where it would have ended.
            ending = scores_V[END].item() if self.config.sample else -torch.inf
            floored_C = scores_V[list(due)].clamp(min=max(LEAST_LOG_PROBABILITY, ending))
            furthest = max(due, key=due.__getitem__)
            out_of_room = self.config.max_tokens - length <= self.required_tokens - due[furthest] + 2
            scores_V[END], scores_V[list(due)] = -torch.inf, floored_C
            sampling_inside_phrase = self.config.sample and due[furthest] > met + 1
            if out_of_room or sampling_inside_phrase:  # only the due token may come next
                kept = scores_V[furthest].item()
                scores_V.fill_(-torch.inf)[furthest] = kept
        return scores_RV

    def candidates(self, scores_RV: Tensor, history_RT: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's due and best tokens: their scores, the tokens, and the progress that each would make."""
        rows = [self.progress(tuple(said)) for said in history_RT.tolist()]
        padded = [[*due.items(), *[(START, 0)] * (len(self.required) - len(due))] for _, due in rows]
        due_RC, after_RC = history_RT.new_tensor(padded).unbind(2)
        best_RK, tokens_RK = scores_RV.scatter(1, due_RC, -torch.inf).topk(width)
        met_RK = history_RT.new_tensor([met for met, _ in rows])[:, None].expand_as(tokens_RK)
        pairs = (scores_RV.gather(1, due_RC), best_RK), (due_RC, tokens_RK), (after_RC, met_RK)
        scores_RX, tokens_RX, progress_RX = (torch.cat(pair, 1) for pair in pairs)
        return scores_RX, tokens_RX, progress_RX

    def allocate(self, scores_BX: Tensor, progress_BX: Tensor, beam: int) -> Tensor:
        """Fill each image's beam: the best candidate at each level of progress, then the second best, and so on.

        Within a round, the level with the most progress comes first.
        """
        scores_BX, order_BX = scores_BX.sort(dim=1, descending=True, stable=True)
        progress_BX, degrees = progress_BX.gather(1, order_BX), self.required_tokens + 1
        rank_BX = torch.nn.functional.one_hot(progress_BX, degrees).cumsum(1).gather(2, progress_BX[..., None])[..., 0]
        turn_BX = (rank_BX * degrees - progress_BX).float().masked_fill(scores_BX == -torch.inf, torch.inf)
        return order_BX.gather(1, turn_BX.topk(beam, largest=False).indices)

    def render(self, pieces: Sequence[Piece]) -> str:
        """Render a hypothesis with the prefix exactly as it was typed."""
        text = self.lexicon.render(pieces)
        start = self.lexicon.render(pieces[: len(self.prefix)])
        return (self.config.prefix or "") + text[len(start) :]

    def before_banned(self, pieces: list[Piece]) -> list[Piece]:
        """Drop words from the end until no banned phrase is left. The search misses one spelt with other tokens."""
        while any(has_phrase(self.render(pieces), phrase) for phrase in self.config.ban or ()):
            pieces = pieces[: self.lexicon.spans(pieces)[-1].places.start]
        return pieces


def required_pieces(config: DecodeConfig, lexicon: Lexicon) -> list[Piece]:
    return [piece for phrase in config.require or () for piece in _inner(lexicon, phrase)]


def _inner(lexicon: Lexicon, phrase: str) -> list[Piece]:
    """Tokenise a phrase as it would be after another word."""
    return lexicon.pieces(f"x {phrase}")[len(lexicon.pieces("x")) - 1 : -1]


def prefix_pieces(lexicon: Lexicon, prefix: str | None) -> list[Piece]:
    """Tokenise a prefix as it would be before another word, so that a full stop at its end is kept."""
    return lexicon.pieces(f"{prefix} x")[: -len(_inner(lexicon, "x")) - 1] if prefix else []


def beam_for(config: DecodeConfig) -> int:
    """Return the width that a search with these constraints needs."""
    needed = 4 * (len(config.require) + 1) if config.require else 2 if config.ban else 1
    return max(config.beam, min(needed, MAX_BEAM))


def _ends_with(said: Tokens, tokens: Tokens) -> bool:
    return not tokens or said[-len(tokens) :] == tokens


def _contains(said: Tokens, tokens: Tokens) -> bool:
    return any(said[start : start + len(tokens)] == tokens for start in range(len(said)))


class WithNewWords:
    """Lets a decoder with no memory say required words that it lacks. It reads each back as its unknown word."""

    waits_for_host = True

    def __init__(self, decoder: Decoder, known: int, size: int) -> None:
        self.decoder, self.known, self.size = decoder, known, size
        self.start, self.reorder = decoder.start, decoder.reorder

    def step(self, state: Any, tokens_R: Tensor) -> Step:
        step = self.decoder.step(state, tokens_R.masked_fill(tokens_R >= self.known, UNKNOWN))
        wider_RV = torch.nn.functional.pad(step.log_probs_RV, (0, self.size - self.known), value=-torch.inf)
        return replace(step, log_probs_RV=wider_RV)
