"""Turning what a search found into a candidate's text, for the methods that decode a token at a time."""

from collections.abc import Callable
from typing import NamedTuple

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.constraints import Constraints, prefix_pieces, required_pieces
from memcap_ray.decoding.search import Hypothesis
from memcap_ray.text.lexicon import END, Lexicon, Piece, first_sentences


class Spelt(NamedTuple):
    text: str
    pieces: list[Piece]
    log_probs: list[float]
    """The log-probabilities of the tokens after the prefix."""
    truncated: bool


class Speller:
    """Holds the user's rules as tokens, and spells the user's own words as they were typed."""

    def __init__(self, lexicon: Lexicon, config: DecodeConfig, number: Callable[[Piece], int]) -> None:
        """`number` gives a piece's token, and a new one beyond the vocabulary for a word that the method lacks."""
        self.lexicon, self.config = lexicon, config
        self.constraints = Constraints(config, lexicon, number) if config.has_rules else None
        self.prefix = prefix_pieces(lexicon, config.prefix)
        required = required_pieces(config, lexicon)
        self.given = [*required, *self.prefix]
        self._required = {number(piece): piece.spelling for piece in required}
        self._of_prefix = {number(piece): piece.spelling for piece in self.prefix}

    def spell(self, hypothesis: Hypothesis, spellings: list[str | None], sources: list[list[str]]) -> Spelt:
        """Turn a hypothesis into text.

        For each token, `spellings` has the method's own spelling, and `sources` has the captions that the token came
        from.
        """
        pieces = []
        for place, (token, spelling) in enumerate(zip(hypothesis.tokens, spellings, strict=True)):
            if place < len(self.prefix):  # the prefix's capitals apply only within it
                pieces.append(Piece(token, self.prefix[place].spelling))
            else:
                pieces.append(Piece(token, self._required.get(token) or spelling or self._of_prefix[token]))
        kept = first_sentences(self.lexicon, self.lexicon.spaced_as(pieces, sources), self.config.max_sentences)
        truncated = len(kept) == len(pieces) and pieces[-1].token != END
        if self.constraints:
            # The search could check a banned phrase only token by token, and a subword model has many spellings.
            shortened = self.constraints.before_banned(kept)
            kept, truncated = shortened, truncated or len(shortened) < len(kept)
        text = self.constraints.render(kept) if self.constraints else self.lexicon.render(kept)
        return Spelt(text, kept, hypothesis.log_probs[len(self.prefix) :], truncated)
