"""Fei's memory: a decoder that wraps a decoder, and mixes its neighbours' next words into every step.

Shapes: R rows, K neighbours, V the model's vocabulary, W that plus the bank's new words met so far.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memcap_ray.memory.gate import memory_weight
from memcap_ray.memory.keys import RECENT_WORDS, KeyTransform
from memcap_ray.memory.neighbours import Neighbours, NeighbourSearch
from memcap_ray.memory.settings import Mixing
from memcap_ray.models.batch import Regions
from memcap_ray.models.decoder import Decoder, Step
from memcap_ray.text.vocabulary import START, UNKNOWN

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
    p_model_RK: np.ndarray
    """The model's probability for each neighbour's word."""


@dataclass
class _State:
    inner: Any
    images_RG: np.ndarray
    recent_R3: np.ndarray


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
        self, decoder: Decoder, vocabulary_size: int, search: NeighbourSearch, transform: KeyTransform, mixing: Mixing
    ) -> None:
        self.decoder, self.known = decoder, vocabulary_size
        self.search, self.transform, self.mixing = search, transform, mixing
        self.new_words: dict[int, int] = {}

    def start(self, regions: Regions) -> _State:
        recent_B3 = np.full((len(regions), RECENT_WORDS), START, np.int64)
        return _State(self.decoder.start(regions), regions.image_BG.cpu().numpy(), recent_B3)

    def reorder(self, state: _State, rows_R: Tensor) -> _State:
        rows = rows_R.cpu().numpy()
        return _State(self.decoder.reorder(state.inner, rows_R), state.images_RG[rows], state.recent_R3[rows])

    def step(self, state: _State, tokens_R: Tensor) -> Step:
        # The model reads a new word as its unknown word, just as it did when the bank's keys were made.
        step = self.decoder.step(state.inner, tokens_R.masked_fill(tokens_R >= self.known, UNKNOWN))
        new_words = list(self.new_words)
        stored = [token if token < self.known else new_words[token - self.known] for token in tokens_R.tolist()]
        recent_R3 = np.column_stack([stored, state.recent_R3[:, :-1]])
        queries_RD = self.transform(step.context_RH.float().cpu().numpy(), state.images_RG, recent_R3)
        recall = self._recall(self.search.search(queries_RD, self.mixing.k), step.log_probs_RV)

        device = step.log_probs_RV.device
        p_model_RW = torch.nn.functional.pad(step.log_probs_RV.exp(), (0, len(self.new_words)))
        weight_R1 = recall.weight_R[:, None]
        p_RW = p_model_RW * torch.from_numpy(1 - weight_R1).to(p_model_RW)
        recalled_RK = torch.from_numpy(weight_R1 * recall.shares_RK).to(p_RW)
        p_RW.scatter_add_(1, torch.from_numpy(recall.tokens_RK).to(device), recalled_RK)
        # The floor is for the model's own words: a new word that no neighbour of this row offers stays impossible.
        p_RW[:, : self.known].clamp_(min=_LEAST_PROBABILITY)
        after = _State(step.state, state.images_RG, recent_R3)
        return Step(p_RW.log(), step.context_RH, step.attention_RM, after, recall)

    def _recall(self, neighbours: Neighbours, log_probs_RV: Tensor) -> Recall:
        tokens_RK = neighbours.tokens_QK.copy()
        new_RK = tokens_RK < 0
        numbers = self.new_words
        tokens_RK[new_RK] = [numbers.setdefault(word, self.known + len(numbers)) for word in tokens_RK[new_RK].tolist()]
        distances_RK = neighbours.distances_QK / self.transform.scale
        shares_RK = neighbour_shares(distances_RK, self.mixing.temperature)
        p_model_RK = model_probabilities(log_probs_RV, neighbours.tokens_QK)
        weight_R = memory_weight(self.mixing, distances_RK, tokens_RK, shares_RK, p_model_RK)
        return Recall(neighbours, tokens_RK, shares_RK, weight_R, p_model_RK)
