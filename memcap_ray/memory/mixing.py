"""Fei's memory: a decoder that wraps a decoder, and mixes its neighbours' next words into every step.

Shapes: R rows, K neighbours, V the model's vocabulary, W that plus the bank's new words met so far.
"""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memcap_ray.memory.gate import memory_weight
from memcap_ray.memory.keys import RECENT_WORDS, KeyTransform
from memcap_ray.memory.neighbours import Neighbours, NeighbourSearch, stored_token
from memcap_ray.memory.settings import Mixing
from memcap_ray.models.batch import Regions
from memcap_ray.models.decoder import Decoder, Step
from memcap_ray.text.lexicon import START, UNKNOWN, Piece

_LEAST_PROBABILITY = 1e-30
"""At weight 1 most words have none at all, and a search whose neighbours all break a rule still needs a way on."""


@dataclass
class Recall:
    """One step's neighbours and what came of them."""

    neighbours: Neighbours
    tokens_RK: np.ndarray
    """The neighbours' values as the search numbers them: new words follow the model's vocabulary."""
    shares_RK: np.ndarray
    weight_R: np.ndarray
    model_RV: Tensor | None
    """The model's own log-probabilities. They are large, so they are kept only when evidence is wanted."""


@dataclass
class MemoryState:
    inner: Any
    images_BG: np.ndarray
    image_R: np.ndarray
    said_RT: np.ndarray
    """Stored tokens, the latest first, then padding."""


def neighbour_shares(distances_RK: np.ndarray, temperature: float) -> np.ndarray:
    """softmax(-squared distance / temperature). A missing neighbour's share is 0."""
    found_RK = np.isfinite(distances_RK)
    nearest_R1 = np.where(found_RK[:, :1], distances_RK[:, :1], 0)
    odds_RK = np.exp((nearest_R1.astype(np.float64) - distances_RK) / temperature)
    return odds_RK / np.maximum(odds_RK.sum(1, keepdims=True), 1)


def model_probabilities(log_probs_RV: Tensor, stored_RK: np.ndarray) -> np.ndarray:
    """The model's probability for each stored token: none for a word that it does not know."""
    known_RK = torch.from_numpy(np.maximum(stored_RK, 0)).to(log_probs_RV.device)
    return log_probs_RV.gather(1, known_RK).exp().cpu().numpy() * (stored_RK >= 0)


class MemoryDecoder:
    """Serves one batch: it numbers the new words as it meets them, so that no process holds a table of them all."""

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Sized,
        search: NeighbourSearch,
        transform: KeyTransform,
        mixing: Mixing,
        evidence: bool = False,
    ) -> None:
        self.decoder, self.known = decoder, len(vocabulary)
        self.search, self.transform, self.mixing, self.evidence = search, transform, mixing, evidence
        self.new_words: dict[int, int] = {}

    def number(self, piece: Piece) -> int:
        """The token that a search would say for this piece."""
        return self._number(stored_token(piece))

    def _number(self, stored: int) -> int:
        return stored if stored >= 0 else self.new_words.setdefault(stored, self.known + len(self.new_words))

    def start(self, regions: Regions) -> MemoryState:
        said_BT = np.full((len(regions), RECENT_WORDS), START, np.int64)
        return MemoryState(
            self.decoder.start(regions), regions.image_BG.cpu().numpy(), np.arange(len(regions)), said_BT
        )

    def reorder(self, state: MemoryState, rows_R: Tensor) -> MemoryState:
        inner, rows = self.decoder.reorder(state.inner, rows_R), rows_R.cpu().numpy()
        return MemoryState(inner, state.images_BG, state.image_R[rows], state.said_RT[rows])

    def queries(self, contexts_RH: np.ndarray, state: MemoryState) -> np.ndarray:
        return self.transform(contexts_RH, state.images_BG[state.image_R], state.said_RT[:, :RECENT_WORDS])

    def neighbours(self, contexts_RH: np.ndarray, state: MemoryState) -> Neighbours:
        return self.search.search(self.queries(contexts_RH, state), self.mixing.k)

    def step(self, state: MemoryState, tokens_R: Tensor) -> Step:
        # The model reads a new word as its unknown word, just as it did when the bank's keys were made.
        step = self.decoder.step(state.inner, tokens_R.masked_fill(tokens_R >= self.known, UNKNOWN))
        new_words = list(self.new_words)
        stored = [token if token < self.known else new_words[token - self.known] for token in tokens_R.tolist()]
        after = MemoryState(step.state, state.images_BG, state.image_R, np.column_stack([stored, state.said_RT]))
        recall = self._recall(self.neighbours(step.context_RH.float().cpu().numpy(), after), step.log_probs_RV)

        device = step.log_probs_RV.device
        p_model_RW = torch.nn.functional.pad(step.log_probs_RV.exp(), (0, len(self.new_words)))
        weight_R1 = recall.weight_R[:, None]
        p_RW = p_model_RW * torch.from_numpy(1 - weight_R1).to(p_model_RW)
        recalled_RK = torch.from_numpy(weight_R1 * recall.shares_RK).to(p_RW)
        p_RW.scatter_add_(1, torch.from_numpy(recall.tokens_RK).to(device), recalled_RK)
        # The floor is for the model's own words: a new word that no neighbour of this row offers stays impossible.
        p_RW[:, : self.known].clamp_(min=_LEAST_PROBABILITY)
        return Step(p_RW.log(), step.context_RH, step.attention_RM, after, recall)

    def _recall(self, neighbours: Neighbours, log_probs_RV: Tensor) -> Recall:
        tokens_RK = neighbours.tokens_QK.copy()
        new_RK = tokens_RK < 0
        tokens_RK[new_RK] = [self._number(word) for word in tokens_RK[new_RK].tolist()]
        distances_RK = neighbours.distances_QK / self.transform.scale
        shares_RK = neighbour_shares(distances_RK, self.mixing.temperature)
        p_model_RK = model_probabilities(log_probs_RV, neighbours.tokens_QK)
        weight_R = memory_weight(self.mixing, distances_RK, tokens_RK, shares_RK, p_model_RK)
        return Recall(neighbours, tokens_RK, shares_RK, weight_R, log_probs_RV if self.evidence else None)
