import json
from pathlib import Path

import pyarrow as pa
import pytest

from memcap_ray import InputError
from memcap_ray.core.manifest import Manifest
from memcap_ray.core.storage import Location, durable


class Note(Manifest):
    KIND = "note"

    text: str


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    file = Location(tmp_path / "a.txt")
    file.write_text("old")
    with pytest.raises(RuntimeError), file.publish() as draft:
        draft.write(b"half")
        raise RuntimeError
    assert [(one.name, one.read_text()) for one in tmp_path.iterdir()] == [("a.txt", "old")]


def test_a_full_disk_and_a_truncated_table_name_their_file(tmp_path):
    file = Location(tmp_path / "a.parquet")
    with pytest.raises(OSError, match=f"No space left on device: '{file}'"), file.publish():
        pa.OSFile("/dev/full", "wb").write(b"x") if Path("/dev/full").exists() else pytest.skip("no /dev/full")
    file.write_table(pa.table({"hash": ["a"]}))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{file} is damaged"):
        file.read_table()


def test_outputs_leave_the_copy_that_a_job_runs_in(tmp_path, monkeypatch):
    copy = tmp_path / "session" / "runtime_resources" / "working_dir_files" / "_ray_pkg_12ab"
    copy.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(copy)
    assert durable("runs/a") == Location(tmp_path / "home" / "memcap" / "runs" / "a")
    assert durable(tmp_path / "b") == Location(tmp_path / "b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "has format 2.*upgrade memcap"),
        ({"kind": "bank"}, "is a bank, not a note"),
        ({"text": None}, "is damaged: text"),
    ],
)
def test_a_manifest_that_cannot_be_used_says_why(tmp_path, change, message):
    Note(text="Größe").write(Location(tmp_path))
    assert Note.read(Location(tmp_path)).text == "Größe"
    file = tmp_path / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | change))
    with pytest.raises(InputError, match=message):
        Note.read(Location(tmp_path))
