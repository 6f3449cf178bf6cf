import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from memcap_ray.building import bank_workers, banks, encoding, rebuilding
from memcap_ray.cli.memory import app
from memcap_ray.cluster import pool
from memcap_ray.cluster.ray_runtime import RayRuntime
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.images import load_image
from memcap_ray.data.scenes import ScenesConfig, generate_scenes
from memcap_ray.encoders.config import EncoderConfig, load_encoder
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.examples import BankImage, Kind
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.entries import encode_entries, transform_of
from memcap_ray.memory.retrieval.datastore import LocalDatastore
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.models.config import LstmConfig, ModelConfig
from memcap_ray.models.folder import Architecture, ModelManifest, save_model
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import Vocabulary

ENCODER = EncoderConfig(kind="builtin")


def untrained_model(folder, dataset, hidden):
    examples, encoder = list(dataset.examples("train")), load_encoder(ENCODER)
    [features] = encoder.encode([load_image(examples[0].image)])
    architecture = Architecture(
        model=ModelConfig(lstm=LstmConfig(embedding=8, hidden=hidden, attention=8)),
        region_width=features.vectors_MD.shape[1],
        image_width=len(features.image_G),
    )
    vocabulary = Vocabulary.build(caption for example in examples for caption in example.captions)
    manifest = ModelManifest(architecture=architecture, encoder=ENCODER, encoder_fingerprint=encoder.fingerprint)
    torch.manual_seed(0)
    weights = architecture.build(vocabulary).state_dict()
    save_model(Location(folder), manifest, vocabulary, weights, [example.hash for example in examples])
    return str(folder)


def by_hand(bank, model, examples, source="scenes", **fields):
    """Entries straight from the files, with no cluster and no feature store."""
    features = load_encoder(ENCODER).encode([load_image(example.image) for example in examples])
    images = [
        BankImage(source, example.id, example.hash, example.captions, "", "", image_features.image_G, **fields)
        for example, image_features in zip(examples, features, strict=True)
    ]
    return encode_entries(Model.load(model), bank.manifest, transform_of(bank), images, features)


def assert_holds_exactly(bank, model, examples):
    expected, search = by_hand(bank, model, examples).word_keys, LocalDatastore(bank)
    assert bank.manifest.counts.entries == len(expected.tokens_N)
    assert all(
        image.added and image.added <= bank.manifest.time for image in bank.images() if not image.kind.is_correction
    )
    neighbours = search.search(expected.keys_ND, 8)
    for row, handles in enumerate(neighbours.entries_QK):
        example = examples[expected.image_N[row]]
        wanted = (example.id, example.captions[expected.caption_N[row]], expected.position_N[row])
        same = handles[neighbours.distances_QK[row] < 1e-4]
        assert wanted in [
            (neighbour.image_id, neighbour.caption, neighbour.position) for neighbour in search.describe(same)
        ]


def memcap_memory(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.fixture(scope="module")
def built(ray_cluster, tmp_path_factory):
    root = tmp_path_factory.mktemp("banks")
    dataset = generate_scenes(ScenesConfig(train=11, val=3, test=1), root / "dataset")
    model = untrained_model(root / "model", dataset, hidden=8)
    encoder, examples = load_encoder(ENCODER), list(dataset.examples())[1:]  # the build must extract the first
    features = encoder.encode([load_image(example.image) for example in examples])
    FeatureStore(dataset, encoder.fingerprint).write(
        {example.hash: image_features for example, image_features in zip(examples, features, strict=True)}
    )
    with pytest.MonkeyPatch.context() as patch:
        # Several uneven batches, and merges on the cluster, as in a large job.
        patch.setattr(encoding, "BATCH_IMAGES", (4, 4))
        patch.setattr(encoding, "SAMPLE_IMAGES", 10)
        patch.setattr(bank_workers, "SPREAD_FROM_IMAGES", 1)
        patch.setattr(bank_workers, "SPREAD_FROM_KEYS", 1)
        patch.setattr(pool, "ACTORS_PER_NODE", 1)  # each takes seconds to start
        banks.build_bank(root / "bank", model, dataset, shards=3, runtime=RayRuntime())
    return root, dataset, model


@pytest.fixture
def copy(built, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{built[0]}/mlflow.db")
    return shutil.copytree(built[0] / "bank", tmp_path / "bank"), *built[1:]


def test_a_built_bank_holds_every_token_once(copy):
    folder, dataset, model = copy
    assert_holds_exactly(Bank(folder), model, list(dataset.examples("train")))
    assert sorted(record.shard for record in Bank(folder).manifest.segments) == [0, 1, 2]
    assert list(folder.glob("staging/*")) == []
    with pytest.raises(InputError, match="already a bank"):
        banks.build_bank(folder, model, dataset)


def test_add_does_only_what_is_new(copy, tmp_path, monkeypatch):
    folder, dataset, model = copy
    first, gone, *rest = dataset.examples()
    first = replace(first, captions=["A Größe on the runway."])
    edits.remove(folder, [gone.id])
    grown = Dataset.write(tmp_path / "grown", dataset.name, [first, gone, *rest])
    shutil.copytree(dataset.location.path / "features", tmp_path / "grown/features")

    result = memcap_memory("add", folder, "--model", model, "--data", grown.location, "--split", "all", "--json")
    assert edits.Added(**result) == edits.Added(3, added=4, replaced=1, unchanged=9, skipped=1)
    assert_holds_exactly(Bank(folder), model, [first, *rest])
    monkeypatch.delattr(banks, "encode_batches")
    assert banks.add_dataset(folder, model, grown, "all") == edits.Added(3, unchanged=14, skipped=1)


def test_rebuild_keeps_corrections_and_removals(copy, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "SAMPLE_IMAGES", 10)
    folder, dataset, old_model = copy
    gone, *kept = dataset.examples("train")
    fix = replace(next(dataset.examples("test")), id="fix", hash="in no dataset", captions=["An AB-1234."])
    pixels, old = Path(fix.image).read_bytes(), Bank(folder)
    edits.add(folder, by_hand(old, old_model, [fix], "corrections", kind=Kind.TEACHING_CORRECTION, pixels=pixels))
    edits.remove(folder, [gone.id])
    model = untrained_model(tmp_path / "new", dataset, hidden=12)

    bank = rebuilding.rebuild_bank(folder, model, KeyRecipe(kind="image_aware"))
    assert (bank.version, bank.manifest.word_index.key.kind) == (4, "image_aware")
    assert_holds_exactly(bank, model, [*kept, fix])
    assert (bank.image("corrections", "fix").kind, bank.image("corrections", "fix").pixels) == (
        Kind.TEACHING_CORRECTION,
        pixels,
    )
    assert banks.add_dataset(folder, model, dataset).skipped == 1
    with pytest.raises(InputError, match="rebuilt while these keys were made"):
        edits.add(old, by_hand(old, old_model, [replace(fix, id="late")]))
    assert_holds_exactly(edits.rollback(folder), old_model, [*kept, fix])


def test_a_rebuild_that_cannot_find_an_image_changes_nothing(copy, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "SAMPLE_IMAGES", 10)
    folder, dataset, model = copy
    lost = replace(next(dataset.examples("test")), id="lost", hash="in no dataset")
    edits.add(folder, by_hand(Bank(folder), model, [lost]))
    with pytest.raises(InputError, match="cannot encode image 'lost'"):
        rebuilding.rebuild_bank(folder, model)
    assert Bank(folder).version == 2

    edits.remove(folder, ["lost"])
    rebuilt = rebuilding.rebuild_bank(folder, model, out=tmp_path / "out")
    original, queries = Bank(folder), np.eye(16)
    assert (rebuilt.version, original.version) == (1, 3)
    np.testing.assert_allclose(
        *(LocalDatastore(version).search(queries, 5).distances_QK for version in (rebuilt, original)), 1e-3
    )
    assert edits.add(rebuilt, by_hand(rebuilt, model, [lost])).skipped == 1


def test_the_editing_commands(copy):
    folder, dataset, _ = copy
    first, second, *_ = dataset.examples("train")
    receipt = memcap_memory("remove", folder, first.id)
    assert f"Removed {first.id} (scenes)\n  The model's weights were trained on it." in receipt
    assert f"Outside the bank: {first.image}" in receipt
    assert memcap_memory("remove", folder, "--image", second.image, "--json")["images"][0]["id"] == second.id
    assert "version 4: 9 images" in memcap_memory("reshard", folder, "--shards", 1)
    assert memcap_memory("rollback", folder, 1, "--json")["shards"] == 3
    assert memcap_memory("log", folder).splitlines()[-1].endswith("rollback to 1")
    assert "awaiting_compaction: true" in memcap_memory("info", folder)
    assert "dropped 5 older versions" in memcap_memory("compact", folder)
    assert "files intact" in memcap_memory("verify", folder)
    min(folder.glob("segments/*.safetensors")).write_bytes(b"")
    assert CliRunner().invoke(app, ["verify", str(folder)]).exit_code == 1
