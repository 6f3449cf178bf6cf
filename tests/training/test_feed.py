from itertools import chain

import numpy as np
import pytest

from memcap_ray import InputError
from memcap_ray.encoders.builtin import BuiltinEncoder
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.training import feed
from memcap_ray.training.feed import Feed


@pytest.fixture
def make_feed(scenes, monkeypatch):
    monkeypatch.setattr(feed, "WINDOW_IMAGES", 32)
    return lambda count: Feed(FeatureStore(scenes, BuiltinEncoder().fingerprint), list(scenes.examples())[:count])


def batches(windows):
    for window in windows:
        yield from np.split([address.row for address in window.addresses], np.cumsum(window.sizes)[:-1])


@pytest.mark.parametrize(
    ("images", "batch", "workers"), [(101, 16, 1), (101, 16, 2), (101, 7, 3), (5, 8, 2), (9, 1, 4)]
)
def test_every_image_comes_once_and_no_worker_runs_out(make_feed, images, batch, workers):
    feed = make_feed(images)
    shares = [list(batches(feed.epoch([0], batch, rank, workers))) for rank in range(workers)]
    assert {len(share) for share in shares} == {feed.steps(batch, workers)}
    assert all(len(rows) for share in shares for rows in share)
    assert sorted(np.concatenate(list(chain(*shares)))) == list(range(images))
    assert sorted(
        row for rank in range(workers) for rows, _ in feed.in_order(4, rank, workers) for row in rows
    ) == list(range(images))


def test_the_order_depends_on_the_seed_and_not_on_the_workers_or_a_resume(make_feed):
    feed = make_feed(101)

    def joined(seed, workers, skip=0):
        shares = (batches(feed.epoch([seed], 16, rank, workers, skip)) for rank in range(workers))
        return [set(np.concatenate(parts)) for parts in zip(*shares, strict=True)]

    assert joined(0, 1) == joined(0, 2) == joined(0, 8) != joined(1, 1)
    assert joined(0, 2, skip=3) == joined(0, 2)[3:]


def test_more_workers_than_images_is_refused(make_feed):
    with pytest.raises(InputError, match="3 workers cannot share 2"):
        make_feed(2).steps(8, 3)
