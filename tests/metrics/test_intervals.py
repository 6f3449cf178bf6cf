import numpy as np
import pytest

from memcap_ray.metrics.coco import paired_bootstrap


def test_the_interval_is_paired_seeded_and_near_the_normal_one():
    rng = np.random.default_rng(0)
    baseline, gains = rng.normal(60, 50, 400), rng.normal(2, 5, 400)
    interval = paired_bootstrap(baseline + gains, baseline, resamples=3000)
    margin = 1.96 * gains.std() / 20
    assert interval == pytest.approx((gains.mean(), gains.mean() - margin, gains.mean() + margin), abs=0.04)
    assert interval == paired_bootstrap(baseline + gains, baseline, resamples=3000)


def test_scores_of_different_images_are_refused():
    with pytest.raises(ValueError, match="each image"):
        paired_bootstrap([1, 2], [1])
