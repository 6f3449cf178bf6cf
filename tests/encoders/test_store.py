import shutil

import numpy as np
import pytest

from memcap_ray.core.errors import InputError
from memcap_ray.data.dataset import Dataset
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.store import GROUP_ROWS, FeatureStore
from tests.support import make_scenes


def test_features_come_back_as_written_in_any_order_after_a_move(tmp_path, example):
    rng = np.random.default_rng(0)
    written = {}
    for index in range(2 * GROUP_ROWS + 9):
        count = 1 + index % 4
        extras = (rng.random((count, 4)), [f"chose à {index}"] * count) if index % 2 else (None, None)
        written[f"hash{index}"] = Features.of(rng.normal(size=(count, 6)), rng.normal(size=3), *extras)
    store, keys = FeatureStore(Dataset.write(tmp_path / "a", "set", [example("1")]), "encoder"), list(written)
    store.write({key: written[key] for key in keys[:5]})
    assert set(store.addresses) == set(keys[:5])
    store.write({key: written[key] for key in keys[5:]})
    assert set(store.addresses) == set(keys)

    moved = FeatureStore(Dataset(shutil.move(tmp_path / "a", tmp_path / "b")), "encoder")
    wanted = [*rng.permutation(keys).tolist(), keys[0]]
    for key, features in zip(wanted, moved.read(wanted), strict=True):
        np.testing.assert_equal(vars(features), vars(written[key]))
    assert list(moved.phrases({"hash0", "hash1"})) == ["chose à 1"] * 2


def test_another_encoders_features_are_not_served(tmp_path, example):
    dataset = Dataset.write(tmp_path / "set", "set", [example("1")])
    FeatureStore(dataset, "one").write({"hash": Features.of(np.ones((1, 2)))})
    with pytest.raises(InputError, match="memcap extract"):
        FeatureStore(dataset, "other").read(["hash"])


def test_a_flipped_bit_in_a_vector_is_named_and_no_bank_is_built_from_it(model, cli, tmp_path):
    dataset = make_scenes(tmp_path / "scenes", train=4, val=2, test=2)
    store = FeatureStore(dataset, model.manifest.encoder_fingerprint)
    [features] = store.read([next(dataset.examples("train")).hash])
    [part] = store.location.path.glob("*.parquet")
    intact = part.read_bytes()
    for vector in (features.image_G, features.vectors_MD):
        damaged = bytearray(intact)
        damaged[intact.index(vector.tobytes()) + 1] ^= 0x10
        part.write_bytes(damaged)
        done = cli("memory", "build", tmp_path / "bank", "--model", model.source, "--data", dataset.location)
        assert done.code == 2 and part.name in done.err and "delete it and run `memcap extract`" in done.err
        assert not (tmp_path / "bank/manifest.json").exists()


def test_a_damaged_file_is_named_by_every_reader(tmp_path, example):
    dataset = Dataset.write(tmp_path / "set", "set", [example("1")])
    indexed = FeatureStore(dataset, "one")
    indexed.write({"hash": Features.of(np.ones((1, 2)))})
    part = indexed.location.path / indexed.addresses["hash"].file
    part.write_bytes(part.read_bytes()[:-20])
    fresh = FeatureStore(dataset, "one")
    for read in (lambda: indexed.read(["hash"]), lambda: fresh.addresses, lambda: list(fresh.phrases({"hash"}))):
        with pytest.raises(InputError, match=f"{part.name}.*delete it and run `memcap extract`"):
            read()
