import csv
import json
import shutil

import pytest

from memcap_ray import Captioner
from memcap_ray.core.config import load_config
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset
from memcap_ray.evaluation.race import Entrant
from memcap_ray.memory.bank.store import Bank
from memcap_ray.methods.ngram import NgramSettings
from memcap_ray.models.store import Model
from memcap_ray.pipeline import auto
from memcap_ray.recipe import RunConfig

pytestmark = pytest.mark.slow


def test_a_small_table_becomes_a_tuned_captioner_with_no_flags_and_no_cluster(
    cli, siglip, scenes, tmp_path, monkeypatch
):
    monkeypatch.setattr("ray.init", None)
    examples, out = scenes.sample("train", 14), tmp_path / "run"
    with (tmp_path / "titles.csv").open("w", newline="") as file:
        rows = [
            (shutil.copy(example.image, tmp_path), example.captions[0].replace(" the ", " ")) for example in examples
        ]
        csv.writer(file).writerows([("image", "caption"), *rows])
    command = "run", "auto", f"data.source={file.name}", f"out={out}", f"encoder.backbone={siglip}"
    done = cli(*command, "model.fallback=false")
    assert done.code == 0, done.err
    assert "Chose " in done.err
    assert "each left out of the bank in turn" in done.out
    assert "Confidence from" in (out / "report.html").read_text()
    manifest, report = Bank(out / "memory").manifest, json.loads((out / "report.json").read_text())
    assert (manifest.counts.images, manifest.tuning["left_out"], report["warnings"]) == (14, 14, [])
    assert report["review"]["accepted"][-1]["share"] == 1
    captioner, new = Captioner.load(out / "model", out / "memory"), next(scenes.examples("test"))
    assert 0 < captioner.explain(new.image, unsure="keep").confidence < 1
    assert report["controls"].keys() == {"nearest_images", "best_constant", "shuffled_images"}
    assert "already tuned" in cli(*command, "model.fallback=false").err

    monkeypatch.setattr(auto, "HOLD_OUT_FROM", 20)
    more = [(shutil.copy(example.image, tmp_path), example.captions[0]) for example in scenes.sample("train", 50)[14:]]
    with (tmp_path / "titles.csv").open("a", newline="") as file:
        csv.writer(file).writerows(more)
    assert (done := cli(*command, "model.fallback=false")).code == 0, done.err
    bank, dataset = Bank(out / "memory"), Dataset(out / "dataset")
    training = {example.hash for example in dataset.examples("train")}
    assert {example.hash for example in dataset.examples()} == {image.hash for image in bank.images()} > training
    assert bank.manifest.tuning["bank_images"] == 50

    assert "memcap data import" in cli("memory", "add", out / "memory", "--data", file.name).err
    (out / "model" / "manifest.json").write_text("damaged")
    assert "damaged" in cli(*command, "model.fallback=false").err
    assert (done := cli(*command, "model.fallback=false", "overwrite=true")).code == 0, done.err


@pytest.fixture
def run_auto(cli, siglip, scenes, tmp_path):
    """Runs on 60 scenes and a validation split, and returns the outcome with the kind of model that the run has."""
    rows = [*scenes.sample("train", 60), *scenes.examples("val"), *scenes.examples("test")]
    lines = (json.dumps({"image": row.image, "caption": row.captions[0], "split": row.split}) for row in rows)
    (tmp_path / "scenes.jsonl").write_text("\n".join(lines))

    def run(*overrides):
        places = f"data.source={tmp_path / 'scenes.jsonl'}", f"out={tmp_path / 'run'}", f"encoder.backbone={siglip}"
        done = cli("run", "auto", *places, "encoder.grid=2", *overrides)
        assert done.code == 0, done.err
        assert not (tmp_path / "run" / auto.CHALLENGER).exists()
        return done, Model.load(tmp_path / "run" / "model").manifest.architecture.model.kind

    return run


HOPELESS = NgramSettings(k=1, temperature=100, consensus=None, ngram={"synonyms": 10, "image_match": 100})
QUICK_LSTM = "model.lstm={embedding: 16, hidden: 32, attention: 16}", "memory.tune={temperatures: [], ks: []}"


def test_a_trained_model_that_loses_is_not_kept(run_auto, monkeypatch, tmp_path):
    monkeypatch.setattr(auto, "TRAIN_FROM", 50)
    untrained = (
        "train.epochs=1",
        "train.learning_rate=1e-9",
        "memory.tune={weights: [0.001], temperatures: [], ks: [], consensus: []}",
    )
    done, kind = run_auto(QUICK_LSTM[0], *untrained)
    assert "Trying a trained LSTM" in done.err and "It lost" in done.err
    assert kind == "ngram" and Bank(tmp_path / "run" / "memory").manifest.word_index is None


def test_a_challenger_that_wins_takes_the_runs_place_even_if_the_run_is_killed_meanwhile(
    run_auto, monkeypatch, tmp_path, files
):
    monkeypatch.setattr(auto, "TRAIN_FROM", 50)
    monkeypatch.setattr(
        auto,
        "all_entrants",
        lambda model, bank, start: [Entrant(start if model.has_decoder else HOPELESS, is_tuned=True)],
    )
    settings, bank = (*QUICK_LSTM, "train.epochs=8"), tmp_path / "run" / "memory"

    def killed(source, target, real=auto.copy_model):
        real(source, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(auto, "copy_model", killed)
        run_auto(*settings)
    done, kind = run_auto(*settings)
    assert (kind, Bank(bank).manifest.method) == ("lstm", "mixture") and "already trained" in done.err
    assert Bank(bank).manifest.method_settings["weight"] > 0 and Bank(bank).manifest.omits_unsure
    assert all(Captioner.load(memory=bank).caption(files, unsure="keep"))
    assert not any("pooled with ngram" in trial["settings"] for trial in Bank(bank).manifest.tuning["race"])
    assert all(segment.word_vectors() for segment in Bank(bank).segments.values())
    assert "already tuned" in run_auto(*settings)[0].err


def test_a_pretrained_captioner_is_dropped_after_a_few_images_or_if_it_cannot_be_had(
    run_auto, pretrained_model, monkeypatch, tmp_path
):
    monkeypatch.setattr(auto, "PRETRAINED_UP_TO", 100)
    done, kind = run_auto(f"model.pretrained.name={pretrained_model.manifest.architecture.model.pretrained.name}")
    assert kind == "ngram" and "is given no word memory" in done.err and "features of 12 images" in done.err
    (tmp_path / "empty").mkdir()
    done, kind = run_auto(f"model.pretrained.name={tmp_path / 'empty'}", "overwrite=true")
    assert kind == "ngram" and "stays out of the race" in done.err


def test_a_method_that_is_asked_for_gets_settings_that_suit_the_examples(scenes, tmp_path):
    config = load_config(RunConfig, "auto", [f"data.dataset={scenes.location}", "method=lstm", "decode.beam=7"])
    chosen = auto.first_config(config, scenes, Location(tmp_path))
    assert (chosen.model.kind, chosen.model.min_count, chosen.train.epochs, chosen.decode.beam) == ("lstm", 1, 60, 7)
