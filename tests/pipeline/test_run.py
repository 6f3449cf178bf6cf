"""The main job through the command line, on real Ray and MLflow."""

import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from mlflow import MlflowClient

from memcap_ray.data.dataset import Dataset
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.models.store import Model
from memcap_ray.pipeline.memory import stored_settings
from memcap_ray.pipeline.run import start
from memcap_ray.runtime import Runtime
from tests.support import TINY, make_scenes, tiny_config, train_here

SETTINGS = ["train.epochs=4", "model.lstm.word_dropout=0"]
TUNING = "memory.tune={weights: [0.3], temperatures: [], ks: []}"
MARKUP = "<script>alert(1)</script>"


def changed(arguments, setting):
    """The command line refuses two values for one key."""
    key = setting.partition("=")[0]
    return [*(argument for argument in arguments if not argument.startswith(f"{key}=")), setting]


def tracked(job, folder):
    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    experiment = client.get_experiment_by_name("memcap").experiment_id
    return client, client.search_runs([experiment], f"tags.job = '{job}' and tags.folder = '{folder}'")


@pytest.fixture(scope="module")
def run(ray_cluster, scenes, cli, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    rows = [
        {"image": example.image, "split": example.split, "captions": example.captions} for example in scenes.examples()
    ]
    for row in rows[-12:]:
        row["captions"] = [f"{MARKUP} {row['captions'][0]}", *row["captions"]]
    (out / "captions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = [
        "flickr8k",
        *TINY,
        *SETTINGS,
        TUNING,
        "train.workers=2",
        "data.keep_html=true",
        f"data.source={out}/captions.jsonl",
        f"out={out}",
    ]
    result = cli("run", *arguments)
    assert result.code == 0, result.err
    return SimpleNamespace(out=out, arguments=arguments, printed=result.out, tracked=tracked("run", out))


def test_it_leaves_a_dataset_model_bank_and_report(run):
    report, bank = json.loads((run.out / "report.json").read_text()), Bank(run.out / "memory")
    assert report["CIDEr"] > 2 * report["controls"]["shuffled_images"]
    assert (bank.manifest.counts.images, bank.manifest.shards) == (96, 2)
    assert report["mixing"] == stored_settings(bank).model_dump()
    assert f"memcap serve --memory {run.out}/memory" in run.printed
    assert not (run.out / "checkpoints").exists()
    page = (run.out / "report.html").read_text()
    assert MARKUP not in page
    assert "&lt;script&gt;alert(1)" in page


def test_ctrl_c_is_the_programs_own_again_after_training(run):
    assert "ray.train" not in getattr(signal.getsignal(signal.SIGINT), "__module__", "")


def test_two_workers_match_one(run, tmp_path):
    here, two = train_here(Dataset(run.out / "dataset"), tmp_path, *SETTINGS), Model.load(run.out / "model")
    ours, theirs = (model.manifest.training["xe"]["curve"][0]["loss"] for model in (two, here))
    assert ours == pytest.approx(theirs, rel=1e-5)
    # Adam magnifies rounding from step to step, so by the last epoch a single weight may have drifted further.
    for name, weights in here.decoder.state_dict().items():
        assert torch.dist(two.decoder.state_dict()[name], weights) < 1e-3 * weights.numel() ** 0.5, name


def test_one_mlflow_run_holds_the_config_curves_scores_samples_and_locations(run):
    client, [only] = run.tracked
    report = json.loads((run.out / "report.json").read_text())
    assert (only.info.status, only.data.params["train.epochs"]) == ("FINISHED", "4")
    assert only.data.metrics["test/CIDEr"] == pytest.approx(report["CIDEr"])
    curve = [point.value for point in client.get_metric_history(only.info.run_id, "xe/val_CIDEr")]
    assert curve == pytest.approx([row["val_CIDEr"] for row in report["training"]["xe"]["curve"]])
    assert (only.data.tags["model"], only.data.tags["memory"]) == (f"{run.out}/model", f"{run.out}/memory")
    artifacts = {artifact.path for artifact in client.list_artifacts(only.info.run_id)}
    assert "samples.json" in artifacts and "report.html" not in artifacts


def test_a_rerun_changes_nothing_and_other_settings_are_refused(run, cli):
    def stamps():
        return [
            (run.out / name).stat().st_mtime_ns
            for name in ("model/manifest.json", "memory/manifest.json", "report.json")
        ]

    before = stamps()
    assert cli("run", *run.arguments).out == run.printed
    refused = cli("run", *changed(run.arguments, "train.epochs=5"))
    assert refused.code == 2
    assert "other settings (train.epochs)" in refused.err
    assert "FAILED" not in {tracked_run.info.status for tracked_run in tracked("run", run.out)[1]}
    assert stamps() == before


def test_a_second_job_in_the_same_folder_is_refused_and_changes_nothing(scenes, cli, tmp_path):
    def files():
        return {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}

    out = f"out={tmp_path}"
    with start("train", tiny_config(scenes, tmp_path), Runtime()):
        before = files()
        for command in (
            ["run", "scenes", out],
            ["train", "scenes", out],
            ["study", "ablation", "imap_scenes", out],
            ["study", "memory-scale", "scenes", out],
            ["demo", "--out", tmp_path],
        ):
            refused = cli(*command)
            assert (refused.code, files()) == (2, before)
            assert f"another job is writing to {tmp_path}" in refused.err
    assert tracked("run", tmp_path)[1] == []
    assert "another job" not in cli("run", "scenes", f"data.dataset={tmp_path}/none", f"{out}/new/run").err
    assert files() == {}


def test_other_data_is_refused_before_it_replaces_the_runs(run, cli, tmp_path):
    before = Dataset(run.out / "dataset").manifest
    (tmp_path / "fewer.jsonl").write_text("\n".join((run.out / "captions.jsonl").read_text().splitlines()[1:]))
    refused = cli("run", *changed(run.arguments, f"data.source={tmp_path}/fewer.jsonl"))
    assert (refused.code, Dataset(run.out / "dataset").manifest) == (2, before)
    assert "made from other data" in refused.err


def test_overwriting_does_not_bring_a_removed_image_back(run, cli, tmp_path):
    out, gone = shutil.copytree(run.out, tmp_path / "copy"), next(Dataset(run.out / "dataset").examples("train")).id
    assert cli("memory", "remove", out / "memory", gone).code == 0
    assert cli("run", *changed(run.arguments, f"out={out}"), "overwrite=true").code == 0
    assert gone not in {image.id for image in Bank(out / "memory").images()}
    assert json.loads((out / "report.json").read_text())["bank_version"] == Bank(out / "memory").version


def test_the_scale_study_plots_nested_banks(run, cli):
    assert cli("study", "memory-scale", *run.arguments, "study.fractions=[0.25, 1]").code == 0
    report = json.loads((run.out / "report.json").read_text())
    assert [row["images"] for row in report["memory_scale"]] == [24, 96]
    assert report["memory_scale"][-1]["CIDEr"] == pytest.approx(report["CIDEr"])
    assert "CIDEr against the bank" in (run.out / "report.html").read_text()
    client, [study] = tracked("study memory-scale", run.out)
    assert "memory-scale.png" in {artifact.path for artifact in client.list_artifacts(study.info.run_id)}


def test_growing_teaches_a_new_shape_and_leaves_the_weights_alone(model, make_bank, cli, tmp_path):
    bank = make_bank(model, tmp_path / "bank", key=KeyRecipe(kind="image_aware"))
    stars = make_scenes(tmp_path / "stars", "stars", train=80, val=10, test=0, max_objects=1, required_shape="star")
    result = json.loads(
        cli("memory", "grow", bank, "--model", model.location, "--data", stars.location, "--tune", "--json").out
    )
    assert result["added"]["added"] == 80
    assert result["before"]["diagnostics"]["objects_covered"] == 0 < result["after"]["diagnostics"]["objects_covered"]
    assert all("weight 0 " not in result[when]["settings"] for when in ("before", "after"))
    assert [version["action"].partition(":")[0] for version in edits.log(bank)][-3:] == ["tune", "add", "tune"]
    _, [job] = tracked("memory grow", bank)
    assert job.data.metrics["after/CIDEr"] > job.data.metrics["before/CIDEr"]
    assert job.data.tags["weights_checksum_before"] == job.data.tags["weights_checksum_after"] == model.fingerprint


def test_the_ablation_trains_each_variant_with_each_seed(ray_cluster, paragraphs, cli, tmp_path):
    settings = ["train.epochs=1", "train.images=16", "scst={epochs: 1, batch_images: 16, samples: 2}"]
    study = "study={seeds: [0, 1], variants: [w/o memory, w/o language]}"
    result = cli(
        "study",
        "ablation",
        "imap_scenes",
        *TINY,
        *settings,
        study,
        f"data.dataset={paragraphs.location}",
        f"out={tmp_path}",
    )
    assert result.code == 0, result.err
    assert [line.split("|")[1].strip() for line in result.out.splitlines()[2:]] == [
        f"{variant}, {stage}" for stage in ("XE", "SCST") for variant in ("w/o memory", "w/o language")
    ]
    models = {folder.name: Model.load(folder / "model") for folder in (tmp_path / "ablation").iterdir()}
    assert len({model.fingerprint for model in models.values()}) == 4
    assert models["iap-1"].manifest.architecture.model.imap.attention == "plain"
    assert not models["no-language-0"].manifest.architecture.model.imap.language
    assert "iap/SCST/CIDEr" in tracked("study ablation", tmp_path)[1][0].data.metrics
