from pathlib import Path

import numpy as np
import pytest

from memcap_ray import InputError
from memcap_ray.building import extraction
from memcap_ray.building.extraction import extract
from memcap_ray.cluster import pool
from memcap_ray.cluster.ray_runtime import RayRuntime
from memcap_ray.data.images import load_image
from memcap_ray.data.scenes import ScenesConfig, generate_scenes
from memcap_ray.encoders.builtin import BuiltinEncoder
from memcap_ray.encoders.config import EncoderConfig


def test_an_unreadable_image_is_named_and_a_rerun_does_only_what_is_missing(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "FILE_IMAGES", (5, 5))  # two files, so on Ray
    dataset, config = generate_scenes(ScenesConfig(train=10, val=0, test=0), tmp_path), EncoderConfig(kind="builtin")
    examples = list(dataset.examples())
    broken = Path(examples[3].image)
    whole = broken.read_bytes()
    broken.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match=f"cannot read {broken}"):
        extract(dataset, config, runtime=RayRuntime())

    broken.write_bytes(whole)
    monkeypatch.delattr(pool, "as_dataset")  # one file needs no worker
    store = extract(dataset, config, runtime=RayRuntime())
    parts = [part for part in store.location.children() if part.name != "manifest.json"]
    assert sorted(len(part.read_table()) for part in parts) == [1, 4, 5]
    direct = BuiltinEncoder().encode([load_image(example.image) for example in examples])
    for stored, fresh in zip(store.read([example.hash for example in examples]), direct, strict=True):
        np.testing.assert_array_equal(stored.vectors_MD, fresh.vectors_MD)
