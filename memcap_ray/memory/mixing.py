"""Fei's memory: a decoder that wraps a decoder, and mixes its neighbours' next words into every step.

Shapes: R rows, K neighbours, V the model's vocabulary, W that plus the bank's new words met so far.
"""

import math
from collections.abc import Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memcap_ray.memory.device import DeviceSearch, Found
from memcap_ray.memory.gate import memory_weight
from memcap_ray.memory.keys import RECENT_WORDS, KeyTransform
from memcap_ray.memory.neighbours import Neighbours, NeighbourSearch, stored_token
from memcap_ray.memory.settings import Mixing
from memcap_ray.models.batch import Regions
from memcap_ray.models.decoder import Decoder, Step
from memcap_ray.text.lexicon import START, UNKNOWN, Piece

_LEAST_LOG_PROBABILITY = math.log(1e-30)
"""At weight 1 most words have none at all, and a search whose neighbours all break a rule still needs a way on."""


class Recalled(NamedTuple):
    distances_RK: np.ndarray
    """In units of the bank's scale."""
    tokens_RK: np.ndarray
    """The neighbours' values as the search numbers them: new words follow the model's vocabulary."""
    entries_RK: np.ndarray
    shares_RK: np.ndarray
    weight_R: np.ndarray


@dataclass
class Recall:
    """One step's neighbours and what came of them."""

    tensors: tuple[Tensor, ...]
    model_RV: Tensor | None
    """The model's own log-probabilities. They are large, so they are kept only when evidence is wanted."""

    @cached_property
    def values(self) -> Recalled:
        """For use once the search is over, since it waits for the device."""
        return Recalled(*(tensor.cpu().numpy() for tensor in self.tensors))


@dataclass
class MemoryState:
    inner: Any
    images_BG: Tensor
    image_R: Tensor
    said_RT: Tensor
    """Stored tokens, the latest first, then padding."""


def neighbour_shares(distances_RK: Tensor, temperature: float) -> Tensor:
    """softmax(-squared distance / temperature). A missing neighbour's share is 0."""
    return (distances_RK.double() / -temperature).softmax(1).nan_to_num(0)


def model_probabilities(log_probs_RV: Tensor, tokens_RK: Tensor) -> Tensor:
    """The model's probability for each token: none for a word that it does not know."""
    known_RK = (tokens_RK >= 0) & (tokens_RK < log_probs_RV.shape[1])
    return log_probs_RV.gather(1, tokens_RK * known_RK).exp() * known_RK


class MemoryDecoder:
    """Serves one batch. It numbers the new words as it meets them, so that no process needs a table of them all."""

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Sized,
        search: NeighbourSearch | DeviceSearch,
        transform: KeyTransform,
        mixing: Mixing,
        evidence: bool = False,
    ) -> None:
        self.decoder, self.known = decoder, len(vocabulary)
        self.search, self.transform, self.mixing, self.evidence = search, transform, mixing, evidence
        self.waits_for_host = not isinstance(search, DeviceSearch) or getattr(decoder, "waits_for_host", False)
        words = search.new_words if isinstance(search, DeviceSearch) else ()
        self.new_words = {word: number for number, word in enumerate(words, self.known)}
        self._table = torch.zeros(0)

    def number(self, piece: Piece) -> int:
        """The token that a search would say for this piece."""
        return self._number(stored_token(piece))

    def _number(self, stored: int) -> int:
        return stored if stored >= 0 else self.new_words.setdefault(stored, self.known + len(self.new_words))

    def _new_words(self, device: torch.device) -> Tensor:
        """Their stored tokens, after one that stands for every known word."""
        if len(self._table) <= len(self.new_words):
            self._table = torch.tensor([UNKNOWN, *self.new_words], device=device)
        return self._table

    def start(self, regions: Regions) -> MemoryState:
        images_BG = regions.image_BG
        self._new_words(images_BG.device)
        said_BT = torch.full((len(regions), RECENT_WORDS), START, device=images_BG.device)
        image_B = torch.arange(len(regions), device=images_BG.device)
        return MemoryState(self.decoder.start(regions), images_BG, image_B, said_BT)

    def reorder(self, state: MemoryState, rows_R: Tensor) -> MemoryState:
        inner = self.decoder.reorder(state.inner, rows_R)
        return MemoryState(inner, state.images_BG, state.image_R[rows_R], state.said_RT[rows_R])

    def ask(self, queries_RD: np.ndarray, state: MemoryState) -> Neighbours:
        assert not isinstance(self.search, DeviceSearch)
        return self.search.search(queries_RD, self.mixing.k)

    def _neighbours(self, contexts_RH: Tensor, state: MemoryState) -> Found:
        queries_RD = self.transform(contexts_RH, state.images_BG[state.image_R], state.said_RT[:, :RECENT_WORDS])
        if isinstance(self.search, DeviceSearch):
            return self.search.search(queries_RD, self.mixing.k)
        found = self.ask(queries_RD.cpu().numpy(), state)
        tokens_RK = found.tokens_QK.copy()
        tokens_RK[tokens_RK < 0] = [self._number(word) for word in tokens_RK[tokens_RK < 0].tolist()]
        arrays = found.distances_QK, tokens_RK, found.entries_QK
        return Found(*(torch.tensor(array, device=queries_RD.device) for array in arrays))

    def step(self, state: MemoryState, tokens_R: Tensor) -> Step:
        # The model reads a new word as its unknown word, just as it did when the bank's keys were made.
        new_R = tokens_R >= self.known
        step = self.decoder.step(state.inner, tokens_R.masked_fill(new_R, UNKNOWN))
        stored_R = self._new_words(tokens_R.device)[(tokens_R - self.known + 1) * new_R].where(new_R, tokens_R)
        after = MemoryState(step.state, state.images_BG, state.image_R, torch.column_stack([stored_R, state.said_RT]))

        distances_RK, tokens_RK, entries_RK = self._neighbours(step.context_RH, after)
        distances_RK = distances_RK / self.transform.scale
        shares_RK = neighbour_shares(distances_RK, self.mixing.temperature)
        p_model_RK = model_probabilities(step.log_probs_RV, tokens_RK)
        weight_R1 = memory_weight(self.mixing, distances_RK, tokens_RK, shares_RK, p_model_RK)[:, None]

        # p = weight * p_memory + (1 - weight) * p_model. Only the neighbours' own tokens need the sum.
        model_RV, columns = step.log_probs_RV, self.known + len(self.new_words)
        mixed_RW = model_RV.new_zeros(len(model_RV), columns).scatter_add_(1, tokens_RK, shares_RK.to(model_RV))
        sums_RK = (weight_R1 * mixed_RW.gather(1, tokens_RK) + (1 - weight_R1) * p_model_RK).log()
        torch.add(model_RV, (-weight_R1).log1p().to(model_RV), out=mixed_RW[:, : self.known])
        mixed_RW[:, self.known :] = -torch.inf
        mixed_RW.scatter_(1, tokens_RK, sums_RK.to(mixed_RW))
        if self.mixing.weight == 1:
            # The floor is for the model's own words: a new word that no neighbour of this row offers stays impossible.
            mixed_RW[:, : self.known].clamp_(min=_LEAST_LOG_PROBABILITY)
        tensors = distances_RK, tokens_RK, entries_RK, shares_RK, weight_R1[:, 0]
        recall = Recall(tensors, model_RV if self.evidence else None)
        return Step(mixed_RW, step.context_RH, step.attention_RM, after, recall)
