"""Tables from shops, museums and ExifTool, and workbooks as people lay them out."""

import datetime
import io
import json

import openpyxl
import pytest

from memcap_ray.core.errors import InputError
from memcap_ray.data.readers.image_lists import images_in
from tests.data.test_library import exiftool, photo
from tests.data.test_tables import text, workbook

SITE = "https://shop.example.com"


@pytest.fixture
def pairs(put, read):
    put("a.jpg"), put("b.jpg"), put("c.jpg")

    def pairs(name, content, **options):
        return {image: captions for _, image, captions, _ in read(put(name, content), **options)}

    return pairs


@pytest.mark.parametrize(
    ("cell", "images"),
    [
        *((cell, ["a.jpg", "b.jpg"]) for cell in ("a.jpg,b.jpg", "a.jpg; b.jpg;", "a.jpg|b.jpg", "a.jpg\r\nb.jpg")),
        ('["a.jpg", "b.jpg"]', ["a.jpg", "b.jpg"]),
        ('"C:\\a.jpg"\n"C:\\b.jpg"', ["C:\\a.jpg", "C:\\b.jpg"]),
        ("1987.1 | 1987.2", ["1987.1", "1987.2"]),
        ("red, round.jpg, blue; flat.JPG", ["red, round.jpg", "blue; flat.JPG"]),
        (f"{SITE}/1 {SITE}/2,{SITE}/3", [f"{SITE}/1", f"{SITE}/2", f"{SITE}/3"]),
        (f"{SITE}/a.jpg?fit=90,60, {SITE}/w_90,h_60/b.jpg", [f"{SITE}/a.jpg?fit=90,60", f"{SITE}/w_90,h_60/b.jpg"]),
        *(
            (cell, [cell])
            for cell in ("Smith, John.jpg", "red|blue.jpg", "a.jpg copy.jpg", "[draft] a.jpg", "Smith, J")
        ),
    ],
)
def test_the_images_that_a_cell_lists(cell, images):
    assert images_in(cell) == images


LISTS = [
    ["id", "photos", "text"],
    ["1", "a.jpg; c.jpg", "Mug"],
    ["2", "b.jpg, c.jpg", "Cap"],
    ["3", "b.jpg", "Red cap"],
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeff" + text(LISTS, delimiter=";", lineterminator="\r\n")),
        ("a.xlsx", workbook(a=LISTS)),
        ("a.jsonl", [dict(zip(LISTS[0], row, strict=True)) for row in LISTS[1:]]),
    ],
    ids=["csv", "xlsx", "jsonl"],
)
def test_a_photo_that_several_rows_list_is_one_image(pairs, name, content):
    assert pairs(name, content) == {"a.jpg": ["Mug"], "c.jpg": ["Mug", "Cap"], "b.jpg": ["Cap", "Red cap"]}


def test_the_photos_of_one_cell_share_a_split(put, read):
    rows = [["files", "text"], *([f"{n}/front.png | {n}/side.png", f"Item {n}"] for n in range(40))]
    splits = [row[3] for row in read(put("a.csv", text(rows)), no_images=True)]
    assert splits[::2] == splits[1::2] and len(set(splits)) > 1


def test_lists_of_as_many_captions_as_images_are_pairs_unless_that_is_chance(pairs):
    first = {"images": ["a.jpg", "b.jpg"], "texts": ["A cat.", "A dog."]}
    assert pairs("a.jsonl", [first]) == {"a.jpg": ["A cat."], "b.jpg": ["A dog."]}
    second = {"images": ["c.jpg", "c.jpg"], "texts": ["A cow."]}
    assert pairs("a.jsonl", [first, second])["a.jpg"] == first["texts"]


def test_copies_of_an_image_share_a_hashed_split(put, read):
    data = put("0.png").read_bytes()
    rows = [[put(f"{n}.png", data).name, "A cat"] for n in range(30)]
    assert len({row[3] for row in read(put("a.csv", text([["image", "caption"], *rows])))}) == 1


def test_only_a_shops_backslashes_are_line_breaks(pairs):
    caption = r"Saved in C:\\new\nas star \(symbol\)"
    rows = [["ID", "Typ", "Beschreibung", "Bilder"], ["1", "simple, virtual", caption, "a.jpg"]]
    assert pairs("a.csv", text(rows), caption_column="Beschreibung") == {
        "a.jpg": [r"Saved in C:\new as star \(symbol\)"]
    }
    assert pairs("a.csv", text([["image", "caption"], ["a.jpg", r"C:\new"]])) == {"a.jpg": [r"C:\new"]}


@pytest.mark.parametrize(
    ("name", "flags"), [("a.csv", "-csv"), ("a.csv", "-csv -G"), ("a.csv", "-csv -G1 -f"), ("a.json", "-json")]
)
def test_exiftools_own_tables(put, pairs, folder, name, flags):
    tags = {
        "2024/1.jpg": ["-XMP:Description=Größe", "-Caption-Abstract=Older", "-Comment=CREATOR: gd-jpeg"],
        "2025/1.jpg": ["-Caption-Abstract=1984", "-ImageDescription=SONY DSC"],
        "2025/2.jpg": ["-ImageDescription=default"],
    }
    for image, its_tags in tags.items():
        exiftool("-overwrite_original", *its_tags, put(image, photo()))
    table = exiftool("-r", *flags.split(), folder / "2024", folder / "2025").replace(f"{folder}/", "")
    assert pairs(name, table) == {"2024/1.jpg": ["Größe"], "2025/1.jpg": ["1984"]}
    assert pairs(name, table.replace("SourceFile", "SOURCE FILE")) == pairs(name, table)


def sheet_of(rows, change):
    book = openpyxl.load_workbook(io.BytesIO(workbook(a=rows)))
    change(book.active)
    book.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("value", "format", "shown"),
    [
        (1987.1, "0.00", "1987.10"),
        (42, '"INV-"0000', "INV-0042"),
        (4006381333931, "General", "4006381333931"),
        (0.1 + 0.2, "General", "0.3"),
        (0.256, "0.0%", "25.6%"),
        (1234.5, '#,##0.00\\ "€"', "1,234.50 €"),
        (datetime.date(2024, 3, 1), "d mmm yyyy", "1 Mar 2024"),
        (datetime.date(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
        (datetime.timedelta(hours=30), "[h]:mm", "30:00"),
    ],
)
def test_a_cell_is_read_as_the_sheet_shows_it(pairs, value, format, shown):
    book = sheet_of(
        [["image", "caption"], ["a.jpg", value]], lambda sheet: setattr(sheet["B2"], "number_format", format)
    )
    assert pairs("a.xlsx", book) == {"a.jpg": [shown]}


def test_merged_cells_hold_for_each_row_and_a_link_names_a_photo(pairs):
    def lay_out(sheet):
        for cells in ("A1:C1", "A3:A4", "C3:C4", "B5:B6"):
            sheet.merge_cells(cells)
        sheet["B3"].hyperlink = "a.jpg"

    rows = [["Stock"], ["id", "photo", "text"], [7, "View", "Mug"], [None, '=HYPERLINK("b.jpg", "View")']]
    book = sheet_of([*rows, [None, "c.jpg", "Cap"], [None, None, "Hat"]], lay_out)
    assert pairs("a.xlsx", book) == {"a.jpg": ["Mug"], "b.jpg": ["Mug"], "c.jpg": ["Cap", "Hat"]}


def test_a_formula_with_no_value_is_not_taken_for_a_blank(pairs):
    with pytest.raises(InputError, match="row 2: the caption is a formula that was never calculated"):
        pairs("a.xlsx", workbook(a=[["image", "caption"], ["a.jpg", '="A " & A2'], ["b.jpg", "A dog"]]))


def test_addresses_that_differ_in_their_query_are_one_image_only_for_a_version_or_a_size(pairs):
    rows = [{"url": f"{SITE}/a.jpg?v={n}&width={n}00", "alt": f"Cat {n}"} for n in (1, 2)]
    rows += [{"url": f"{SITE}/b.jpg?id={n}", "alt": f"Product {n}"} for n in (1, 2)]
    assert pairs("a.json", json.dumps(rows), max_bad_images=2) == {"a.jpg": ["Cat 1", "Cat 2"]}
