import shutil

import pytest

from memcap_ray import InputError
from memcap_ray.models.store import Model


def test_a_model_can_be_moved_and_knows_what_it_learnt_from(model, scenes, tmp_path):
    moved = Model.load(shutil.copytree(model.location.path, tmp_path / "moved"))
    assert moved.fingerprint == model.fingerprint
    examples = list(scenes.examples())
    assert moved.trained_on([example.hash for example in examples]) == [
        example.split == "train" for example in examples
    ]


def test_changed_weights_are_refused(model, tmp_path):
    weights = shutil.copytree(model.location.path, tmp_path / "copy") / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"abcd")
    with pytest.raises(InputError, match="is damaged"):
        Model.load(weights.parent)


def test_a_run_folder_is_pointed_to_its_model(model):
    with pytest.raises(InputError, match=f"its model is {model.location}"):
        Model.load(model.location.parent)


@pytest.mark.parametrize("name", ["manifest.json", "vocabulary.json", "weights.safetensors", "trained_on.parquet"])
def test_a_truncated_file_is_refused(model, tmp_path, name):
    file = shutil.copytree(model.location.path, tmp_path / "copy") / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{file.parent}.* is damaged"):
        Model.load(file.parent).trained_on([])
