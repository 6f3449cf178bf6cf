"""The n-gram memory: a caption is composed from the words of similar images' captions, and nothing is trained.

The nearest image has the right brand and the wrong colour, so no one caption can be copied. Three things choose each
word instead:

- Wording. A word may follow only what it followed in some caption, or a like word: "blue" may stand for "black".
- The examples. Kernel ridge regression from the image vectors estimates how likely each word is to be in the caption.
- The image. SigLIP says how well each word matches it, which needs no example of that word on such a picture.

Shapes: I similar examples, N their entries, U their distinct words, G SigLIP's width, R rows, K neighbours, T tokens.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch

from memcap_ray.memory.retrieval.neighbours import ImageEntries, SimilarImage, stored_token, unit
from memcap_ray.memory.retrieval.retrievers import ExtendedVocabulary, Neighbours, Queries
from memcap_ray.memory.settings import Ngram
from memcap_ray.text.lexicon import END, START, UNKNOWN, Piece
from memcap_ray.text.words import EXCLAMATIONS, FULL_STOPS

# Chosen on validation images of products and UCM.
RIDGE, KERNEL_WIDTH = 0.1, 3.0
"""The kernel's width is in units of the image's mean cosine distance to the examples."""
CAPTION_RIDGE, CAPTION_WEIGHT = 1.0, 1.5
"""The same regression from the captions' own vectors corrects the weights: they tell colours apart better."""
TEXT_SHARPNESS, FIT_SHARPNESS = 50.0, 10.0
"""Inverse temperatures: among the captions with no image, and between those and the images."""
TILT, SMOOTHING = 0.5, 0.02
"""A word's weight is multiplied by (its estimated probability / its frequency) to this power."""
SAME_WORD, MOST_ALIKE, LEAST_ALIKE = 3.0, 0.9, 0.12
"""In nats, what following the same word is worth; and the range within which a like word gets a share of that."""
REPEAT_PENALTY = 3.0
"""In nats, for saying a word again when the examples do not."""
MATCH_WEIGHT = 0.3
"""What the vote adds to a candidate's agreement, for its words' cosine with the image."""
_COUNTS = 3
"""A word has been said no, one or more times."""
_STOPS = [END, *(stored_token(Piece(UNKNOWN, mark)) for mark in (*FULL_STOPS, *EXCLAMATIONS))]


def _softmax(logits: np.ndarray) -> np.ndarray:
    shares = np.exp(logits - logits.max())
    return shares / shares.sum()


def image_weights(vectors_IG: np.ndarray, similarities_I: np.ndarray) -> np.ndarray:
    """Weight images by kernel ridge regression with an intercept. The weights sum to 1, and can be negative."""
    gaps_I = np.maximum(1 - similarities_I, 0)
    width = KERNEL_WIDTH * max(gaps_I.mean(), 1e-4)
    kernel_II = np.exp(np.minimum(vectors_IG @ vectors_IG.T - 1, 0, dtype=np.float64) / width)
    targets_I2 = np.column_stack([np.exp(-gaps_I / width), np.ones(len(gaps_I))])
    fitted_I, constant_I = np.linalg.solve(kernel_II + RIDGE * np.eye(len(gaps_I)), targets_I2).T
    return fitted_I + constant_I * (1 - fitted_I.sum()) / constant_I.sum()


def example_weights(
    similar: Sequence[SimilarImage], captions_IG: np.ndarray, image_G: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return two weights for each example: the regression's, and a positive, flatter one for its wording."""
    similarities_I, text_I = np.array([one.similarity for one in similar]), np.array([one.text_only for one in similar])
    captions_IG = unit(captions_IG - captions_IG.mean(0))
    fits_I = captions_IG @ image_G
    shares_I, weights_I, flat_I = _softmax(FIT_SHARPNESS * fits_I), np.zeros(len(similar)), np.zeros(len(similar))
    for group_I in filter(np.any, (~text_I, text_I)):
        share, near_I = shares_I[group_I].sum(), similarities_I[group_I]
        if group_I is text_I:
            weights_I[group_I] = share * _softmax(TEXT_SHARPNESS * near_I)
        else:
            weights_I[group_I] = share * image_weights(np.stack([one.vector for one in similar])[group_I], near_I)
        flat_I[group_I] = share * _softmax(near_I / max(2 * near_I.std(), 1e-4))
    correction_I = np.linalg.solve(captions_IG @ captions_IG.T + CAPTION_RIDGE * np.eye(len(similar)), fits_I)
    weights_I += CAPTION_WEIGHT * (correction_I - correction_I.mean())
    positive_I = np.maximum(weights_I, 0)
    return weights_I, (flat_I + positive_I / positive_I.sum()) / 2


class Neighbourhood:
    """One image's similar examples, as a language model over their words."""

    def __init__(
        self,
        image_G: np.ndarray,
        similar: Sequence[SimilarImage],
        entries: Sequence[ImageEntries],
        settings: Ngram,
        given: Mapping[int, np.ndarray],
    ) -> None:
        """`given` has the keys of the user's own words, by stored token, since the examples may lack them."""
        self.similar, self.settings = similar, settings
        stored_N = np.concatenate([one.tokens_N for one in entries])
        sizes_I = np.array([len(one.tokens_N) for one in entries])
        example_N, starts_I = np.repeat(np.arange(len(entries)), sizes_I), np.cumsum(sizes_I) - sizes_I
        row_N = np.arange(len(stored_N)) - starts_I[example_N]
        self.stored_U, first_U, word_N = np.unique(stored_N, return_index=True, return_inverse=True)
        words = len(self.stored_U)
        self.numbers = {
            token: place for place, token in enumerate(dict.fromkeys([*self.stored_U.tolist(), START, *given]))
        }

        # Vectors are compared after centring, which leaves what tells these words, or these images, apart.
        keys_UG = np.stack([entries[example_N[first]].keys_ND[row_N[first]] for first in first_U]).astype(np.float32)
        mean_G = keys_UG[self.stored_U != END].mean(0)
        others = [given.get(token, mean_G) for token in list(self.numbers)[words:]]
        self.vectors_UG = unit(np.vstack([keys_UG, *others]) - mean_G)
        self.vectors_UG[self.numbers[END]] = 0
        pictured = [one.vector for one in similar if not one.text_only]
        self.image_G = unit(unit(image_G) - (np.mean(pictured, 0) if len(pictured) > 1 else 0))
        self._alike = cache(partial(_likeness, self.vectors_UG, settings.synonyms))

        bags_IU = np.bincount(example_N * words + word_N, minlength=len(entries) * words).reshape(-1, words)
        captions_IG = unit(bags_IU.astype(np.float32) @ self.vectors_UG[:words])
        self.weights_I, wording_I = example_weights(similar, captions_IG, self.image_G)

        caption_N = np.cumsum(np.append(0, stored_N[:-1] == END))
        position_N = np.arange(len(stored_N)) - caption_N.searchsorted(caption_N)
        each_N = 1 / bags_IU[example_N, self.numbers[END]]  # an example's captions share its weight
        mention_N = word_N * _COUNTS + _earlier_mentions(caption_N * words + word_N)
        estimated_U3, usual_U3 = (
            np.bincount(mention_N, weights_I[example_N] * each_N, words * _COUNTS).reshape(words, _COUNTS)
            for weights_I in (self.weights_I, wording_I)
        )
        bonus_U3 = TILT * np.log((np.maximum(estimated_U3, 0) + SMOOTHING) / (usual_U3[:, :1] + SMOOTHING))
        bonus_U3[:, 1:] -= REPEAT_PENALTY * (usual_U3[:, 1:] < SMOOTHING / 2)
        bonus_U3[self.numbers[END]] = 0
        self.bonus_U3 = bonus_U3 + settings.image_match * (self.vectors_UG[:words] @ self.image_G)[:, None]

        # The entries, word by word, so that a word's total is a sum over one run.
        order_N = word_N.argsort(kind="stable")
        self.runs_U = word_N[order_N].searchsorted(np.arange(words))
        self.weight_N = (wording_I[example_N] * each_N)[order_N].astype(np.float32)
        self.handle_N = (np.array([one.first_entry for one in entries])[example_N] + row_N)[order_N]
        self.before_3N = [
            np.where(position_N >= back, np.roll(word_N, back), self.numbers[START])[order_N] for back in (1, 2, 3)
        ]
        # A caption or a sentence ends only on a word that ends one in an example, or on one of the user's.
        self.stops_U = np.isin(self.stored_U, _STOPS)
        self.unfinished_U = np.arange(len(self.numbers)) < words
        self.unfinished_U[np.roll(word_N, 1)[self.stops_U[word_N]]] = False
        self.unfinished_U[[self.numbers[token] for token in given]] = False

    def next_words(self, said_RT: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's k likeliest words: their distances in nats, stored tokens, and best entries' handles.

        `said_RT` is the stored tokens so far, the latest first.
        """
        numbers_RT, words = (
            np.array([[self.numbers[one] for one in said] for said in said_RT.tolist()]),
            len(self.stored_U),
        )
        last_RN, second_RN, third_RN = (
            np.stack([self._alike(word) for word in numbers_RT[:, back].tolist()]).take(before_N, 1)
            for back, before_N in enumerate(self.before_3N)
        )
        # A word of the user's that is like none of these is followed as the least unlike one is.
        follows_RN = last_RN >= np.minimum(LEAST_ALIKE, last_RN.max(1, keepdims=True))
        logits_RN = last_RN * (SAME_WORD + self.settings.context * second_RN * (1 + third_RN))
        weights_RN = np.exp(logits_RN, out=logits_RN) * self.weight_N * follows_RN

        said_RU = np.stack([np.bincount(row, minlength=words)[:words] for row in numbers_RT]).clip(max=_COUNTS - 1)
        with np.errstate(divide="ignore"):
            scores_RU = np.log(np.add.reduceat(weights_RN, self.runs_U, 1)) + self.bonus_U3[np.arange(words), said_RU]
        scores_RU[self.unfinished_U[numbers_RT[:, 0], None] & self.stops_U] = -np.inf
        best_RK = np.argsort(-scores_RU, 1, kind="stable")[:, :k]
        scores_RK = np.take_along_axis(scores_RU, best_RK, 1)
        # A positive float's bits sort as it does, so one maximum finds each word's heaviest entry.
        ranked_RN = weights_RN.view(np.int32).astype(np.int64) << 32 | np.arange(len(self.weight_N))
        entry_RK = np.take_along_axis(np.maximum.reduceat(ranked_RN, self.runs_U, 1), best_RK, 1) & 0xFFFFFFFF
        return scores_RK[:, :1] - scores_RK, self.stored_U[best_RK], self.handle_N[entry_RK]

    def match(self, pieces: Sequence[Piece]) -> float:
        """Return what the vote adds for this caption."""
        numbers = [self.numbers[stored_token(Piece(UNKNOWN, one.spelling))] for one in pieces if one.token != END]
        return MATCH_WEIGHT * float(unit(self.vectors_UG[numbers].sum(0)) @ self.image_G)


def _likeness(vectors_UG: np.ndarray, synonyms: float, word: int) -> np.ndarray:
    """Return how far each word can stand for this one, from 0 to 1."""
    alike_U = np.clip(synonyms * (vectors_UG @ vectors_UG[word]), 0, MOST_ALIKE)
    alike_U[word] = 1
    return alike_U


def _earlier_mentions(keys_N: np.ndarray) -> np.ndarray:
    """Count each key's earlier occurrences, up to `_COUNTS - 1`."""
    order_N, counts_N = keys_N.argsort(kind="stable"), np.empty_like(keys_N)
    counts_N[order_N] = np.arange(len(keys_N)) - keys_N[order_N].searchsorted(keys_N[order_N])
    return counts_N.clip(max=_COUNTS - 1)


class NgramSearch:
    """A batch's neighbourhoods as a retriever. A word is one neighbour, shown by the entry that supports it most."""

    waits_for_host = True

    def __init__(self, neighbourhoods: Sequence[Neighbourhood], vocabulary: ExtendedVocabulary, scale: float) -> None:
        """Distances are given in units of `scale`, the bank's."""
        self.neighbourhoods, self.vocabulary, self.scale = neighbourhoods, vocabulary, scale

    def nearest(self, queries: Queries, k: int) -> Neighbours:
        image_R, said_RT = queries.image_R.cpu().numpy(), queries.said_RT.cpu().numpy()
        distances_RK = np.full((len(image_R), k), np.inf, np.float32)
        stored_RK, entries_RK = np.zeros((len(image_R), k), np.int64), np.full((len(image_R), k), -1)
        tables: list[np.ndarray] = [distances_RK, stored_RK, entries_RK]
        for image in np.unique(image_R).tolist():
            found = self.neighbourhoods[image].next_words(said_RT[image_R == image], k)
            for table_RK, values in zip(tables, found, strict=True):
                table_RK[image_R == image, : values.shape[1]] = values
        missing_RK = np.isinf(distances_RK)
        stored_RK[missing_RK], entries_RK[missing_RK] = 0, -1
        arrays = self.scale * distances_RK, self.vocabulary.numbers(stored_RK), entries_RK
        return Neighbours(*(torch.tensor(array, device=queries.image_R.device) for array in arrays))
