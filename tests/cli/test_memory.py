"""The memory commands find the bank's model, and its mixing can be set by hand."""

import json
import shutil
from importlib.metadata import version

import pytest

from memcap_ray.memory.bank.edits import set_method
from memcap_ray.memory.bank.store import Bank
from memcap_ray.methods.mixture import Mixing
from memcap_ray.models.store import Model
from memcap_ray.pipeline.memory import stored_settings
from tests.support import make_bank


@pytest.fixture
def image(scenes):
    return next(scenes.examples("test")).image


def test_a_moved_run_finds_its_model_and_a_lone_bank_asks_for_it(cli, model, scenes, image, tmp_path):
    first = Model.load(shutil.copytree(model.source, tmp_path / "run/model"))
    make_bank(first, tmp_path / "run/memory", limit=8)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert f"its bank is {moved}/memory" in cli("caption", image, "--memory", moved).err
    assert "After:  Mine." in cli("memory", "correct", moved / "memory", "--image", image, "--caption", "Mine.").out
    added = cli("memory", "add", moved / "memory", "--data", scenes.location, "--limit", 10, "--json")
    assert json.loads(added.out)["added"] == 2

    refused = cli("caption", image, "--memory", (moved / "memory").rename(tmp_path / "alone"))
    assert refused.code == 2
    assert "--model says where it is" in refused.err


def test_a_weight_set_by_hand_keeps_the_rest(cli, bank, image, tmp_path):
    folder = shutil.copytree(bank.path, tmp_path / "memory")
    set_method(folder, Mixing(k=5, weight=1))
    assert cli("memory", "set", folder, "--temperature", 2).code == 0
    assert stored_settings(Bank(folder)) == Mixing(k=5, temperature=2, weight=1)
    assert cli("memory", "set", folder, "--weight", 0).code == 0
    assert stored_settings(Bank(folder)) == Mixing(k=5, temperature=2, weight=0)
    assert "set by hand" in cli("memory", "info", folder).out
    assert "weight is 0" in cli("caption", image, "--memory", folder, "--evidence").err


def test_the_version_is_the_packages(cli):
    assert cli("--version").out == f"memcap {version('memcap')}\n"
