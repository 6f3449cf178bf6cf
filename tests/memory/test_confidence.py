import json

import numpy as np
import pytest
from PIL import Image

from memcap_ray import Captioner
from memcap_ray.evaluation.review import review, word_errors
from memcap_ray.evaluation.truth import Measured
from memcap_ray.memory import confidence
from memcap_ray.memory.bank.edits import set_method
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.settings import Calibration
from memcap_ray.pipeline.memory import stored_settings


def test_word_overlap_is_the_f1_score_against_the_nearest_reference():
    assert confidence.word_overlap("Puma red shoes", ["A cap", "PUMA Men Black Shoes."]) == pytest.approx(4 / 7)


def test_the_fit_recovers_the_curve_that_made_the_data():
    random = np.random.default_rng(0)
    rows = [{"bias": 1.0, "near": near, "noise": noise} for near, noise in random.normal(3, 2, (4000, 2)).tolist()]
    truth = np.array([1 / (1 + np.exp(2 - 0.8 * row["near"])) for row in rows])
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    fitted = Calibration(coefficients=confidence.fit_logistic(columns, (random.random(4000) < truth).astype(float)))
    assert [confidence.confidence(fitted, row) for row in rows] == pytest.approx(truth, abs=0.05)


def test_less_of_a_signal_never_raises_the_confidence():
    columns = {"bias": np.ones(4), "support": np.array([0.2, 0.4, 0.6, 0.8])}
    assert confidence.fit_logistic(columns, np.array([0.9, 0.7, 0.3, 0.1]))["support"] == 0


def test_tuning_calibrates_the_confidence_to_the_share_of_right_words(model, own_bank, scenes, cli):
    cli("memory", "tune", own_bank, "--data", scenes.location, "--no-vote")
    examples = list(scenes.examples("val"))
    explained = Captioner.load(model.location, own_bank).explain(
        [example.image for example in examples], evidence=False
    )
    overlaps = [
        confidence.word_overlap(ours.caption, example.captions)
        for ours, example in zip(explained, examples, strict=True)
    ]
    assert np.mean([result.confidence for result in explained]) == pytest.approx(
        min(np.mean(overlaps), 13 / 14), abs=0.03
    )
    assert not any(result.unfamiliar for result in explained)


def test_the_model_speaks_alone_for_an_unfamiliar_image(model, own_bank, files, cli, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)).save(odd := tmp_path / "odd.png")
    captioner = Captioner.load(model.location, own_bank)
    memory, features = captioner._memory(), model.encode([model.load_image(source) for source in (odd, files[0])])
    [far], [near] = memory.similar_images(features, 1)
    calibration = Calibration(coefficients={"bias": 1}, familiar_from=(far.similarity + near.similarity) / 2)
    set_method(own_bank, stored_settings(Bank(own_bank)), {}, calibration)

    strange, usual = captioner.explain([odd, files[0]])
    assert (strange.unfamiliar, strange.confidence, usual.unfamiliar, usual.confidence) == (True, 0, False, 0.731)
    assert strange.caption == Captioner.load(model.location).caption(odd)
    assert not any(token.neighbours for word in strange.words for token in word.tokens)
    assert "holds nothing like" in cli("caption", odd, "--memory", own_bank).err
    assert json.loads(cli("caption", odd, "--memory", own_bank, "--json").out)["unfamiliar"] is True
    captioner.add([odd], ["Static."])
    assert not captioner.explain(odd).unfamiliar


def test_the_review_gives_quality_by_threshold_and_the_words_that_go_wrong():
    texts, references = ["red shoe", "red cap", "red cap", "blue hat"], [["red shoe"], ["blue cap"]] * 2
    captions = [Caption(text, confidence=sure) for text, sure in zip(texts, (0.9, 0.7, 0.7, 0.1), strict=True)]
    accepted = review(
        captions, references, Measured(np.array([1.0, 0, 0, 0]), np.ones(4), np.array([400.0, 100, 100, 0]))
    )["accepted"]
    assert [row["no_false_word"] for row in accepted] == [1 / 3, 1 / 4]
    assert accepted[1]["no_false_word_at_least"] == pytest.approx(1 - 0.95**0.25)
    assert [(level["confidence"], level["share"], level["CIDEr"]) for level in accepted] == [
        (0.7, 0.75, 200),
        (0.1, 1, 150),
    ]
    errors = word_errors(texts, references)
    assert {"word": "red", "times": 1, "of": 3} in errors["wrong_words"]
    assert {"word": "blue", "times": 1, "of": 2} in errors["missed_words"]


def test_a_word_from_the_images_facts_is_not_counted_as_wrong():
    errors = word_errors(["Boys Red Cap", "Boys Hat"], [["Kids Cap"], ["Hat"]], [{"gender": "Boys"}, {}])
    assert errors["wrong_words"] == [{"word": "boys", "times": 1, "of": 2}, {"word": "red", "times": 1, "of": 1}]
