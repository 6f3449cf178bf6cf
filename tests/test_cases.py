"""Each folder of tests/cases gives the result that its expected.txt calls right."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from PIL import Image

from memcap_ray.data.dataset import Dataset
from memcap_ray.data.images import load_image
from memcap_ray.encoders.base import sketch, sketches_match
from memcap_ray.text.lexicon import SPECIAL_TOKENS, Vocabulary
from tests.bulk.test_sidecars import tags

CASES = Path(__file__).parent / "cases"
KETTLE, BOATS, BICYCLE = "A red kettle on a stove.", "Two boats at a pier.", "A bicycle against a wall."
THREE = {"kettle.jpg": [KETTLE], "boats.jpg": [BOATS], "bicycle.jpg": [BICYCLE]}
NUMBERED = {"101.jpg": [KETTLE], "102.jpg": [BOATS], "103.jpg": [BICYCLE]}
UPLOADS = {"1a2b3c4d-kettle.jpg": [KETTLE], "5e6f7a8b-boats.jpg": [BOATS, "Boats tied up in a harbour."]}
SHORE = "Two boats at a pier, seen from the shore."
SPLIT = {"train/0.png": [KETTLE], "train/1.png": [BOATS], "test/0.png": [BICYCLE]}
SHOP = "products_export.csv --images images --image-column Image_Src --caption-column Body_(HTML)"
MUGS = {"mug.jpg": ["A blue mug."], "mug-side.jpg": ["A blue mug."], "scarf.jpg": ["A wool scarf."]}
LUNGS = ["The lungs are clear. The heart is of normal size."]


@pytest.fixture
def case(cli, tmp_path, monkeypatch):
    """Enter a copy of a case, and import a source there if one is given."""

    def enter(name, arguments=None):
        monkeypatch.chdir(shutil.copytree(CASES / name, tmp_path / name, dirs_exist_ok=True))
        return arguments and cli("data", "import", *arguments.split(), "--out", "out")

    return enter


def examples():
    return list(Dataset("out").examples())


def score(cli, references):
    done = cli("score", "predictions.json", references, "--no-meteor", "--json")
    assert done.code == 0, done.err
    return json.loads(done.out), done.err


KITE, TILE, PENNANT = "A red kite over the dunes.", "A blue tile from the kitchen.", "A green pennant on the mast."
RED, BLUE, GREEN = "red-circle.jpg", "blue-square.jpg", "green-triangle.jpg"
WOO = "--images images --caption-column Name"

# The case, the source with its flags, the captions by the end of each file's path, and any ids that the case gives.
IMPORTS = [
    ("csv-id-with-point", "captions.csv --images images", NUMBERED, "101 102 103"),
    ("csv-id-with-point", "with-files.csv --images images", NUMBERED, "101 102 103"),
    (
        "flickr-cn-token",
        "flickr8kzhc.caption.txt --images images",
        {"1001_aa.jpg": ["炉子上有一个红色的水壶。", "水壶正在烧水。"], "1002_bb.jpg": ["两条小船停在码头。"]},
        None,
    ),
    ("hf-split-folders", "plain/train/metadata.jsonl plain/test/metadata.jsonl", SPLIT, " ".join(SPLIT)),
    ("hf-split-folders", "nested", SPLIT, " ".join(SPLIT)),
    ("hf-split-folders", "numbered", SPLIT, "train/0 train/1 test/0"),
    (
        "id-taken-as-image",
        "captions.csv --images images",
        {"3.jpg": [KETTLE], "1.jpg": [BOATS], "2.jpg": [BICYCLE]},
        None,
    ),
    (
        "img2dataset-files",
        "shards",
        {"000000000.jpg": [KETTLE], "000000001.jpg": [SHORE], "000000003.jpg": [BICYCLE]},
        None,
    ),
    ("kohya-metadata-json", "meta_cap.json --images images", THREE, None),
    ("label-studio-csv", "export.csv --images images", UPLOADS | {"9c0d1e2f-bicycle.jpg": [BICYCLE]}, None),
    ("label-studio-json", "export.json --images images", UPLOADS, None),
    ("llava-json", "chat.json --images images", THREE, "001 002 003"),
    (
        "narratives",
        "coco_val_localized_narratives.jsonl --images images",
        {"000000000139.jpg": ["Here is a red kettle on a stove."], "000000000285.jpg": ["I see two boats at a pier."]},
        "139 285",
    ),
    (
        "r2gen-annotation",
        "annotation.json --images images",
        {
            "S1/0.png": LUNGS,
            "S1/1.png": LUNGS,
            "S2/0.png": ["There is a small left effusion."],
            "S3/0.png": ["No fracture is seen."],
        },
        None,
    ),
    (
        "shopify-html",
        SHOP,
        {"mug.jpg": ["A blue mug for tea & coffee. Holds 300 ml."], "scarf.jpg": ["A wool scarf. Woven by hand."]},
        None,
    ),
    ("shopify-variant-row", SHOP, MUGS, None),
    ("shopify-variant-row", f"{SHOP} --id-column Handle", MUGS, None),
    (
        "textcaps-json",
        "TextCaps_0.1_train.json --images train_images",
        {
            "00aa11bb22cc33dd.jpg": ["A sign that says OPEN.", "An OPEN sign in a window."],
            "44ee55ff66aa77bb.jpg": ["A bus with the number 12.", "Bus 12 at a stop."],
        },
        "00aa11bb22cc33dd 44ee55ff66aa77bb",
    ),
    *(
        (
            "token-list-caption",
            f"captions.{kind} --images images",
            {name: [text.lower().rstrip(".")] for name, (text,) in THREE.items()},
            None,
        )
        for kind in ("jsonl", "csv")
    ),
    *(
        (
            "url-paths",
            f"{name}.csv --images images",
            {"red kettle.jpg": [KETTLE], "café.jpg": [BOATS], "bicycle.jpg": [BICYCLE]},
            None,
        )
        for name in ("encoded", "local-files", "query")
    ),
    (
        "vizwiz-flags",
        "annotations/val.json --images val",
        {"VizWiz_val_00000000.jpg": [KETTLE], "VizWiz_val_00000001.jpg": [BOATS]},
        "100 101",
    ),
    (
        "exiftool-csv",
        "all.csv",
        {"2024/IMG_0001.jpg": [KITE], "2025/IMG_0001.jpg": [TILE], "2025/IMG_0002.jpg": [PENNANT]},
        None,
    ),
    (
        "image-list-cell",
        f"products.csv {WOO}",
        {RED: ["Red round coaster"], BLUE: ["Red round coaster"], GREEN: ["Green pennant"]},
        None,
    ),
    (
        "image-list-cell",
        f"variations.csv {WOO}",
        {RED: ["Coaster", "Coaster - Red"], BLUE: ["Coaster", "Coaster - Blue"]},
        None,
    ),
    (
        "image-list-cell",
        "items.csv --images images",
        dict.fromkeys([RED, BLUE], ["A red enamel disc, and its box."]) | {GREEN: ["A green pennant."]},  # noqa: RUF024
        None,
    ),
    ("placeholder-captions", "captions.tsv --images photos", {RED: [KITE]}, None),
    ("takeout-json", "album", {RED: [KITE], "blue-square-from-the-kitchen-wall.jpg": [TILE]}, None),
    (
        "woocommerce-line-breaks",
        "products.csv --images images",
        {RED: ["A red coaster. Made of cork."], GREEN: ["A green pennant. Cotton"]},
        None,
    ),
    (
        "xlsx-merged-cells",
        "stock.xlsx --images images",
        {RED: ["A red coaster."], "red-square.jpg": ["A red coaster."], GREEN: ["A green pennant."]},
        None,
    ),
    (
        "xlsx-shown-decimals",
        "register.xlsx --images images",
        {"1987.10.jpg": ["A blue glazed tile."], "1987.11.jpg": ["A green pennant."]},
        None,
    ),
    ("xmp-as-examples", "photos", {RED: [KITE], BLUE: [TILE], GREEN: [PENNANT]}, None),
]
SPLITS = {
    "hf-split-folders": {"train/0.png": "train", "train/1.png": "train", "test/0.png": "test"},
    "r2gen-annotation": {"S1/0.png": "train", "S1/1.png": "train", "S2/0.png": "val", "S3/0.png": "test"},
    "textcaps-json": {"00aa11bb22cc33dd.jpg": "train", "44ee55ff66aa77bb.jpg": "train"},
    "vizwiz-flags": {"VizWiz_val_00000000.jpg": "val", "VizWiz_val_00000001.jpg": "val"},
}


@pytest.mark.parametrize(
    ("name", "arguments", "captions", "ids"), IMPORTS, ids=[" ".join(case[:2]) for case in IMPORTS]
)
def test_each_caption_lands_on_its_image(case, name, arguments, captions, ids):
    done = case(name, arguments)
    assert done.code == 0, done.err
    by_ending = {
        next((end for end in captions if example.image.endswith(f"/{end}")), example.image): example
        for example in examples()
    }
    assert {end: example.captions for end, example in by_ending.items()} == captions and len(examples()) == len(
        captions
    )
    assert not ids or [by_ending[end].id for end in captions] == ids.split()
    assert all(by_ending[end].split == split for end, split in SPLITS.get(name, {}).items())


PICTURES = {
    "float-nodata": dict.fromkeys(["minus-9999.tif", "nan.tif", "lowest-float.tif"], "looks-like.png"),
    "nir-as-alpha": dict.fromkeys(["unmarked.tif", "marked-unspecified.tif", "marked-alpha.tif"], "looks-like.png"),
    "planar-16-bit-tiff": {"planar.tif": "looks-like.png"},
    "twelve-bit-black": {"disc.png": "disc-looks-like.png", "box.png": "box-looks-like.png"},
    "white-is-zero-16": dict.fromkeys(["film.tif", "film-8-bit.tif"], "looks-like.png"),
}


def gap(image, like):
    return np.abs(np.asarray(image, int) - np.asarray(Image.open(like).convert("RGB")))


@pytest.mark.parametrize("name", PICTURES)
def test_the_model_sees_the_picture(case, name):
    assert case(name, "captions.csv").code == 0
    for file, like in PICTURES[name].items():
        assert gap(load_image(file), like)[:, 2 * (name == "float-nodata") :].max() <= 1


def test_twelve_bit_black(case):
    case("twelve-bit-black")
    assert not sketches_match(sketch(load_image("disc.png")), sketch(load_image("box.png")))


def test_multiband_tiff(case):
    done = case("multiband-tiff", "captions.csv")
    assert done.code == 2 and "--images" not in done.err
    assert all(words in done.err for words in ("TIFF with 5 bands", "TIFF with 13 bands", "three of them as RGB"))
    assert gap(load_image("six-bands-16.tif"), "looks-like.png").max() <= 1
    assert case("multiband-tiff", "captions.csv --bands 4,3,2").code == 0 and len(examples()) == 3


def test_heic_dicom(case, monkeypatch):
    done = case("heic-dicom", "captions.csv")
    assert done.code == 2 and done.err.count("it is a HEIC file") == 2 and "--images" not in done.err
    assert load_image("scan.dcm").size == (32, 32)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    assert "scan.dcm: it is a DICOM file, which needs memcap's extra `dicom`" in case("heic-dicom", "captions.csv").err


def test_img2dataset_tar(case):
    assert case("img2dataset-tar", "shards").code == 0
    assert {example.id: example.captions for example in examples()} == {
        "000000000": [KETTLE],
        "000000001": [SHORE],
        "000000003": [BICYCLE],
    }


def test_label_studio_json(case):
    assert "its annotation was cancelled" in case("label-studio-json", "export.json --images images").err


def test_shopify_variant_row(case):
    assert "Skipped" not in case("shopify-variant-row", SHOP).err
    assert len({example.split for example in examples() if "mug" in example.id}) == 1


def test_sidecar_paragraphs(case):
    wrapped = ["Two small boats are tied to a wooden pier, and the water around them is calm."]
    assert "(--join reads a file as one): 1" in case("sidecar-paragraphs", "photos").err
    assert examples()[0].captions == wrapped
    assert case("sidecar-paragraphs", "photos --join").code == 0
    boats, (kettle,) = (example.captions for example in examples())
    assert boats == wrapped and kettle.count(".") == 3


def test_blip_image_id(case, cli):
    case("blip-image-id", "train.json --images images")
    assert [example.id for example in examples()] == ["coco_11", "coco_12", "coco_13"]
    assert score(cli, "out")[0]["BLEU-1"] == pytest.approx(100)


def test_csv_id_with_point(case, cli):
    case("csv-id-with-point", "with-files.csv --images images")
    assert score(cli, "out")[0]["CIDEr"] == pytest.approx(1000)


def test_vizwiz_flags(case, cli):
    said = case("vizwiz-flags", "annotations/val.json --images val").err
    assert "as rejected: 1" in said and "unusable photo: 2" in said and "Skipped 102: it has no caption" in said
    assert score(cli, "annotations/val.json")[0]["CIDEr"] == pytest.approx(1000)


def test_same_refs(case, cli):
    case("same-refs")
    scores, said = score(cli, "references.json")
    assert scores["CIDEr"] == 0 and "every image's references share" in said and "BLEU or ROUGE-L" in said


def typed():
    return Path("typed.txt").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("name", ["bank-respells", "mixed-scripts"])
def test_a_line_comes_back_as_typed(case, name):
    case(name)
    assert [(known := Vocabulary.build([line])).render(known.pieces(line)) for line in typed()] == typed()


def test_mixed_scripts(case, cli):
    case("mixed-scripts")
    assert score(cli, "references.json")[0]["CIDEr"] == pytest.approx(894, abs=1)


def test_turkish_case(case, cli):
    case("turkish-case")
    assert score(cli, "references.json")[0]["CIDEr"] == pytest.approx(1000)
    known = Vocabulary.build(typed())
    assert sorted(word for word in known.words[len(SPECIAL_TOKENS) :] if word.endswith(("ki", "rmak"))) == [
        "iki",
        "ırmak",
    ]
    assert known.decode(known.encode("iki kedi var")) == "İki kedi var."


@pytest.fixture
def caption(case, cli, model):
    """Enter a case, and caption there."""

    def run(name, arguments):
        case(name)
        done = cli("caption", *arguments.split(), "--model", model.source)
        assert done.code == 0, done.err
        return done

    return run


def table(name):
    return list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))


def sidecars():
    return sorted(str(file) for pattern in ("*.txt", "*.xmp") for file in Path("photos").rglob(pattern))


@pytest.mark.parametrize(
    ("source", "photos"), [("products.csv", [RED, BLUE, GREEN]), ("variations.csv", [RED, BLUE, RED, BLUE])]
)
def test_image_list_cell(caption, cli, own_bank, source, photos):
    caption("image-list-cell", f"--table {source} --images images --out titled.csv")
    rows = table("titled.csv")
    assert [Path(row["image"]).name for row in rows] == photos and all(row["caption"] for row in rows)
    rows[0]["caption"] = "Fixed"
    with Path("titled.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    done = cli("memory", "correct", own_bank, "--table", "titled.csv", "--images", "images", "--json")
    assert json.loads(done.out)["images"] == [str(Path("images", RED).resolve())]
    assert cli("data", "import", "titled.csv", "--images", "images", "--out", "out").code == 0
    assert len(examples()) == len(set(photos))


def test_not_photos(caption):
    done = caption("not-photos", "photos --format txt")
    assert sidecars() == ["photos/red-circle.txt"] and "1 mask, the folder #recycle, the folder @eaDir" in done.err
    named = caption("not-photos", "photos/red-circle-masklabel.png photos/@eaDir --format txt")
    assert "3 captioned" in named.out


def test_placeholder_captions(caption):
    caption("placeholder-captions", "photos --format xmp")
    fields = tags("photos/blue-square.jpg.xmp")
    assert fields["Description"] == fields["AltTextAccessibility"] != "OLYMPUS DIGITAL CAMERA"


def test_txt_empty_file(caption):
    assert "1 captioned, 1 skipped" in caption("txt-empty-file", "photos --format txt").out
    assert Path("photos/blue-square.txt").read_text().strip()
    assert Path("photos/red-circle.txt").read_bytes() == (CASES / "txt-empty-file/photos/red-circle.txt").read_bytes()


def test_txt_other_names(caption):
    assert "1 captioned, 2 skipped" in caption("txt-other-names", "photos --format txt").out
    assert sidecars() == ["photos/blue-square.jpg.txt", "photos/green-triangle.txt"]


def test_xlsx_links(caption):
    caption("xlsx-links", "--table stock.xlsx --images images --out titles.xlsx")
    sheet = openpyxl.load_workbook("titles.xlsx").active
    assert (sheet["B2"].hyperlink.target, sheet["C1"].value) == ("https://shop.example.com/coaster", "caption")


def test_xlsx_merged_cells(caption):
    caption("xlsx-merged-cells", "--table stock.xlsx --images images --prefix-column Brand --out titles.csv")
    brands = [(row["Brand"], row["caption"].split()[0]) for row in table("titles.csv")]
    assert brands == [("Acme", "Acme"), ("Acme", "Acme"), ("Borg", "Borg")]


def test_xmp_hides_embedded(caption):
    caption("xmp-hides-embedded", "photos --format xmp")
    assert "Description" not in tags("photos/red-circle.jpg.xmp")
    assert tags("photos/blue-square.jpg.xmp").keys() >= {"Description", "AltTextAccessibility"}


def test_xmp_short_name(caption):
    caption("xmp-short-name", "photos --format xmp")
    assert sidecars() == ["photos/blue-square.xmp", "photos/red-circle.xmp"]
    blue, red = map(tags, sidecars())
    assert red.items() >= {"Description": "Our kite, at the spring fair", "Rating": 5, "Subject": "kites"}.items()
    assert blue["Description"] and (blue["Rating"], blue["Subject"]) == (3, "tiles")


def test_no_case_is_left_out():
    source = "".join(file.read_text(encoding="utf-8") for file in CASES.parent.rglob("test_*.py"))
    assert [folder.name for folder in CASES.iterdir() if folder.is_dir() and folder.name not in source] == []
