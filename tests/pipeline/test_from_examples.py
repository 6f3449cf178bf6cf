"""`Captioner.from_examples` makes what `memcap run auto` makes."""

import subprocess
import sys
from pathlib import Path

import pandas
import pyarrow as pa
import pytest

from memcap_ray import Captioner, InputError
from tests.project import BANK, draw

pytestmark = pytest.mark.slow


def test_a_path_a_data_frame_and_the_command_give_the_same_captioner(project):
    project.run()
    images = [draw(f"new/{shape}.png", "red", shape, seed=99) for shape in ("circle", "ring")]
    expected = project.captioner.explain(images, evidence=False)
    frame = pandas.read_csv("titles.csv")
    paths = frame.assign(image=[Path("photos", name) for name in frame["image"]]).set_axis(range(5, 17))
    sources = {
        "path": ("titles.csv", "photos"),
        "frame": (frame, "photos"),
        "paths": (paths, None),
        "arrow": (pa.table(frame), Path("photos")),
    }
    settings = {"encoder.backbone": project.backbone, "method": "ngram"}
    for name, (examples, folder) in sources.items():
        captioner = Captioner.from_examples(examples, folder, f"runs/{name}", settings)
        assert captioner.explain(images, evidence=False) == expected, name
    edited = frame.iloc[1:].replace(project.titles["1.png"], "Edited")
    again = Captioner.from_examples(edited, "photos", "runs/frame", settings)
    assert again.caption("photos/1.png") == "Edited" and again.list_memory().total == 11


@pytest.mark.parametrize(
    ("examples", "settings", "message"),
    [
        (42, {}, "a path or a data frame"),
        ("missing.csv", {}, "missing.csv"),
        ("titles.csv", {"data.colour": "red"}, "data.colour"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(project, examples, settings, message):
    project.save()
    with pytest.raises(InputError, match=message):
        Captioner.from_examples(examples, "photos", "run", settings)
    assert not Path("run").exists()


def test_a_small_bank_is_made_searched_and_edited_without_faiss_or_ray(project, bank, files):
    project.save()
    settings = {"encoder.backbone": project.backbone, "method": "ngram"}
    script = f"""
import sys
sys.modules.update(faiss=None, ray=None)
from memcap_ray import Captioner
captioner = Captioner.from_examples("titles.csv", "photos", "run", {settings!r})
captioner.correct("photos/0.png", "Corrected", teach=True)
captioner.explain({files[0]!r})
assert Captioner.load(memory={str(bank)!r}).explain({files[0]!r}).words[0].tokens[0].neighbours
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert Captioner.load(memory=BANK).caption("photos/0.png") == "Corrected"
