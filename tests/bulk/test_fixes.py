"""`memory correct --table`."""

import csv
import json
import shutil
import zlib
from pathlib import Path

import openpyxl
import pytest

from memcap_ray import Captioner
from memcap_ray.data.importer import import_dataset
from memcap_ray.memory.bank.store import Bank


@pytest.fixture
def here(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for number, file in enumerate(files[:6]):
        shutil.copy(file, f"photos/{number}.png")
    Path("photos/cut.png").write_bytes(b"no picture")


@pytest.mark.parametrize("saved_as", ["out/edited.csv", "out/edited.xlsx"])
@pytest.mark.parametrize("images", [[], ["--images", "photos"]])
def test_an_edited_bulk_output_goes_back_in_and_only_its_edits_count(model, own_bank, here, cli, saved_as, images):
    captioner = Captioner.load(model.source, own_bank)
    captioner.correct("photos/5.png", "-5% off,\n today")
    cli("caption", "photos", "--memory", own_bank, "--out", "out/captions.csv")
    with Path("out/captions.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    rows[1][1], rows[3][1] = "Größe; XL", "'=Ring"
    if saved_as.endswith("csv"):
        with Path(saved_as).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=";").writerows([header, *rows[::-1]])
    else:
        book = openpyxl.Workbook()
        for row in (header, *rows):
            book.active.append(row)
        book.save(saved_as)
    version, expected = Bank(own_bank).version, captioner.caption([f"photos/{number}.png" for number in range(6)])
    expected[1], expected[3] = "Größe; XL", "=Ring"
    result = cli("memory", "correct", own_bank, "--table", saved_as, *images)
    assert result.out == f"Version {version + 1}: 2 corrected, 5 left out as not edited\n"
    assert captioner.caption([f"photos/{number}.png" for number in range(6)]) == expected


def test_every_bad_row_is_named_and_nothing_is_corrected(own_bank, here, cli):
    rows = ["0.png,Good", "gone.png,A", "cut.png,B", "1.png,", "2.png,...", "0.png,Other", ",No image", "3.png,a, b"]
    rows += [f"4.png,{'a' * 5001}", "https://example.com/a.png,C", "0.png,Good", "5.png,Good too"]
    Path("fixes.csv").write_text("\n".join(["image,caption", *rows]))
    version, result = (
        Bank(own_bank).version,
        cli("memory", "correct", own_bank, "--table", "fixes.csv", "--images", "photos"),
    )
    first, *named = result.err[result.err.index("memcap:") :].splitlines()
    causes = [
        "gone.png",
        "not an image",
        "no caption",
        "one word",
        "same file as on line 2",
        "names no image",
        "3 cells",
    ]
    assert "9 bad rows, so nothing was corrected" in first and (result.code, Bank(own_bank).version) == (2, version)
    for line, (text, cause) in enumerate(zip(named, [*causes, "5,001 characters", "no URL"], strict=True), 3):
        assert text.startswith(f"  line {line}: ") and cause in text


def test_the_flags_reach_the_bank_and_a_rerun_changes_nothing(model, own_bank, here, cli):
    Path("fixes.csv").write_text("Shot,Title\nphotos/0.png,Größe\nphotos/0.png,Größe\n", "cp1252")
    command = (
        "memory",
        "correct",
        own_bank,
        "--table",
        "fixes.csv",
        "--teach",
        "--exact",
        "--json",
        "--encoding",
        "cp1252",
    )
    first, again = (json.loads(cli(*command, "--image-column", "shot", "--caption-column", "title").out) for _ in "12")
    [record] = Captioner.load(model.source, own_bank).list_memory(corrections=True).records
    assert (
        first == again
        and (first["ids"], record.captions) == ([record.id], ["Größe"])
        and record.exact
        and record.teaches
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--image", "photos/0.png"], "say what to correct"),
        (["--table", "fixes.csv", "--caption", "A"], "takes the place of"),
        (["--image", "photos/0.png", "--caption", "A", "--images", "photos"], "add --table"),
        (["--table", "long.csv"], "the limit is 10,000"),
        (["--table", "empty.csv"], "lists no image"),
    ],
)
def test_bad_arguments_are_named(own_bank, here, cli, arguments, message):
    Path("long.csv").write_text("image,caption\n" + "a.png,A\n" * 10_001)
    Path("empty.csv").write_text("image,caption\n")
    result = cli("memory", "correct", own_bank, *arguments)
    assert result.code == 2 and message in result.err


def edit(name, change):
    """Change a table's rows, as dictionaries, and save it in its own format."""
    file = Path(name)
    if file.suffix == ".xlsx":
        header, *values = (book := openpyxl.load_workbook(file)).active.values
        rows = [dict(zip(header, cells, strict=True)) for cells in values]
    elif file.suffix == ".csv":
        rows = list(csv.DictReader(file.read_text("utf-8-sig").splitlines(keepends=True)))
    else:
        rows = list(map(json.loads, file.read_text().splitlines()))
    change(rows)
    if file.suffix == ".xlsx":
        book.active.delete_rows(2, len(rows))
        for row in rows:
            book.active.append(list(row.values()))
        book.save(file)
    elif file.suffix == ".csv":
        with file.open("w", encoding="utf-8-sig", newline="") as opened:
            csv.writer(opened).writerows([rows[0], *(row.values() for row in rows)])
    else:
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.jsonl"])
def test_an_edit_is_never_pinned_to_a_photo_that_was_replaced_since(model, own_bank, here, cli, name):
    cli("caption", "photos", "--memory", own_bank, "--out", name)
    edit(name, lambda rows: (rows[0].update(caption="My red mug"), rows[1].update(checksum="")))
    for number in range(3):
        shutil.copy(f"photos/{number + 3}.png", f"photos/{number}.png")
    version, refused = Bank(own_bank).version, cli("memory", "correct", own_bank, "--table", name)
    assert (refused.code, Bank(own_bank).version) == (2, version) and "2 bad rows" in refused.err
    assert all(f"photos/{number}.png is no longer the file that was captioned" in refused.err for number in (0, 1))
    edit(name, lambda rows: [row.update(image_checksum="") for row in rows[:2]])
    assert "2 corrected, 5 left out" in cli("memory", "correct", own_bank, "--table", name).out
    assert Captioner.load(model.source, own_bank).caption("photos/0.png") == "My red mug"


def test_the_checksums_are_crcs_that_a_browser_can_compute(model, own_bank, here, cli):
    Captioner.load(model.source, own_bank).correct("photos/0.png", "Größe\n XL")
    cli("caption", "photos/0.png", "--memory", own_bank, "--out", "out.jsonl")
    row = json.loads(Path("out.jsonl").read_text())
    assert row["checksum"] == f"k{zlib.crc32('Größe XL'.encode()):08x}"
    assert row["image_checksum"] == f"k{zlib.crc32(Path('photos/0.png').read_bytes()):08x}"


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx"])
def test_our_own_table_is_read_back_as_it_was_written(model, own_bank, here, cli, name):
    texts = ["None", "NaN", "-5% off kids' shoes", "'=typed with a quote", "['a list']", "<b>A</b> &amp; B"]
    captioner = Captioner.load(model.source, own_bank)
    captioner.correct_many([f"photos/{number}.png" for number in range(6)], texts)
    Path("photos").rename("@photos")
    cli("caption", "@photos", "--memory", own_bank, "--out", name)
    assert "0 corrected, 7 left out" in cli("memory", "correct", own_bank, "--table", name).out
    assert [example.captions for example in import_dataset(name, "dataset").examples()] == [[text] for text in texts]

    edit(name, lambda rows: (rows[1].update(caption="None"), rows[2].update(caption="Two\r\nlines")))
    assert "2 corrected" in cli("memory", "correct", own_bank, "--table", name).out
    assert captioner.caption(["@photos/1.png", "@photos/2.png"]) == ["None", "Two\nlines"]
