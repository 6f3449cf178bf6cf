import csv
import json
import shutil

import pytest

from memcap_ray import Captioner
from memcap_ray.core.config import load_config
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset
from memcap_ray.memory.bank.store import Bank
from memcap_ray.pipeline import auto
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime


def test_a_small_table_becomes_a_tuned_captioner_with_no_flags_and_no_cluster(
    cli, siglip, scenes, tmp_path, monkeypatch
):
    monkeypatch.setattr("ray.init", None)
    examples, out = scenes.sample("train", 14), tmp_path / "run"
    with (tmp_path / "titles.csv").open("w", newline="") as file:
        rows = [(shutil.copy(one.image, tmp_path), one.captions[0].replace(" the ", " ")) for one in examples]
        csv.writer(file).writerows([("image", "caption"), *rows])
    command = "run", "auto", f"data.source={file.name}", f"out={out}", f"encoder.backbone={siglip}"
    done = cli(*command, "model.fallback=false")
    assert done.code == 0, done.err
    assert "Chose an n-gram memory" in done.err
    assert "each left out of the bank in turn" in done.out
    assert "Confidence from" in (out / "report.html").read_text()
    manifest, report = Bank(out / "memory").manifest, json.loads((out / "report.json").read_text())
    assert (manifest.counts.images, manifest.tuning["left_out"], report["warnings"]) == (14, 14, [])
    assert report["review"]["accepted"][-1]["share"] == 1
    assert 0 < Captioner.load(out / "model", out / "memory").explain(next(scenes.examples("test")).image).confidence < 1
    assert report["controls"].keys() == {"nearest_images"}
    assert "already tuned" in cli(*command, "model.fallback=false").err

    monkeypatch.setattr(auto, "HOLD_OUT_FROM", 20)
    more = [(shutil.copy(one.image, tmp_path), one.captions[0]) for one in scenes.sample("train", 50)[14:]]
    with (tmp_path / "titles.csv").open("a", newline="") as file:
        csv.writer(file).writerows(more)
    assert (done := cli(*command, "model.fallback=false")).code == 0, done.err
    bank, dataset = Bank(out / "memory"), Dataset(out / "dataset")
    training = {one.hash for one in dataset.examples("train")}
    assert {one.hash for one in dataset.examples()} == {one.hash for one in bank.images()} > training
    assert bank.manifest.tuning["bank_images"] == 50

    assert "memcap data import" in cli("memory", "add", out / "memory", "--data", file.name).err
    (out / "model" / "manifest.json").write_text("damaged")
    assert "damaged" in cli(*command, "model.fallback=false").err
    assert (done := cli(*command, "model.fallback=false", "overwrite=true")).code == 0, done.err


@pytest.mark.parametrize(
    ("limits", "kind", "why"),
    [
        ({"TRAIN_FROM": 96}, "lstm", "96 examples are enough to train"),
        ({"REPETITIVE_FROM": 1000}, "pretrained", "varied English sentences"),
        ({}, "ngram", "too few to train on"),
    ],
)
def test_the_method_follows_from_the_examples(scenes, tmp_path, monkeypatch, limits, kind, why):
    for name, value in limits.items():
        monkeypatch.setattr(auto, name, value)
    config = load_config(
        RunConfig, "auto", [f"data.dataset={scenes.location}", "encoder.kind=builtin", "decode.beam=7"]
    )
    chosen, reason = auto.choose_method(config, scenes, Location(tmp_path), Runtime())
    assert (chosen.model.kind, chosen.decode.beam) == (kind, 7)
    assert why in reason


def test_a_method_that_is_asked_for_gets_settings_that_suit_the_examples(scenes, tmp_path):
    config = load_config(RunConfig, "auto", [f"data.dataset={scenes.location}", "method=lstm"])
    chosen, _ = auto.choose_method(config, scenes, Location(tmp_path), Runtime())
    assert (chosen.model.kind, chosen.model.min_count, chosen.train.epochs) == ("lstm", 1, 60)
