import json
from dataclasses import replace

import numpy as np
import pytest

from memcap_ray import Captioner
from memcap_ray.evaluation.config import TuneConfig
from memcap_ray.evaluation.controls import best_constant_caption, best_copying, consensus_captions, shuffled
from memcap_ray.evaluation.scoring import caption_split, evaluate
from memcap_ray.evaluation.tuning import Tuner
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.metrics.cider import cider
from tests.support import make_bank, split_of


def test_evaluate_gives_what_score_gives_for_its_predictions(model, bank, scenes, cli, tmp_path):
    given = "--model", model.location, "--memory", bank, "--data", scenes.location, "--out", tmp_path
    scores = json.loads(cli("evaluate", *given, "--json", "--no-meteor").out)
    examples = list(scenes.examples("test"))
    captions = Captioner.load(model.location, bank).caption([one.image for one in examples])
    assert json.loads((tmp_path / "predictions.json").read_text()) == [
        {"image_id": one.id, "caption": text} for one, text in zip(examples, captions, strict=True)
    ]
    assert scores["CIDEr"] == pytest.approx(cider(captions, [one.captions for one in examples]).mean())
    assert scores["gain"]["CIDEr"] == pytest.approx(scores["CIDEr"] - scores["no_memory"]["CIDEr"])
    assert scores["gain"]["interval"][0] <= scores["gain"]["CIDEr"] <= scores["gain"]["interval"][1]
    assert scores["CIDEr"] > max(scores["controls"].values())
    assert scores["controls"].keys() == {"nearest_images", "best_constant", "shuffled_images"}
    assert scores["diagnostics"]["distinct_captions"] == len(set(captions)) / len(captions)
    assert (scores["in_bank"], scores["warnings"]) == (0, [])


def test_images_that_are_in_the_bank_get_a_warning(model, bank, scenes):
    split = split_of(model, scenes)
    split.examples[:3] = list(scenes.examples("train"))[:3]
    warnings = evaluate(model, split, Memory.of(model, Bank(bank)), meteor=False).scores["warnings"]
    assert "3 of the 12 evaluated images are in the bank, which inflates the scores" in warnings


def test_the_controls():
    dogs = [["a dog runs on grass", "a brown dog runs"], ["a brown dog runs on grass"], ["two cats sleep"]]
    similar = [SimilarImage("s", str(number), texts, 1) for number, texts in enumerate(dogs)]
    assert consensus_captions([similar, similar[2:]]) == ["a brown dog runs on grass", "two cats sleep"]
    assert (
        best_constant_caption([["two cats sleep"], ["a dog runs"], ["a red dog runs far"], ["a dog sits"]])
        == "a dog runs"
    )
    moved = shuffled(list("abcdef"))
    assert sorted(moved) == list("abcdef")
    assert all(new != old for new, old in zip(moved, "abcdef", strict=True))


@pytest.mark.parametrize(("truth", "count"), [("two cats sleep", 1), ("a brown dog runs", 3)])
def test_the_copying_control_takes_the_number_of_images_that_scores_best(truth, count):
    texts = ["two cats sleep", "a brown dog runs", "a brown dog runs far"]
    similar = [SimilarImage("s", text, [text], 1) for text in texts]
    assert best_copying([similar], lambda captions: np.array([captions == [truth]]))[0] == count


def test_every_trial_of_tuning_scores_what_real_decoding_scores(model, bank, scenes):
    memory, split = Memory.of(model, Bank(bank)), split_of(model, scenes, "val")
    tuner = Tuner(model, memory, [split], TuneConfig(weights=(0.5, 0.99), temperatures=(0.03,), ks=(2, 16)))
    best = tuner.tune()
    assert {0, 0.5, 0.99, 1} == {trial.mixing.weight for trial in tuner.trials.values()}
    decoded = [
        cider(caption_split(model, split, replace(memory, mixing=trial.mixing)), split.references).mean()
        for trial in tuner.trials.values()
    ]
    assert [trial.score for trial in tuner.trials.values()] == pytest.approx(decoded)
    assert best.score == pytest.approx(max(decoded))


def test_tuning_turns_a_harmful_memory_off(model, scenes, paragraphs, tmp_path):
    memory = Memory.of(model, Bank(make_bank(model, tmp_path, dataset=paragraphs)))
    config = TuneConfig(weights=(0.9,), temperatures=(), ks=(), gate=False)
    assert Tuner(model, memory, [split_of(model, scenes, "val")], config).tune().mixing.weight == 0
