"""Which of the tuned methods wins."""

import numpy as np

from memcap_ray.evaluation.race import winner_of
from memcap_ray.evaluation.tuning import Trial
from memcap_ray.methods import settings_of
from memcap_ray.metrics.cider import bounded

NOISY, STEADY = np.tile([0.0, 100.0], 20), np.full(40, 45.0)


def winner(**ciders):
    return winner_of([Trial(settings_of(name, {}), [cider_I]) for name, cider_I in ciders.items()]).settings.METHOD


def test_a_few_lucky_images_do_not_win_it():
    assert NOISY.mean() > STEADY.mean() and winner(copying=NOISY, ngram=STEADY) == "ngram"


def test_a_method_whose_cider_is_significantly_lower_cannot_win():
    assert winner(copying=10 * NOISY, ngram=STEADY) == "copying"


def test_a_far_higher_cider_settles_a_near_tie_but_not_a_clear_lead():
    steady, two_matches = np.tile([10.0, 40.0], 12), np.zeros(24)
    two_matches[:2] = 700
    assert winner(mixture=steady, ngram=two_matches) == "mixture"
    close = two_matches + np.tile([20.0, 4.0], 12)
    assert bounded(steady).mean() > bounded(close).mean() and winner(mixture=steady, ngram=close) == "ngram"


def test_a_constant_caption_wins_whenever_it_scores_best():
    assert winner(constant=STEADY + 1, sentences=STEADY, ngram=0.9 * NOISY) == "constant"
