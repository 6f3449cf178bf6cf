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
from memcap_ray.inference import stored_features
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.manifest import DEFAULT_HISTORY, BankManifest, Damaged
from memcap_ray.memory.bank.store import Bank
from memcap_ray.models.folder import ModelManifest
from memcap_ray.models.store import Model
from tests.compat import make_stored
from tests.support import change_settings, copy_of

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=sorted(folder.name for folder in STORED.iterdir()))
def old(request, tmp_path):
    folder = shutil.copytree(STORED / request.param, tmp_path / "moved")
    expected, examples = (
        json.loads((folder / "expected.json").read_text()),
        list(Dataset(folder / "dataset").examples()),
    )
    model, files = folder / next(iter(expected["models"])) / "model", [example.image for example in examples]
    expected["memory"] = make_stored.composed(model, folder / "memory", files)  # before any edit
    return SimpleNamespace(folder=folder, expected=expected, examples=examples, files=files, model=model)


def composed(old):
    return make_stored.composed(old.model, old.folder / "memory", old.files)


def test_a_bank_captions_as_it_did_or_says_that_its_tuning_is_outdated(old, caplog):
    Captioner.load(old.model, old.folder / "memory")
    had_gate = json.loads((old.folder / "memory/manifest.json").read_text()).get("mixing", {}).get("gate")
    assert ("memcap memory tune" in caplog.text) == bool(had_gate)
    stored = json.loads((old.folder / "expected.json").read_text())["memory"]
    assert composed(old)[-1] == stored[-1] and (had_gate or composed(old) == stored)


def test_an_ngram_bank_of_format_3_captions_as_it_did_from_its_own_word_vectors(tmp_path):
    """Its SigLIP is not stored, so nothing can be encoded again."""
    folder = shutil.copytree(STORED.with_name("stored-ngram-3"), tmp_path / "moved")
    model, bank, dataset = Model.load(folder / "model"), folder / "memory", Dataset(folder / "dataset")
    [features] = stored_features(model, dataset.location, [example.id for example in dataset.examples()])
    expected = json.loads((folder / "expected.json").read_text())["memory"]
    assert make_stored.composed_from(model, bank, features) == expected
    listed = Captioner.load(model.source, bank).list_memory().records
    assert {(record.kind, record.teaches, record.exact) for record in listed} == {
        ("example", True, False),
        ("text", True, False),
        ("correction", False, False),
        ("correction", True, True),
    }
    edits.compact(bank)
    assert not list(bank.glob("segments/*keys*")) and not list(bank.glob("transforms/*"))
    assert make_stored.composed_from(model, bank, features) == expected
    assert (Captioner.load(model.source, bank).list_memory().records, edits.verify(bank).problems) == (listed, [])


def test_every_format_version_has_an_example():
    manifests = [json.loads(file.read_text()) for file in STORED.rglob("manifest.json")]
    kinds = (DatasetManifest, FeaturesManifest, ModelManifest, BankManifest)
    wanted = {(kind.KIND, version) for kind in kinds for version in range(1, kind.FORMAT + 1)}
    assert {(manifest["kind"], manifest["format_version"]) for manifest in manifests} == wanted


def test_models_caption_the_dataset_as_they_did_from_pixels_and_from_features(old):
    assert [example.captions for example in old.examples] == old.expected["captions"]
    assert all(digest(Location(example.image).read_bytes()) == example.hash for example in old.examples)
    for kind, captions in old.expected["models"].items():
        captioner = Captioner.load(old.folder / kind / "model")
        assert captioner.caption(old.files) == captions
        by_id = captioner.explain_ids(old.folder / "dataset", [example.id for example in old.examples])
        assert [explained.caption for explained in by_id] == captions


def test_a_bank_keeps_its_captions_corrections_removals_and_history_through_edits(old):
    bank = old.folder / "memory"
    captioner = Captioner.load(old.model, bank)
    assert edits.verify(bank).problems == []
    assert composed(old) == old.expected["memory"]
    assert [version["action"].split(":")[0] for version in edits.log(bank)][-3:] == ["add", "correct", "remove"]

    captioner.remove(captioner.correct(old.files[3], "New.").id)
    assert captioner.add(old.files[:1], ["Again."]).skipped == 1
    edits.reshard(bank, 3)
    edits.compact(bank)
    assert composed(old) == old.expected["memory"]
    assert captioner.explain(old.files[-1]).pinned.id == "corrected"


def test_compacting_stores_the_split_captions_of_a_segment_that_needs_no_merging(old):
    edits.rollback(bank := old.folder / "memory", 3)
    edits.compact(bank)
    assert all(segment.has_split_captions() for segment in Bank(bank).segments.values())


def test_a_stored_correction_still_teaches_and_pins_its_copies(old):
    captioner = Captioner.load(old.model, old.folder / "memory")
    captioner.correct(old.files[3], "New.")
    edits.compact(old.folder / "memory")
    stored, new = sorted(captioner.list_memory(corrections=True).records, key=lambda record: record.id != "corrected")
    assert (new.teaches, stored.id, stored.teaches) == (False, "corrected", True)
    assert captioner.caption(copy_of(old.files[-1], 0.8, 90)) == "Part AB-1234."
    cited = captioner.explain(old.files[-1], ban=["part"]).words[0].tokens[0].neighbours
    assert "corrected" in {neighbour.image_id for neighbour in cited}


def test_a_banks_next_edit_moves_it_whole_to_the_newest_format_and_drops_no_version(old):
    bank, pixels = old.folder / "memory", Path(old.files[-1]).read_bytes()
    unbounded = Bank(bank).manifest.history is None
    for step in range(DEFAULT_HISTORY if unbounded else 1):
        change_settings(bank, {"k": 5 + step})
    edits.rollback(bank, 6)
    assert json.loads((bank / "manifest.json").read_text())["format_version"] == BankManifest.FORMAT
    assert [file.read_bytes() for file in bank.glob("pixels/*")] == [pixels]
    assert composed(old) == old.expected["memory"]
    assert (edits.log(bank)[0]["version"], edits.verify(bank).problems) == (1, [])
    edits.compact(bank)
    assert (Bank(bank).manifest.history, Bank(bank).image("corrections", "corrected").pixels) == (
        DEFAULT_HISTORY,
        pixels,
    )


@pytest.mark.parametrize("pattern", ["manifest.json", "segments/000002*.safetensors", "transforms/*"])
def test_a_damaged_bank_is_refused_by_name_and_repaired_with_its_model(old, cli, pattern):
    bank = old.folder / "memory"
    file = max(bank.glob(pattern), key=lambda file: file.stat().st_size)
    data = file.read_bytes()
    file.write_bytes(data.replace(b'"k": 4', b'"k": 5') if pattern == "manifest.json" else data[:-2] + b"xx")
    with pytest.raises(Damaged, match=file.name):
        Captioner.load(old.model, bank).caption(old.files)
    assert "memcap memory repair" in cli("memory", "verify", bank).err
    repaired = cli("memory", "repair", bank, "--model", old.model, "--data", old.folder / "dataset", "--json")
    assert file.name in json.loads(repaired.out)["mended"][0]
    assert (cli("memory", "verify", bank).code, Bank(bank).manifest.counts.images) == (0, 9)
    assert composed(old)[1:8] == old.expected["memory"][1:8]


def test_an_old_formats_writer_that_died_before_its_last_file_needs_no_repair(tmp_path):
    bank = shutil.copytree(STORED / "format-2/memory", tmp_path / "memory")
    shutil.copy(bank / "versions/000005.json", bank / "manifest.json")
    assert change_settings(bank, {"k": 9}).version == 7
    assert edits.verify(bank).problems == []
