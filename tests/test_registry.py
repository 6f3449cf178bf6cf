import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from packaging.requirements import Requirement

from memcap_ray import Captioner, registry, tracking
from memcap_ray.tracking import import_mlflow

LOAD = """
import json, sys, pathlib, mlflow, pandas
model = mlflow.pyfunc.load_model(sys.argv[1])
images = [pathlib.Path(name).read_bytes() for name in sys.argv[2:]]
print(model.predict(pandas.DataFrame({"image": images})).to_json(orient="records"))
print(sys.modules["memcap_ray"].__file__)
"""


def test_a_registered_model_captions_alike_in_a_new_process_with_its_folders_gone(cli, model, bank, files, tmp_path):
    run = tmp_path / "run"
    for name, folder in (("model", model.location), ("memory", bank)):
        shutil.copytree(folder.path, run / name)
    captioner = Captioner.load(run / "model", run / "memory")
    captioner.correct(files[0], "Pinned <words>")
    captioner.correct(files[1], "Withdrawn", id="withdrawn-id")
    captioner.remove("withdrawn-id")
    expected = captioner.explain(files[:4], evidence=False)
    constrained = captioner.caption(files[2], prefix="Acme", ban=["small", "large"])
    result = cli("register", "shop", "--model", run / "model", "--memory", run / "memory")
    assert result.out == "models:/shop/1\n", result.err
    shutil.rmtree(run)

    command = [sys.executable, "-c", LOAD, "models:/shop/1", *files[:4]]
    *_, rows, code = subprocess.run(
        command, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stdout.splitlines()
    assert [(row["caption"], row["confidence"]) for row in json.loads(rows)] == [
        (caption.caption, caption.confidence) for caption in expected
    ]
    assert "/code/memcap_ray/" in code

    mlflow = import_mlflow()
    folder = Path(mlflow.artifacts.download_artifacts("models:/shop/1", dst_path=str(tmp_path / "copy")))
    requirements = list(map(Requirement, (folder / "requirements.txt").read_text().splitlines()))
    for system, machine, faiss in ("linux", "x86_64", "faiss-gpu"), ("darwin", "arm64", "faiss-cpu"):
        platform = {"sys_platform": system, "platform_machine": machine}
        names = {
            requirement.name
            for requirement in requirements
            if not requirement.marker or requirement.marker.evaluate(platform)
        }
        assert names & {"memcap", "pytest", "torch", "faiss-gpu", "faiss-cpu"} == {"torch", faiss}
    assert not any(b"withdrawn-id" in file.read_bytes() for file in (folder / "data").rglob("*") if file.is_file())
    shutil.rmtree(folder / "code/memcap_ray")  # which this process has imported already
    image = Path(files[2]).read_bytes()
    rows = [{"image": image, "prefix": "Acme", "ban": "small, large"}, {"image": b"no"}, {"image": image}]
    said = mlflow.pyfunc.load_model(str(folder)).predict(pd.DataFrame(rows))
    assert list(said["caption"]) == [constrained, "", expected[2].caption]
    assert [bool(error) for error in said["error"]] == [False, True, False]


@pytest.mark.parametrize(("arguments", "message"), [(["shop"], "say what to register"), (["a/b", "--memory"], "a/b")])
def test_bad_input_is_named(cli, bank, arguments, message):
    result = cli("register", *arguments, *[bank][: len(arguments) - 1])
    assert result.code == 2 and message in result.err


def test_a_deleted_experiment_is_called_that(cli, bank, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "gone")
    client = import_mlflow().MlflowClient(tracking.tracking_uri())
    client.delete_experiment(number := client.create_experiment("gone"))
    result = cli("register", "shop", "--memory", bank)
    assert result.code == 1 and f"mlflow experiments restore --experiment-id {number}" in result.err


@pytest.mark.parametrize(("users", "during", "after"), [(None, "120", "5"), ("9", "9", "9")])
def test_an_upload_gets_mlflows_timeout_unless_the_user_set_one(model, monkeypatch, users, during, after):
    variable = "MLFLOW_HTTP_REQUEST_TIMEOUT"
    monkeypatch.setattr(tracking, "_defaulted", set())
    monkeypatch.delenv(variable, raising=False)
    if users:
        monkeypatch.setenv(variable, users)
    monkeypatch.setattr(registry, "_log", lambda *_: os.environ[variable])
    assert (registry.register("shop", model.source, None), os.environ[variable]) == (during, after)
