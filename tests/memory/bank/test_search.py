import pickle
import shutil
from dataclasses import replace

import numpy as np
import pyarrow.fs as pafs
import pytest

from memcap_ray.core import storage
from memcap_ray.core.errors import InputError
from memcap_ray.memory.bank import edits, index
from memcap_ray.memory.bank.examples import Kind
from memcap_ray.memory.bank.gpu_index import GpuIvfIndex
from memcap_ray.memory.bank.segments import WordKeys
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import BufferedDatastore, Datastore, LocalDatastore, Shard
from memcap_ray.memory.retrieval.device import DeviceIndex
from tests.memory.bank.helpers import (
    QUERIES,
    answers,
    assert_brute_force,
    contents,
    entries,
    files,
    image,
    new_bank,
    scenery,
    vector,
)


@pytest.mark.parametrize("k", [1, 7, 500])
def test_one_and_three_exact_shards_are_brute_force_with_the_same_ties(tmp_path, early_index, k):
    images = scenery(50)
    new_bank(tmp_path / "one", shards=1, exact=True)
    edits.add(tmp_path / "one", entries(*images))
    new_bank(tmp_path / "three", shards=3, exact=True)
    for part in (images[:9:-1], images[2:10], images[:2]):
        edits.add(tmp_path / "three", entries(*part))
    single, three = LocalDatastore(Bank(tmp_path / "one")), LocalDatastore(Bank(tmp_path / "three"))

    assert_brute_force(single, images, k)
    assert answers(single, k) == answers(three, k) == answers(BufferedDatastore(entries(*images)), k)
    assert answers(three, k, QUERIES[2:3]) == answers(three, k)[2:3]


def test_an_empty_bank_has_no_neighbours(tmp_path):
    search = LocalDatastore(new_bank(tmp_path))
    assert answers(search, 3) == [[]] * len(QUERIES)
    assert search.similar_images(np.ones((2, 4)), 3) == [[], []]
    assert search.holds(["x"]) == [False]


def test_similar_images_are_ranked_by_cosine_and_pins_are_found_alone(folder):
    fix = image("fix", "a quokka", source="corrections", kind=Kind.TEACHING_CORRECTION)
    edits.add(folder, entries(fix))
    edits.remove(folder, ["4.jpg"])
    search, query = LocalDatastore(Bank(folder)), vector("4.jpg", 4).astype(np.float64)
    cosines = {
        record.id: query @ record.vector / np.linalg.norm(query) / np.linalg.norm(record.vector.astype(np.float64))
        for record in [*scenery(30), fix]
        if record.id != "4.jpg"
    }

    [similar] = search.similar_images(query[None], 5)
    assert [record.image_id for record in similar] == sorted(cosines, key=cosines.get, reverse=True)[:5]
    assert [record.similarity for record in similar] == pytest.approx(
        [cosines[record.image_id] for record in similar], abs=1e-5
    )
    [[pinned]] = search.similar_images(query[None], 5, among="corrections")
    assert (pinned.image_id, pinned.captions, pinned.kind) == ("fix", ["a quokka"], Kind.TEACHING_CORRECTION)
    assert search.holds([fix.hash, image("4.jpg").hash, image("5.jpg").hash]) == [True, False, True]


def test_shards_elsewhere_need_only_their_own_files(folder):
    expected, shards = answers(LocalDatastore(Bank(folder)), 9), []
    for number in range(2):
        copy = shutil.copytree(folder, folder.with_name(f"copy{number}"))
        for record in Bank(copy).manifest.segments:
            for file in copy.glob(f"segments/{record.name}.*") if record.shard != number else ():
                file.unlink()
        shards.append(Shard(pickle.loads(pickle.dumps(Bank(copy))), number))

    def call(method, calls):
        return {n: pickle.loads(pickle.dumps(getattr(shards[n], method)(*given))) for n, given in calls.items()}

    assert answers(Datastore(2, call), 9) == expected


def test_a_newer_version_reuses_loaded_segments_and_leaves_the_old_search_alone(early_index, folder, monkeypatch):
    old = LocalDatastore(Bank(folder))
    before = answers(old, 9)
    assert old.latest() is old
    edits.add(folder, entries(image("fix", "a quokka", kind=Kind.TEACHING_CORRECTION)))
    edits.remove(folder, [before[0][0][3]])
    expected = answers(LocalDatastore(Bank(folder)), 9)

    monkeypatch.delattr(index, "IvfIndex")
    assert answers(old.latest(), 9) == expected != before
    assert answers(old, 9) == before


def test_an_index_finds_k_live_neighbours_when_nearly_all_are_removed(tmp_path, early_index, monkeypatch):
    monkeypatch.setattr(index.IvfIndex, "PROBES", 1)
    images = scenery(200)
    new_bank(tmp_path, shards=1)
    edits.add(tmp_path, entries(*images))
    edits.remove(tmp_path, [record.id for record in images[3:]])
    assert [segment["search"] for segment in edits.info(tmp_path)["segments"]] == ["ivf"]
    search = LocalDatastore(Bank(tmp_path))
    assert [len(neighbours) for neighbours in answers(search, 20)] == [20] * len(QUERIES)
    assert_brute_force(search, images[:3], 30)


def test_shards_that_each_give_part_of_a_large_k_make_up_the_number(tmp_path, early_index):
    images, k = scenery(400), 300
    new_bank(tmp_path, shards=6)
    edits.add(tmp_path, entries(*images))
    search = LocalDatastore(Bank(tmp_path))
    assert search.shards[0].search(QUERIES, k).entries_QK.shape[1] < k
    hits, true = search.search(QUERIES, k), BufferedDatastore(entries(*images)).search(QUERIES, k)
    assert (hits.entries_QK >= 0).all()
    assert (hits.distances_QK <= true.distances_QK[:, -1:] * 1.0001).mean() > 0.95


def test_a_bank_that_was_deleted_and_built_again_is_noticed_at_the_same_version(folder):
    old = LocalDatastore(Bank(folder))
    shutil.rmtree(folder)
    new_bank(folder)
    edits.add(folder, entries(*(images := scenery(4, start=50))))
    assert Bank(folder).version == old.bank.version
    assert_brute_force(old.latest(), images, 5)


@pytest.mark.parametrize("damage", [b"", b"junk" * 100, None])
def test_a_missing_or_damaged_index_is_made_again(early_index, folder, damage):
    expected, file = contents(folder), min(folder.glob("segments/*.index.faiss"))
    original = file.read_bytes()
    file.unlink() if damage is None else file.write_bytes(damage)
    assert contents(folder) == expected
    assert file.read_bytes() == original


def test_a_bank_opens_from_object_storage_and_is_left_untouched(early_index, folder, monkeypatch):
    expected = contents(folder)
    min(folder.glob("segments/*.faiss")).unlink()
    before = files(folder)
    bucket = pafs.SubTreeFileSystem(str(folder.parent), pafs.LocalFileSystem())
    monkeypatch.setattr(storage, "_file_system", lambda *_: bucket)

    assert contents("bucket://bank") == expected
    assert edits.verify("bucket://bank").problems == []
    with pytest.raises(InputError, match="can be read but not written"):
        edits.add("bucket://bank", entries(image("new")))
    assert files(folder) == before


def test_entries_may_come_in_any_order(tmp_path):
    images = scenery(5)
    tidy = entries(*images)
    columns = {"word_keys": WordKeys(*(column[::-1] for column in vars(tidy.word_keys).values()))}
    assert answers(BufferedDatastore(replace(tidy, **columns)), 9) == answers(BufferedDatastore(tidy), 9)


@pytest.mark.parametrize("index_from", [64, 10_000])
def test_a_gpu_shard_uploads_as_it_loads_and_not_again_after_a_removal(tmp_path, monkeypatch, index_from):
    monkeypatch.setattr("memcap_ray.memory.bank.manifest.INDEX_FROM", index_from)
    monkeypatch.setattr("memcap_ray.memory.bank.gpu_index.faiss_has_gpu", iter([True, False, False]).__next__)
    new_bank(tmp_path / "bank", shards=1)
    edits.add(tmp_path / "bank", entries(*scenery(30)))
    before = Shard(Bank(tmp_path / "bank"), 0, gpu=True)
    [(_, block)] = before.blocks()
    assert block.key_index.cache_info().currsize == 1
    assert isinstance(block.key_index(), GpuIvfIndex if index_from == 64 else DeviceIndex)
    edits.remove(tmp_path / "bank", ["0.jpg"])
    after = Shard(Bank(tmp_path / "bank"), 0, before, gpu=True)
    assert after.blocks()[0][1].key_index() is block.key_index()
    assert_brute_force(Datastore(1, lambda method, calls: {0: getattr(after, method)(*calls[0])}), scenery(29, 1), 10)
