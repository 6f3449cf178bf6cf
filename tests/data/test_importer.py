import hashlib
import json
from collections import Counter

import pytest

from memcap_ray.core.errors import InputError
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.importer import import_dataset
from memcap_ray.data.json_lines import export_lines
from memcap_ray.data.scenes import ScenesConfig, generate_scenes


def rows(count):
    return [{"image": f"{index}.png", "caption": f"Pet {index}"} for index in range(count)]


def test_rows_merge_and_the_hash_is_of_the_file(put, tmp_path):
    image = put("0.png")
    source = put("a.jsonl", [*rows(1), {"image": "0.png", "captions": ["Again", " "], "split": "val"}])
    (example,) = import_dataset(source, tmp_path / "out").examples()
    assert (example.captions, example.split) == (["Pet 0", "Again"], "val")
    assert example.hash == hashlib.sha256(image.read_bytes()).hexdigest()[:32]


def test_the_fingerprint_follows_the_contents_and_the_name_does_not(put, tmp_path):
    def manifest(content):
        return import_dataset(put("captions.jsonl", content), tmp_path / "out").manifest

    put("0.png")
    first, again, edited = manifest(rows(1)), manifest(rows(1)), manifest([{"image": "0.png", "caption": "New"}])
    assert first.fingerprint == again.fingerprint != edited.fingerprint
    assert first.name == edited.name == "pets"


def test_default_names_tell_datasets_apart(put, tmp_path):
    files = ["batch1.jsonl", "batch2.jsonl", "cats/annotations/captions.jsonl", "dogs/data/metadata.jsonl"]
    names = [import_dataset(put(file, rows(1)), tmp_path / "out", no_images=True).name for file in files]
    assert names == ["pets-batch1", "pets-batch2", "cats", "dogs"]


def test_adding_rows_never_moves_an_image_to_another_split(put, tmp_path):
    def splits(content):
        dataset = import_dataset(put("test.jsonl", content), tmp_path / "out", no_images=True)
        return {example.id: example.split for example in dataset.examples()}

    few, many = splits(rows(100)), splits(rows(1000)[::-1])
    assert few.items() <= many.items()
    assert Counter(many.values()) == pytest.approx({"train": 800, "val": 100, "test": 100}, abs=35)


def test_several_files_take_their_splits_from_their_names(put, folder, tmp_path):
    put("train.jsonl", rows(3)[:2]), put("dev.jsonl", rows(3)[2:])
    assert import_dataset(folder, tmp_path / "out", no_images=True).manifest.splits == {"train": 2, "val": 1}


def test_without_images_the_hash_is_of_the_name_and_id(put, tmp_path):
    source = put("a.jsonl", [{"id": "1", "caption": "A cat"}])
    (one,), (other,) = (import_dataset(source, tmp_path / n, name=n, no_images=True).examples() for n in "ab")
    assert one.image == "" and one.hash != other.hash
    with pytest.raises(InputError, match="--no-images"):
        import_dataset(source, tmp_path / "out")


def test_bad_images_are_listed_up_to_the_budget(put, tmp_path):
    out, source = tmp_path / "out", put("a.jsonl", rows(8))
    put("1.png", b""), put("2.png", "<html>")
    for index in range(3, 8):
        put(f"{index}.png")
    before = import_dataset(source, out).manifest
    listed = [json.loads(line) for line in (out / "skipped.jsonl").read_text().splitlines()]
    assert before.captions == 5 and [skip["id"] for skip in listed] == ["0.png", "1.png", "2.png"]
    for skip, reason in zip(listed, ["does not exist", "is empty", "not an image"], strict=True):
        assert reason in skip["reason"]

    with pytest.raises(InputError, match=r"too many bad images \(2 allowed, of 8\).*0.png does not exist"):
        import_dataset(source, out, max_bad_images=2)
    assert Dataset(out).manifest == before

    put("0.png"), put("1.png"), put("2.png")
    assert import_dataset(source, out).count() == 8 and not (out / "skipped.jsonl").exists()


def test_a_missing_image_is_not_replaced_by_a_namesake(put, tmp_path):
    put("images/0.png"), put("images/1.png"), put("2.png")
    dataset = import_dataset(put("a.jsonl", rows(3)), tmp_path / "out")
    assert [example.id for example in dataset.examples()] == ["0.png", "1.png"]


def test_an_export_imports_back_to_the_same_dataset(put, tmp_path):
    scenes = generate_scenes(ScenesConfig(train=3, val=1, test=1), tmp_path / "scenes")
    copy = import_dataset(put("export.jsonl", "".join(export_lines(scenes))), tmp_path / "copy", name="scenes")
    assert list(copy.examples()) == list(scenes.examples())
    assert copy.manifest == scenes.manifest


def test_wrong_places_are_named(put, folder, tmp_path):
    with pytest.raises(InputError, match="found no annotation file"):
        import_dataset(folder, tmp_path / "out")
    source = put("a.jsonl", rows(1))
    with pytest.raises(InputError, match=r"b\.jsonl does not exist"):
        import_dataset(folder / "b.jsonl", tmp_path / "out")
    with pytest.raises(InputError, match="nowhere does not exist"):
        import_dataset(source, tmp_path / "out", images=folder / "nowhere")
    with pytest.raises(InputError, match="is a file"):
        import_dataset(source, source)
    with pytest.raises(InputError, match="already a memcap dataset"):
        import_dataset(import_dataset(source, tmp_path / "out", no_images=True).location, tmp_path / "again")
