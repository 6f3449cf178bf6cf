"""The one call into FAISS that passes a raw pointer, because its Python API has no equal that avoids a copy.

`pyproject.toml` caps FAISS's version for this file's sake. `tests/memory/test_index.py` checks the call.

Shapes: N keys, D key width.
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
