"""Exact search of keys that lie on the model's own GPU, so that a word's neighbours never visit the host.

Shapes: N keys, Q queries, C candidates, K neighbours, D key width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 28
_MARGIN = 32
"""More candidates than k, since they are picked by half-precision scores."""


class Found(NamedTuple):
    """As `Neighbours`, in tensors."""

    distances_QK: Tensor
    tokens_QK: Tensor
    entries_QK: Tensor


class DeviceKeys:
    """Some keys, scaled so that their products fit fp16."""

    def __init__(self, keys_ND: np.ndarray, device: torch.device) -> None:
        chunks = np.array_split(keys_ND, 1 + len(keys_ND) // 65_536)
        self.keys_ND = torch.empty(keys_ND.shape, dtype=torch.float16, device=device)
        norms = []
        for chunk, place in zip(chunks, self.keys_ND.split([len(chunk) for chunk in chunks]), strict=True):
            norms.append(place.copy_(torch.tensor(chunk)).float().square().sum(1))
        self.norms_N = torch.cat(norms)
        self.scale = 1 / max(float(self.norms_N.max()), 1e-3)

    def search(self, queries_QD: Tensor, k: int, live_N: Tensor) -> tuple[Tensor, Tensor]:
        """True distances, infinite for a key that is not live, and rows. They include the k nearest."""
        scaled_QD = (-2 * self.scale * queries_QD).half()
        bias_N = (self.scale * self.norms_N).half().where(live_N, torch.inf)
        step, rows = max(k + _MARGIN, _SCORES_AT_ONCE // len(queries_QD)), []
        for start in range(0, len(bias_N), step):
            scores_QN = torch.addmm(bias_N[start : start + step], scaled_QD, self.keys_ND[start : start + step].T)
            rows.append(start + scores_QN.topk(min(k + _MARGIN, scores_QN.shape[1]), largest=False, sorted=False)[1])
        rows_QC = torch.cat(rows, 1)
        distances_QC = (self.keys_ND[rows_QC] - queries_QD[:, None]).square().sum(2)
        return distances_QC.where(live_N[rows_QC], torch.inf), rows_QC


class Part(NamedTuple):
    keys: DeviceKeys
    stored_N: np.ndarray
    live_N: np.ndarray
    first_entry: int
    """The handle of its first key; the others' follow."""


class DeviceSearch:
    def __init__(self, parts: Sequence[Part], vocabulary_size: int, device: torch.device) -> None:
        new = np.unique(np.concatenate([part.stored_N[part.stored_N < 0] for part in parts]))
        self.new_words: list[int] = new.tolist()
        """Every stored token outside the vocabulary. They are numbered in this order, after it."""
        self._parts = []
        for keys, stored_N, live_N, first in parts:
            tokens_N = np.where(stored_N < 0, vocabulary_size + new.searchsorted(stored_N), stored_N)
            self._parts.append(
                (keys, torch.tensor(tokens_N, device=device), torch.tensor(live_N, device=device), first)
            )

    def search(self, queries_QD: Tensor, k: int) -> Found:
        """Tokens are numbered as the search numbers them."""
        found = []
        for keys, tokens_N, live_N, first in self._parts:
            distances_QC, rows_QC = keys.search(queries_QD, k, live_N)
            found.append((distances_QC, tokens_N[rows_QC], first + rows_QC))
        distances_QC, tokens_QC, entries_QC = (torch.cat(column, 1) for column in zip(*found, strict=True))
        distances_QK, best_QK = distances_QC.topk(min(k, distances_QC.shape[1]), largest=False)
        real_QK = distances_QK.isfinite()
        tokens_QK, entries_QK = tokens_QC.gather(1, best_QK), entries_QC.gather(1, best_QK)
        return Found(distances_QK, tokens_QK.where(real_QK, 0), entries_QK.where(real_QK, -1))
