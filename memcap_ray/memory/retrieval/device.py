"""Exact search of keys that lie on a GPU: the model's own, or a shard actor's.

Shapes: N keys, Q queries, C candidates, D key width.
"""

import numpy as np
import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 28
_MARGIN = 32
"""This many candidates are picked beyond k, since half-precision scores may rank the nearest a little wrongly."""


class DeviceIndex:
    """Holds fp16 keys, and scales queries so that their products fit fp16 too."""

    def __init__(self, keys_ND: np.ndarray, device: torch.device | None = None) -> None:
        device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        chunks = np.array_split(keys_ND, 1 + len(keys_ND) // 65_536)
        self.keys_ND = torch.empty(keys_ND.shape, dtype=torch.float16, device=device)
        norms = []
        for chunk, place in zip(chunks, self.keys_ND.split([len(chunk) for chunk in chunks]), strict=True):
            norms.append(place.copy_(torch.tensor(chunk)).float().square().sum(1))
        self.norms_N = torch.cat(norms)
        self.scale = 1 / max(float(self.norms_N.max()), 1e-3)

    def selector(self, live_N: np.ndarray) -> Tensor:
        """Return the filter that makes a search see only the live keys."""
        return torch.tensor(live_N, device=self.keys_ND.device)

    def search(
        self, queries_QD: np.ndarray, k: int, selector: Tensor | None = None, budget: object = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `ExactIndex.search`, for a shard."""
        live_N = torch.ones_like(self.norms_N, dtype=torch.bool) if selector is None else selector
        distances_QC, rows_QC = self.candidates(torch.tensor(queries_QD, device=live_N.device), k, live_N)
        return distances_QC.cpu().numpy(), rows_QC.where(distances_QC.isfinite(), -1).cpu().numpy()

    def candidates(self, queries_QD: Tensor, k: int, live_N: Tensor) -> tuple[Tensor, Tensor]:
        """Return the exact distances and the rows of candidates that include the k nearest.

        A key that is not live has an infinite distance.
        """
        scaled_QD = (-2 * self.scale * queries_QD).half()
        bias_N = (self.scale * self.norms_N).half().where(live_N, torch.inf)
        step, rows = max(k + _MARGIN, _SCORES_AT_ONCE // len(queries_QD)), []
        for start in range(0, len(bias_N), step):
            scores_QN = torch.addmm(bias_N[start : start + step], scaled_QD, self.keys_ND[start : start + step].T)
            rows.append(start + scores_QN.topk(min(k + _MARGIN, scores_QN.shape[1]), largest=False, sorted=False)[1])
        rows_QC = torch.cat(rows, 1)
        distances_QC = (self.keys_ND[rows_QC] - queries_QD[:, None]).square().sum(2)
        return distances_QC.where(live_N[rows_QC], torch.inf), rows_QC
