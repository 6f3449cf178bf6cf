"""The flag and the confidence claim no more than a bank's examples can show."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from memcap_ray.models.store import Model
from tests.project import BANK, draw

pytestmark = pytest.mark.slow


@pytest.fixture
def holiday(project):
    """A picture that is nothing like the project's drawings."""
    gradient = Image.linear_gradient("L")
    Image.merge("RGB", [gradient.point(lambda level: level // 8)] * 3).save("holiday.png")
    return "holiday.png"


def test_an_unfamiliar_image_gets_a_flag_loads_no_other_model_and_can_be_corrected(project, holiday, monkeypatch):
    project.run()
    monkeypatch.setattr(Model, "pretrained", None)
    done = project.command("caption", holiday, "photos/0.png", "--memory", BANK, "--json")
    odd, known = map(json.loads, done.out.splitlines())
    assert (odd["caption"], odd["unfamiliar"], odd["confidence"]) == ("", True, 0)
    assert (known["caption"], known["unfamiliar"]) == (project.titles["0.png"], False)
    assert "Unfamiliar images" in done.err and holiday in done.err
    project.command("memory", "correct", BANK, "--image", holiday, "--caption", "Ein Strand bei Nacht")
    assert project.captioner.caption(holiday) == "Ein Strand bei Nacht"


@pytest.mark.parametrize("flags", [[], ["--out", "copy"]])
def test_a_rebuild_with_the_same_model_keeps_the_flag_and_the_confidence(project, holiday, flags):
    project.run()
    images = [holiday, draw("new.png", "red", "circle", seed=99)]
    before = project.command("caption", *images, "--memory", BANK, "--json").out
    assert [json.loads(line)["unfamiliar"] for line in before.splitlines()] == [True, False]
    project.command("memory", "rebuild", BANK, *flags)
    assert project.command("caption", *images, "--memory", flags[-1] if flags else BANK, "--json").out == before


def copies_of_one_photo(count):
    names = [f"copy-{number}.png" for number in range(count)]
    return {Path(shutil.copy("photos/0.png", f"photos/{name}")).name: f"Acme badge {name}" for name in names}


def test_five_copies_of_one_photo_are_refused_and_leave_no_false_confidence(project, holiday):
    project.titles = copies_of_one_photo(5)
    done = project.try_run()
    assert done.code == 2 and "all one picture" in done.err
    odd, similar = project.captioner.explain([holiday, draw("new.png", "red", "circle", seed=99)])
    assert (odd.unfamiliar, odd.confidence, similar.confidence) == (True, 0, 0)


def test_a_placeholder_photo_may_fill_most_of_a_table(project):
    project.titles |= copies_of_one_photo(90)
    project.run()
    assert project.held() == project.titles


def two_examples(project):
    return {name: project.titles[name] for name in ("0.png", "5.png")}


def six_equal_captions(project):
    return {f"{number}.png": "Acme badge" for number in range(6)}


@pytest.mark.parametrize("table", [two_examples, six_equal_captions])
def test_examples_that_can_show_nothing_give_no_confidence(project, holiday, table):
    project.titles = table(project)
    project.run()
    odd, similar = project.captioner.explain([holiday, draw("new.png", "red", "circle", seed=99)])
    assert (odd.unfamiliar, odd.caption, odd.confidence) == (True, "", 0)
    assert similar.confidence == 0
    assert Path("run/report.html").exists()
