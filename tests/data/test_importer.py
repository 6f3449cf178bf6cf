import hashlib
import json
from collections import Counter

import pytest

from memcap_ray.core.errors import InputError
from memcap_ray.data.dataset import Dataset, export_lines
from memcap_ray.data.importer import import_dataset
from memcap_ray.data.scenes import ScenesConfig, generate_scenes


def rows(count):
    return [{"image": f"{index}.png", "caption": f"Pet {index}"} for index in range(count)]


def test_rows_merge_and_the_hash_is_of_the_file(put, tmp_path):
    image = put("0.png")
    source = put("a.jsonl", [*rows(1), {"image": "0.png", "captions": ["Again", " "], "split": "val"}])
    (example,) = import_dataset(source, tmp_path / "out").examples()
    assert (example.captions, example.split) == (["Pet 0", "Again"], "val")
    assert example.hash == hashlib.sha256(image.read_bytes()).hexdigest()[:32]


def test_a_caption_with_a_gap_is_left_out_and_counted(cli, put, tmp_path):
    put("0.png"), put("1.png")
    source = put("a.jsonl", [*rows(1), *({"image": name, "caption": "[?] Pet"} for name in ("0.png", "1.png"))])
    done = cli("data", "import", source, "--out", tmp_path / "out")
    assert [example.captions for example in Dataset(tmp_path / "out").examples()] == [["Pet 0"]]
    assert "still marks a gap in them: 2" in done.err and "its caption still has a [?]" in done.err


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
    (first,), (other,) = (import_dataset(source, tmp_path / n, name=n, no_images=True).examples() for n in "ab")
    assert first.image == "" and first.hash != other.hash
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


def test_a_group_stays_in_one_split_as_rows_are_added(put, read, caplog):
    caplog.set_level("WARNING", "memcap")

    def splits(count, **options):
        lines = [f"{n}.png,Scan {n},P{n % 50},{'train' if n < 50 else 'test'}\n" for n in range(count)][::-1]
        source = put("a.csv", "image,caption,Patient,split\n" + "".join(lines))
        return {id: split for id, _, _, split in read(source, no_images=True, group_column="patient", **options)}

    few, many = splits(60, split="hash"), splits(300, split="hash")
    assert few.items() <= many.items() and set(many.values()) == {"train", "val", "test"}
    assert all(many[f"{n}.png"] == many[f"{n % 50}.png"] for n in range(300))
    assert not caplog.text
    assert splits(60)["50.png"] == "test" and "the source's splits part 10 values of patient" in caplog.text


def test_identical_images_are_reported_only_across_splits(put, read, caplog):
    caplog.set_level("WARNING", "memcap")
    put("copy.png", put("a.png").read_bytes())
    table = "image,caption,split\na.png,A cat,train\ncopy.png,A copy,{}\n"
    read(put("a.csv", table.format("train")))
    assert not caplog.text
    read(put("a.csv", table.format("test")))
    assert "a.png (train) = copy.png (test)" in caplog.text


def test_ids_that_number_captions_are_pointed_out(put, read, caplog):
    put("a.png")
    source = put("a.csv", "id,image,caption\n1,a.png,A cat\n2,a.png,A pet\n")
    assert len(read(source)) == 2 and "--id-column" in caplog.text
    assert [row[:3] for row in read(source, id_column="image")] == [("a.png", "a.png", ["A cat", "A pet"])]


def test_truncated_and_oversized_images_are_skipped_at_import(put, read, skipped, monkeypatch):
    monkeypatch.setattr("memcap_ray.data.images.MAX_BYTES", 10_000)
    put("0.png"), put("1.png", put("1.png").read_bytes()[:-25]), put("2.png", b"P5 90000 90000 255 ")
    put("3.png", bytes(10_001))
    assert [row[0] for row in read(put("a.jsonl", rows(4)), max_bad_images=3)] == ["0.png"]
    for reason, word in zip(skipped().values(), ["truncated", "pixels", "bytes"], strict=True):
        assert word in reason


def test_a_source_keeps_the_fingerprint_that_its_models_hold(put, tmp_path, skipped):
    """Neither the names of a table's columns nor its readings of cells and paths apply to memcap's own keys."""
    extra = {"image_id": "x", "file_name": "y.jpg", "text": "Other", "caption_2": "More", "subset": "test"}
    lines = [{"image": f"{n}.pgm", "captions": ["nan"], "caption": f"['Pet {n}']", **extra} for n in range(12)]
    lines[3]["image"] = "3.PGM"
    for n in range(12):
        put(f"{n}.pgm", b"P5 1 1 255 " + bytes([n]))
    dataset = import_dataset(put("a.jsonl", lines), tmp_path / "out", name="pets", facts=[])
    assert dataset.manifest.fingerprint == "22815bd6d068f9a8d150994e79e4d322"
    assert "3.pgm does: spell it so" in skipped()["3.PGM"]


def test_json_lines_from_windows_finds_its_images(put, read):
    put("0.png"), put("1.png")
    windows = [{**row, "image": f"C:\\Pets\\{row['image']}"} for row in rows(2)]
    assert read(put("windows.jsonl", windows)) == read(put("clean.jsonl", rows(2)))


def test_a_name_that_fits_two_files_takes_neither(put, read, skipped):
    put("a.png"), put("a.jpg"), put("b.png")
    assert [row[1] for row in read(put("a.csv", "image,caption\na,A cat\nb,A dog\n"))] == ["b.png"]
    assert list(skipped()) == ["a"]
