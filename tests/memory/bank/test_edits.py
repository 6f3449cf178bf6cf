import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from memcap_ray.core.errors import InputError
from memcap_ray.memory.bank import edits, transaction
from memcap_ray.memory.bank.examples import Kind
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import LocalDatastore
from memcap_ray.methods.mixture import Mixing
from memcap_ray.pipeline.memory import stored_settings
from tests.memory.bank.helpers import (
    PROVENANCE,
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


def test_adding_again_changes_nothing_and_a_changed_caption_replaces_the_old(folder):
    images, before = scenery(30), files(folder)
    assert edits.add(folder, entries(*images)) == edits.Added(2, unchanged=30)
    assert files(folder) == before

    images[3] = replace(images[3], captions=["a red Größe"])
    assert edits.add(folder, entries(*images)) == edits.Added(3, replaced=1, unchanged=29)
    assert_brute_force(LocalDatastore(Bank(folder)), images, 500)
    assert_brute_force(LocalDatastore(Bank(folder, 2)), scenery(30), 500)


def test_other_pixels_under_a_known_id_need_replace(folder):
    other = image("3.jpg", pixels="other")
    with pytest.raises(InputError, match=r"'3.jpg' from 'set', with other pixels: use --replace"):
        edits.add(folder, entries(image("fine"), other))
    assert Bank(folder).version == 2
    assert edits.add(folder, entries(replace(other, source="another set"))).added == 1
    assert edits.add(folder, entries(other), replace=True).replaced == 1
    assert Bank(folder).image("set", "3.jpg").hash == other.hash


def with_keys(given, keys_ND):
    return replace(given, word_keys=replace(given.word_keys, keys_ND=keys_ND))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda given: with_keys(given, given.word_keys.keys_ND[:, :3]), "keys are 6 wide"),
        (lambda given: with_keys(given, given.word_keys.keys_ND * np.nan), "not finite"),
        (lambda given: replace(given, images=[given.images[0]] * 2), "given twice"),
        (lambda given: replace(given, images=[*given.images, image("mute")]), "no caption"),
        (lambda given: replace(given, images=[replace(i, vector=vector("v", 9)) for i in given.images]), "4 wide"),
    ],
)
def test_entries_that_do_not_fit_are_refused(folder, spoil, message):
    before = files(folder)
    with pytest.raises(InputError, match=message):
        edits.add(folder, spoil(entries(image("a"), image("b"))))
    assert files(folder) == before


def test_a_removed_image_comes_back_only_on_purpose(folder):
    edits.remove(folder, ["3.jpg"])
    edits.compact(folder)
    renamed = replace(scenery(4)[3], source="imported again")
    assert edits.add(folder, entries(*scenery(30), renamed)) == edits.Added(4, unchanged=29, skipped=2)
    assert edits.add(folder, entries(replace(renamed, kind=Kind.TEACHING_CORRECTION)), replace=True).restored == 1
    assert edits.add(folder, entries(*scenery(30)), replace=True).restored == 1
    assert Bank(folder).manifest.counts.images == 31


def test_removal_reaches_images_that_only_an_older_version_has(folder):
    edits.add(folder, entries(image("late")))
    edits.rollback(folder)
    edits.remove(folder, ["late"])
    assert Bank(folder, 3).image("set", "late") is None
    edits.rollback(folder, 3)
    assert_brute_force(LocalDatastore(Bank(folder)), scenery(30), 500)


def test_a_removal_is_all_or_nothing_and_asks_which_source(folder):
    edits.add(folder, entries(image("3.jpg", source="other", pixels="other")))
    with pytest.raises(edits.NotInBank, match="'nope'"):
        edits.remove(folder, ["4.jpg", "nope"])
    with pytest.raises(InputError, match="other and set: choose one with --source"):
        edits.remove(folder, ["3.jpg"])
    assert Bank(folder).version == 3
    edits.remove(folder, ["3.jpg"], source="other")
    assert_brute_force(LocalDatastore(Bank(folder)), scenery(30), 500)


def test_the_receipt_names_what_lies_outside_the_bank(folder, tmp_path):
    (tmp_path / "data/features").mkdir(parents=True)
    (tmp_path / "photo.jpg").touch()
    photo = image("photo", location=str(tmp_path / "photo.jpg"), dataset=str(tmp_path / "data"))
    edits.add(folder, entries(photo, image("twin", pixels="photo", location=str(tmp_path / "deleted.jpg"))))

    [removed] = edits.remove(
        folder, ["photo"], trained_on=lambda hashes: [content_hash == photo.hash for content_hash in hashes]
    ).images
    assert removed.trained_on is True
    assert removed.copies == [str(tmp_path / name) for name in ("data", "data/features", "photo.jpg")]
    assert removed.twins == ["twin"]
    [twin] = edits.remove(folder, hashes=[photo.hash]).images
    assert (twin.id, twin.trained_on, twin.copies, twin.twins) == ("twin", None, [], [])


def everything_in(folder):
    """The names and bytes of all the files, and what the compressed ones hold."""
    contents = []
    for file in filter(lambda file: file.is_file(), folder.rglob("*")):
        contents += [file.name.encode(), file.read_bytes()]
        for row in pq.ParquetFile(file).read().to_pylist() if file.suffix == ".parquet" else ():
            contents += [value if isinstance(value, bytes) else str(value).encode() for value in row.values()]
    return b"".join(contents)


def test_compaction_leaves_no_trace_and_lets_readers_finish(early_index, folder):
    secret = image("secret-id", "a zyxxyz walks", location="/photos/secret-file.png")
    secret = replace(secret, kind=Kind.TEACHING_CORRECTION, pixels=b"secret-pixels")
    edits.add(folder, entries(secret))
    edits.add(folder, entries(replace(secret, captions=["a zyxxyz runs"]), *scenery(30, start=30)))
    edits.reshard(folder, 3)
    (folder / "staging/left-by-a-dead-job").mkdir(parents=True)
    (folder / "staging/left-by-a-dead-job/part").write_text("zyxxyz")
    running, not_yet_loaded = LocalDatastore(Bank(folder)), Bank(folder)
    before = answers(running, 9)
    edits.remove(folder, ["secret-id"])
    marks = [b"zyxxyz", b"secret", secret.hash.encode(), secret.vector.tobytes(), vector("a zyxxyz").tobytes()]
    assert all(mark in everything_in(folder) for mark in marks)

    assert edits.compact(folder).versions_dropped == 6
    assert answers(running, 9) == answers(LocalDatastore(not_yet_loaded), 9) == before
    assert [mark for mark in marks if mark in everything_in(folder)] == []
    assert [version["action"] for version in edits.log(folder)] == ["compact"]
    with pytest.raises(InputError, match="no version 3: compaction dropped it"):
        edits.rollback(folder, 3)
    assert edits.compact(folder) == edits.Compacted(7, 0, 0)
    assert edits.verify(folder).problems == []


def test_many_small_adds_end_in_few_indexed_segments_at_a_logarithmic_cost(tmp_path, early_index):
    new_bank(tmp_path, shards=1)
    for record in scenery(64):
        edits.add(tmp_path, entries(record))
    segments = edits.info(tmp_path)["segments"]
    assert len(segments) <= 5
    assert sum(segment["entries"] for segment in segments if segment["search"] == "exact") < 2 * 64
    written = sum(len(safetensors.numpy.load_file(file)["keys"]) for file in tmp_path.glob("segments/*.safetensors"))
    assert written <= np.log2(64) * 64 * 8
    assert edits.verify(tmp_path).recall > 0.9


def test_segments_are_bounded_and_full_ones_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(transaction, "MAX_KEYS", 100)
    new_bank(tmp_path, shards=1)
    edits.add(tmp_path, entries(*scenery(30)))
    first = Bank(tmp_path).manifest.segments
    assert [record.stored.entries for record in first] == [80, 80, 80]
    edits.add(tmp_path, entries(*scenery(30, start=30)))
    assert Bank(tmp_path).manifest.segments[:3] == first
    assert_brute_force(LocalDatastore(Bank(tmp_path)), scenery(60), 50)


def test_mixing_is_versioned(folder):
    tuned = Mixing(k=4, weight=0.9)
    assert stored_settings(edits.set_method(folder, tuned, {"CIDEr": 1.5})) == tuned
    assert edits.set_method(folder, tuned, {"CIDEr": 1.5}).version == 3
    assert stored_settings(edits.rollback(folder)) == Mixing()
    assert [version["action"] for version in edits.log(folder)] == ["create", "add: 30 added", "tune", "rollback to 2"]


def test_verify_names_each_damaged_file(folder):
    keys, table = min(folder.glob("segments/*.safetensors")), min(folder.glob("segments/*.entries.parquet"))
    keys.write_bytes(keys.read_bytes()[:-2] + b"xx")
    table.unlink()
    assert sorted(edits.verify(folder).problems) == [f"{table} is missing", f"{keys} fails its checksum"]
    with pytest.raises(InputError, match="is missing"):
        contents(folder)


def test_another_model_a_newer_format_and_an_occupied_folder_are_refused(folder, tmp_path):
    with pytest.raises(InputError, match=r"built with another model \(model,.*not with elsewhere"):
        Bank(folder).check_model("other", "elsewhere")
    with pytest.raises(InputError, match="already a bank"):
        Bank.create(folder, PROVENANCE, b"")
    with pytest.raises(InputError, match="not an empty folder"):
        Bank.create(tmp_path, PROVENANCE, b"")
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    for use in (Bank, edits.compact):
        with pytest.raises(InputError, match="has format 99"):
            use(folder)


def test_each_rollback_undoes_one_more_edit(folder):
    for name in ("first", "second"):
        edits.add(folder, entries(image(name)))
    assert [edits.rollback(folder).manifest.counts.images for _ in range(2)] == [31, 30]
    edits.add(folder, entries(image("third")))
    assert [edits.rollback(folder).manifest.counts.images for _ in range(2)] == [30, 0]
    with pytest.raises(InputError, match="no edit to undo"):
        edits.rollback(folder)
