"""Any one file is damaged, and any command is run: it answers rightly or names the file, and nothing more is lost."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, digest
from memcap_ray.memory.bank import edits, manifest
from memcap_ray.memory.bank.examples import Kind
from memcap_ray.memory.bank.manifest import Damaged
from memcap_ray.memory.bank.repair import _live_rows, repair
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import LocalDatastore
from memcap_ray.methods.mixture import Mixing
from memcap_ray.pipeline.memory import stored_settings
from tests.memory.bank.helpers import (
    PROVENANCE,
    QUERIES,
    answers,
    contents,
    entries,
    files,
    image,
    new_bank,
    scenery,
    uploaded,
    vector,
)


def state(folder, version=None):
    bank = Bank(folder, version)
    images = sorted((record.id, record.captions, record.kind, bank.pixels(record)) for record in bank.images())
    # Every entry, rounded: a repair may move some from an index to exact search, which rounds and ties differently.
    hits = answers(LocalDatastore(bank), 500, QUERIES[:2])
    nearest = [sorted((round(hit[0], 3), *hit[1:]) for hit in neighbours) for neighbours in hits]
    return images, nearest, stored_settings(bank), bank.transform_bytes()


COMMANDS = {
    "search": state,
    "search an old version": lambda folder: state(folder, 3),
    "info": lambda folder: edits.info(folder)["entries"],
    "log": lambda folder: [version["action"] for version in edits.log(folder)],
    "add": lambda folder: edits.add(folder, entries(*scenery(24), uploaded("more"))),
    "remove": lambda folder: [removed.id for removed in edits.remove(folder, ["1.jpg", "fix"]).images],
    "rollback": lambda folder: edits.rollback(folder, 3).version,
    "refused rollback": lambda folder: edits.rollback(folder, 99),
    "compact": lambda folder: edits.compact(folder).version,
    "reshard": lambda folder: edits.reshard(folder, 3).version,
    "set": lambda folder: edits.set_method(folder, Mixing(k=2)).version,
    "bound the history": lambda folder: edits.set_history(folder, 3).version,
    "build": lambda folder: Bank.create(folder, PROVENANCE, b"other"),
}


def encode_again(bank, images):
    yield entries(*(replace(record, vector=vector(record.id, 4)) for record in images))


def outcome(command, folder):
    try:
        return COMMANDS[command](folder)
    except InputError as error:
        return error


def bytes_of(folder):
    """Without the indexes, which are a cache."""
    return {name: (folder / name).read_bytes() for name in files(folder) if not name.endswith(".faiss")}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A bank with every kind of file, and what each command gives and leaves when nothing is damaged."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "INDEX_FROM", 64)
        folder = tmp_path_factory.mktemp("sound") / "bank"
        new_bank(folder)
        edits.add(folder, entries(*scenery(20)))
        edits.add(folder, entries(uploaded("fix", "a quokka", kind=Kind.TEACHING_CORRECTION), uploaded("photo")))
        edits.remove(folder, ["2.jpg"])
        edits.add(
            folder, entries(uploaded("fix", "a wombat", kind=Kind.TEACHING_CORRECTION), image("3.jpg", "other words"))
        )
        edits.set_method(folder, Mixing(k=5))
        expected = {}
        for command in COMMANDS:
            copy = shutil.copytree(folder, folder.with_name(command))
            expected[command] = outcome(command, copy), state(copy)
        yield folder, expected


def in_order(paths):
    """An order that the random parts of segments' names do not change."""
    return sorted(paths, key=lambda file: (file.parent.name, file.name[:6], file.suffixes, file.stat().st_size))


def damage(folder, name, how, place):
    file = folder / name
    data = file.read_bytes()
    if how == "delete":
        file.unlink()
    elif how == "truncate":
        file.write_bytes(data[: int(place * (len(data) - 1))])
    elif how == "flip":
        bit = int(place * (8 * len(data) - 1))
        file.write_bytes(data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :])
    else:  # only the manifest is ever rewritten; for the others, take another file of the kind
        kind = "versions/*" if name.endswith(".json") else f"{file.parent.name}/*{''.join(file.suffixes)}"
        others = in_order(file for file in folder.glob(kind) if file.read_bytes() != data)
        file.write_bytes(others[int(place * (len(others) - 1))].read_bytes() if others else b"older")


def check_damage(sound, name, how, place, command):
    original, expected = sound
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(original, Path(scratch, "bank"))
        damage(folder, name, how, place)
        before, (right, after) = bytes_of(folder), expected[command]
        result = outcome(command, folder)
        if isinstance(result, InputError):
            assert type(right) is type(result) or (name in str(result) and "memory repair" in str(result))
            assert bytes_of(folder).items() >= before.items()
            after = expected["search"][1]
        else:
            assert result == right

        if name.startswith("transforms"):  # making another needs a model
            assert name in edits.verify(folder).problems[0]
            return
        before = set(bytes_of(folder).values())
        report = repair(Location(folder), encode_again)
        assert edits.verify(folder).problems == []
        assert before <= set(bytes_of(folder).values())
        if state(folder) != after:
            assert name.startswith("pixels") or name.endswith("images.parquet")
            assert any("pixels of" in line or "ids cannot be read" in line for line in report.gone)
            assert all(
                row[:3] in [kept[:3] for kept in after[0] + expected["search an old version"][0][0]]
                for row in state(folder)[0]
            )


@settings(max_examples=60)
@given(data=st.data(), how=st.sampled_from(["delete", "truncate", "flip", "swap"]), seed=st.integers(0, 2**32))
def test_any_command_after_any_damage_is_right_or_names_the_file(sound, data, how, seed):
    random = np.random.default_rng(seed)
    names = [str(file.relative_to(sound[0])) for file in in_order(sound[0] / name for name in files(sound[0]))]
    check_damage(sound, random.choice(names), how, random.random(), data.draw(st.sampled_from(list(COMMANDS))))


@pytest.mark.parametrize("how", ["delete", "flip", "swap"])
@pytest.mark.parametrize("command", ["build", "refused rollback", "add"])
def test_no_write_trusts_a_lost_old_or_flipped_manifest(sound, how, command):
    check_damage(sound, "manifest.json", how, 0.9, command)


@pytest.fixture
def copy(sound, tmp_path):
    return shutil.copytree(sound[0], tmp_path / "bank")


def largest(folder, kind):
    return max(folder.glob(f"segments/000002-*.{kind}"), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("value", [np.nan, 100.0])
def test_an_indexed_key_is_verified_when_it_is_read_even_if_the_damage_makes_it_far(copy, value):
    [record] = [
        record for record in Bank(copy).manifest.segments if largest(copy, "faiss").name.startswith(record.name)
    ]
    keys = Bank(copy).segments[record.name].keys().copy()
    file = copy / f"segments/{record.name}.keys.safetensors"
    file.write_bytes(file.read_bytes()[:-2] + np.float16(value).tobytes())
    search = LocalDatastore(Bank(copy))  # which reads no key yet
    with pytest.raises(Damaged, match=f"{file} fails its checksum"):
        search.search(keys[-1:].astype(np.float32), 1)


def test_only_the_images_with_a_damaged_key_are_encoded_again(copy):
    expected, asked = state(copy), []
    damage(copy, largest(copy, "safetensors"), "flip", 0.99)
    report = repair(Location(copy), lambda bank, images: asked.extend(images) or encode_again(bank, images))
    assert (len(asked), state(copy)) == (1, expected)
    assert "1 of them by encoding again" in report.mended[0]
    assert len(report.gone) == 1 and "cannot be rolled back to: 2, 3, 4, 5, 6 " in report.gone[0]
    with pytest.raises(InputError, match="no version 3: it was damaged"):
        edits.rollback(copy, 3)
    with pytest.raises(InputError, match="no version 6: it was damaged"):
        edits.rollback(copy)


def test_the_captions_of_images_that_cannot_be_encoded_again_are_kept_until_compaction(copy):
    before = {record.id: record.captions for record in Bank(copy).images()}
    largest(copy, "safetensors").unlink()
    report = repair(Location(copy), lambda bank, images: [])
    [file] = copy.glob("lost+found/*.jsonl")
    lost = {row["id"]: row["captions"] for row in map(json.loads, file.read_text().splitlines())}
    assert lost and lost | {record.id: record.captions for record in Bank(copy).images()} == before
    assert any(line.startswith(f"{len(lost)} images whose files") and str(file) in line for line in report.gone)
    edits.compact(copy)
    assert not (copy / "lost+found").exists()


def test_another_segments_table_is_not_taken_for_a_damaged_ones(copy):
    for file in copy.glob("segments/*.images.parquet"):
        for other in set(copy.glob("segments/*.images.parquet")) - {file}:
            own, name = file.read_bytes(), file.name.partition(".")[0]
            file.write_bytes(other.read_bytes())
            records = [record for record in Bank(copy).manifest.segments if record.name == name]
            assert [_live_rows(Bank(copy), record) for record in records] == [None] * len(records)
            file.write_bytes(own)


def test_a_lost_segment_is_recovered_from_those_that_were_merged_into_it(copy):
    edits.reshard(copy, 1)
    expected = state(copy)
    for file in copy.glob("segments/000007-*"):
        file.unlink()
    assert "kept 21 of its 21 images, 0 of them by encoding again" in repair(Location(copy), None).mended[0]
    assert state(copy) == expected


def test_a_damaged_upload_is_copied_again_from_its_file(copy, tmp_path):
    (tmp_path / "own.jpg").write_bytes(b"own")
    edits.add(copy, entries(uploaded("own", location=str(tmp_path / "own.jpg"))))
    (copy / "pixels" / digest("own")).write_bytes(b"ow")
    report = repair(Location(copy), None)
    assert (report.version, report.gone, Bank(copy).image("set", "own").pixels) == (7, [], b"own")


def test_hidden_images_stay_barred_when_the_ledger_is_lost(copy):
    min(copy.glob("ledgers/*")).unlink()
    assert "no longer knows to skip" in repair(Location(copy), None).gone[0]
    assert edits.add(copy, entries(*scenery(3))).skipped == 1


def test_files_of_versions_that_no_manifest_knows_are_never_swept(copy):
    shutil.copy(copy / "versions/000002.json", copy / "manifest.json")
    for number in range(3, 7):
        (copy / f"versions/{number:06d}.json").unlink()
    before = bytes_of(copy)
    with pytest.raises(Damaged, match="a later version wrote"):
        edits.add(copy, entries(image("new")))
    assert bytes_of(copy) == before
    assert repair(Location(copy), None).gone == [
        "the edits after version 2, since no manifest of theirs is intact",
        "a removal among those edits: its images are back until you remove them again",
    ]
    assert set(before.values()) <= set(bytes_of(copy).values())
    assert len(contents(copy)[0]) == 20 and LocalDatastore(Bank(copy)).search(QUERIES, 1).entries_QK.min() >= 0


@pytest.mark.parametrize("removes", [False, True])
def test_an_edit_whose_manifest_and_copy_are_both_lost_is_reported_and_its_files_are_kept(copy, removes):
    edits.remove(copy, ["10.jpg"]) if removes else edits.add(
        copy, entries(uploaded("fix 2", kind=Kind.TEACHING_CORRECTION))
    )
    for name in ("manifest.json", "versions/000007.json"):
        (copy / name).unlink()
    before = bytes_of(copy)
    gone = repair(Location(copy), None).gone
    assert (
        gone[0].startswith("the edits after version 6")
        and any("remove them again" in message for message in gone) == removes
    )
    assert set(before.values()) <= set(bytes_of(copy).values()) and edits.verify(copy).problems == []


def test_a_sound_bank_is_left_alone_and_one_from_a_later_release_is_not_repaired(copy):
    before = bytes_of(copy)
    assert vars(repair(Location(copy), None)) == {"version": 6, "mended": [], "gone": []}
    assert bytes_of(copy) == before
    for file in (copy / "manifest.json", copy / "versions/000006.json"):
        file.write_text(file.read_text().replace('"format_version": 4', '"format_version": 99'))
    with pytest.raises(InputError, match=r"upgrade memcap$"):
        repair(Location(copy), None)


def test_a_manifest_saved_with_other_line_ends_is_the_same_manifest(copy):
    expected, file = state(copy), copy / "manifest.json"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert state(copy) == expected
