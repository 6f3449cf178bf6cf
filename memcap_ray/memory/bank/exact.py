"""Exact search of keys or image vectors, with numpy alone. A small bank needs nothing else.

A distance is computed from the stored key and the query alone, so it does not depend on how the bank is laid out.

Shapes: N keys, Q queries, C candidates, D key width, P (query, key) pairs.
"""

from typing import Any

import numpy as np

from memcap_ray.memory.bank.manifest import SearchBudget

Candidates = tuple[np.ndarray, np.ndarray]
"""Distances and rows, in no order. They include the k nearest. Padding has row -1 and an infinite distance."""

_SCORES_AT_ONCE = 1 << 23
_PAIRS_AT_ONCE = 256
"""Few enough to stay in the processor's cache."""
_ALONE = SearchBudget()


class ExactIndex:
    def __init__(self, keys_ND: np.ndarray) -> None:
        self.keys_ND = np.ascontiguousarray(keys_ND, np.float32)
        self.norms_N = np.einsum("nd,nd->n", self.keys_ND, self.keys_ND)
        self.longest = self.norms_N.max(initial=0)

    def selector(self, live_N: np.ndarray) -> Any:
        """Return the filter that makes `search` see only the live keys."""
        return np.where(live_N, self.norms_N, np.float32(np.inf))

    def search(self, queries_QD: np.ndarray, k: int, selector: Any = None, budget: SearchBudget = _ALONE) -> Candidates:
        """Return each query's k nearest keys, and every key that ties with the k-th."""
        norms_N = self.norms_N if selector is None else selector
        count = len(norms_N)
        step, last = max(1, _SCORES_AT_ONCE // count), min(k, count) - 1
        # BLAS rounds differently for different shapes, so it only shortlists, with a margin for its error.
        margins_Q = 1e-5 * (np.einsum("qd,qd->q", queries_QD, queries_QD) + self.longest)
        shortlist = [np.empty(0, np.int64)]
        for start in range(0, len(queries_QD), step):
            scores_QN = (-2 * queries_QD[start : start + step]) @ self.keys_ND.T
            scores_QN += norms_N
            limits_Q = np.partition(scores_QN, last, axis=1)[:, last] + margins_Q[start : start + step]
            limits_Q = np.minimum(limits_Q, np.finfo(np.float32).max)
            shortlist.append(np.flatnonzero(scores_QN <= limits_Q[:, None]) + start * count)
        query_P, key_P = np.divmod(np.concatenate(shortlist), count)
        distances_P = pair_distances(queries_QD, query_P, self.keys_ND, key_P)

        counts_Q = np.bincount(query_P, minlength=len(queries_QD))
        filled_QC = np.arange(counts_Q.max(initial=0)) < counts_Q[:, None]
        distances_QC = np.full(filled_QC.shape, np.inf, np.float32)
        rows_QC = np.full(filled_QC.shape, -1)
        distances_QC[filled_QC], rows_QC[filled_QC] = distances_P, key_P
        return distances_QC, rows_QC


def pair_distances(queries_QD: np.ndarray, query_P: np.ndarray, keys_ND: np.ndarray, key_P: np.ndarray) -> np.ndarray:
    """Return the squared distance of each pair of rows."""
    distances_P = np.empty(len(key_P), np.float32)
    for start in range(0, len(key_P), _PAIRS_AT_ONCE):
        pairs = slice(start, start + _PAIRS_AT_ONCE)
        gaps_PD = keys_ND[key_P[pairs]]
        gaps_PD -= queries_QD[query_P[pairs]]
        distances_P[pairs] = np.einsum("pd,pd->p", gaps_PD, gaps_PD)
    return distances_P
