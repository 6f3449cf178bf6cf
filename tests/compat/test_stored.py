"""Datasets, features, models and banks that a released version wrote open, whole, and can still be edited."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from memcap_ray import Captioner
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.dataset import Dataset, DatasetManifest
from memcap_ray.encoders.store import FeaturesManifest
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.manifest import BankManifest
from memcap_ray.models.store import ModelManifest

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=sorted(folder.name for folder in STORED.iterdir()))
def old(request, tmp_path):
    folder = shutil.copytree(STORED / request.param, tmp_path / "moved")
    expected, examples = (
        json.loads((folder / "expected.json").read_text()),
        list(Dataset(folder / "dataset").examples()),
    )
    model, files = folder / next(iter(expected["models"])) / "model", [example.image for example in examples]
    return SimpleNamespace(folder=folder, expected=expected, examples=examples, files=files, model=model)


def test_every_format_version_has_an_example():
    manifests = [json.loads(file.read_text()) for file in STORED.rglob("manifest.json")]
    kinds = (DatasetManifest, FeaturesManifest, ModelManifest, BankManifest)
    wanted = {(kind.KIND, version) for kind in kinds for version in range(1, kind.FORMAT + 1)}
    assert {(one["kind"], one["format_version"]) for one in manifests} == wanted


def test_models_caption_the_dataset_as_they_did_from_pixels_and_from_features(old):
    assert [example.captions for example in old.examples] == old.expected["captions"]
    assert all(digest(Location(example.image).read_bytes()) == example.hash for example in old.examples)
    for kind, captions in old.expected["models"].items():
        captioner = Captioner.load(old.folder / kind / "model")
        assert captioner.caption(old.files) == captions
        by_id = captioner.explain_ids(old.folder / "dataset", [example.id for example in old.examples])
        assert [one.caption for one in by_id] == captions


def test_a_bank_keeps_its_captions_corrections_removals_and_history_through_edits(old):
    bank = old.folder / "memory"
    captioner = Captioner.load(old.model, bank)
    assert edits.verify(bank).problems == []
    assert captioner.caption(old.files) == old.expected["memory"]
    assert [version["action"].split(":")[0] for version in edits.log(bank)][-3:] == ["add", "correct", "remove"]

    captioner.remove(captioner.correct(old.files[3], "New.").id)
    assert captioner.add(old.files[:1], ["Again."]).skipped == 1
    edits.reshard(bank, 3)
    edits.compact(bank)
    assert captioner.caption(old.files) == old.expected["memory"]
    assert captioner.explain(old.files[-1]).pinned.id == "corrected"
