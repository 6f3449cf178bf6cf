"""A run replaces nothing in its folder that memcap did not make."""

from pathlib import Path

import pytest


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "name",
    [
        "model/weights.safetensors",
        "model/manifest.json",
        "report.html",
        "report.json",
        "predictions.json",
        "dataset/examples.parquet",
        "checkpoints/last.pt",
        "memory/notes.txt",
    ],
)
@pytest.mark.parametrize("settings", [[], ["overwrite=true"]])
def test_a_foreign_file_in_its_way_is_named_and_nothing_changes(project, name, settings):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("Somebody's own")
    project.save()
    before = contents()
    done = project.try_run(*settings, out=".")
    assert done.code == 2 and name.partition("/")[0] in done.err
    assert contents() == before


def test_it_can_share_the_users_folder_until_they_edit_one_of_its_files(project):
    Path("notes.txt").write_text("Somebody's own")
    project.save()
    own = contents()
    project.run(out=".")
    assert contents().items() >= own.items()

    project.titles["0.png"] = "Edited"
    project.run(out=".")
    with Path("report.html").open("a") as report:
        report.write("<p>My remarks</p>")
    project.titles["0.png"] = "Edited again"
    done = project.try_run(out=".")
    assert done.code == 2 and "report.html" in done.err and "My remarks" in Path("report.html").read_text()
