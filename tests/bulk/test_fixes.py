"""`memory correct --table`."""

import csv
import json
import shutil
from pathlib import Path

import openpyxl
import pytest

from memcap_ray import Captioner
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
