"""The n-gram method: a caption is composed from the words of similar images' captions, and nothing is trained.

The nearest image may have the right brand and the wrong colour, so no one caption can be copied. Instead, each image
gets a language model of its own, which `ngram_model.py` makes from its similar examples. This file runs the shared beam
search over those models, and spells and explains what it finds.

Shapes: R rows, T tokens so far, U an image's distinct words, V the batch's vocabulary.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.search import Hypothesis, search
from memcap_ray.memory.evidence import Token, Word, cite, whole_image_words
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import Consensus, MethodSettings, TuneConfig
from memcap_ray.memory.word_vectors import word_vectors
from memcap_ray.methods.base import Candidate, Method, Proposal, TuningStep
from memcap_ray.methods.ngram_model import (
    Neighbourhood,
    NextWords,
    Ngram,
)
from memcap_ray.methods.spelling import Speller
from memcap_ray.models import decoder
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import END, SPECIAL_TOKENS, START, OpenVocabulary, Piece
from memcap_ray.text.splitting import stored_token


class NgramSettings(MethodSettings):
    METHOD = "ngram"

    k: int = Field(24, ge=1, le=1024)
    """Only this many words may come next."""
    temperature: float = Field(1.0, gt=0)
    nearest_images: int = Field(128, ge=1, le=1024)
    consensus: Consensus | None = Consensus(beams=24, likelihood=0.4)
    ngram: Ngram = Ngram()


@dataclass
class _BatchState:
    image_R: np.ndarray
    said_RT: np.ndarray
    """Tokens, the latest first."""


class _BatchDecoder:
    """A batch's neighbourhoods as one decoder, for the shared search.

    The special tokens and the words of the user's rules have the same token for every image. Each image's other words
    follow those, so a later token means another word for another image.
    """

    waits_for_host = True

    def __init__(self, models: Sequence[Neighbourhood], shared: dict[int, int], settings: NgramSettings) -> None:
        self.models, self.settings = models, settings
        self.size = len(shared) + max(len(model.numbers) for model in models)
        self.tokens, self.words = [], []
        """For each image, the token of each of its words, and the word of each token."""
        for model in models:
            tokens_U = np.array([shared.get(stored, len(shared) + word) for stored, word in model.numbers.items()])
            words_V = np.full(self.size, model.numbers[START])
            words_V[tokens_U] = np.arange(len(tokens_U))
            self.tokens.append(tokens_U)
            self.words.append(words_V)

    def start(self, regions: decoder.Regions) -> _BatchState:
        return _BatchState(np.arange(len(regions)), np.full((len(regions), 3), START))

    def reorder(self, state: _BatchState, rows_R: Tensor) -> _BatchState:
        return _BatchState(state.image_R[rows_R.numpy()], state.said_RT[rows_R.numpy()])

    def step(self, state: _BatchState, tokens_R: Tensor) -> decoder.Step:
        said_RT = np.column_stack([tokens_R.numpy(), state.said_RT])
        probabilities_RV = np.zeros((len(said_RT), self.size), np.float32)
        recall: dict[int, tuple[NextWords, int]] = {}
        for image in np.unique(state.image_R).tolist():
            rows = np.flatnonzero(state.image_R == image)
            following = self.models[image].next_words(
                self.words[image][said_RT[rows]], self.settings.k, self.settings.temperature
            )
            probabilities_RV[rows[:, None], self.tokens[image][following.words_RK]] = following.probabilities_RK
            recall |= {row: (following, place) for place, row in enumerate(rows.tolist())}
        nothing_R0 = torch.zeros(len(said_RT), 0)  # it has no context vector, and attends to no region
        log_probs_RV = torch.from_numpy(probabilities_RV).log()
        return decoder.Step(log_probs_RV, nothing_R0, nothing_R0, _BatchState(state.image_R, said_RT), recall)


class NgramMethod(Method):
    Settings = NgramSettings
    READS_WORD_VECTORS = True

    def propose(self, settings: NgramSettings, config: DecodeConfig, evidence: bool) -> list[Proposal]:
        assert self.memory
        lexicon = OpenVocabulary(self.tag_separator)
        shared = {token: token for token in range(len(SPECIAL_TOKENS))}
        speller = Speller(lexicon, config, lambda piece: shared.setdefault(stored_token(piece), len(shared)))
        similar = [query.similar(settings.nearest_images) for query in self.queries]
        given_words = [piece.spelling for piece in speller.given]
        asked_for = " ".join([config.prefix or "", *(config.require or ())]).strip()
        vectors = word_vectors(self.model, self.memory, list(chain(*similar)), given_words)
        given = list(map(stored_token, speller.given))
        models = [
            Neighbourhood(
                query.features.image_G, examples, vectors, given, settings.ngram, query.facts.slots(asked_for)
            )
            for query, examples in zip(self.queries, similar, strict=True)
        ]
        batch = _BatchDecoder(models, shared, settings)
        beams = search(batch, decoder.Regions.none(len(models)), config, speller.constraints)
        if not (settings.consensus or config.has_rules):
            beams = [hypotheses[:1] for hypotheses in beams]
        pieces_of = cache(lexicon.unspaced_pieces)

        @cache  # beams share their beginnings
        def source(model: Neighbourhood, use_number: int | None) -> tuple[str | None, list[str]]:
            """Return how a use spells its word, and its caption."""
            if use_number is None:
                return None, []
            use = model.use(use_number)
            return use.fact or pieces_of(use.caption)[use.position].spelling, [use.caption]

        def candidate(hypothesis: Hypothesis, model: Neighbourhood, words_V: np.ndarray) -> Candidate:
            words = words_V[hypothesis.tokens].tolist()
            sources = [
                source(model, _best_use(*_recalled(hypothesis, place), word)) for place, word in enumerate(words)
            ]
            spellings = [spelling for spelling, _ in sources]
            if hypothesis.tokens[-1] == END:
                spellings[-1] = SPECIAL_TOKENS[END]
            spelt = speller.spell(hypothesis, spellings, [captions for _, captions in sources])
            bonus = model.match(words[: len(spelt.pieces)])
            explain = partial(_explain, model, hypothesis, spelt.pieces, lexicon)
            return Candidate(spelt.text, hypothesis.score, bonus, spelt.log_probs, spelt.truncated, explain=explain)

        return [
            Proposal(
                [candidate(hypothesis, model, words_V) for hypothesis in hypotheses], (model.similar, model.weights_I)
            )
            for model, words_V, hypotheses in zip(models, batch.words, beams, strict=True)
        ]

    @classmethod
    def why_not(cls, model: Model) -> str | None:
        return None if model.has_text_tower else "its backbone is no SigLIP, so it has no vectors for words"

    @classmethod
    def steps(cls, memory: Memory, config: TuneConfig) -> Sequence[TuningStep]:
        """Titles want free composing, and formulaic sentences want the examples' own phrases."""
        free = {"image_match": 15, "synonyms": 2, "context": 0.3}
        strict = {"image_match": 0, "synonyms": 0, "context": 1.5}
        return [
            [{"ngram": free}, {"ngram": strict}],
            [{"ngram": {"context": context}} for context in (0.3, 1.5)],
            [{"ngram": {"image_match": 5}}],
            [{"ngram": {"synonyms": 1}}],
            [{"consensus": {"likelihood": likelihood}} for likelihood in (0.4, 0.1)],
        ]

    @classmethod
    def describe(cls, settings: NgramSettings) -> str:
        ngram = settings.ngram
        return f"n-grams with image match {ngram.image_match:g}, synonyms {ngram.synonyms:g}, context {ngram.context:g}"


def _recalled(hypothesis: Hypothesis, place: int) -> tuple[NextWords, int]:
    """Return what could have come at this place of a hypothesis, and its row there."""
    return hypothesis.traces[place].recall[hypothesis.rows[place]]


def _best_use(following: NextWords, row: int, word: int) -> int | None:
    words = following.words_RK[row].tolist()
    if word in words and following.probabilities_RK[row, words.index(word)]:
        return int(following.uses_RK[row, words.index(word)])
    return None


def _explain(model: Neighbourhood, hypothesis: Hypothesis, pieces: list[Piece], lexicon: OpenVocabulary) -> list[Word]:
    """Each word that could have come is one neighbour, shown by the use that supports it most."""
    tokens, pieces_of = [], cache(lexicon.unspaced_pieces)
    for place, piece in enumerate(pieces):
        following, row = _recalled(hypothesis, place)
        neighbours = []
        for number, share in zip(
            following.uses_RK[row].tolist(), following.probabilities_RK[row].tolist(), strict=True
        ):
            if share:
                use = model.use(number)
                label = lexicon.label(use.fact or pieces_of(use.caption)[use.position].spelling)
                neighbours.append(cite(use.example, use.caption, use.position, label, share))
        p = math.exp(hypothesis.log_probs[place])
        tokens.append(Token(lexicon.label(piece.spelling), p, 0.0, p_memory=p, weight=1.0, neighbours=neighbours))
    return whole_image_words(lexicon, pieces, tokens)
