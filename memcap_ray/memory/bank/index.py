"""Approximate search of a large segment's keys or image vectors, by FAISS's inverted lists and a re-rank.

A distance is computed from the stored key and the query alone, so it is the one that exact search would give.

Shapes: N keys, Q queries, C candidates, D key width.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import faiss
import numpy as np
import pyarrow as pa
from filelock import Timeout

from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import digest
from memcap_ray.memory.bank.commits import writer_lock
from memcap_ray.memory.bank.exact import Candidates
from memcap_ray.memory.bank.faiss_internals import fp16_view
from memcap_ray.memory.bank.manifest import KEY_INDEX, SearchBudget, SegmentRecord
from memcap_ray.memory.bank.segments import KEYS, Segment

_KEYS_AT_ONCE = 16_384
_VECTORS_AT_ONCE = 512
_ALONE = SearchBudget()

# FAISS uses BLAS once the number of queries times their width reaches this. With its default, it picks a whole
# batch's lists without BLAS, which takes twice as long.
faiss.cvar.distance_compute_blas_threshold = 2048


class IvfIndex:
    """Inverted lists of 4-bit product codes give a shortlist, which the fp16 keys on disk then rank."""

    PROBES = 16
    SHORTLIST = 64
    """How many keys are ranked, or twice this shard's share of k if that is more.

    Captions scored measurably worse with a shorter list, or with fewer probes.
    """
    CODED_DIMS = 192
    CODE_BYTES = 48

    def __init__(self, codes: faiss.Index, keys_ND: np.ndarray) -> None:
        self.codes, self.keys_ND = codes, keys_ND
        self.check_rows: Callable[[np.ndarray], None] = lambda rows: None
        """Is given every row whose key a search has read, and raises if one is damaged."""
        self.lists = faiss.extract_index_ivf(codes).nlist
        self.refined = faiss.IndexRefine(codes, fp16_view(keys_ND))

    @classmethod
    def build(cls, keys_ND: np.ndarray) -> Self:
        count, width = keys_ND.shape
        lists = max(1, min(round(1.5 * math.sqrt(count)), count // 32))
        # The random rotation shares the variance out evenly among the codes, which keys joined from unlike parts need.
        rotation = f"PCAR{cls.CODED_DIMS}" if width > cls.CODED_DIMS else f"RR{cls.CODED_DIMS}"
        codes = faiss.index_factory(width, f"{rotation},IVF{lists},PQ{2 * cls.CODE_BYTES}x4fs")
        inverted = faiss.downcast_index(codes.index)
        inverted.cp.niter = inverted.pq.cp.niter = 5
        inverted.cp.min_points_per_centroid = inverted.pq.cp.min_points_per_centroid = 1
        stored = fp16_view(keys_ND)
        sample = np.random.default_rng(0).choice(count, min(count, 32 * lists), replace=False)
        codes.train(stored.reconstruct_batch(np.sort(sample)))
        for start in range(0, count, _KEYS_AT_ONCE):
            codes.add(stored.reconstruct_n(start, min(_KEYS_AT_ONCE, count - start)))
        return cls(codes, keys_ND)

    def to_bytes(self) -> bytes:
        return faiss.serialize_index(self.codes).tobytes()

    @classmethod
    def from_bytes(cls, data: bytes | memoryview, keys_ND: np.ndarray) -> Self | None:
        """None when this FAISS cannot read it, or it was made for other keys."""
        try:
            codes = faiss.deserialize_index(np.frombuffer(data, np.uint8))
        except RuntimeError:
            return None
        return cls(codes, keys_ND) if (codes.ntotal, codes.d) == keys_ND.shape else None

    def selector(self, live_N: np.ndarray) -> faiss.IDSelector:
        """Return the filter that makes `search` see only the live keys."""
        return faiss.IDSelectorBitmap(np.packbits(live_N, bitorder="little"))

    def effort(self, k: int, budget: SearchBudget) -> tuple[int, int]:
        """Return how many lists to probe, and how many of their keys to rank."""
        share = min(1, (2 / budget.large_segments) ** 0.75)
        return max(4, round(share * self.PROBES)), math.ceil(max(share * self.SHORTLIST, 2 * k / budget.shards))

    def search(self, queries_QD: np.ndarray, k: int, selector: Any = None, budget: SearchBudget = _ALONE) -> Candidates:
        """It may give fewer than k candidates, if the other shards will make up the number."""
        probes, shortlist = self.effort(k, budget)
        k = min(k, shortlist)

        def probe(queries_QD: np.ndarray) -> Candidates:
            scan = faiss.SearchParametersIVF(nprobe=min(probes, self.lists), sel=selector)
            settings = faiss.IndexRefineSearchParameters(k_factor=1, base_index_params=scan)
            distances_QC, rows_QC = self.refined.search(queries_QD, shortlist, params=settings)
            self.check_rows(rows_QC)  # the whole shortlist, since damage can push a near key out of the best k
            return distances_QC[:, :k], rows_QC[:, :k]

        distances_QK, rows_QK = probe(queries_QD)
        # The nearest lists may be short, or mostly removed: look further until k live keys are found.
        while probes < self.lists and len(short := np.flatnonzero(rows_QK[:, -1] < 0)):
            probes *= 4
            distances_QK[short], rows_QK[short] = probe(queries_QD[short])
        return np.where(rows_QK >= 0, distances_QK, np.float32(np.inf)), rows_QK


_CHECKSUM_LENGTH = len(digest())


def indexed_vectors(segment: Segment, kind: str) -> np.ndarray:
    """Return what an index of this kind searches: the segment's keys, or its whole-image vectors at length 1."""
    return segment.keys() if kind == KEY_INDEX else _fp16_unit_vectors(segment.images(["vector"])["vector"])


def _fp16_unit_vectors(column: pa.ChunkedArray) -> np.ndarray:
    """Return what `unit_vectors` does, but in fp16.

    A large bank would load twice as slowly through that function, which makes float32 copies of the whole column.
    """
    width = len(column[0].as_py()) // 2
    fp16, units_ND = faiss.ScalarQuantizer(width, faiss.ScalarQuantizer.QT_fp16), np.empty((len(column), width), "f2")
    for start in range(0, len(column), _VECTORS_AT_ONCE):
        stored = b"".join(column[start : start + _VECTORS_AT_ONCE].to_pylist())
        vectors_CD = fp16.decode(np.frombuffer(stored, np.uint8).reshape(-1, 2 * width))
        faiss.normalize_L2(vectors_CD)
        units_ND[start : start + _VECTORS_AT_ONCE] = fp16.compute_codes(vectors_CD).view("f2")
    return units_ND


def write_index(segment: Segment, kind: str, built: IvfIndex) -> None:
    # FAISS can crash on a damaged file, and ignores whatever follows an index: so the checksum follows it. It covers
    # the segment's name, since another segment's index would load and give wrong neighbours.
    data = built.to_bytes()
    segment.file(kind).write_bytes(data + digest(data, segment.name).encode())


def load_index(segment: Segment, record: SegmentRecord, kind: str) -> IvfIndex:
    """Read a segment's key index or image index. Each is only a cache, so an unreadable one is built again."""
    vectors_ND, file = indexed_vectors(segment, kind), segment.file(kind)
    with suppress(InputError):
        data = memoryview(file.read_bytes())
        body, checksum = data[:-_CHECKSUM_LENGTH], data[-_CHECKSUM_LENGTH:]
        intact = digest(body, segment.name).encode() == checksum or (
            not record.key_checksums and digest(body).encode() == checksum  # as formats 1 and 2 wrote it
        )
        if intact and (loaded := IvfIndex.from_bytes(body, vectors_ND)):
            return loaded
    log.info("Indexing %d vectors, since %s is missing or damaged", len(vectors_ND), file)
    if kind == KEY_INDEX:
        segment.verified(KEYS)
    built = IvfIndex.build(vectors_ND)
    # A read-only or busy bank is left alone, and so is a segment that a compaction has just deleted.
    with suppress(OSError, Timeout, MemcapError), writer_lock(segment.folder.parent).acquire(timeout=0):
        if segment.file(KEYS).exists():
            write_index(segment, kind, built)
    return built
