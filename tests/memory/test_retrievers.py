"""The retriever contract: in process, on a device and over actors, each finds what brute force finds."""

import numpy as np
import pytest
import torch

from memcap_ray.cluster.shards.datastore import ShardActors
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import Datastore, LocalDatastore, _in_process
from memcap_ray.memory.retrieval.nearest_images import ImagePart, NearestImagesSearch
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.memory.retrieval.retrievers import DeviceRetriever, Queries, whole_bank_retriever
from memcap_ray.memory.retrieval.shard import Shard
from tests.memory.bank.helpers import QUERIES, entries, new_bank, rows, scenery, vector

KNOWN, LIVE = 1000, [record for record in scenery(12) if record.id != "3.jpg"]
IMAGES = unit(np.stack([vector(name, 4) for name in ("3.jpg", "p", "q", "r")]))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def no_image_part(images, device):
    return ImagePart(slice(0, 0), torch.zeros(images, 0, device=device))


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    """Two shards, a removed image, and words both inside and outside the vocabulary."""
    folder = new_bank(tmp_path_factory.mktemp("contract"), exact=True).location
    edits.add(folder, entries(*scenery(12)))
    edits.remove(folder, ["3.jpg"])
    return Bank(folder)


@pytest.fixture(
    scope="module",
    params=[
        "in process",
        "device",
        "device shards",
        pytest.param("actors", marks=pytest.mark.cluster),
        pytest.param("cuda", marks=needs_gpu),
    ],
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
    return datastore, whole_bank_retriever(datastore, device), device


@pytest.mark.parametrize("nearest_images", [None, 1, 3, 50])
@pytest.mark.parametrize("k", [1, 9, 200])
def test_a_retriever_finds_the_nearest_live_entries_and_says_whose_they_are(opened, k, nearest_images):
    datastore, retriever, device = opened
    if nearest_images:
        handles = [[image.handle for image in near] for near in datastore.similar_images(IMAGES, nearest_images)]
        search = NearestImagesSearch(datastore, handles, KNOWN, no_image_part(len(IMAGES), device))
    else:
        search = retriever.open(torch.tensor(IMAGES, device=device), KNOWN)
    image_R = torch.tensor([0, 3, 0, 2, 0, 3], device=device)  # in no order, and one image has finished
    neighbours = search.nearest(Queries(torch.tensor(QUERIES, device=device), image_R, image_R[:, None]), k)
    assert all(tensor.device.type == device.type for tensor in neighbours) and neighbours.tokens_RK.min() >= 0
    stored = search.vocabulary.stored(neighbours.tokens_RK).cpu().numpy()
    assert ((stored < 0) == (neighbours.tokens_RK >= KNOWN).cpu().numpy()).all()

    columns = QUERIES, image_R.tolist(), neighbours[0].cpu(), stored, neighbours[2].cpu().numpy()
    for query, image, distances, tokens, handles in zip(*columns, strict=True):
        searched = sorted(LIVE, key=lambda record: -unit(record.vector) @ IMAGES[image])[:nearest_images]
        truth = {
            (searched[row].id, searched[row].captions[caption], position, token): np.square(key - query).sum()
            for key, token, _, row, caption, position in rows(searched)
        }
        real = handles >= 0
        assert real.sum() == min(k, len(truth)) and distances[~real].isinf().all() and not tokens[~real].any()
        pairs = zip(datastore.describe(handles[real]), tokens[real], strict=True)
        named = [(source.image_id, source.caption, source.position, token) for source, token in pairs]
        assert len(set(named)) == len(named)
        np.testing.assert_allclose(distances[real], [truth[entry] for entry in named], rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(distances[real], sorted(truth.values())[:k], rtol=1e-4, atol=1e-5)


def test_an_empty_bank_has_no_nearest_images(tmp_path):
    search = NearestImagesSearch(LocalDatastore(new_bank(tmp_path)), [[], []], KNOWN, no_image_part(2, "cpu"))
    image_R = torch.tensor([0, 1])
    neighbours = search.nearest(Queries(torch.tensor(QUERIES[:2]), image_R, image_R[:, None]), 5)
    assert neighbours.distances_RK.isinf().all() and (neighbours.entries_RK == -1).all()
