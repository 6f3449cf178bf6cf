import json

import numpy as np
import pytest

from memcap_ray import Captioner
from memcap_ray.evaluation.controls import best_copying, consensus_captions, shuffled
from memcap_ray.evaluation.scoring import caption_split, evaluate
from memcap_ray.evaluation.summary import score_rows, score_text
from memcap_ray.evaluation.tuning import Tuner
from memcap_ray.evaluation.verdict import verdict
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import TuneConfig
from memcap_ray.methods.copying import CopyingSettings
from memcap_ray.methods.mixture import Mixing, Mixture
from memcap_ray.metrics.cider import cider, most_typical
from memcap_ray.metrics.coco import score_captions
from memcap_ray.metrics.diagnostics import diagnose
from memcap_ray.pipeline.bank_size import scores_by_size
from memcap_ray.runtime import Runtime
from tests.support import make_bank, similar_image, split_of

pytestmark = pytest.mark.slow


def test_evaluate_gives_what_score_gives_for_its_predictions(model, bank, scenes, cli, tmp_path):
    given = "--model", model.location, "--memory", bank, "--data", scenes.location, "--out", tmp_path
    scores = json.loads(cli("evaluate", *given, "--json", "--no-meteor").out)
    examples = list(scenes.examples("test"))
    captions = Captioner.load(model.location, bank).caption([example.image for example in examples])
    assert json.loads((tmp_path / "predictions.json").read_text()) == [
        {"image_id": example.id, "caption": text} for example, text in zip(examples, captions, strict=True)
    ]
    assert scores["CIDEr"] == pytest.approx(cider(captions, [example.captions for example in examples]).mean())
    assert scores["gain"]["CIDEr"] == pytest.approx(scores["CIDEr"] - scores["no_memory"]["CIDEr"])
    assert scores["gain"]["interval"][0] <= scores["gain"]["CIDEr"] <= scores["gain"]["interval"][1]
    assert scores["CIDEr"] > max(scores["controls"].values())
    assert scores["controls"].keys() == {"nearest_images", "best_constant", "shuffled_images"}
    assert scores["diagnostics"]["distinct_captions"] == len(set(captions)) / len(captions)
    assert (scores["in_bank"], scores["warnings"]) == (0, [])


def test_each_control_has_every_metric_and_an_interval_and_the_constant_is_quoted(model, bank, scenes):
    split = split_of(model, scenes)
    scores = evaluate(model, split, Memory.of(model, Bank(bank)), meteor=False).scores
    constant = score_captions([scores["constant_caption"]] * len(split.examples), split.references, meteor=False)
    assert scores["control_scores"]["best_constant"].items() >= constant.overall.items()
    for name, control in scores["control_scores"].items():
        assert control["interval"][0] < control["CIDEr"] == pytest.approx(scores["controls"][name])
    assert scores["gain_over_best_constant"]["CIDEr"] == pytest.approx(scores["CIDEr"] - constant.overall["CIDEr"])
    assert all(map(all, score_rows(scores)[1:])) and scores["constant_caption"] in score_text(scores)

    assert not any("collapsed" in sentence or "repeat" in sentence for sentence in verdict(scores))
    repeating = diagnose(["A ring is on the left. On the left there is a ring."] * 12)
    said = " ".join(verdict(scores | {"diagnostics": repeating}))
    assert "collapsed: the distinct ones number 1," in said and "50% of the sentences repeat" in said


def test_a_part_of_a_bank_scores_as_a_bank_of_that_part_does(model, scenes, tmp_path):
    split, copying = split_of(model, scenes), CopyingSettings()
    whole, part = (make_bank(model, tmp_path / str(size), mixing=copying, limit=size) for size in (96, 24))
    rows = scores_by_size(model, Bank(whole), split, (0.25, 1), None, Runtime())
    expected = [
        evaluate(model, split, Memory.of(model, Bank(folder)), meteor=False).scores["CIDEr"] for folder in (part, whole)
    ]
    assert [row["images"] for row in rows] == [24, 96]
    assert [row["CIDEr"] for row in rows] == pytest.approx(expected) and expected[0] < expected[1]


def test_hiding_twice_hides_both(bank, scenes):
    first, second = (example.hash for example in scenes.sample("train", 2))
    assert len(list(Bank(bank).hiding([first]).hiding([second]).images())) == 94


def test_images_that_are_in_the_bank_get_a_warning(model, bank, scenes):
    split = split_of(model, scenes)
    split.examples[:3] = list(scenes.examples("train"))[:3]
    warnings = evaluate(model, split, Memory.of(model, Bank(bank)), meteor=False).scores["warnings"]
    assert "3 of the 12 evaluated images are in the bank, which inflates the scores" in warnings


def test_the_controls():
    dogs = [["a dog runs on grass", "a brown dog runs"], ["a brown dog runs on grass"], ["two cats sleep"]]
    similar = [similar_image(texts, name=str(number)) for number, texts in enumerate(dogs)]
    assert consensus_captions([similar, similar[2:]]) == ["a brown dog runs on grass", "two cats sleep"]
    assert most_typical([["two cats sleep"], ["a dog runs"], ["a red dog runs far"], ["a dog sits"]])[0] == 1
    moved = shuffled(list("abcdef"))
    assert sorted(moved) == list("abcdef")
    assert all(new != old for new, old in zip(moved, "abcdef", strict=True))


@pytest.mark.parametrize(("truth", "count"), [("two cats sleep", 1), ("a brown dog runs", 3)])
def test_the_copying_control_takes_the_number_of_images_that_scores_best(truth, count):
    texts = ["two cats sleep", "a brown dog runs", "a brown dog runs far"]
    similar = [similar_image([text], name=text) for text in texts]
    assert best_copying([similar], lambda captions: np.array([captions == [truth]]))[0] == count


def test_every_trial_of_tuning_scores_what_real_decoding_scores(model, bank, scenes):
    memory, split = Memory.of(model, Bank(bank)), split_of(model, scenes, "val")
    tuner, config = Tuner(model, memory, [split]), TuneConfig(weights=(0.5, 0.99), temperatures=(0.03,), ks=(2, 16))
    best = tuner.tune(Mixing(), Mixture.steps(memory, config))
    assert {0.5, 0.99} == {trial.settings.weight for trial in tuner.trials.values()}
    decoded = [
        cider(caption_split(model, split, memory.using(trial.settings)), split.references).mean()
        for trial in tuner.trials.values()
    ]
    assert [trial.cider for trial in tuner.trials.values()] == pytest.approx(decoded)
    assert best.score == max(trial.score for trial in tuner.trials.values())


def test_tuning_gives_a_harmful_memory_the_least_say_but_never_none(model, scenes, paragraphs, tmp_path):
    memory = Memory.of(model, Bank(make_bank(model, tmp_path, dataset=paragraphs)))
    config = TuneConfig(weights=(0.99, 0.1), temperatures=(), ks=(), consensus=())
    tuner = Tuner(model, memory, [split_of(model, scenes, "val")])
    assert tuner.tune(Mixing(weight=0), Mixture.steps(memory, config)).settings.weight == 0.1


@pytest.mark.parametrize("split", ["test", "train"])
def test_a_score_gains_nothing_from_the_scored_images_being_in_the_bank(model, own_bank, scenes, cli, tmp_path, split):
    def evaluated():
        given = "--memory", own_bank, "--data", scenes.location, "--split", split, "--limit", 12, "--out", tmp_path
        return json.loads(cli("evaluate", *given, "--json", "--no-meteor").out)

    before, scored = evaluated(), scenes.sample(split, 12)
    captioner = Captioner.load(memory=own_bank)
    captioner.add([example.image for example in scored], [example.captions for example in scored])
    captioner.correct(scored[0].image, scored[0].captions[0], teach=True)
    after = evaluated()
    if split == "test":
        assert after["CIDEr"] == before["CIDEr"]
    else:  # each is still hidden from itself, but is now among the others' examples twice
        assert after["CIDEr"] < 1.1 * before["CIDEr"]
    assert after["leaves_one_out"] == (split == "train")
