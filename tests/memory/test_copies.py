"""A correction answers for its picture's copies, and never for a picture with another word, digit or logo."""

from pathlib import Path
from random import Random

import matplotlib
import pytest

from benchmarks.lookalikes import Outcome, pairs, try_pair
from memcap_ray import Captioner

PORTRAIT = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def failures(captioner, photos, count):
    random = Random(0)
    outcomes = {pair.description: try_pair(captioner, pair, random) for pair in pairs(photos, count, random)}
    return {description: outcome for description, outcome in outcomes.items() if outcome != Outcome(0, 0, False)}


@pytest.mark.parametrize("photos", [[], [PORTRAIT]], ids=["drawn", "photo"])
def test_copies_take_and_a_changed_label_neither_gets_nor_replaces_the_correction(model, own_bank, photos):
    assert failures(Captioner.load(model.source, own_bank), photos, 9) == {}


@pytest.mark.shared_data
def test_the_same_holds_on_shop_photos(model, own_bank, shared_data):
    photos = sorted((shared_data / "products").rglob("*.jpg"))
    assert failures(Captioner.load(model.source, own_bank), photos, 9) == {}
