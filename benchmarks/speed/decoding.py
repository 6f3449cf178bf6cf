"""Beam-3 decoding from stored features: with the bank's index, against one exact FAISS index."""

import time
from collections.abc import Iterator
from dataclasses import replace

import faiss
import numpy as np

import memcap_ray.memory.bank.index  # noqa: F401  # it has FAISS use BLAS for all but the smallest batches
from benchmarks.speed.stored import open_run, searching
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.inference import caption_features
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.datastore import Datastore, LocalDatastore
from memcap_ray.memory.retrieval.neighbours import Hits
from memcap_ray.metrics.cider import cider
from memcap_ray.metrics.coco import paired_bootstrap
from memcap_ray.pipeline.splits import open_split

IMAGES = 500


class OneFlatIndex(Datastore):
    def __init__(self, search: LocalDatastore) -> None:
        super().__init__(len(search.shards), search._call)
        self.bank = search.bank
        self.index = faiss.IndexFlatL2(search.bank.manifest.word_index.key_width)
        tokens, entries = [], []
        for first, block in search.local_blocks():
            rows = np.flatnonzero(block.searched_I[block.entries().image_N])
            self.index.add(block.stored_keys().keys_ND[rows].astype(np.float32))
            tokens.append(block.entries().tokens(rows))
            entries.append(first + rows)
        self.tokens, self.entries = np.concatenate(tokens), np.concatenate(entries)

    def search(self, queries: np.ndarray, k: int) -> Hits:
        distances, rows = self.index.search(queries, k)
        return Hits(distances, rows, self.tokens[rows], self.entries[rows])


def measure(setup: Setup) -> Iterator[Row]:
    model, bank, dataset = open_run(setup)
    split, search = open_split(model, dataset, "val", IMAGES), LocalDatastore(bank)
    features, config = next(split.features(IMAGES)), DecodeConfig(**model.manifest.decode | {"beam": 3})
    mixing = searching(bank)
    memory = Memory.of(model, bank, search).using(mixing)

    def captions(memory: Memory | None) -> list[str]:
        return [caption.caption for caption in caption_features(model, features, config, memory)]

    [ours] = race(lambda: captions(memory), rounds=3)
    exact, started = replace(memory, datastore=OneFlatIndex(search)), time.perf_counter()
    truth = captions(exact)
    flat = time.perf_counter() - started
    yield Row("Speed-up over one exact Flat index", flat / ours, against(ours, flat))
    fast, slow = (cider(texts, split.references) for texts in (captions(memory), truth))
    _, low, high = paired_bootstrap(slow, fast)
    detail = f"{fast.mean():.1f} against {slow.mean():.1f} on validation; interval {low:+.1f} to {high:+.1f}"
    yield Row("CIDEr lost to exact search", float(slow.mean() - fast.mean()), detail)
