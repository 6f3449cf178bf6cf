"""The n-gram method: a caption is composed from the words of similar images' captions, and nothing is trained.

The nearest image has the right brand and the wrong colour, so no one caption can be copied. Each image gets a language
model of its own instead, made from its similar examples. After the words s1 (the last), s2 and s3, word w scores

    log(sum over the uses u of w of: share(u) * exp(fit(u))) + bonus(w)

    fit(u)   = like(s1, u1) * (same_word + context * like(s2, u2) * (1 + like(s3, u3)))
    like     = 1 for the same word, and otherwise clip(synonyms * the cosine of their text vectors, 0, most_alike)
    bonus(w) = tilt * log(estimated(w) / usual(w)) + image_match * the cosine of w's vector with the image's

u1, u2 and u3 are the words before that use, and a use counts only if like(s1, u1) is at least `least_alike`. So the
wording is the examples', but "blue" may stand for "black". estimated(w) is the probability, by kernel ridge regression,
that the caption has w. The last term needs no example of w on such a picture.

A given fact is one word with no vector, which stands wherever an example says its own value of that fact.

Shapes: I similar examples, N the uses of words in their captions, U their distinct words, G SigLIP's width, R rows,
K words that may come next, T tokens so far, V the batch's vocabulary.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from memcap_ray.core.config import Section
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.search import Hypothesis, search
from memcap_ray.memory.evidence import Token, Word, cite, whole_image_words
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.regression import ridge_weights
from memcap_ray.memory.retrieval.neighbours import SimilarImage, unit
from memcap_ray.memory.settings import Consensus, MethodSettings, TuneConfig
from memcap_ray.memory.word_vectors import WordVectors, word_vectors
from memcap_ray.memory.wording import STOP_TOKENS, Wording
from memcap_ray.methods.base import Candidate, Method, Proposal, Step
from memcap_ray.methods.spelling import Speller
from memcap_ray.models import decoder
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import END, SPECIAL_TOKENS, START, OpenVocabulary, Piece
from memcap_ray.text.splitting import stored_token

_COUNTS = 3
"""A word has been said no, one or more times."""


class Ngram(Section):
    """The terms of the formulas above. Tuning tries the first three; the rest were chosen on shop titles and UCM."""

    context: float = Field(0.3, ge=0, le=10)
    synonyms: float = Field(2.0, ge=0, le=10)
    image_match: float = Field(15.0, ge=0, le=100)
    ridge: float = Field(0.1, gt=0)
    kernel_width: float = Field(3.0, gt=0)
    caption_ridge: float = Field(1.0, gt=0)
    caption_weight: float = 1.5
    """A second regression, from the captions' own vectors, corrects the weights by this much."""
    text_sharpness: float = 50.0
    fit_sharpness: float = 10.0
    """Inverse temperatures: among the captions with no image, and between those and the images."""
    tilt: float = 0.5
    smoothing: float = Field(0.02, gt=0)
    same_word: float = 3.0
    most_alike: float = 0.9
    least_alike: float = 0.12
    repeat_penalty: float = 3.0
    """In nats, for saying a word again when the examples do not."""
    match_weight: float = 0.3
    """What the vote adds to a candidate's agreement, for its words' cosine with the image."""


class NgramSettings(MethodSettings):
    METHOD = "ngram"

    k: int = Field(24, ge=1, le=1024)
    """Only this many words may come next."""
    temperature: float = Field(1.0, gt=0)
    nearest_images: int = Field(128, ge=1, le=1024)
    consensus: Consensus | None = Consensus(beams=24, likelihood=0.4)
    ngram: Ngram = Ngram()


class NextWords(NamedTuple):
    """Each row's likeliest words, the best first."""

    words_RK: np.ndarray
    probabilities_RK: np.ndarray
    uses_RK: np.ndarray
    """The use that supports each one most."""


class Use(NamedTuple):
    example: SimilarImage
    caption: str
    position: int
    fact: str | None
    """The image's own value, if the example says one of the given facts there."""


class Neighbourhood:
    """One image's similar examples, as a language model over their words.

    Words are numbered from 0: the examples' own first, and then START and the words that only the user gave.
    """

    def __init__(
        self,
        image_G: np.ndarray,
        similar: Sequence[SimilarImage],
        vectors: WordVectors,
        given: Sequence[int],
        settings: Ngram,
        slots: Mapping[int, str] | None = None,
    ) -> None:
        """`given` has the user's words by stored token, and `slots` the spelling of each given fact's token."""
        self.similar, self.settings, self.slots = similar, settings, slots or {}
        self._number_words(given)
        self._centre_vectors(image_G, vectors)
        self.weights_I, wording_I = self._example_weights()
        self.bonus_U3 = self._word_bonuses(wording_I)
        self._index_uses(wording_I, given)
        self._likeness = cache(partial(_likeness, self.vectors_UG, settings))

    def _number_words(self, given: Sequence[int]) -> None:
        wording = Wording(self.similar, self.slots)
        self.example_N, self.caption_N, self.position_N = wording.example_N, wording.caption_N, wording.position_N
        self.stored_U, self.word_N = wording.tokens_U, wording.word_N
        tokens = dict.fromkeys([*self.stored_U.tolist(), START, *given])
        self.numbers = {token: number for number, token in enumerate(tokens)}
        captions_I = np.array([len(example.captions) for example in self.similar])
        self.first_caption_I = np.cumsum(captions_I) - captions_I
        self.part_N = 1 / captions_I[self.example_N]
        """An example's captions share its weight."""

    def _centre_vectors(self, image_G: np.ndarray, vectors: WordVectors) -> None:
        """Centring leaves what tells these words, or these images, apart. A token that is no word has no direction."""
        words_UG, is_word_U = vectors.of(np.array(list(self.numbers)))
        in_examples_U = is_word_U & (np.arange(len(is_word_U)) < len(self.stored_U))
        mean_G = words_UG[in_examples_U].sum(0) / max(1, in_examples_U.sum())
        self.vectors_UG = unit(words_UG - mean_G) * is_word_U[:, None]
        pictured = [example.vector for example in self.similar if not example.text_only]
        self.image_G = unit(unit(image_G) - (np.mean(pictured, 0) if len(pictured) > 1 else 0))

    def _example_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Return two weights for each example: the regression's, and a positive, flatter one for its wording."""
        settings, count, words = self.settings, len(self.similar), len(self.stored_U)
        bags_IU = np.bincount(self.example_N * words + self.word_N, minlength=count * words).reshape(count, words)
        captions_IG = unit(bags_IU.astype(np.float32) @ self.vectors_UG[:words])
        captions_IG = unit(captions_IG - captions_IG.mean(0))
        fits_I = captions_IG @ self.image_G

        # Images and captions with no image are weighted apart. Each group's share is how well its captions fit.
        similarities_I = np.array([example.similarity for example in self.similar])
        text_I = np.array([example.text_only for example in self.similar])
        shares_I, weights_I, flat_I = _softmax(settings.fit_sharpness * fits_I), np.zeros(count), np.zeros(count)
        for group_I in filter(np.any, (~text_I, text_I)):
            share, near_I = shares_I[group_I].sum(), similarities_I[group_I]
            if group_I is text_I:
                weights_I[group_I] = share * _softmax(settings.text_sharpness * near_I)
            else:
                images_IG = np.stack([example.point for example in compress(self.similar, group_I)])
                fitted_I = ridge_weights(images_IG, near_I, settings.kernel_width, settings.ridge, intercept=True)
                weights_I[group_I] = share * fitted_I
            flat_I[group_I] = share * _softmax(near_I / max(2 * near_I.std(), 1e-4))

        # The captions' vectors tell colours apart better than the images' do.
        correction_I = np.linalg.solve(captions_IG @ captions_IG.T + settings.caption_ridge * np.eye(count), fits_I)
        weights_I += settings.caption_weight * (correction_I - correction_I.mean())
        positive_I = np.maximum(weights_I, 0)
        return weights_I, (flat_I + positive_I / positive_I.sum()) / 2

    def _word_bonuses(self, wording_I: np.ndarray) -> np.ndarray:
        """Return bonus(w) for a word's first, second and later mentions."""
        settings, words = self.settings, len(self.stored_U)
        mention_N = self.word_N * _COUNTS + earlier_mentions(self.caption_N * words + self.word_N)
        estimated_U3, usual_U3 = (
            np.bincount(mention_N, weights_I[self.example_N] * self.part_N, words * _COUNTS).reshape(words, _COUNTS)
            for weights_I in (self.weights_I, wording_I)
        )
        ratio_U3 = (np.maximum(estimated_U3, 0) + settings.smoothing) / (usual_U3[:, :1] + settings.smoothing)
        bonus_U3 = settings.tilt * np.log(ratio_U3)
        bonus_U3[:, 1:] -= settings.repeat_penalty * (usual_U3[:, 1:] < settings.smoothing / 2)
        bonus_U3[self.numbers[END]] = 0
        return bonus_U3 + settings.image_match * (self.vectors_UG[:words] @ self.image_G)[:, None]

    def _index_uses(self, wording_I: np.ndarray, given: Sequence[int]) -> None:
        """Sort the uses by word, so that a word's total is a sum over one run."""
        self.order_N = self.word_N.argsort(kind="stable")
        self.runs_U = self.word_N[self.order_N].searchsorted(np.arange(len(self.stored_U)))
        self.share_N = (wording_I[self.example_N] * self.part_N)[self.order_N].astype(np.float32)
        words_before_N = np.arange(len(self.word_N)) - self.caption_N.searchsorted(self.caption_N)
        self.before_3N = [
            np.where(words_before_N >= back, np.roll(self.word_N, back), self.numbers[START])[self.order_N]
            for back in (1, 2, 3)
        ]
        # A caption or a sentence ends only on a word that ends one in an example, or on one of the user's.
        self.is_stop_U = np.isin(self.stored_U, STOP_TOKENS)
        self.may_end_U = np.arange(len(self.numbers)) >= len(self.stored_U)
        self.may_end_U[np.roll(self.word_N, 1)[self.is_stop_U[self.word_N]]] = True
        self.may_end_U[[self.numbers[token] for token in given]] = True

    def next_words(self, said_RT: np.ndarray, k: int, temperature: float) -> NextWords:
        """`said_RT` is each row's words so far, the latest first, and then START at least three times."""
        settings, words = self.settings, len(self.stored_U)
        last_RN, second_RN, third_RN = (
            np.stack([self._likeness(word) for word in said_RT[:, back].tolist()]).take(before_N, 1)
            for back, before_N in enumerate(self.before_3N)
        )
        # A word of the user's that is like none of these is followed as the least unlike one is.
        follows_RN = last_RN >= np.minimum(settings.least_alike, last_RN.max(1, keepdims=True))
        fit_RN = last_RN * (settings.same_word + settings.context * second_RN * (1 + third_RN))
        support_RN = np.exp(fit_RN, out=fit_RN) * self.share_N * follows_RN

        mentions_RU = np.stack([np.bincount(said_T, minlength=words)[:words] for said_T in said_RT])
        bonus_RU = self.bonus_U3[np.arange(words), mentions_RU.clip(max=_COUNTS - 1)]
        with np.errstate(divide="ignore"):
            scores_RU = np.log(np.add.reduceat(support_RN, self.runs_U, 1)) + bonus_RU
        scores_RU[~self.may_end_U[said_RT[:, 0], None] & self.is_stop_U] = -np.inf
        scores_RU[np.isinf(scores_RU).all(1), self.numbers[END]] = 0  # there is no way on

        best_RK = np.argsort(-scores_RU, 1, kind="stable")[:, :k]
        uses_RK = self.order_N[np.take_along_axis(argmax_by_run(support_RN, self.runs_U), best_RK, 1)]
        return NextWords(best_RK, _softmax(np.take_along_axis(scores_RU, best_RK, 1) / temperature), uses_RK)

    def use(self, number: int) -> Use:
        example = self.example_N[number]
        caption = self.similar[example].captions[self.caption_N[number] - self.first_caption_I[example]]
        fact = self.slots.get(int(self.stored_U[self.word_N[number]]))
        return Use(self.similar[example], caption, int(self.position_N[number]), fact)

    def match(self, words: Sequence[int]) -> float:
        """Return what the vote adds for a caption of these words."""
        return self.settings.match_weight * float(unit(self.vectors_UG[list(words)].sum(0)) @ self.image_G)


def _softmax(logits: np.ndarray) -> np.ndarray:
    shares = np.exp(logits - logits.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def _likeness(vectors_UG: np.ndarray, settings: Ngram, word: int) -> np.ndarray:
    like_U = np.clip(settings.synonyms * (vectors_UG @ vectors_UG[word]), 0, settings.most_alike)
    like_U[word] = 1
    return like_U


def earlier_mentions(keys_N: np.ndarray) -> np.ndarray:
    """Count each key's earlier occurrences, up to `_COUNTS - 1`."""
    order_N, counts_N = keys_N.argsort(kind="stable"), np.empty_like(keys_N)
    counts_N[order_N] = np.arange(len(keys_N)) - keys_N[order_N].searchsorted(keys_N[order_N])
    return counts_N.clip(max=_COUNTS - 1)


def argmax_by_run(values_RN: np.ndarray, starts_U: np.ndarray) -> np.ndarray:
    """Return the column of the largest value in each run of columns. The values are float32, and not negative."""
    # Such a float's bits sort as it does, so with the column in the low bits, one maximum finds both.
    ranked_RN = values_RN.view(np.int32).astype(np.int64) << 32 | np.arange(values_RN.shape[1])
    return np.maximum.reduceat(ranked_RN, starts_U, 1) & 0xFFFFFFFF


@dataclass
class _State:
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

    def start(self, regions: decoder.Regions) -> _State:
        return _State(np.arange(len(regions)), np.full((len(regions), 3), START))

    def reorder(self, state: _State, rows_R: Tensor) -> _State:
        return _State(state.image_R[rows_R.numpy()], state.said_RT[rows_R.numpy()])

    def step(self, state: _State, tokens_R: Tensor) -> decoder.Step:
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
        return decoder.Step(log_probs_RV, nothing_R0, nothing_R0, _State(state.image_R, said_RT), recall)


class NgramMethod(Method):
    Settings = NgramSettings
    READS_WORD_VECTORS = True

    def propose(self, settings: NgramSettings, config: DecodeConfig, evidence: bool) -> list[Proposal]:
        assert self.memory
        lexicon, shared = OpenVocabulary(self.tag_separator), {token: token for token in range(len(SPECIAL_TOKENS))}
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
    def steps(cls, memory: Memory, config: TuneConfig) -> Sequence[Step]:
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
