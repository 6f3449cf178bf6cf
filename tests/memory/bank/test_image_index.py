"""The index of whole-image vectors, and banks that are searched by their nearest images."""

import numpy as np
import pytest

from memcap_ray.memory.bank import edits, manifest
from memcap_ray.memory.bank.examples import Kind
from memcap_ray.memory.bank.manifest import Damaged
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import BufferedDatastore, LocalDatastore
from memcap_ray.methods.mixture import Mixing
from tests.memory.bank.helpers import assert_brute_force, entries, image, new_bank, scenery, vector
from tests.support import change_settings

IMAGES = [*scenery(300), image("fix", kind=Kind.TEACHING_CORRECTION)]
ASKED = np.stack([vector(name, 4) for name in ("7.jpg", "fix", "x", "y")])


@pytest.fixture
def indexed(tmp_path, early_index, monkeypatch):
    monkeypatch.setattr(manifest, "IMAGE_INDEX_FROM", 64)
    new_bank(tmp_path, settings=Mixing(nearest_images=8))
    edits.add(tmp_path, entries(*IMAGES))
    return tmp_path


def similar(datastore, k=8, among="images"):
    return [[record.image_id for record in similar] for similar in datastore.similar_images(ASKED, k, among)]


def test_it_finds_what_exact_search_finds_and_never_a_removed_image(indexed):
    assert similar(LocalDatastore(Bank(indexed))) == similar(BufferedDatastore(entries(*IMAGES)))
    assert edits.verify(indexed).recall > 0.95
    edits.remove(indexed, ["7.jpg"])
    rest = [record for record in IMAGES if record.id != "7.jpg"]
    assert similar(LocalDatastore(Bank(indexed))) == similar(BufferedDatastore(entries(*rest)))
    assert similar(LocalDatastore(Bank(indexed)), among="corrections") == [["fix"]] * len(ASKED)


def test_the_keys_are_indexed_only_once_the_whole_bank_is_searched(indexed):
    def kinds():
        return {file.name.partition(".")[2] for file in indexed.glob("segments/*.faiss")}

    similar(LocalDatastore(Bank(indexed)))
    assert kinds() == {"images.faiss"}
    assert_brute_force(LocalDatastore(change_settings(indexed, {"nearest_images": None})), IMAGES, 3)
    assert kinds() == {"images.faiss", "index.faiss"}


def test_a_damaged_image_index_is_made_again(indexed):
    expected, file = similar(LocalDatastore(Bank(indexed))), min(indexed.glob("segments/*.images.faiss"))
    original = file.read_bytes()
    file.write_bytes(original[:-200] + b"x" + original[-199:])
    assert similar(LocalDatastore(Bank(indexed))) == expected
    assert file.read_bytes() == original


def test_a_damaged_key_is_found_when_its_image_is_fetched(indexed):
    file = min(indexed.glob("segments/*.keys.safetensors"))
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    datastore = LocalDatastore(Bank(indexed))
    everything = datastore.nearest_images(ASKED[:1], len(IMAGES)).entries_QK[0]
    with pytest.raises(Damaged, match=file.name):
        datastore.image_entries(everything)
