import pytest

from memcap_ray.memory.bank import edits, manifest
from tests.memory.bank.helpers import entries, new_bank, scenery


@pytest.fixture
def folder(tmp_path):
    """A bank at version 2, with 30 images in two shards."""
    new_bank(tmp_path / "bank")
    edits.add(tmp_path / "bank", entries(*scenery(30)))
    return tmp_path / "bank"


@pytest.fixture
def early_index(monkeypatch):
    """Index segments from 64 keys up, so that tiny banks take the paths of large ones."""
    monkeypatch.setattr(manifest, "INDEX_FROM", 64)
