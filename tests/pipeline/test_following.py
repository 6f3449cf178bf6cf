"""A run's bank holds every row of its table, and follows that table when the run is repeated."""

import json
import shutil
from pathlib import Path

import pytest

from memcap_ray import Captioner
from memcap_ray.data.dataset import Dataset
from memcap_ray.memory.bank.store import Bank
from tests.project import BANK, draw

pytestmark = pytest.mark.slow


def predictions():
    return [row["caption"] for row in json.loads(Path("run/predictions.json").read_text())]


def test_held_back_rows_are_scored_unseen_and_then_remembered(project):
    project.run()
    project.add_photos(290)
    project.run()
    dataset, report = Dataset("run/dataset"), json.loads(Path("run/report.json").read_text())
    scored = list(dataset.examples("test"))
    assert project.held() == project.titles and len(scored) > 10
    assert project.captioner.caption([example.image for example in scored]) == [
        example.captions[0] for example in scored
    ]
    own_codes = {example.captions[0].split()[-1] for example in scored}
    assert own_codes.isdisjoint(word for caption in predictions() for word in caption.split())
    assert report["in_bank"] == 0


def test_each_example_gets_its_own_caption_and_no_score_gains_by_it(project):
    project.titles["3.png"] = "Pack of 2 T-shirts"
    project.run()
    captions = project.captioner.explain([f"photos/{name}" for name in project.titles], evidence=False)
    assert [caption.caption for caption in captions] == list(project.titles.values())
    assert {caption.pinned.kind for caption in captions} == {"example"}
    scored = json.loads(Path("run/predictions.json").read_text())
    assert len(scored) == 12 and all(row["caption"] != project.titles[row["image_id"]] for row in scored)


def test_a_rerun_mirrors_the_table_keeps_what_was_added_and_says_what_changed(project):
    project.run()
    corrected, added = draw("new/corrected.png", "orange", "star"), draw("new/added.png", "purple", "diamond")
    project.captioner.correct(corrected, "A correction", id="fix")
    project.captioner.add([added], ["An addition"], ids=["extra"])

    deleted = project.titles.pop("0.png")
    Path("photos/1.png").rename("photos/renamed.png")
    del project.titles["1.png"]
    project.titles |= {"renamed.png": "Renamed and retitled", "2.png": "Edited"}
    replaced = shutil.copy("photos/3.png", "new/replaced.png")
    draw("photos/3.png", "yellow", "star")
    done = project.run()

    assert "1 added, 1 edited, 1 with a new photo, 2 dropped" in done.err
    assert project.held() == project.titles | {"fix": "A correction", "extra": "An addition"}
    images = [*(f"photos/{name}" for name in project.titles), corrected, added]
    assert project.captioner.caption(images) == [*project.titles.values(), "A correction", "An addition"]
    for gone in project.captioner.explain(["photos/0.png", replaced]):
        assert gone.pinned is None and deleted.split()[-1] not in str(gone.to_dict())

    version = Bank(BANK).version
    assert "nothing has changed" in project.run().err and Bank(BANK).version == version
    project.titles["0.png"] = deleted
    project.run()
    assert project.captioner.caption("photos/0.png") == deleted


def test_a_deleted_row_goes_under_overwrite_too(project):
    project.run()
    del project.titles["0.png"]
    project.run("overwrite=true")
    assert project.held() == project.titles


def test_a_moved_project_keeps_its_thumbnails_and_can_be_rebuilt_and_run_again(project, tmp_path, monkeypatch):
    project.run()
    new = draw(tmp_path / "new.png", "red", "circle", seed=99)
    before = project.captioner.explain(new)
    monkeypatch.chdir(shutil.move(Path.cwd(), tmp_path / "moved"))

    identities = [(image.source, image.id) for image in Bank(BANK).images()]
    assert Bank(BANK).pictures(identities, 64).keys() == set(identities)
    shutil.rmtree("run/dataset/features")
    project.command("memory", "rebuild", BANK)
    assert Captioner.load(memory=BANK).explain(new) == before
    project.run()
    assert project.held() == project.titles
