"""The two calls into FAISS that pass raw pointers, because its Python API has no equal that avoids a copy.

`pyproject.toml` caps FAISS's version for this file's sake. `tests/memory/test_index.py` checks both calls.

Shapes: N keys, Q queries, D key width, P (query, key) pairs.
"""

import faiss
import numpy as np


def fp16_view(keys_ND: np.ndarray) -> faiss.Index:
    """Return a flat index that reads these fp16 keys where they lie, many times faster than numpy converts them.

    `IO_FLAG_MMAP_IFC` and `ZeroCopyIOReader` make the same view, but only of keys stored in FAISS's own file format.
    """
    index = faiss.IndexScalarQuantizer(keys_ND.shape[1], faiss.ScalarQuantizer.QT_fp16)
    raw = keys_ND.view(np.uint8)
    index.codes = faiss.MaybeOwnedVectorUInt8.create_view(faiss.swig_ptr(raw), raw.size, index.codes.owner)
    index.ntotal = len(keys_ND)
    index.referenced_objects = [raw]  # the view's owner is empty, so this is what keeps the keys alive
    return index


def pair_distances(queries_QD: np.ndarray, query_P: np.ndarray, keys_ND: np.ndarray, key_P: np.ndarray) -> np.ndarray:
    """Return the squared distance of each pair of rows. Vectors are contiguous float32, and rows int64."""
    distances_P = np.empty(len(key_P), np.float32)
    pointers = map(faiss.swig_ptr, (queries_QD, query_P, keys_ND, key_P, distances_P))
    faiss.pairwise_indexed_L2sqr(keys_ND.shape[1], len(key_P), *pointers)
    return distances_P
