"""The retriever contract: in process, on a device and over actors, each finds what brute force finds."""

import numpy as np
import pytest
import torch

from memcap_ray.cluster.shards.datastore import ShardActors
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import Datastore, LocalDatastore, _in_process
from memcap_ray.memory.retrieval.retrievers import DeviceRetriever, Queries, retriever_for
from memcap_ray.memory.retrieval.shard import Shard
from tests.memory.bank.helpers import QUERIES, entries, new_bank, rows, scenery

KNOWN, LIVE = 1000, [one for one in scenery(12) if one.id != "3.jpg"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    """Two shards, a removed image, and words both inside and outside the vocabulary."""
    folder = new_bank(tmp_path_factory.mktemp("contract"), exact=True).location
    edits.add(folder, entries(*scenery(12)))
    edits.remove(folder, ["3.jpg"])
    return Bank(folder)


@pytest.fixture(
    scope="module", params=["in process", "device", "device shards", "actors", pytest.param("cuda", marks=needs_gpu)]
)
def opened(request, bank):
    """A datastore, a retriever of it, and the device that the model is on."""
    datastore, device = LocalDatastore(bank), torch.device("cuda" if request.param == "cuda" else "cpu")
    if request.param == "device":
        return datastore, DeviceRetriever.upload(datastore.local_blocks(), device), device
    if request.param == "device shards":
        datastore = Datastore(2, _in_process([Shard(bank, number, gpu=True) for number in range(2)]))
    if request.param == "actors":
        request.getfixturevalue("ray_cluster")
        datastore = ShardActors(bank.location, timeout=120).latest()
    return datastore, retriever_for(datastore, device), device


@pytest.mark.parametrize("k", [1, 9, 200])
def test_a_retriever_finds_the_nearest_live_entries_and_says_whose_they_are(opened, k):
    datastore, retriever, device = opened
    search = retriever.open(torch.ones(2, 4, device=device), KNOWN)
    image_R = torch.arange(len(QUERIES), device=device) % 2
    found = search.nearest(Queries(torch.tensor(QUERIES, device=device), image_R, image_R[:, None]), k)
    assert all(tensor.device.type == device.type for tensor in found) and found.tokens_RK.min() >= 0
    stored = search.vocabulary.stored(found.tokens_RK).cpu().numpy()
    assert ((stored < 0) == (found.tokens_RK >= KNOWN).cpu().numpy()).all()

    for query, distances, tokens, handles in zip(QUERIES, found[0].cpu(), stored, found[2].cpu().numpy(), strict=True):
        truth = {
            (LIVE[row].id, LIVE[row].captions[caption], position, token): np.square(key - query).sum()
            for key, token, _, row, caption, position in rows(LIVE)
        }
        real = handles >= 0
        assert real.sum() == min(k, len(truth)) and distances[~real].isinf().all() and not tokens[~real].any()
        pairs = zip(datastore.describe(handles[real]), tokens[real], strict=True)
        named = [(one.image_id, one.caption, one.position, token) for one, token in pairs]
        assert len(set(named)) == len(named)
        np.testing.assert_allclose(distances[real], [truth[one] for one in named], rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(distances[real], sorted(truth.values())[:k], rtol=1e-4, atol=1e-5)
