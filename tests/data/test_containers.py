"""Sources that hold their images: Parquet, WebDataset tars, image folders, and images with text files."""

import io
import json
import tarfile
import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from memcap_ray.core.errors import InputError
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.importer import import_dataset

CAPTIONS = {"007": ["A café.", "一只猫。"], "b.1": ["A dog."]}


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def tar(members, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in members.items():
            data, member = content.encode() if isinstance(content, str) else content, tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


@pytest.fixture
def pixels(put):
    return {id: put(f"{id}.png").read_bytes() for id in CAPTIONS}


@pytest.fixture
def contents(tmp_path):
    def contents(source, **options):
        examples = import_dataset(source, tmp_path / "out", **options).examples()
        return [(example.id, Path(example.image).read_bytes(), example.captions) for example in examples]

    return contents


def test_every_container_gives_the_dataset_that_json_lines_does(put, pixels, tmp_path):
    ids, lists, names = list(CAPTIONS), list(CAPTIONS.values()), [f"{id}.png" for id in CAPTIONS]
    images = {f"{id}.png": pixels[id] for id in ids}
    texts = {f"{id}.txt": "\r\n".join(CAPTIONS[id]) for id in ids}
    fields = {f"{id}.json": json.dumps({"caption": CAPTIONS[id], "url": "https://example.org/x"}) for id in ids}
    structs = [{"bytes": data, "path": name} for name, data in images.items()]
    sources = [
        put("a.jsonl", [{"id": id, "image": f"{id}.png", "captions": CAPTIONS[id]} for id in ids]),
        put("paths.parquet", parquet(image_id=ids, file_name=names, text=lists, width=[8, 8])),
        put("bytes.parquet", parquet(id=ids, image=list(images.values()), captions=lists)),
        put("hub.parquet", parquet(img_id=ids, image=structs, filename=names, caption=lists)),
        put("linked.parquet", parquet(id=ids, image=[{**struct, "bytes": None} for struct in structs], caption=lists)),
        put("texts.tar", tar({**images, "._007.png": "macOS", **texts})),
        put("fields.tar.gz", tar({f"./{name}": data for name, data in {**fields, **images}.items()}, "w:gz")),
    ]
    manifests = [import_dataset(source, tmp_path / source.name, name="pets", facts=[]).manifest for source in sources]
    assert manifests == manifests[:1] * len(sources)


def test_embedded_images_move_with_the_dataset(put, pixels, tmp_path):
    import_dataset(put("a.parquet", parquet(image=[pixels["007"]] * 2, text=["One", "Two"])), tmp_path / "old")
    (example,) = Dataset((tmp_path / "old").rename(tmp_path / "new")).examples()
    assert (Path(example.image).read_bytes(), example.captions) == (pixels["007"], ["One", "Two"])
    assert example.id == example.hash and example.image.startswith(str(tmp_path / "new"))


def test_a_hub_download_keeps_its_splits_and_its_namesakes_apart(put, pixels, folder, tmp_path, caplog):
    first, other = ({"bytes": data, "path": "0.png"} for data in pixels.values())
    put("data/train-00000-of-00001.parquet", parquet(image=[first, other], text=["A", "B"]))
    put("data/test-00000-of-00001.parquet", parquet(image=[first], text=["C"]))
    dataset = import_dataset(folder, tmp_path / "out")
    assert [(example.captions, example.split) for example in dataset.examples()] == [
        (["C"], "test"),
        (["A"], "train"),
        (["B"], "train"),
    ]
    assert dataset.name == "pets" and "identical images lie in different splits" in caplog.text


def test_bad_embedded_images_are_listed_and_a_refusal_leaves_no_file(put, pixels, contents, skipped, tmp_path):
    source = put("a.parquet", parquet(image=[pixels["007"], None, pixels["b.1"][:-25]], text=["A", "B", "C"]))
    with pytest.raises(InputError, match="too many bad images"):
        contents(source)
    assert not (tmp_path / "out").exists()
    assert [row[1:] for row in contents(source, max_bad_images=2)] == [(pixels["007"], ["A"])]
    empty, cut = skipped().values()
    assert "row 2: the file is empty" in empty and "row 3: image file is truncated" in cut

    before = {file for file in (tmp_path / "out").rglob("*") if file.is_file()}
    with pytest.raises(InputError, match="too many bad images"):
        contents(put("b.parquet", parquet(image=[pixels["b.1"], None], text=["A", "B"])), max_bad_images=0)
    assert {file for file in (tmp_path / "out").rglob("*") if file.is_file()} == before


def test_a_tars_unpaired_members_are_listed_and_its_fields_are_columns(put, pixels, read, skipped, folder):
    fields = json.dumps({"part": "dev", "caption": "Not this"})
    members = {"a.JPG": pixels["007"], "a.txt": "A cat", "a.json": fields, "b.png": pixels["b.1"], "c.txt": "A cow"}
    put("0.tar", tar({**members, "b.json": fields.replace("caption", "size")})), put("0.parquet", "never read")
    assert [(row[0], *row[2:]) for row in read(folder, split_column="part")] == [("a", ["A cat"], "val")]
    assert "no caption" in skipped()["b"] and "no image of the same name" in skipped()["c.txt"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.jsonl", '{"file_name": "1.png", "text": "A cat"}'),
        ("metadata.csv", "file_name,text\n1.png,A cat"),
        ("metadata.parquet", parquet(file_name=["1.png"], text=["A cat"])),
    ],
    ids=["jsonl", "csv", "parquet"],
)
def test_an_image_folder_alone_and_by_split(put, read, folder, name, content):
    for split in ("train", "validation"):
        put(f"{split}/{name}", content), put(f"{split}/1.png")
    assert read(folder) == read(folder, format="imagefolder")
    assert read(folder) == [
        ("train/1.png", "train/1.png", ["A cat"], "train"),
        ("validation/1.png", "validation/1.png", ["A cat"], "val"),
    ]
    assert read(folder / "train", split="test") == [("1.png", "train/1.png", ["A cat"], "test")]


def test_images_with_text_files(put, read, skipped, folder, tmp_path):
    decomposed = unicodedata.normalize("NFD", "train/café.JPG")
    put(decomposed), put("train/café.TXT", "\ufeffA café.\r\n\r\nTwo chairs.\r\n")
    put("val/猫/1.png"), put("val/猫/1.png.txt", "一只猫。")
    put("val/silent.png"), put("val/gone.txt", "A cow"), put("README.txt", "Notes"), put(".cache/1.txt", "Hidden")
    assert read(folder) == [
        ("train/café.JPG", decomposed, ["A café.", "Two chairs."], "train"),
        ("val/猫/1.png", "val/猫/1.png", ["一只猫。"], "val"),
    ]
    assert list(skipped()) == ["val/gone.txt", "val/silent.png"] and Dataset(tmp_path / "out").name == "pets"

    put("train/café.TXT", "A café.".encode("cp1252"))
    with pytest.raises(InputError, match=r"café\.TXT, line 1: .*--encoding"):
        read(folder)
    with pytest.raises(InputError, match="the sidecar format has no columns"):
        read(folder, group_column="patient")


def test_a_folder_that_could_mean_two_things_asks(put, read, folder):
    put("a.png"), put("a.txt", "A cat"), put("one.csv", "image,caption\na.png,A dog"), put("~$one.xlsx", "lock")
    with pytest.raises(InputError, match="name it, or give --format sidecar"):
        read(folder)
    assert (read(folder, format="sidecar")[0][2], read(folder, format="csv")[0][2]) == (["A cat"], ["A dog"])
    put("two.csv", "image,caption")
    with pytest.raises(InputError, match=r"holds one\.csv, two\.csv; name the one"):
        read(folder)


PAIR = {"a.png": "x" * 600, "a.txt": "A cat"}
FAULTS = [
    ("a.parquet", parquet(image=["a"], text=["A cat"])[:-9], "not a readable Parquet file"),
    ("a.parquet", parquet(image=["a"], label=[3]), "but found 'image', 'label'"),
    ("a.parquet", parquet(image=["a"], text=[3]), "row 1: 'text' cannot be 3"),
    ("a.parquet", parquet(image=["a"], text=["x" * 5001]), "row 1: the caption has 5,001 characters"),
    ("a.tar", tar(PAIR)[:1536], "cut short"),
    ("a.tar", tar(PAIR)[:700], "not a readable tar file"),
    ("a.tar.gz", tar(PAIR, "w:gz")[:-30], "not a readable tar"),
    ("a.tar", tar({**PAIR, "a.json": "{"}), "a.json: not valid JSON"),
    ("a.tar", tar({**PAIR, "a.txt": "é".encode("cp1252")}), "a.txt, line 1: .*--encoding"),
    ("a.tar", tar({**PAIR, "a.txt": "x" * 1_000_001}), "the limit for text"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_fault_is_named_and_nothing_is_written(put, read, tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(put(name, content))
    assert not (tmp_path / "out").exists()
