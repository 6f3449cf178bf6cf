"""Mixing the nearest keys' next words into each step of a decoder (Fei's memory).

share of a neighbour = softmax(-distance / temperature)
p = weight * (the shares of the neighbours with this token) + (1 - weight) * p_model

Shapes: R rows, K neighbours, V the model's vocabulary, W that plus the bank's new words met so far, B images,
T tokens so far, H context width, G whole-image width, D key width, M regions.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memcap_ray.memory.keys import RECENT_WORDS, KeyTransform
from memcap_ray.memory.retrieval.retrievers import Queries, Search
from memcap_ray.models.decoder import Decoder, Regions, Step
from memcap_ray.text.lexicon import START, UNKNOWN

_MIN_LOG_PROBABILITY = math.log(1e-30)
"""At weight 1 most words have probability 0. This floor lets a search go on if every neighbour is banned."""


class Mix(NamedTuple):
    k: int
    temperature: float
    weight: float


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
    """One step's neighbours, their shares and the memory's weight, kept on the device."""

    tensors: tuple[Tensor, ...]
    model_RV: Tensor | None
    """The model's own log-probabilities. They are large, so they are kept only when evidence is wanted."""

    @cached_property
    def values(self) -> Recalled:
        """Copy the tensors to numpy. Call it once the search is over, since it waits for the device."""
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
    """Return the model's probability for each token, or 0 for a word outside its vocabulary."""
    known_RK = (tokens_RK >= 0) & (tokens_RK < log_probs_RV.shape[1])
    return log_probs_RV.gather(1, tokens_RK * known_RK).exp() * known_RK


class MemoryDecoder:
    """Wraps a decoder and mixes the neighbours into every step, for the one batch that `search` was opened for."""

    def __init__(
        self, decoder: Decoder, search: Search, transform: KeyTransform, mixing: Mix, evidence: bool = False
    ) -> None:
        self.decoder, self.search = decoder, search
        self.transform, self.mixing, self.evidence = transform, mixing, evidence
        self.waits_for_host = search.waits_for_host or getattr(decoder, "waits_for_host", False)

    def start(self, regions: Regions) -> MemoryState:
        images_BG = regions.image_BG
        said_BT = torch.full((len(regions), RECENT_WORDS), START, device=images_BG.device)
        image_B = torch.arange(len(regions), device=images_BG.device)
        return MemoryState(self.decoder.start(regions), images_BG, image_B, said_BT)

    def reorder(self, state: MemoryState, rows_R: Tensor) -> MemoryState:
        inner = self.decoder.reorder(state.inner, rows_R)
        return MemoryState(inner, state.images_BG, state.image_R[rows_R], state.said_RT[rows_R])

    def step(self, state: MemoryState, tokens_R: Tensor) -> Step:
        # The model reads a new word as its unknown word, just as it did when the bank's keys were made.
        vocabulary, known = self.search.vocabulary, self.search.vocabulary.known
        step = self.decoder.step(state.inner, tokens_R.masked_fill(tokens_R >= known, UNKNOWN))
        said_RT = torch.column_stack([vocabulary.stored(tokens_R), state.said_RT])
        after = MemoryState(step.state, state.images_BG, state.image_R, said_RT)

        keys_RD = self.transform(step.context_RH, state.images_BG[state.image_R], said_RT[:, :RECENT_WORDS])
        queries = Queries(keys_RD, state.image_R, said_RT)
        distances_RK, tokens_RK, entries_RK = self.search.nearest(queries, self.mixing.k)
        distances_RK = distances_RK / self.transform.scale
        shares_RK = neighbour_shares(distances_RK, self.mixing.temperature)
        p_model_RK = model_probabilities(step.log_probs_RV, tokens_RK)
        weight_R1 = self.mixing.weight * distances_RK[:, :1].isfinite().double()  # 0 where there is no neighbour

        # p = weight * p_memory + (1 - weight) * p_model. Only the neighbours' own tokens need the sum.
        model_RV, columns = step.log_probs_RV, len(vocabulary)
        mixed_RW = model_RV.new_zeros(len(model_RV), columns).scatter_add_(1, tokens_RK, shares_RK.to(model_RV))
        sums_RK = (weight_R1 * mixed_RW.gather(1, tokens_RK) + (1 - weight_R1) * p_model_RK).log()
        torch.add(model_RV, (-weight_R1).log1p().to(model_RV), out=mixed_RW[:, :known])
        mixed_RW[:, known:] = -torch.inf
        mixed_RW.scatter_(1, tokens_RK, sums_RK.to(mixed_RW))
        if self.mixing.weight == 1:
            # The floor is for the model's own words: a new word that no neighbour of this row offers stays impossible.
            mixed_RW[:, :known].clamp_(min=_MIN_LOG_PROBABILITY)
        tensors = distances_RK, tokens_RK, entries_RK, shares_RK, weight_R1[:, 0]
        recall = Recall(tensors, model_RV if self.evidence else None)
        return Step(mixed_RW, step.context_RH, step.attention_RM, after, recall)
