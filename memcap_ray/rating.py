"""Rating each word of an image's candidates: the chance that it is right, and why.

Shapes: W the distinct words that are rated, I similar examples.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from memcap_ray.choosing import Choice
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.memory import confidence
from memcap_ray.memory.consensus import Electorate
from memcap_ray.memory.paragraphs import usual_shares
from memcap_ray.memory.ratings import word_signals
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import Calibration
from memcap_ray.memory.word_vectors import WordVectors
from memcap_ray.memory.wording import Wording
from memcap_ray.methods.base import Candidate
from memcap_ray.text.splitting import word_number
from memcap_ray.text.words import is_punctuation

FINALISTS = 8
"""How many of the best candidates are rated."""
_CANDIDATE_SHARPNESS = 10.0
SHOWN_EXAMPLES = 8


class Rater:
    """Rates the words of one image's candidates."""

    def __init__(self, choice: Choice, electorate: Electorate, memory: Memory, config: DecodeConfig) -> None:
        self.choice, self.electorate, self.memory, self.config = choice, electorate, memory, config
        self.vectors: WordVectors | None = None
        self.facts = choice.ballot.query.facts
        self.wording = Wording(electorate.similar, self.facts.slots())

    @cached_property
    def finalists(self) -> list[tuple[Candidate, float]]:
        """The best candidates with their scores in the vote, the winner first."""
        order = np.argsort(-self.choice.totals_C.round(9), kind="stable")[:FINALISTS].tolist()
        return [(self.choice.candidates[row], float(self.choice.totals_C[row])) for row in order]

    @cached_property
    def _candidate_shares(self) -> dict[int, float]:
        """For each word that the method chose, the share of the finalists that have it. The better count for more."""
        weights = [np.exp(_CANDIDATE_SHARPNESS * (total - self.finalists[0][1])) for _, total in self.finalists]
        shares: dict[int, float] = {}
        for (candidate, _), weight in zip(self.finalists, weights, strict=True):
            for token in set(map(word_number, self.facts.read(candidate.text).caption.words)):
                shares[token] = shares.get(token, 0.0) + weight / sum(weights)
        return shares

    def own_words(self, candidates: Iterable[Candidate]) -> list[str]:
        """Return the distinct words of some candidates, but for their facts and marks."""
        words: dict[int, str] = {}
        for candidate in candidates:
            caption, slots, _ = self.facts.read(candidate.text)
            in_slots = {place for span in slots.values() for place in span}
            own = (word for place, word in enumerate(caption.words) if place not in in_slots)
            words |= {word_number(word): word for word in own if not is_punctuation(word)}
        return list(words.values())

    def signals(self, words: Sequence[str]) -> dict[str, np.ndarray]:
        tokens = list(map(word_number, words))
        shares_W = np.array([self._candidate_shares.get(token, 0.0) for token in tokens])
        image_G, electorate = self.choice.ballot.query.features.image_G, self.electorate
        return word_signals(
            np.array(tokens, np.int64),
            shares_W,
            image_G,
            electorate.similar,
            electorate.weights_I,
            self.wording,
            self.vectors,
        )

    def probabilities(self, words: Sequence[str], calibration: Calibration | None) -> dict[int, float]:
        """Return each word's chance of being right, by its number. Until the bank has been tuned, there is none."""
        if not (words and calibration and calibration.word_coefficients):
            return {}
        chances_W = confidence.probability(calibration.word_coefficients, self.signals(words))
        return dict(zip(map(word_number, words), np.minimum(chances_W, calibration.ceiling).tolist(), strict=True))

    def reason(self, word: str) -> str:
        """Say in plain words what the examples hold of a word."""
        has_I = self.holders(word_number(word))
        count = min(SHOWN_EXAMPLES, len(has_I))
        kind = "examples" if any(example.text_only for example in self.electorate.similar[:count]) else "photos"
        nearest = f"the {count} most similar {kind}" if count > 1 else "the most similar example"
        if near := int(has_I[:count].sum()):
            return f"in {near} of {nearest}" if count > 1 else f"in {nearest}"
        if others := int(has_I.sum()):
            return f"in none of {nearest}, but in {others} of the next {len(has_I) - count}"
        return "in none of the similar examples"

    def holders(self, token: int) -> np.ndarray:
        """Return `has_I` for a word."""
        return self.wording.has_UI[self._rows.get(token, -1)]

    @cached_property
    def _rows(self) -> dict[int, int]:
        return {token: row for row, token in enumerate(self.wording.tokens_U.tolist())}

    def usual_share(self, token: int) -> float:
        """Return the share of the whole bank's captions that have a word."""
        derived = self.memory.datastore.derived
        if "usual_shares" not in derived:
            derived["usual_shares"] = usual_shares(self.memory.bank)
        return derived["usual_shares"].get(token, 0.0)

    def prevalence(self, token: int) -> float:
        """Return the share of the similar examples that have a word."""
        return self._prevalences[self._rows.get(token, -1)]

    @cached_property
    def _prevalences(self) -> list[float]:
        return self.wording.has_UI.mean(1).tolist()
