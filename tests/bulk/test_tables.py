import csv
import io
import json
import shutil

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from memcap_ray import Captioner


@pytest.fixture
def caption(cli, model, bank, files, tmp_path):
    """Captions a table of these lines, whose images are a.png, b.png and c.png."""
    (tmp_path / "photos").mkdir()
    for name, file in zip("abc", files, strict=False):
        shutil.copy(file, tmp_path / "photos" / f"{name}.png")

    def run(lines, *flags):
        (table := tmp_path / "table.csv").write_text("\n".join(lines) + "\n")
        return cli("caption", "--table", table, "--images", tmp_path / "photos", "--memory", bank, *flags)

    return run


def test_each_row_gets_its_own_words_as_in_python(caption, model, bank, files):
    lines = ["image,brand,must,never", "b.png,Acme,,", 'a.png,,"boxed, new",', "c.png,,,small; large"]
    columns = "--prefix-column", "brand", "--require-column", "must", "--ban-column", "never"
    printed = [json.loads(line) for line in caption(lines, *columns, "--ban", "red", "--json").out.splitlines()]
    captioner = Captioner.load(model.location, bank)
    assert [(row["image"], row["caption"]) for row in printed] == [
        ("b.png", captioner.caption(files[1], prefix="Acme", ban="red")),
        ("a.png", captioner.caption(files[0], require=["boxed", "new"], ban="red")),
        ("c.png", captioner.caption(files[2], ban=["red", "small", "large"])),
    ]


def test_repeated_columns_add_up(caption, model, bank, files):
    lines = ["image,line,brand,colour,size,never,nor", "a.png,Pro,Acme,boxed,new,red,small"]
    flags = "--prefix-column brand --prefix-column line --require-column colour --require-column size"
    printed = caption(lines, *flags.split(), "--ban-column", "never", "--ban-column", "nor", "--json").out
    rules = {"prefix": "Acme Pro", "require": ["boxed", "new"], "ban": ["red", "small"]}
    assert json.loads(printed)["caption"] == Captioner.load(model.location, bank).caption(files[0], **rules)


@pytest.mark.parametrize("alias", ["linked/table.csv", "link.csv", "hard.csv"])
def test_the_table_is_never_replaced_under_another_name(caption, tmp_path, alias):
    (table := tmp_path / "table.csv").touch()
    (tmp_path / "linked").symlink_to(tmp_path)
    (tmp_path / "link.csv").symlink_to(table)
    (tmp_path / "hard.csv").hardlink_to(table)
    result = caption(["image", "a.png"], "--out", tmp_path / alias, "--overwrite")
    assert result.code == 2 and "would replace the table itself" in result.err and table.read_text() == "image\na.png\n"


def test_the_output_of_a_private_table_and_its_journal_are_private(caption, tmp_path):
    (tmp_path / "table.csv").touch(0o600)
    caption(["image,cost", "a.png,3"], "--out", out := tmp_path / "out.csv")
    assert [file.stat().st_mode & 0o777 for file in (out, tmp_path / "out.csv.progress")] == [0o600, 0o700]
    out.chmod(0o640)
    assert "1 captioned" in caption(["image,cost", "a.png,3", "b.png,4"], "--out", out).out
    assert out.stat().st_mode & 0o777 == 0o640


def test_a_rerun_captions_only_the_rows_whose_words_changed(caption, tmp_path):
    flags = "--prefix-column", "brand", "--out", tmp_path / "out.csv", "--json"
    caption(["image,brand", "b.png,Acme", "a.png,Zed"], *flags)
    done = json.loads(caption(["image,brand", "b.png,Acme", "a.png,=Other", "gone.png,Zed"], *flags).out)
    assert (done["kept"], done["captioned"], done["errors"]) == (1, 1, 1)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["image"], row["caption"].split(" ")[0]) for row in rows] == [
        ("b.png", "Acme"),
        ("a.png", "'=Other"),
        ("gone.png", ""),
    ]
    assert (0 < float(rows[0]["confidence"]) <= 1, rows[0]["unfamiliar"].lower()) == (True, "false")


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        (["image,brand", "a.png,Acme"], ["--prefix-column", "make"], "make"),
        (["image", "x.png", "y.png"], [], "give their folder as --images"),
        (["image,brand", "a.png,Acme", "a.png,Zed"], ["--prefix-column", "brand"], "a.png is on line 2 too"),
        (["image,brand", "a.png,Acme"], ["--prefix-column", "brand", "--ban", "acme"], "line 2"),
    ],
)
def test_a_bad_table_is_refused_before_any_caption(caption, lines, flags, message):
    result = caption(lines, *flags)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def written(file, separator=","):
    with file.open(encoding="utf-8-sig", newline="") as opened:
        return list(csv.reader(opened, delimiter=separator))


@pytest.mark.parametrize("separator", [",", ";"])
def test_every_column_and_row_comes_back_unchanged(caption, model, bank, files, tmp_path, separator):
    theirs = [
        ["SKU", "photo", "note", "", "note"],
        ["007", "b.png", ' 5" heel, "red"\n and; more ', "=1+1", "x"],
        ["008", "", "no photo yet", "", ""],
        ["", "", "", "", ""],
        ["1.10", "b.png", "NaN", "-3", ""],
        ["009", "gone.png", "<b>鞋</b>", "", ""],
    ]
    csv.writer(lines := io.StringIO(), delimiter=separator).writerows(theirs)
    result = caption([lines.getvalue()], "--out", tmp_path / "out.csv")
    header, *rows = written_rows = written(tmp_path / "out.csv", separator)
    assert [row[:5] for row in written_rows] == theirs and "1 captioned" in result.out and "1 failed" in result.out
    said = Captioner.load(model.location, bank).caption(files[1])
    assert header[5:7] == ["caption", "error"] and [row[5] for row in rows] == [said, "", "", said, ""]
    assert [bool(row[6]) for row in rows] == [False] * 4 + [True]


@pytest.mark.parametrize("source", ["xlsx", "parquet", "jsonl"])
@pytest.mark.parametrize("out", ["xlsx", "parquet", "jsonl", "csv"])
def test_values_keep_their_types_between_formats(caption, cli, bank, tmp_path, source, out):
    theirs = [
        {"sku": "007", "image": "a.png", "price": 9.5, "stock": 3, "note": "=HYPERLINK(1)"},
        {"sku": "x", "image": None, "price": None, "stock": 0, "note": "a"},
    ]
    table, target = tmp_path / f"in.{source}", tmp_path / f"out.{out}"
    if source == "xlsx":
        book = openpyxl.Workbook()
        for row in (theirs[0], *(record.values() for record in theirs)):
            book.active.append(list(row))
        book.active["A2"], book.active["A2"].number_format, book.active["E2"].data_type = 7, "000", "s"
        book.save(table)
    elif source == "parquet":
        pq.write_table(pa.Table.from_pylist(theirs), table)
    else:
        table.write_text("".join(json.dumps(record) + "\n" for record in theirs))
    assert not cli("caption", "--table", table, "--images", tmp_path / "photos", "--memory", bank, "--out", target).code
    if out == "xlsx":
        header, *rows = (sheet := openpyxl.load_workbook(target).active).values
        written_records = [dict(zip(header, row, strict=True)) for row in rows]
        assert sheet["E2"].data_type == "s"
        if source == "xlsx":
            theirs[0]["sku"] = 7
            assert sheet["A2"].number_format == "000"
    elif out == "csv":
        header, *rows = written(target)
        written_records = [dict(zip(header, row, strict=True)) for row in rows]
        theirs = [{key: "" if value is None else str(value) for key, value in record.items()} for record in theirs]
        theirs[0]["note"] = "'=HYPERLINK(1)"
    else:
        written_records = (
            pq.read_table(target).to_pylist() if out == "parquet" else list(map(json.loads, target.open()))
        )
    assert [{key: row[key] for key in theirs[0]} for row in written_records] == theirs
    assert [bool(row.get("caption")) for row in written_records] == [True, False]


@pytest.mark.parametrize(
    ("names", "ours"),
    [
        ("image,Caption", "memcap_caption"),
        ("image,caption_2", "memcap_caption"),
        ("image,Model", "memcap_caption"),
        ("image,memcap_caption", "memcap2_caption"),
        ("image,description", "caption"),
        ("Image Src,Handle", "caption"),
    ],
)
def test_no_column_is_overwritten_and_the_edited_table_goes_back_in(
    caption, cli, own_bank, model, tmp_path, names, ours
):
    caption([names, "a.png,theirs", "b.png,theirs", ",theirs"], "--out", out := tmp_path / "out.csv")
    header, *rows = written(out)
    assert header[:3] == [*names.split(","), ours] and [row[1] for row in rows] == ["theirs"] * 3
    rows[1][2] = "Fixed"
    with out.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    result = cli("memory", "correct", own_bank, "--table", out, "--images", tmp_path / "photos")
    assert "1 corrected" in result.out, result.err
    assert Captioner.load(model.location, own_bank).caption(tmp_path / "photos/b.png") == "Fixed"


def test_a_record_with_several_images_gets_a_row_for_each(caption, cli, bank, tmp_path):
    (table := tmp_path / "in.jsonl").write_text('{"sku": 1, "image": ["a.png", "b.png"], "tags": {"a": [1]}}\n')
    cli("caption", "--table", table, "--images", tmp_path / "photos", "--memory", bank, "--out", tmp_path / "out.jsonl")
    rows = [
        (row["image"], row["tags"], row["memcap_image"]) for row in map(json.loads, (tmp_path / "out.jsonl").open())
    ]
    assert rows == [(["a.png", "b.png"], {"a": [1]}, name) for name in ("a.png", "b.png")]
