import json

from PIL import Image
from typer.testing import CliRunner

from memcap_ray.cli.data import app
from memcap_ray.data.formats import FORMATS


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
