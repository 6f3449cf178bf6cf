"""Other tools' exports, under other names and nesting than the cases have."""

import json

import pytest

from memcap_ray.core.errors import InputError
from memcap_ray.data.dataset import Dataset, export_lines
from tests.data.test_containers import parquet, tar
from tests.data.test_tables import text, workbook

PETS = {"a.jpg": ["A cat."], "b.jpg": ["A dog."]}


@pytest.fixture
def pairs(put, read, folder):
    """Import a source beside a.jpg and b.jpg, and return the captions by file."""
    put("a.jpg"), put("b.jpg")

    def pairs(name, content, **options):
        return {image: captions for _, image, captions, _ in read(put(name, content), **options)}

    return pairs


def chat(image, *answers):
    turns = [
        turn for answer in answers for turn in ({"from": "human", "value": "<image>"}, {"from": "gpt", "value": answer})
    ]
    return {"id": str(image), "conversations": turns} | ({"image": image} if image else {})


def task(number, data, *texts, cancelled=False):
    results = [{"type": "choices", "value": {"choices": ["Pet"]}}, {"type": "textarea", "value": {"text": list(texts)}}]
    guess = [{"result": [{"type": "textarea", "value": {"text": ["A guess."]}}]}]
    done = [{"was_cancelled": cancelled, "result": results}] * bool(texts)
    return {"id": number, "data": data, "annotations": done, "predictions": guess}


NESTED = [
    {"meta": {"file": name}, "says": [{"lang": "en", "text": caption}, {"lang": "de", "text": "Ein Tier."}]}
    for name, (caption,) in PETS.items()
]
PATHS = {"image_column": "meta.file", "caption_column": "says[?lang == 'en'].text"}
ROWS = [{"file": name, "text": caption} for name, (caption,) in PETS.items()]
SOURCES = {
    "unknown heading.csv": (text([["Text", "Nr", "Aufnahme"], ["A cat.", 2, "a.jpg"], ["A dog.", 1, "b.jpg"]]), {}),
    "unknown heading.xlsx": (
        workbook(a=[["ID", "Text", "Aufnahme"], [2, "A cat.", "a.jpg"], [1, "A dog.", "b.jpg"]]),
        {},
    ),
    "unknown heading.parquet": (parquet(id=[2, 1], shot=list(PETS), caption=["A cat.", "A dog."]), {}),
    "unknown heading.jsonl": ([{"id": 9 - n, "shot": k, "caption": v[0]} for n, (k, v) in enumerate(PETS.items())], {}),
    "texts by image.json": ({"a.jpg": "A cat.", "b": "A dog."}, {}),
    "lists by image.json": (PETS, {}),
    "full paths.json": (
        {f"D:\\train\\{k}": {"caption": v[0], "train_resolution": [8, 8]} for k, v in PETS.items()},
        {},
    ),
    "first uncaptioned.json": ({"c": {"tags": "x"}, "a": {"caption": "A cat."}, "b": {"caption": "A dog."}}, {}),
    "by row number.json": (dict(enumerate(ROWS)), {}),
    "wrapped.json": ({"version": 2, "items": ROWS, "tags": ["pets"]}, {}),
    "by split.json": ({"train": ROWS[:1], "validation": ROWS[1:], "test": []}, {}),
    "chosen list.json": ({"licenses": [{"id": 1}], "set": {"rows": ROWS}}, {"records": "set.rows"}),
    "paths.json": (NESTED, PATHS),
    "paths.jsonl": (NESTED, PATHS),
    "paths.parquet": (
        parquet(meta=[record["meta"] for record in NESTED], says=[record["says"] for record in NESTED]),
        PATHS,
    ),
    "chats.jsonl": (
        [chat(None, "Hello."), chat("a.jpg", "A cat."), chat("b.jpg", "A dog."), chat("c.jpg", "Yes", "No")],
        {},
    ),
    "first answers.json": (
        [chat("a.jpg", "A cat.", "Yes"), chat("b.jpg", "A dog.")],
        {"caption_column": "conversations[?from == 'gpt'].value | [0]"},
    ),
    "tasks.json": (
        [
            task(1, {"pic": "/data/upload/3/0a1b2c3d-a.jpg", "caption": "A hint."}, "A cat."),
            task(2, {"pic": "/data/upload/4/ffee0011-b.jpg", "caption": "A hint."}, "A dog."),
            task(3, {"pic": "c.jpg", "caption": "A hint."}),
            task(4, {"pic": "d.jpg", "caption": "A hint."}, "Oops", cancelled=True),
        ],
        {},
    ),
    "minimal tasks.json": (
        [
            {"id": 1, "ocr": "/data/local-files/?d=a.jpg", "caption": {"text": ["A cat."]}},
            {"id": 2, "ocr": "/data/local-files/?d=b.jpg", "caption": "A dog."},
        ],
        {},
    ),
    "addresses.csv": (
        text(
            [
                ["url", "alt"],
                ["https://x.org/9f/a.jpg?w=1#top", "A cat."],
                ["https://y.org/o/p%2Fb.jpg?t=a/b", "A dog."],
            ]
        ),
        {},
    ),
    "shop.csv": (
        text(
            [
                ["Title", "URL handle", "Description", "Product image URL"],
                ["", "dog", "", ""],
                ["Cat", "cat", "<div>A&#32;<em>cat</em>.<style>p {}</style></div>", "https://x.org/a.jpg?v=1"],
                ["Dog", "dog", "<P>A dog.<!-- new -->", "https://x.org/b.jpg?v=2"],
            ]
        ),
        {"caption_column": "Description"},
    ),
    "tokens.json": ([{"image": k, "captions": ["<s>", *v[0][:-1].split(), ".", "</s>"]} for k, v in PETS.items()], {}),
    "lists of tokens.csv": (
        text([["image", "caption"], *([k, [[*v[0][:-1].split(), "."]]] for k, v in PETS.items())]),
        {},
    ),
    "joined.jsonl": (
        [{"image": "a.jpg", "caption": ["A", "cat."]}, {"image": "b.jpg", "caption": "A dog."}],
        {"join": True},
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_records_under_any_names_and_nesting(pairs, name):
    content, options = SOURCES[name]
    assert pairs(name, content, **options) == PETS


@pytest.mark.parametrize("name", [name for name in SOURCES if name.endswith(".json")])
def test_a_document_saved_on_windows_reads_the_same(pairs, name):
    content, options = SOURCES[name]
    saved = json.dumps(content, indent="\t").replace("\n", "\r\n") + "\r\n\r\n"
    assert pairs(name.upper(), "\ufeff" + saved, **options) == pairs(name, saved.encode("utf-16"), **options) == PETS


FAULTS = [
    (
        "a.csv",
        "id,left,right,caption\n1,a.jpg,b.jpg,A cat\n",
        {},
        "any of 'left', 'right' could hold the images; choose with --image-column",
    ),
    ("a.csv", "id,Photo No,caption\n1,2,A cat\n", {}, "any of 'id', 'Photo No' could hold the images"),
    (
        "a.csv",
        "Handle,Title,Body (HTML),Image Src,Image Alt Text\n",
        {},
        "any of 'Title', 'Body .HTML.', 'Image Alt Text'",
    ),
    ("a.csv", "image,caption\na.jpg,A cat\n", {"records": "rows"}, "--records is for JSON"),
    ("a.json", {"old": ROWS, "new": ROWS}, {}, "any of 'old', 'new' could hold the records; choose with --records"),
    ("a.json", {"old": ROWS}, {"records": "new"}, "--records new finds no list"),
    ("a.json", {"old": ROWS}, {"records": "old["}, "cannot follow the path 'old\\['"),
    ("a.json", '{"a.jpg": "A cat", "a.jpg": "A pet"}', {}, "the key 'a.jpg' is there 2 times"),
    ("a.json", NESTED, {"image_column": "meta", "caption_column": "says"}, "a JMESPath to text, such as meta.KEY"),
    (
        "a.csv",
        "url,caption\nhttps://x.org/1/a.jpg,A cat\nhttps://y.org/2/a.jpg,A cow\n",
        {"max_bad_images": 0},
        "is a web address",
    ),
]


@pytest.mark.parametrize(("name", "content", "options", "message"), FAULTS, ids=[fault[3] for fault in FAULTS])
def test_two_fair_readings_or_none_are_refused(pairs, name, content, options, message):
    with pytest.raises(InputError, match=message):
        pairs(name, content, **options)


def test_records_that_are_left_out_say_why(pairs, skipped):
    pairs("chats.jsonl", SOURCES["chats.jsonl"][0])
    assert "a chat with no image" in skipped()["None"] and "several answers; --caption-column" in skipped()["c.jpg"]


def test_failed_downloads_are_not_bad_images(put, read, skipped):
    columns = {"key": ["0", "1"], "status": ["success", "failed_to_download"], "caption": ["A cat.", "A dog."]}
    source = put("0.parquet", parquet(**columns, jpg=[put("a.jpg").read_bytes(), None]))
    assert [row[2] for row in read(source, max_bad_images=0)] == [["A cat."]]
    assert "its download failed" in skipped()["row 2"]


def test_namesakes_in_any_two_folders_stay_apart_and_one_image_stays_one(put, read, folder):
    put("may/0.png"), put("june/0.png")
    sources = [put(f"{month}/list.csv", f"image,caption\n0.png,In {month}\n") for month in ("may", "june")]
    assert [row[:3] for row in read(sources)] == [
        (f"{month}/0.png", f"{month}/0.png", [f"In {month}"]) for month in ("may", "june")
    ]
    assert [row[:3] for row in read(sources, images=folder / "may")] == [("0.png", "may/0.png", ["In may", "In june"])]


def test_each_split_finds_its_own_folder(put, read):
    put("train_images/1.png"), put("val2014/COCO_val2014_000000000002.jpg"), put("val2014/1.png")
    source = put("a.csv", "image_id,caption,split\n1,A cat,train\n2,A dog,val\n")
    assert [row[1] for row in read(source)] == ["train_images/1.png", "val2014/COCO_val2014_000000000002.jpg"]


def test_the_views_of_one_record_share_a_split(put, read):
    studies = [{"image": [f"{n}/front.png", f"{n}/side.png"], "text": f"Study {n}"} for n in range(40)]
    splits = [row[3] for row in read(put("a.json", studies), no_images=True)]
    assert splits[::2] == splits[1::2] and len(set(splits)) > 1


def test_a_file_with_the_encoded_name_wins(put, read):
    put("a b.png"), put("a%20b.png"), put("c d.png")
    assert [row[1] for row in read(put("a.csv", "image,caption\na%20b.png,One\nc%20d.png,Two\n"))] == [
        "a%20b.png",
        "c d.png",
    ]


@pytest.mark.parametrize(
    ("typed", "ids"),
    [("7.0 8.0 9", "7 8 9"), ("7,0 8,00", "7 8"), ("1.0 1.1 1.10", "1.0 1.1 1.10"), ("1.0 1", "1.0 1")],
)
def test_ids_lose_a_point_only_if_all_are_whole(put, read, typed, ids):
    source = put("a.csv", "id;caption\n" + "".join(f"{id};A cat\n" for id in typed.split()))
    assert [row[0] for row in read(source, no_images=True)] == ids.split()


@pytest.mark.parametrize("caption", ["a gap < 5 mm, and > 2", "a key marked <a>", "R&D at AT&T; Q&A;", "I <3 it &c."])
def test_plain_text_is_not_taken_for_html(pairs, caption):
    assert pairs("a.jsonl", [{"image": "a.jpg", "caption": caption}]) == {"a.jpg": [caption]}


def test_html_and_words_can_be_kept_and_an_export_keeps_them(pairs, tmp_path):
    kept = {"a.jpg": ["cat", "pet", "indoors"], "b.jpg": ["<b>A</b> &amp; B"]}
    rows = [{"image": image, "caption": captions} for image, captions in kept.items()]
    assert pairs("a.jsonl", rows) == {"a.jpg": ["cat pet indoors"], "b.jpg": ["A & B"]}
    assert pairs("a.jsonl", rows, join=False, keep_html=True) == kept
    assert pairs("b.jsonl", "".join(export_lines(Dataset(tmp_path / "out")))) == kept


def test_short_captions_are_not_taken_for_words(pairs):
    lists = {"a.jpg": ["一只猫在睡觉。", "一只黑色的猫。", "猫在沙发上面。"], "b.jpg": ["Dog", "Puppy", "Hound"]}
    assert pairs("a.json", lists) == lists


def test_a_tars_caption_files_can_be_read_whole(put, read):
    source = put("a.tar", tar({"a.png": put("a.png").read_bytes(), "a.txt": "A cat\r\nsleeps.\r\n\r\nIt is grey."}))
    assert read(source, join=True)[0][2] == ["A cat sleeps. It is grey."]


def test_an_import_ends_by_showing_how_it_read(put, cli, folder, tmp_path):
    put("photos/a.jpg")
    source = put("a.csv", "Nr,Aufnahme,Text\n1,a.jpg,A cat\n")
    said = cli(
        "data", "import", source, "--images", folder / "photos", "--range", "0,3000", "--out", tmp_path / "out"
    ).err
    shown = said.partition("How the source was read:\n")[2].splitlines()
    lines = {line[2:14].strip(): line[14:] for line in shown}
    assert lines["Columns"] == "image 'Aufnahme', captions 'Text'" and lines["Image root"] == str(folder / "photos")
    assert "hash of each id" in lines["Splits"] and "3000 is white" in lines["Pixel rule"]


def test_of_several_text_boxes_only_the_caption_is_taken(pairs, skipped):
    def boxes(number, image, **texts):
        results = [{"type": "textarea", "from_name": name, "value": {"text": [text]}} for name, text in texts.items()]
        return {"id": number, "data": {"image": image}, "annotations": [{"result": results}]}

    tasks = [boxes(1, "a.jpg", notes="Blurred", caption="A cat."), boxes(2, "b.jpg", notes="Dark", title="A dog.")]
    assert pairs("a.json", tasks) == {"a.jpg": ["A cat."]} and "several text boxes" in skipped()["2"]


def test_one_file_is_not_given_to_the_first_of_two_paths(pairs):
    rows = "image,caption\n/me/cats/a.jpg,A cat.\n/me/cows/a.jpg,A cow.\n/me/cats/b.jpg,A dog.\n"
    assert pairs("a.csv", rows, max_bad_images=2) == {"b.jpg": ["A dog."]}


def test_odd_tokens_and_raised_digits_keep_their_meaning(pairs):
    rows = [
        {"image": "a.jpg", "text": ["New York", " ", "at", "night"]},
        {"image": "b.jpg", "text": "10<sup>3</sup> m"},
    ]
    assert pairs("a.jsonl", rows) == {"a.jpg": ["New York at night"], "b.jpg": ["10³ m"]}
