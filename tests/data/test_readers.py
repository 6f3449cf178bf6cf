import json
import unicodedata

import pytest

from memcap_ray.core.errors import InputError
from memcap_ray.data.importer import import_dataset
from memcap_ray.data.readers.annotations import MAX_CAPTION, MAX_LINE

TOKENS = 'a.jpg#0\tA dog runs .\na.jpg#1\tThe café says "hi"\nb.jpg#0\tA cat\n'
LINES = '{"id": 7, "image": "im/a.jpg", "caption": "A café", "split": "val"}\n'
LINES += '{"id": "007", "image": "im/b.jpg", "captions": ["A cat", "Two cats"], "split": "train"}\n'


def coco(*images):
    return {
        "images": [{"id": id, "file_name": name} for id, name in images],
        "annotations": [{"image_id": id, "caption": f"Photo {id}\n"} for id, _ in images],
    }


@pytest.mark.parametrize(
    "text",
    [
        TOKENS,
        "\ufeff" + TOKENS.replace("\n", "\r\n\r\n"),
        TOKENS.replace("\t", " ").replace("\n", "\r"),
        unicodedata.normalize("NFD", TOKENS),
        TOKENS.replace('The café says "hi"', '"The café says ""hi"""').replace("b.jpg#0", '"b.jpg#0"'),
    ],
)
def test_flickr8k_as_downloaded_and_as_saved_again(put, read, folder, text):
    put("Flickr8k_text/Flickr8k.token.txt", text)
    put("Flickr8k_text/Flickr_8k.trainImages.txt", "a.jpg\n")
    put("Flickr8k_text/Flickr_8k.devImages.txt", "\ufeffb.jpg\r\n")
    put("Flicker8k_Dataset/a.jpg"), put("Flicker8k_Dataset/b.jpg")
    assert read(folder) == [
        ("a.jpg", "Flicker8k_Dataset/a.jpg", ["A dog runs .", 'The café says "hi"'], "train"),
        ("b.jpg", "Flicker8k_Dataset/b.jpg", ["A cat"], "val"),
    ]


def test_what_the_split_lists_and_captions_do_not_share_is_reported(put, read, tmp_path):
    put("Flickr_8k.testImages.txt", "a.jpg\nc.jpg\n"), put("images/a.jpg")
    assert [row[0] for row in read(put("Flickr8k.token.txt", TOKENS))] == ["a.jpg"]
    unlisted, silent = map(json.loads, (tmp_path / "out/skipped.jsonl").read_text().splitlines())
    assert (unlisted["id"], unlisted["reason"]) == ("b.jpg", "it is on no split list")
    assert silent["id"] == "c.jpg" and "no caption" in silent["reason"]


def test_an_image_on_two_lists_is_refused(put, read):
    put("Flickr_8k.trainImages.txt", "a.jpg"), put("Flickr_8k.testImages.txt", "b.jpg\na.jpg")
    with pytest.raises(InputError, match=r"testImages.txt, line 2: image 'a.jpg' has the split 'test' here"):
        read(put("Flickr8k.token.txt", TOKENS))


def test_karpathy_reads_raw_filepath_and_restval(put, read, folder):
    said = [{"raw": "A farm.", "tokens": ["a", "form"]}]
    images = [
        {"filepath": "val2014", "filename": "a.jpg", "cocoid": 42, "split": "restval", "sentences": said},
        {"filename": "b.jpg", "split": "test", "sentences": said},
    ]
    put("pixels/val2014/a.jpg"), put("pixels/b.jpg")
    assert read(put("k.json", {"images": images}), images=folder / "pixels") == [
        ("42", "pixels/val2014/a.jpg", ["A farm."], "train"),
        ("b.jpg", "pixels/b.jpg", ["A farm."], "test"),
    ]


def test_a_coco_download_becomes_one_dataset(put, read, folder):
    train = put("annotations/captions_train2017.json", coco((1, "1.jpg")))
    val = put("annotations/captions_val2017.json", coco(("002", "2.jpg")))
    put("annotations/instances_val2017.json", "never read"), put("train2017/1.jpg"), put("val2017/2.jpg")
    expected = [("1", "train2017/1.jpg", ["Photo 1"], "train"), ("002", "val2017/2.jpg", ["Photo 002"], "val")]
    assert read(folder) == read(folder / "annotations") == read([train, val, val]) == expected
    assert read(val, split="test")[0][3] == "test"


def test_stanford_in_its_own_form_and_in_cocos(put, read):
    url = "https://example.org/VG_100K_2/5.jpg"
    put("VG_100K_2/5.jpg"), put("val_split.json", [5.0])
    own = put("paragraphs_v1.json", [{"url": url, "image_id": 5, "paragraph": "A bus.  It is red. "}])
    annotations = [{"image_id": 5, "caption": "A bus. It is red."}]
    images = [{"url": url, "id": 5, "file_name": "5.jpg"}]
    other = put("para_captions_val.json", {"images": images, "annotations": annotations})
    assert read(own) == read(other) == [("5", "VG_100K_2/5.jpg", ["A bus. It is red."], "val")]
    with pytest.raises(InputError, match="name the one to import"):
        read(own.parent)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.jsonl", LINES),
        ("rows.txt", LINES),
        ("ROWS.JSONL", "\ufeff" + LINES.replace("\n", "\r\n  \r\n")),
        ("rows.json", "[" + LINES.replace("\n", ",\n", 1) + "]"),
        ("rows.jsonl", LINES.replace('"id": 7', '"id": 7.0')),
        ("rows.jsonl", LINES.replace("im/", ".\\\\im\\\\")),
        ("rows.jsonl", LINES.replace('"split": "val"', '"Split": " Validation"')),
        ("rows.jsonl", unicodedata.normalize("NFD", LINES).replace("A cat", " A\u00a0cat")),
    ],
)
def test_json_lines_however_saved(put, read, name, text):
    put("im/a.jpg"), put("im/b.jpg")
    assert read(put(name, text)) == [
        ("7", "im/a.jpg", ["A café"], "val"),
        ("007", "im/b.jpg", ["A cat", "Two cats"], "train"),
    ]


FAULTS = [
    ("a.jsonl", "", "the file is empty"),
    ("a.jsonl", LINES + "{oops", "line 3: not valid JSON"),
    ("a.jsonl", LINES + "7", "line 3: expected a JSON object"),
    ("a.jsonl", LINES.encode("cp1252"), "line 1: it is not plain UTF-8"),
    ("a.txt", TOKENS.encode("utf-16"), "line 1: it is not plain UTF-8"),
    ("a.jsonl", [{"image": "a", "says": "A cat"}], "line 1: expected an image column and a caption column"),
    ("a.jsonl", [{"image": " ", "caption": "A cat"}], "line 1: it names no image"),
    ("a.jsonl", [{"image": "a", "caption": float("nan")}], "'caption' cannot be nan"),
    ("a.jsonl", [{"id": float("nan"), "image": "a", "caption": "A cat"}], "'id' cannot be nan"),
    ("a.jsonl", [{"image": "a", "caption": "\x1b[32mA cat"}], "the caption holds"),
    ("a.jsonl", [{"image": "a", "caption": "A cat \ud83d"}], "caption"),
    ("a.jsonl", [{"image": "a", "caption": "x" * (MAX_CAPTION + 1)}], "the limit is 5,000"),
    ("a.jsonl", [{"image": "a", "caption": "x" * MAX_LINE}], "line 1: the line has more than"),
    ("a.jsonl", LINES.replace('"val"', '"extra"'), "line 1: the split is 'extra'"),
    ("a.jsonl", LINES.replace(', "split": "train"', ""), "line 2: this image has no split"),
    (
        "a.jsonl",
        LINES.replace('"007"', "7"),
        "line 2: image '7' has the file 'im/b.jpg' here, but 'im/a.jpg' at line 1",
    ),
    ("a.txt", TOKENS + "c.jpg#0\tA cow\tchecked", "line 4: expected IMAGE#NUMBER"),
    ("a.txt", "Some notes", "no format starts with 'Some notes'"),
    ("a.json", '{"images": [', "not valid JSON"),
    ("a.json", '// exported\n{"images": []}', "line 1: not valid JSON"),
    ("a.json", '[{"image": "a", "caption": "é"}]'.encode("cp1252"), "line 1: .*--encoding"),
    ("a.txt", TOKENS.replace("A cat", "\x1b[32mA cat"), "line 3: it holds the control character"),
    ("a.xls", "anything", "save it as xlsx or CSV"),
    ("a.csv.gz", "anything", "unpack it first"),
    ("a.json", {"images": [{"filename": "a", "sentences": [{}]}]}, "'sentences.0.raw' is missing"),
    ("a.json", {**coco((1, "a")), "images": []}, "the image_id '1' is not among"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_fault_is_named_and_nothing_is_written(put, read, tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(put(name, content))
    assert name in str(refusal.value) and not (tmp_path / "out").exists()


def test_format_overrides_recognition(put, read):
    source = put("a.jsonl", json.dumps(coco((1, "1.jpg"))))
    assert read(source, format="coco", no_images=True, split="val") == [("1", "", ["Photo 1"], "val")]
    with pytest.raises(InputError, match=r"no format 'yolo'; the formats are .*coco"):
        read(source, format="yolo")


@pytest.mark.shared_data
def test_the_real_files(shared_data, tmp_path):
    flickr = import_dataset(shared_data / "flickr8k", tmp_path / "f", no_images=True).manifest
    assert (flickr.splits, flickr.captions) == ({"train": 6000, "val": 500, "test": 1000}, 37500)
    assert import_dataset(shared_data / "coco_mini", tmp_path / "c").manifest.splits == {"val": 79}
    assert import_dataset(shared_data / "stanford_text", tmp_path / "s", no_images=True).count("test") == 2489
