import numpy as np
import pyarrow as pa
import pytest
import ray.data

from memcap_ray.cluster.jobs.feeding import load_on_cluster
from memcap_ray.cluster.pool import run_on_pool
from memcap_ray.cluster.ray_runtime import RayRuntime
from memcap_ray.core.errors import InputError
from memcap_ray.encoders.builtin import BuiltinEncoder
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.runtime import Work
from memcap_ray.training.feed import Feed, load_here


@pytest.mark.parametrize(
    ("address", "amount", "encodes_pixels", "on_ray"),
    [
        ("local", 9, True, False),
        ("local", 10, False, True),
        ("auto", 9, False, False),
        ("auto", 1, True, True),
        ("auto", 0, True, False),
    ],
)
def test_where_work_runs(address, amount, encodes_pixels, on_ray, ray_cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)  # never joined, since the tests' own cluster is already up
    with RayRuntime().mapper(Work(amount, 10, 1000, encodes_pixels=encodes_pixels)) as mapper:
        assert mapper.is_remote == on_ray


def test_our_error_in_an_actor_arrives_as_its_one_message(ray_cluster, capfd):
    def missing_model(device):
        raise InputError("there is no model")

    with pytest.raises(InputError, match=r"^there is no model$"):
        list(run_on_pool(missing_model, [pa.table({"id": ["a"]})]))
    assert "Traceback" not in capfd.readouterr().err


def test_ray_data_feeds_the_same_batches_in_order_even_when_it_splits_blocks(ray_cluster, scenes, monkeypatch):
    monkeypatch.setattr("memcap_ray.training.feed.WINDOW_IMAGES", 24)
    monkeypatch.setattr(ray.data.DataContext.get_current(), "target_max_block_size", 20_000)
    feed = Feed(FeatureStore(scenes, BuiltinEncoder().fingerprint), list(scenes.examples("train")))
    windows = feed.epoch([0], 8, 0, 1)

    def contents(loader):
        return [[(batch.captions, list(map(vars, batch.features))) for batch in window] for window in loader(windows)]

    assert len(windows) == 4
    np.testing.assert_equal(contents(load_on_cluster), contents(load_here))

    windows[2].addresses[0] = windows[2].addresses[0]._replace(file="gone.parquet")
    with pytest.raises(InputError, match=r"gone\.parquet does not exist$"):
        contents(load_on_cluster)
