import base64
import inspect
import io
import json
import re

import numpy as np
from PIL import Image
from typer.testing import CliRunner

from memcap_ray.cli.data import app, import_
from memcap_ray.core.config import load_config
from memcap_ray.core.storage import Location
from memcap_ray.data.config import DataConfig
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.readers.formats import FORMATS
from memcap_ray.recipe import RunConfig


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_import_then_export(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "photos/é.png")
    source, out = tmp_path / "rows.jsonl", tmp_path / "out"
    source.write_text(json.dumps({"id": "007", "image": "é.png", "caption": "一只猫。"}))

    said = run("import", source, "--out", out, "--images", tmp_path / "photos", "--name", "cats", "--split", "val")
    assert "cats" in said and "0 train, 1 val, 0 test" in said
    expected = {"id": "007", "image": str(tmp_path / "photos/é.png"), "captions": ["一只猫。"], "split": "val"}
    assert json.loads(run("export", out)) == expected

    run("import", source, "--out", out, "--no-images", "--split", "test")
    assert json.loads(run("export", out, "--split", "test")) == {**expected, "image": "", "split": "test"}


def test_help_names_every_format():
    help = run("import", "--help")
    assert [name for name in FORMATS if name not in help] == []


def test_every_flag_is_a_config_key_with_the_same_effect(tmp_path):
    from memcap_ray.pipeline.run import data_stage

    assert set(inspect.signature(import_).parameters) - {"out"} <= set(DataConfig.model_fields)
    source = tmp_path / "a.csv"
    source.write_text("Nr;Bild;Größe;Art\n" + "".join(f"0{n};{n}.png;Groß {n};{n % 3}\n" for n in range(30)), "cp1252")
    options = {"encoding": "cp1252", "id_column": "Nr", "image_column": "Bild", "caption_column": "Größe"}
    options |= {"group_column": "Art", "split": "hash"}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    run("import", source, "--out", tmp_path / "flags", "--no-images", *flags)
    keys = [f"data.{key}={value}" for key, value in {**options, "source": source, "no_images": "true"}.items()]
    dataset = data_stage(load_config(RunConfig, None, keys), Location(tmp_path / "run"))
    assert dataset.manifest == Dataset(tmp_path / "flags").manifest
    assert (next(dataset.examples()).id, next(dataset.examples()).captions) == ("00", ["Groß 0"])


def test_show_counts_and_draws_what_the_model_gets(tmp_path):
    # Upright, it is 20 wide and 60 high: red above, clear below.
    stored, exif = Image.new("RGBA", (60, 20)), Image.Exif()
    stored.paste("red", (0, 0, 30, 20))
    exif[0x0112] = 6
    for name in ("a.png", "copy.png"):
        stored.save(tmp_path / name, exif=exif)
    (tmp_path / "a.csv").write_text(
        "image,caption,split\na.png,A red flag.,train\na.png,<script>One two three four. Five.,train\n"
        "copy.png,A red flag.,test\ngone.png,A ghost.,val\n"
    )
    run("import", tmp_path / "a.csv", "--out", tmp_path / "out")
    summary = json.loads(run("show", tmp_path / "out", "model.max_words=4", "encoder.image_size=32", "--json"))
    assert summary["splits"]["train"] == {"images": 1, "captions": 2}
    assert summary["words_per_caption"] == {"min": 3, "median": 3, "p95": 3, "max": 6}
    counts = ("skipped", "cut_captions", "repeated_captions", "held_out_captions_in_train")
    assert [summary[key] for key in counts] == [1, 1, 1, 1]
    assert [[image["id"] for image in group] for group in summary["identical_images"]] == [["a.png", "copy.png"]]

    page = (tmp_path / "out/contact-sheet.html").read_text("utf-8")
    tile = np.asarray(Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', page)[1]))))
    assert tile.shape == (32, 32, 3) and (tile[:13] == (255, 0, 0)).all() and (tile[19:] == 255).all()
    assert "<script>" not in page and "&lt;script&gt;One" in page

    (tmp_path / "a.png").unlink()
    assert "a.png (train) = copy.png (test)" in run("show", tmp_path / "out", "--out", tmp_path / "sheet.html")
    assert "a.png does not exist" in (tmp_path / "sheet.html").read_text("utf-8")


def test_no_file_that_memcap_did_not_make_is_replaced(cli, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    (source := tmp_path / "a.csv").write_text("image,caption\na.png,A dark night.\ngone.png,\n")
    theirs = {"skipped.jsonl": '{"id": "mine"}\n', "index.html": "<!doctype html>My site", "manifest.json": "{}"}
    for name, text in theirs.items():
        (file := tmp_path / name.partition(".")[0] / name).parent.mkdir()
        file.write_text(text)
        imported = cli("data", "import", source, "--out", file.parent)
        refused = cli("data", "show", file.parent, "--out", file) if name == "index.html" else imported
        assert refused.code == 2 and str(file) in refused.err and file.read_text() == text
    for _ in range(2):
        (draft := tmp_path / "index" / ".examples-0.parquet.0123abcd.draft").touch()
        assert cli("data", "import", source, "--out", draft.parent).code == cli("data", "show", draft.parent).code == 0
        assert not draft.exists()
