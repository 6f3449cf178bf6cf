"""Once an image is removed and its bank compacted, nothing that memcap wrote holds it, or the receipt says where."""

import csv
import json
from pathlib import Path

import boto3
import pyarrow.parquet as pq
import pytest

from memcap_ray import Captioner
from memcap_ray.core.storage import Location, digest
from memcap_ray.memory.bank import commits
from memcap_ray.memory.bank.store import Bank
from tests.project import BANK, draw
from tests.support import upload

pytestmark = pytest.mark.slow

SECRET, PHOTO = "Wilhelmina", "photos/0.png"


@pytest.fixture
def run(project, monkeypatch):
    """A run with a tracker of its own in the project's folder. One title has a person's name."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/tracker/mlflow.db")
    project.titles["0.png"] = f"{SECRET} red circle"
    project.run()
    return project


def holders(*needles):
    """Return the files in the working folder that hold any of these, in any case, as text or in a Parquet table."""

    def text_of(file):
        return str(pq.read_table(file).to_pylist()) if file.suffix == ".parquet" else file.read_bytes().decode("latin1")

    files = (file for file in Path().rglob("*") if file.is_file())
    return {str(file) for file in files if any(needle.lower() in text_of(file).lower() for needle in needles)}


def erase(project, *what, bank=BANK):
    project.command("memory", "remove", bank, *what or ["--image", PHOTO])
    return json.loads(project.command("memory", "compact", bank, "--json").out)


def test_all_that_memcap_wrote_is_erased_or_is_on_the_receipt(run):
    run.command("caption", "photos", "--memory", BANK, "--out", "captions.jsonl", "--evidence")
    scored = "--data", "run/dataset", "--split", "train"
    run.command("evaluate", "--memory", BANK, *scored, "--unsure", "keep", "--no-meteor")
    run.command("data", "show", "run/dataset")
    run.command("memory", "tune", BANK, "--data", "run/dataset")
    run.command("memory", "rebuild", BANK, "--out", "second-bank")
    content_hash = digest(Path(PHOTO).read_bytes())
    places = {"/".join(Path(file).parts[:2]) for file in holders(SECRET)}
    assert places >= {"run/memory", "run/dataset", "run/report.html", "run/evaluations", "tracker/artifacts"}
    assert any(place.startswith("captions.jsonl.progress/") for place in places)

    receipt = erase(run)
    left = {Path(file).parts[0] for file in holders(SECRET, content_hash)}
    assert left == {"titles.csv", "captions.jsonl", "second-bank"}
    named = {line.partition(": ")[0] for line in receipt["out_of_reach"]}
    assert named == {str(Path(name).resolve()) for name in (PHOTO, "captions.jsonl", "second-bank")}


def test_running_again_on_the_same_table_brings_nothing_back(run):
    erase(run)
    assert "erased from the bank: 1." in run.run().err
    run.run("overwrite=true")
    assert holders(SECRET) == {"titles.csv"} and len(run.held()) == 11 and Path("run/report.html").exists()


def test_a_row_that_is_deleted_from_the_table_is_erased_too(run):
    run.command("caption", "photos", "--memory", BANK, "--out", "captions.csv")
    title, content_hash = run.titles.pop("0.png"), digest(Path(PHOTO).read_bytes())
    run.run()
    receipt = json.loads(run.command("memory", "compact", BANK, "--json").out)
    assert holders(SECRET, content_hash) == {"captions.csv"}
    assert [line for line in receipt["out_of_reach"] if "captions.csv" in line]
    run.titles["0.png"] = title
    run.run()
    assert run.captioner.caption(PHOTO) == title


def test_the_text_of_a_correction_is_erased_with_its_image(run):
    photo = draw("new/portrait.png", "orange", "star")
    run.command("memory", "correct", BANK, "--image", photo, "--caption", "Bartholomew at home", "--teach")
    run.command("caption", "new", "--memory", BANK, "--out", "captions.csv")
    run.run()
    erase(run, "--image", photo)
    assert holders("Bartholomew") == {"captions.csv"} and list(Path(BANK).glob("pixels/*")) == []


@pytest.mark.parametrize(("image", "by"), [(PHOTO, "file"), ("new/portrait.png", "id")])
def test_an_old_sheet_of_corrections_does_not_bring_an_image_back(run, image, by):
    other = draw("new/other.png", "purple", "ring")
    draw("new/portrait.png", "orange", "star")
    with Path("fixes.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), (image, "Bartholomew at home"), (other, "A purple ring")])
    correct = "memory", "correct", BANK, "--table", "fixes.csv"
    first_id, _ = json.loads(run.command(*correct, "--json").out)["ids"]
    erase(run, *(["--image", image] if by == "file" else [first_id]))

    done = run.command(*correct)
    assert "1 corrected, 1 skipped" in done.out and Path(image).name in done.err
    assert holders("Bartholomew") == {"fixes.csv"}
    run.command(*correct, "--replace")
    assert run.captioner.caption(image) == "Bartholomew at home"


def test_a_bulk_job_carries_on_after_its_progress_was_erased(run):
    caption = "caption", "photos", "--memory", BANK, "--out", "captions.csv"
    run.command(*caption)
    erase(run)
    run.command(*caption, "--overwrite")
    assert holders(SECRET) == {"titles.csv"}


def test_a_report_that_someone_has_edited_is_kept_and_named(run):
    with Path("run/report.html").open("a") as report:
        report.write("<p>My remarks</p>")
    receipt = erase(run)
    assert holders(SECRET) == {"titles.csv", "run/report.html"}
    assert any("report.html" in line for line in receipt["out_of_reach"])


def test_staged_entries_are_erased_unless_their_job_is_running(run):
    bank = Bank(BANK).location
    (bank / "staging/killed/0.json").write_text(SECRET)
    with commits.staging(bank) as folder:
        (folder / "0.json").write_text(SECRET)
        receipt = erase(run)
        assert [line for line in receipt["out_of_reach"] if str(folder) in line]
    assert holders(SECRET) == {"titles.csv"}


def test_staged_entries_that_cannot_be_deleted_fail_the_compaction(run, monkeypatch):
    def refuse_staging(folder):
        if folder.parent.name == "staging":
            raise PermissionError(13, "Permission denied", str(folder))
        delete(folder)

    run.command("memory", "remove", BANK, "--image", PHOTO)
    (Bank(BANK).location / "staging/killed/0.json").write_text(SECRET)
    delete = Location.delete
    monkeypatch.setattr(Location, "delete", refuse_staging)  # root, who may run the tests, can delete anything
    done = run.cli("memory", "compact", BANK)
    assert done.code != 0 and "staging" in done.err


@pytest.mark.parametrize("versioned", [False, True])
def test_the_old_versions_that_a_bucket_keeps_are_on_the_receipt(run, bucket, versioned):
    name = f"history-{versioned}".lower()
    client = boto3.client("s3")  # `bucket` has pointed the environment at the test's own server
    client.create_bucket(Bucket=name)
    if versioned:
        client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    bank = upload(BANK, Location(f"s3://{name}/memory"))
    receipt = erase(run, bank=bank)
    assert any(f"s3://{name}" in line and "old versions" in line for line in receipt["out_of_reach"]) == versioned
    assert SECRET not in str(Captioner.load("run/model", bank).list_memory(limit=None))
