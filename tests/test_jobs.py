"""The scripts of jobs/, run as programs. The test cluster submits one through `ray job submit`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).parents[1] / "jobs"


def run(script, *arguments):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for the scripts' first line
    command = [JOBS / script, *arguments]
    return subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=False)


def test_a_script_does_what_its_command_does(model, bank, files, cli):
    arguments = files[0], "--memory", str(bank), "--json"
    done = run("caption_folder.py", *arguments)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads(cli("caption", *arguments).out)


@pytest.mark.parametrize("script", ["train_captioner.py", "train_imap.py"])
def test_a_training_script_takes_overrides_with_no_config(script):
    done = run(script, "train.epoch=1")
    assert done.returncode == 2 and "did you mean 'train.epochs'" in done.stderr
