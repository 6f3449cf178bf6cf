import csv
import datetime
import io
import unicodedata
import zipfile

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.config import ImportOptions
from memcap_ray.data.importer import import_dataset
from memcap_ray.data.readers.formats import annotation_files, read_rows

HEADER = ["id", "image", "caption", "split"]
ROWS = [
    ["007", "im/a.jpg", 'A café, by the "sea"; at #2', "train"],
    ["007", "im/a.jpg", "Tables | chairs", "train"],
    ["7", "im/é.jpg", "A cat", "val"],
]
CLEAN = [
    ("007", "im/a.jpg", ['A café, by the "sea"; at #2', "Tables | chairs"], "train"),
    ("7", "im/é.jpg", ["A cat"], "val"),
]


def text(rows=(HEADER, *ROWS), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return file.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in sheet["A"]:
            cell.number_format = "000" if cell.value == 8 else cell.number_format
    book.save(file)
    return file.getvalue()


def rezipped(data, old, new):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as copy:
        assert any(old in source.read(name) for name in source.namelist())
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new))
    return file.getvalue()


@pytest.fixture(autouse=True)
def _images(put):
    put("im/a.jpg"), put("im/é.jpg")


SAVED = {
    "clean.csv": text(),
    "bom-crlf.CSV": "\ufeff" + text(lineterminator="\r\n"),
    "old-mac.csv": text(lineterminator="\r"),
    "semicolons.csv": "sep=;\n" + text(delimiter=";"),
    "tabs.tsv": text(delimiter="\t"),
    "pipes.txt": text(delimiter="|"),
    "all-quoted.csv": text(quoting=csv.QUOTE_ALL),
    "spaced.csv": text().replace("jpg,", "jpg, ").replace("\n", "  \n"),
    "other-names.csv": text([["Image ID", " FILE_NAME", "Description ", "Subset"], *ROWS]),
    "reversed.csv": text([row[::-1] for row in [HEADER, *ROWS]]),
    "empty-rows.csv": text([[], HEADER, [""] * 4, ROWS[0], ["  "], *ROWS[1:], [""] * 6]),
    "title.txt": text([["Batch #3"], ["Exported", "1; 2; 3"], [], HEADER, *ROWS]),
    "bracketed-title.csv": "[Draft] captions\n" + text(),
    "pandas-index.csv": text([[index or "", *row] for index, row in enumerate([HEADER, *ROWS])]),
    "trailing-separator.csv": text([HEADER, *([*row, ""] for row in ROWS)]),
    "line-breaks.csv": text().replace("A cat", '"A\r\n\r\ncat"'),
    "joined.csv": "\ufeff" + text([HEADER, *ROWS[:2]]) + "\ufeff" + text([HEADER, ROWS[2]]),
    "backslashes.csv": text().replace("im/", ".\\im\\"),
    "drive.csv": text().replace("im/", "C:\\Users\\Me\\pets\\im\\"),
    "share.csv": text().replace("im/", "\\\\server\\pets\\im\\"),
    "other-machine.csv": text().replace("im/", "/Users/me/pets/im/"),
    "other-case.csv": text().replace("im/a.jpg", "IM/A.JPG"),
    "no-extension.csv": text().replace(".jpg", ""),
    "decomposed.csv": unicodedata.normalize("NFD", text()),
    "python-list.csv": text([HEADER, ["007", "im/a.jpg", repr(CLEAN[0][2]), "train"], ROWS[2]]),
    "numpy-list.csv": text([HEADER, ["007", "im/a.jpg", repr(CLEAN[0][2]).replace("', '", "'\n '"), "train"], ROWS[2]]),
    "wide.csv": text(
        [
            ["id", "image", "Caption 1", "caption_2", "caption_id", "split", "description"],
            ["007", "im/a.jpg", *CLEAN[0][2], "1", "train", "Not a caption"],
            ["7", "im/é.jpg", "A cat", "NaN", "2", "val"],
        ]
    ),
    "clean.xlsx": workbook(a=[HEADER, *ROWS]),
    "numbers.xlsx": workbook(a=[HEADER, *ROWS[:2], [7.0, *ROWS[2][1:]]]),
    "offset.xlsx": workbook(notes=[["Read me"]], a=[["Title"], [], *([None, *row] for row in [HEADER, [], *ROWS])]),
    "split-sheets.xlsx": workbook(Train=[row[:3] for row in [HEADER, *ROWS[:2]]], val=[HEADER[:3], ROWS[2][:3]]),
    "wrong-size.xlsx": rezipped(workbook(a=[HEADER, *ROWS]), b'ref="A1:D4"', b'ref="A1:D2"'),
    "carriage-return.xlsx": rezipped(workbook(a=[HEADER, *ROWS]), b"A cat", b"A_x000D_\ncat"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_however_saved_is_the_clean_one(put, read, name):
    assert read(put(name, SAVED[name])) == CLEAN


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "gb18030", "mac_roman"])
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_another_encoding_is_asked_for_and_then_read(put, read, name, encoding):
    source = put(name, text(delimiter="\t").encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read(source)
    assert read(source, encoding=encoding) == CLEAN


def test_windows_paths_give_the_ids_and_splits_of_clean_ones(put, read):
    clean = text([row[1:3] for row in [HEADER, *ROWS]])
    copied = text([HEADER[1:3], *([f'"D:\\pets\\{image}"', caption] for _, image, caption, _ in ROWS)])
    assert read(put("copied.csv", copied)) == read(put("clean.csv", clean))


def test_two_columns_need_no_header(put, read):
    with_header = read(put("a.csv", text([row[1:3] for row in [HEADER, *ROWS]])))
    assert read(put("b.txt", text([row[1:3] for row in ROWS], delimiter="\t"))) == with_header
    assert read(put("c.csv", text([row[2:0:-1] for row in ROWS]))) == with_header


def test_quotes_that_quote_nothing_are_kept(put, read):
    (row,) = read(put("a.tsv", 'image\tcaption\nim/a.jpg\t"Stop" on a sign\nim/a.jpg\tA 12" record\n'))
    assert row[2] == ['"Stop" on a sign', 'A 12" record']


def test_the_quote_that_guards_a_formula_is_dropped_and_a_real_one_is_kept(put, read):
    (row,) = read(put("a.csv", "image,caption\nim/a.jpg,'-5% off Bob's\nim/a.jpg,'+' on a key\nim/a.jpg,'Tis a cat\n"))
    assert row[2] == ["-5% off Bob's", "'+' on a key", "'Tis a cat"]


def test_flags_name_the_columns(put, read):
    rows = [["Nr", "Bild", "图片描述", "Teil", "caption", "en"], *([*row, "Wrong", ""] for row in ROWS)]
    names = {"id_column": "nr", "image_column": "Bild", "caption_column": ["图片描述", "en"], "split_column": "Teil"}
    assert read(put("a.txt", text(rows, delimiter=";")), **names) == CLEAN
    assert read(put("a.xlsx", workbook(a=rows, b=rows[:2])), sheet="A", **names) == CLEAN


def test_a_number_is_the_id_that_the_sheet_shows(put, read):
    assert read(put("a.xlsx", workbook(a=[HEADER, [8, *ROWS[0][1:]]])))[0][0] == "008"


def test_rows_that_lack_a_caption_or_a_file_are_listed(put, read, skipped):
    rows = [HEADER, *ROWS, ["8", "im/a.jpg", "#N/A", "val"], ["9", "", "A cow", "val"], ["Total: 5"]]
    assert read(put("a.csv", text(rows))) == CLEAN
    assert {id: reason[:17] for id, reason in skipped().items()} == {
        "9": "it names no image",
        "8": "it has no caption",
        "Total: 5": "it has no caption",
    }


TWO = "image,caption\n"
FAULTS = [
    (TWO + "im/a.jpg,A dog, running\n", {}, "line 2: it has 3 cells, but the table has 2 columns"),
    ("image,caption,\nim/a.jpg,A dog, running\n", {}, "line 2: it has 3 cells"),
    ("image,caption,notes\nim/a.jpg,A cat,\nim/a.jpg,A dog, running,\n", {}, "line 3: it has 4 cells"),
    (TWO + 'im/a.jpg,"A dog\nim/é.jpg,A cat\n', {}, "line 2: a quoted cell does not end properly"),
    (TWO + 'im/a.jpg,"A \\"big\\" dog"\n', {}, "line 2: a quoted cell does not end"),
    (TWO + 'im/a.jpg,"A dog\nim/é.jpg,A record of 12"\n', {}, "line 2: a quote opens here"),
    (TWO + 'im/a.jpg,"' + "A dog\n" * 30_000 + '"', {}, "line 2: a cell is too long"),
    (TWO + "im/a.jpg," + "x" * 5001, {}, "line 2: the caption has 5,001 characters"),
    (TWO + ",A dog\n", {}, "line 2: it names no image"),
    (TWO + "https://example.org/x.jpg,A dog\n", {}, "is a web address"),
    (TWO, {}, "found no image with a caption"),
    ("Bild;Satz\n", {}, "but found 'Bild', 'Satz'; name them with --image-column"),
    ("image,text,comment\n", {}, "any of 'text', 'comment' could hold the captions"),
    ("image,caption,Image\n", {}, "2 columns are called 'image'"),
    ("id,image,caption\n1.23457E+11,im/a.jpg,A dog\n", {}, "line 2: a spreadsheet has rounded the id"),
    ("id,image,caption\n1,im/a.jpg,A dog\n1,im/é.jpg,A cat\n", {}, "name another --id-column"),
    (text(), {"group_column": "patient"}, "no column 'patient' for --group-column; the columns are 'id', 'image'"),
    (text(), {"encoding": "hex"}, "--encoding cannot be 'hex'"),
    (text().encode("utf-16")[:-1], {"encoding": "utf-16"}, "not plain UTF-16 text"),
    (workbook(a=[HEADER, *ROWS], b=[HEADER]), {}, "the sheets 'a', 'b' all hold captions; choose with --sheet"),
    (workbook(a=[HEADER]), {"sheet": "c"}, "no sheet 'c'; it has 'a'"),
    (workbook(a=[["Title"], ["Bild", "Satz"]]), {}, "but found 'Bild', 'Satz'"),
    (workbook(a=[HEADER, [datetime.date(2024, 3, 1), *ROWS[0][1:]]]), {}, "row 2: the id has become the date"),
    (workbook(a=[HEADER, *ROWS])[:-200], {}, "not a readable xlsx workbook"),
    (rezipped(workbook(a=[HEADER]), b"workbookViewId", b"unknown"), {}, "save it again as xlsx"),
    (rezipped(workbook(a=[HEADER, *ROWS]), b"A cat", b"x" * 3_000_000), {}, "a cell is too long"),
]


@pytest.mark.parametrize(("content", "options", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_fault_is_named_and_nothing_is_written(put, read, tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        read(put("a.xlsx" if content[:2] == b"PK" else "a.csv", content), **options)
    assert not (tmp_path / "out").exists()


def test_whatever_a_csv_writer_saves_is_read_back(folder):
    @settings(max_examples=60)
    @given(st.lists(st.text("x猫 ,;|\t\n\"'\\#", max_size=8), min_size=1, max_size=4), st.sampled_from(",;|\t"))
    def check(captions, separator):
        rows = [["image", "caption"], *([f"{n}.jpg", caption] for n, caption in enumerate(captions))]
        (folder / "a.csv").write_bytes(text(rows, delimiter=separator, lineterminator="\r\n").encode())
        (file,) = annotation_files(Location(folder / "a.csv"), None, ImportOptions())
        assert [row.captions for row in read_rows(file)] == [[" ".join(caption.split())] for caption in captions]

    check()


@pytest.mark.shared_data
@pytest.mark.parametrize("name", ["flickr30k_results.csv", "kaggle_captions.txt"])
def test_the_real_tables(shared_data, tmp_path, name):
    file = shared_data / "formats" / name
    dataset = import_dataset(file, tmp_path / "out", no_images=True)
    assert dataset.manifest.captions == len(file.read_text().splitlines()) - 1
    assert next(dataset.examples()).captions[0].startswith(("Young blond man", "A child in a pink dress"))
