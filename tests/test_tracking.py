import json
import logging
import pickle
import socket
import sqlite3
import subprocess
import sys
import threading
from importlib.metadata import version
from pathlib import Path

import pytest

from memcap_ray import tracking
from memcap_ray.tracking import Tracker, tracking_uri


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store") / "mlflow.db"


@pytest.fixture
def client(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}")
    return tracking.import_mlflow().MlflowClient(f"sqlite:///{store}")


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(tracking.log, "warning", lambda text, *values: seen.append(text % values))
    return seen


def history(client, run_id, key):
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run_id, key))


def test_a_job_is_one_run_with_its_config_curves_and_files(client, store, tmp_path, monkeypatch, capfd, warnings):
    monkeypatch.chdir(tmp_path)
    report = tmp_path / "report.html"
    report.write_text("<p>hello</p>")
    with Tracker.start("train", {"train": {"epochs": 3}, "out": None}, tmp_path) as tracker:
        tracker.metrics({"loss": 2.0, "recall@16": 0.5}, step=1)
        tracker.metrics({"loss": 1.0}, step=2)
        tracker.tags({"model": tmp_path / "model"})
        tracker.table("samples", [{"id": "1", "caption": "一只狗"}])
        tracker.artifact(report)
        report.unlink()
    run = client.get_run(tracker.run_id)
    assert run.info.status == "FINISHED"
    assert run.data.params == {"train.epochs": "3", "out": "None"}
    assert run.data.metrics["recall_16"] == 0.5
    assert run.data.tags["model"] == str(tmp_path / "model")
    assert history(client, tracker.run_id, "loss") == [(1, 2.0), (2, 1.0)]
    files = store.parent / "artifacts" / tracker.run_id / "artifacts"
    assert (files / "report.html").read_text() == "<p>hello</p>"
    assert json.loads((files / "samples.json").read_text()) == {"columns": ["id", "caption"], "data": [["1", "一只狗"]]}
    assert (list(tmp_path.iterdir()), capfd.readouterr().out, warnings) == ([], "", [])
    assert not logging.getLogger("memcap").disabled


@pytest.mark.parametrize(("error", "status"), [(ZeroDivisionError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_an_error_ends_the_run_and_an_odd_key_loses_nothing(error, status, client, tmp_path, warnings):
    with pytest.raises(error), Tracker.start("train", {}, tmp_path) as tracker:
        tracker.metrics({"../outside//a": 2})
        tracker.metrics({"loss": 1})
        raise error
    run = client.get_run(tracker.run_id)
    assert (run.info.status, run.data.metrics, warnings) == (status, {"loss": 1, "outside/a": 2}, [])


def test_a_failed_artifact_blocks_nothing(client, store, tmp_path, warnings):
    (tmp_path / "report.html").write_text("hello")
    with Tracker.start("train", {}, tmp_path) as tracker:
        (store.parent / "artifacts").mkdir(exist_ok=True)
        (obstacle := store.parent / "artifacts" / tracker.run_id).write_text("a file where the run's folder should be")
        tracker.artifact(tmp_path / "report.html")
        tracker.flush()
        obstacle.unlink()
        tracker.metrics({"loss": 1})
        tracker.table("samples", [{"id": "1"}])
    run = client.get_run(tracker.run_id)
    assert (run.info.status, run.data.metrics, len(warnings)) == ("FINISHED", {"loss": 1}, 1)
    assert [artifact.path for artifact in client.list_artifacts(tracker.run_id)] == ["samples.json"]


def test_another_process_logs_into_the_same_run_with_no_telemetry(client, tmp_path):
    worker = (
        "import pickle, sys\n"
        "with pickle.load(sys.stdin.buffer) as tracker: tracker.metrics({'loss': 3}, 7)\n"
        "from mlflow.telemetry import get_telemetry_client\n"
        "assert get_telemetry_client() is None"
    )
    with Tracker.start("train", {}, tmp_path) as tracker:
        copy = pickle.dumps(tracker)
        bare = {"HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[1])}
        done = subprocess.run([sys.executable, "-c", worker], input=copy, capture_output=True, env=bare, cwd=tmp_path)
        assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
        assert client.get_run(tracker.run_id).info.status == "RUNNING"
    assert history(client, tracker.run_id, "loss") == [(7, 3)]


def test_a_dead_server_warns_once_and_the_job_ends(tmp_path, monkeypatch, warnings):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))  # ours, and never listening
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{dead.getsockname()[1]}")
        with Tracker.start("train", {"seed": 1}, tmp_path) as tracker:
            for step in range(3):
                tracker.metrics({"loss": 1}, step)
                tracker.flush()
            assert tracker.run_id is None
    assert len(warnings) == 1 and "the job goes on" in warnings[0] and "secret" not in warnings[0]


def test_a_server_that_never_answers_is_not_waited_for(tmp_path, monkeypatch, warnings):
    monkeypatch.setattr(tracking, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with Tracker.start("train", {"seed": 1}, tmp_path) as tracker:
            tracker.metrics({"loss": 1})
        waiting = [thread for thread in threading.enumerate() if thread.name == "memcap-tracker"]
        assert waiting and all(thread.daemon for thread in waiting)
    assert len(warnings) == 1 and "did not answer in time" in warnings[0]


def test_an_outage_loses_only_what_was_logged_during_it(client, store, tmp_path, warnings):
    def rename(old, new):
        with sqlite3.connect(store) as database:
            database.execute(f"ALTER TABLE {old} RENAME TO {new}")
        database.close()

    with Tracker.start("train", {"seed": 1}, tmp_path) as tracker:
        tracker.metrics({"loss": 3}, 1)
        tracker.flush()
        rename("metrics", "away")
        tracker.metrics({"loss": 2}, 2)
        tracker.flush()
        rename("away", "metrics")
        tracker.metrics({"loss": 1}, 3)
    run = client.get_run(tracker.run_id)
    assert history(client, tracker.run_id, "loss") == [(1, 3), (3, 1)]
    assert (run.info.status, run.data.params, len(warnings)) == ("FINISHED", {"seed": "1"}, 1)


def test_the_store_is_the_users_own_and_always_absolute(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert tracking_uri() == f"sqlite:///{tmp_path}/memcap/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///runs.db")
    assert tracking_uri() == f"sqlite:///{Path.cwd()}/runs.db"


def test_a_run_names_its_code_and_its_datasets(client, scenes, tmp_path, monkeypatch, warnings):
    monkeypatch.chdir(tmp_path)
    git = ["git", "-c", "user.name=memcap", "-c", "user.email=memcap@example.org"]
    for arguments in (["init"], ["commit", "--allow-empty", "-m", "Start"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    with Tracker.start("train", {}, tmp_path) as tracker:
        tracker.dataset(scenes, "training")
    run = client.get_run(tracker.run_id)
    assert run.data.tags["mlflow.source.git.commit"] == subprocess.getoutput("git rev-parse HEAD")
    assert run.data.tags["memcap.version"] == version("memcap")
    [used] = run.inputs.dataset_inputs
    assert (used.dataset.name, used.dataset.digest) == (scenes.name, scenes.manifest.fingerprint)
    assert tracking.import_mlflow().data.get_source(used).uri == str(scenes.location)
    assert ([tag.value for tag in used.tags], warnings) == (["training"], [])


def test_the_experiment_may_be_given_by_its_id(client, tmp_path, monkeypatch, warnings):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", number := client.create_experiment("by id"))
    with Tracker.start("train", {}, tmp_path) as tracker:
        assert client.get_run(tracker.run_id).info.experiment_id == number
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "another")
    with Tracker.start("train", {}, tmp_path) as tracker:
        assert tracker.run_id is None and "is 'by id', and not" in warnings[0]
