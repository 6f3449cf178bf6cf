import threading
import weakref

import numpy as np
import pytest

from memcap_ray.memory.bank import gpu_index
from memcap_ray.memory.bank.exact import ExactIndex, pair_distances
from memcap_ray.memory.bank.faiss_internals import fp16_view
from memcap_ray.memory.bank.gpu_index import GpuIvfIndex
from memcap_ray.memory.bank.index import IvfIndex

UPGRADE = "this FAISS has changed: update memcap_ray/memory/bank/faiss_internals.py"


def clustered(count, width, seed):
    centres = np.random.default_rng(0).normal(size=(40, width))
    random = np.random.default_rng(seed)
    return (centres[random.integers(40, size=count)] + 0.5 * random.normal(size=(count, width))).astype(np.float16)


def distances(queries, keys):
    return np.array([np.square(keys.astype(np.float64) - query).sum(1) for query in queries])


def test_faiss_internals_view_mapped_keys_without_copying_them(tmp_path):
    keys = np.memmap(tmp_path / "keys", np.float16, "w+", shape=(50, 8))
    view = fp16_view(np.memmap(tmp_path / "keys", np.float16, "r", shape=(50, 8)))  # only the view holds this mapping
    keys[:] = clustered(50, 8, 1)
    np.testing.assert_array_equal(view.reconstruct_n(0, 50), keys, UPGRADE)


def test_faiss_internals_measure_pairs_of_rows():
    queries, keys = clustered(3, 8, 1).astype(np.float32), clustered(5, 8, 2).astype(np.float32)
    query_rows, key_rows = np.array([0, 2, 2]), np.array([4, 0, 3])
    measured = pair_distances(queries, query_rows, keys, key_rows)
    np.testing.assert_allclose(measured, distances(queries, keys)[query_rows, key_rows], 1e-5, err_msg=UPGRADE)


def test_exact_search_is_right_where_blas_cannot_tell_keys_apart():
    random = np.random.default_rng(0)
    keys = (300 + random.normal(size=(500, 64))).astype(np.float16)
    queries = keys[:10].astype(np.float32) + 0.1
    measured = np.sort(ExactIndex(keys).search(queries, 5)[0])[:, :5]
    np.testing.assert_allclose(measured, np.sort(distances(queries, keys))[:, :5], rtol=1e-5)


@pytest.mark.parametrize("width", [3, 37, 258])
def test_an_index_has_good_recall_and_true_distances_at_any_width(width):
    keys, queries = clustered(2000, width, 1), clustered(30, width, 2).astype(np.float32)
    built = IvfIndex.from_bytes(IvfIndex.build(keys).to_bytes(), keys)
    measured, rows = built.search(queries, 16)
    true = distances(queries, keys)

    np.testing.assert_allclose(measured, np.take_along_axis(true, rows, 1), rtol=1e-4)
    assert (measured <= np.sort(true)[:, 15:16] * 1.0001).mean() > 0.85
    assert IvfIndex.from_bytes(built.to_bytes(), keys[1:]) is None


@pytest.mark.parametrize("live_share", [1, 0.7, 0.01])
@pytest.mark.parametrize("width", [37, 258])
def test_the_gpus_lists_find_as_much_as_the_stored_ones_and_never_a_removed_key(width, live_share):
    keys, queries = clustered(3000, width, 1), clustered(30, width, 2).astype(np.float32)
    live = np.random.default_rng(0).random(len(keys)) < live_share
    true, stored = np.where(live, distances(queries, keys), np.inf), IvfIndex.build(keys)
    recalls = []
    for index in (stored, GpuIvfIndex(stored)):
        measured, rows = index.search(queries, 16, None if live.all() else index.selector(live))
        assert live[rows].all() and (rows >= 0).all()
        np.testing.assert_allclose(measured, np.take_along_axis(true, rows, 1), rtol=1e-4)
        recalls.append((measured <= np.sort(true)[:, 15:16] * 1.0001).mean())
    assert recalls[1] >= recalls[0] > 0.85


def test_a_gpu_index_is_not_freed_while_another_thread_uses_the_gpu():
    keys = np.random.default_rng(0).standard_normal((256, 16)).astype(np.float16)
    held = [GpuIvfIndex(IvfIndex.build(keys))]
    lists, freeing = weakref.ref(held[0].moved), threading.Thread(target=held.clear)
    with gpu_index._in_use:
        freeing.start()
        freeing.join(0.2)
        assert lists() is not None
    freeing.join()
    assert lists() is None
