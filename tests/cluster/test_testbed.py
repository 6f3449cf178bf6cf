import subprocess
import sys

import pytest

from benchmarks.cluster.testbed import CHECKOUT, why_not

pytestmark = pytest.mark.cluster


def test_every_stage_runs_on_nodes_that_share_no_files_and_equals_one_machine():
    if reason := why_not():
        pytest.skip(reason)
    command = [sys.executable, "-m", "benchmarks.cluster", "pipeline", "serving", "--short"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr[-6000:]
    assert "equal the single machine's" in done.stdout and "stores a correction in S3" in done.stdout
