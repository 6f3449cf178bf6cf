"""A bulk job with a bank of tag lists, and with images that are unfamiliar or whose captions are cut off."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from memcap_ray import Captioner
from memcap_ray.bulk.appending import appended
from memcap_ray.data.importer import import_dataset
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.memory.bank.edits import set_method
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.bank.transaction import editing
from memcap_ray.memory.settings import Calibration
from memcap_ray.methods.ngram import NgramSettings
from memcap_ray.models.config import ModelConfig
from memcap_ray.models.store import Model
from memcap_ray.pipeline.memory import stored_settings
from tests import support
from tests.bulk.test_fixes import edit
from tests.bulk.test_sidecars import check_a_default_run_keeps_what_exiftool_reads, tags
from tests.data.test_library import exiftool
from tests.test_cases import CASES

RED_CIRCLE, BLUE_SQUARE = "icon, red, flat, circle, isolated", "icon, blue, flat, square, isolated"


@pytest.fixture
def tagger(siglip, cli, tmp_path, monkeypatch):
    """Enter a case, and make an n-gram bank of its examples. Its tiny encoder sees little, so it is told the rest."""

    def enter(case, corrections, max_tokens=24):
        monkeypatch.chdir(shutil.copytree(CASES / case, tmp_path / case))
        dataset = import_dataset("keywords.csv", "dataset", "examples", caption_column="Keywords", split="train")
        decode = {"beam": 1, "max_tokens": max_tokens}
        Model.ngram(ModelConfig(kind="ngram"), EncoderConfig(backbone=siglip), decode).manifest.write(
            folder := support.Location("model")
        )
        bank = support.make_bank(Model.load(folder), tmp_path / "memory", dataset=dataset, mixing=NgramSettings())
        with editing(bank) as (_, transaction):
            transaction.manifest.tag_separator = ", "
            transaction.publish("build")
        captioner = Captioner.load(folder, bank)
        for image, caption in corrections.items():
            captioner.correct(image, caption)
        return SimpleNamespace(
            bank=bank,
            captioner=captioner,
            run=lambda *flags, path="new": cli("caption", path, "--memory", bank, *flags),
            forget=lambda: set_method(
                bank, stored_settings(Bank(bank)), {}, Calibration(coefficients={}, familiar_from=2)
            ),
        )

    return enter


@pytest.fixture
def tagged(tagger):
    return tagger("append-repeats-tags", {"new/red-circle.png": RED_CIRCLE, "new/blue-square.png": BLUE_SQUARE})


@pytest.fixture
def wary(tagger):
    """A bank to which all is unfamiliar, apart from red-circle.png."""
    job = tagger("sidecar-unfamiliar", {"new/red-circle.png": RED_CIRCLE})
    job.forget()
    return job


def test_appending_adds_no_tag_that_the_line_has(tagged):
    assert tagged.run("--format", "txt", "--existing", "append").code == 0
    assert Path("new/red-circle.txt").read_text() == f"{RED_CIRCLE}\n"
    assert Path("new/blue-square.txt").read_text() == f"新作！ {BLUE_SQUARE}\n"


@pytest.mark.parametrize(
    ("theirs", "caption", "separator", "joined"),
    [
        ("ohwx,High_Heels,", "high heels,red,1,000 steps", ",", "ohwx,High_Heels,red,1,000 steps"),
        ("Red; mine\nnotes", "red; flat", "; ", "Red; mine; flat\nnotes"),
        ("flat, icon, red", "icon, red, flat", ", ", "flat, icon, red"),
        ("icon", "icon, red, flat", None, "icon, red, flat"),
    ],
)
def test_tags_are_appended_however_they_are_parted(theirs, caption, separator, joined):
    assert appended(theirs, caption, separator)[0] == joined


def test_xmp_gets_tags_as_keywords_and_never_loses_a_persons(tagged):
    for file in Path("new").glob("*.txt"):
        file.unlink()
    exiftool("-Subject=Mine", "-Subject=Red", "new/red-circle.xmp")
    tagged.run("--format", "xmp")
    blue = tags("new/blue-square.png.xmp")
    assert (blue["Subject"], blue["Description"], blue["Validate"]) == (BLUE_SQUARE.split(", "), BLUE_SQUARE, "OK")
    assert "AltTextAccessibility" not in blue and tags("new/red-circle.xmp")["Subject"] == ["Mine", "Red"]
    tagged.run("--format", "xmp", "--existing", "overwrite")
    tagged.captioner.correct("new/red-circle.png", "icon, red, disc")
    tagged.run("--format", "xmp", "--existing", "overwrite")
    assert tags("new/red-circle.xmp")["Subject"] == ["Mine", "Red", "icon", "disc"]


def test_exiftool_reads_the_same_library_before_and_after_a_default_run_with_tags(tagged):
    check_a_default_run_keeps_what_exiftool_reads(lambda: tagged.run("--format", "xmp", path="library"))


@pytest.mark.parametrize("format", ["txt", "xmp"])
def test_an_unfamiliar_image_is_named_and_gets_no_sidecar(wary, format):
    done = wary.run("--format", format)
    assert done.code == 0 and "1 captioned, 0 skipped, 0 failed, 1 unfamiliar" in done.out
    assert "no sidecar" in done.err and "\n  new/house.png" in done.err
    assert [file.name.partition(".")[0] for file in Path("new").glob(f"*.{format}")] == ["red-circle"]
    shutil.copy("new/house.png", "new/red-circle.png")
    assert "2 unfamiliar" in wary.run("--format", format).out and not list(Path("new").glob(f"*.{format}"))


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.jsonl"])
def test_an_unfamiliar_row_is_no_error_and_counts_as_unedited_while_it_is_empty(wary, cli, name):
    for _ in range(2):
        done = wary.run("--out", name, "--json")
        assert (done.code, json.loads(done.out)["unfamiliar"]) == (0, ["new/house.png"]) and "house.png" in done.err
    edit(name, lambda rows: [row.update(checksum="") for row in rows])
    assert "1 corrected, 1 left out" in cli("memory", "correct", wary.bank, "--table", name).out
    edit(name, lambda rows: rows[0].update(caption="icon, house"))
    cli("memory", "correct", wary.bank, "--table", name)
    assert wary.captioner.caption("new/house.png") == "icon, house"


def test_an_unfamiliar_image_has_no_empty_prediction(wary):
    for format in ("coco", "label-studio"):
        assert "1 unfamiliar" in wary.run("--format", format, "--out", f"{format}.json").out
    assert [result["caption"] for result in json.loads(Path("coco.json").read_text())] == [RED_CIRCLE]
    tasks = json.loads(Path("label-studio.json").read_text())
    assert [(task["data"]["unfamiliar"], len(task["predictions"])) for task in tasks] == [(True, 0), (False, 1)]
    printed = wary.run()
    assert (printed.code, printed.out.splitlines()[0]) == (
        0,
        "new/house.png\t",
    ) and ": 1\n  new/house.png" in printed.err


def test_a_caption_that_was_cut_off_is_marked_everywhere_and_enters_a_sidecar_only_on_request(tagger):
    job = tagger("sidecar-unfamiliar", {"new/red-circle.png": RED_CIRCLE}, max_tokens=2)
    assert "cut off" in (said := job.run().err) and "new/house.png" in said
    assert "1 cut off" in job.run("--out", "out.csv").out
    rows = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert [row["truncated"] for row in rows] == ["True", "False"]
    job.run("--format", "coco", "--out", "coco.json"), job.run("--format", "label-studio", "--out", "tasks.json")
    assert json.loads(Path("coco.json").read_text())[0]["truncated"]
    assert json.loads(Path("tasks.json").read_text())[0]["data"]["truncated"]
    withheld = job.run("--format", "txt")
    assert withheld.code == 2 and "house.png was cut off" in withheld.err and not Path("new/house.txt").exists()
    asked = job.run("--format", "txt", "--max-tokens", 2)
    assert asked.code == 0 and "1 cut off" in asked.out and Path("new/house.txt").exists()
