"""SIGTERM to a real `memcap` process, with its own private cluster."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

from tests.support import TINY

pytestmark = pytest.mark.cluster


def ray_daemon(job):
    with suppress(psutil.Error):
        return any(child.name() == "gcs_server" for child in psutil.Process(job.pid).children())


@pytest.mark.parametrize("stage", ["while Ray starts", "in Ray Train"])
def test_sigterm_ends_the_run_as_killed_and_leaves_no_cluster(stage, scenes, tmp_path):
    out, log = tmp_path / "out", tmp_path / "log"
    arguments = ["train", "scenes", *TINY, "train.epochs=1000", f"data.dataset={scenes.location}", f"out={out}"]
    reached = ray_daemon if stage == "while Ray starts" else lambda _: any(out.glob("checkpoints/*/ray-*"))
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as temporary, log.open("w") as stderr:
        command = [sys.executable, "-c", "from memcap_ray.cli.main import main; main()", *arguments]
        job = subprocess.Popen(command, stderr=stderr, env=os.environ | {"TMPDIR": temporary})
        try:
            while not reached(job):
                assert job.poll() is None, log.read_text()
                time.sleep(0.05)
            started = psutil.Process(job.pid).children(recursive=True)
            assert list(Path(temporary).glob("mc-*"))
            job.terminate()
            assert job.wait(120) == 143, log.read_text()
        finally:
            job.kill()
        assert [
            process for process in psutil.wait_procs(started, 10)[1] if process.status() != psutil.STATUS_ZOMBIE
        ] == []
        assert list(Path(temporary).glob("mc-*")) == []
    assert "Traceback" not in log.read_text()
    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    [run] = client.search_runs([client.get_experiment_by_name("memcap").experiment_id], f"tags.folder = '{out}'")
    assert run.info.status == "KILLED"
