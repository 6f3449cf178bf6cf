import csv
import json
import shutil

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
    assert [(one["image"], one["caption"]) for one in printed] == [
        ("b.png", captioner.caption(files[1], prefix="Acme", ban="red")),
        ("a.png", captioner.caption(files[0], require=["boxed", "new"], ban="red")),
        ("c.png", captioner.caption(files[2], ban=["red", "small", "large"])),
    ]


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
        (["image,brand", "a.png,Acme", "a.png,Zed"], ["--prefix-column", "brand"], "a.png is on line 2 too"),
        (["image,brand", "a.png,Acme"], ["--prefix-column", "brand", "--ban", "acme"], "line 2"),
    ],
)
def test_a_bad_table_is_refused_before_any_caption(caption, lines, flags, message):
    result = caption(lines, *flags)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
