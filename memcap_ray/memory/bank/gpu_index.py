"""A large segment's inverted lists on a shard's GPU.

The stored index has 4-bit codes for a CPU's vector instructions, which FAISS cannot move. So its rotation and its lists
are kept, and the vectors are coded again, a byte a dimension, as a `GpuIndexIVFScalarQuantizer`. The fp16 keys still
rank the shortlist, so a distance is the same as on the CPU.

Shapes: N keys, Q queries, C candidates, D key width, P (query, key) pairs.
"""

import math
import threading
from functools import cache
from typing import Any

import faiss
import numpy as np

from memcap_ray.memory.bank.exact import Candidates, pair_distances
from memcap_ray.memory.bank.faiss_internals import fp16_view
from memcap_ray.memory.bank.index import IvfIndex
from memcap_ray.memory.bank.manifest import SearchBudget

MAX_RESULTS = 2048
"""FAISS returns no more from a GPU."""
_KEYS_AT_ONCE = 16_384
_SCRATCH_BYTES = 1 << 28
"""FAISS's default is 1.5 GB for each process, and several shard actors may share a GPU."""
_ALONE = SearchBudget()
_in_use = threading.RLock()
"""FAISS's GPU resources serve one thread at a time, and a shard loads the next version beside its searches.

It is reentrant because the garbage collector may free an index in a thread that holds it.
"""


def faiss_has_gpu() -> bool:
    return bool(faiss.get_num_gpus())


@cache
def _resources() -> Any:
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(_SCRATCH_BYTES)
    return resources


class GpuIvfIndex(IvfIndex):
    """An `IvfIndex` whose lists are on a GPU. With no GPU they stay on the CPU, so that tests can compare the two."""

    def __init__(self, stored: IvfIndex) -> None:
        super().__init__(stored.codes, stored.keys_ND)
        self.rotation, self.keys = stored.codes.chain.at(0), fp16_view(self.keys_ND)
        centroids = faiss.clone_index(faiss.extract_index_ivf(stored.codes).quantizer)
        self.moved = faiss.IndexIVFScalarQuantizer(centroids, centroids.d, self.lists, faiss.ScalarQuantizer.QT_8bit)
        count = len(self.keys_ND)
        sample = np.linspace(0, count - 1, min(count, _KEYS_AT_ONCE)).astype(np.int64)
        self.moved.train(self.rotation.apply(self.keys.reconstruct_batch(sample)))  # only each dimension's range
        if faiss_has_gpu():
            with _in_use:
                self.moved = faiss.index_cpu_to_gpu(_resources(), 0, self.moved)
        for start in range(0, count, _KEYS_AT_ONCE):
            rotated = self.rotation.apply(self.keys.reconstruct_n(start, min(_KEYS_AT_ONCE, count - start)))
            with _in_use:
                self.moved.add(rotated)

    def __del__(self) -> None:
        with _in_use:  # freeing the lists returns their memory to the shared resources
            vars(self).pop("moved", None)

    def selector(self, live_N: np.ndarray) -> Any:
        """Return the live keys, their share, and the CPU's filter.

        FAISS cannot filter on a GPU, so `search` fetches more candidates and drops the removed ones.
        """
        return live_N, float(live_N.mean()), super().selector(live_N)

    def search(self, queries_QD: np.ndarray, k: int, selector: Any = None, budget: SearchBudget = _ALONE) -> Candidates:
        live_N, live_share, on_cpu = selector or (None, 1.0, None)
        probes, shortlist = self.effort(k, budget)
        k, fetched = min(k, shortlist), math.ceil(shortlist / max(live_share, 1e-6))
        if fetched > MAX_RESULTS:
            return super().search(queries_QD, k, on_cpu, budget)
        scan = faiss.SearchParametersIVF(nprobe=min(probes, self.lists))
        rotated = self.rotation.apply(queries_QD)
        with _in_use:
            rows_QC = self.moved.search(rotated, fetched, params=scan)[1]
        if live_N is not None:
            rows_QC[~live_N[rows_QC]] = -1
        self.check_rows(rows_QC)

        distances_QC = np.full(rows_QC.shape, np.inf, np.float32)
        (query_P, place_P) = np.nonzero(rows_QC >= 0)
        rows, key_P = np.unique(rows_QC[query_P, place_P], return_inverse=True)
        keys_CD = self.keys.reconstruct_batch(rows)
        distances_QC[query_P, place_P] = pair_distances(queries_QD, np.ascontiguousarray(query_P), keys_CD, key_P)
        best_QK = np.argsort(distances_QC, axis=1, kind="stable")[:, :k]
        distances_QK, rows_QK = (np.take_along_axis(values_QC, best_QK, 1) for values_QC in (distances_QC, rows_QC))
        # A query whose lists are short, or mostly removed, goes to the stored index, which filters as it searches.
        if len(short := np.flatnonzero(rows_QK[:, -1] < 0)):
            distances_QK[short], rows_QK[short] = super().search(queries_QD[short], k, on_cpu, budget)
        return distances_QK, rows_QK
