import json
import os
import stat
import struct
import subprocess
import sys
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
    assert [(child.name, child.read_text()) for child in tmp_path.iterdir()] == [("a.txt", "old")]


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


def protection(file):
    status = file.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_rewritten_file_keeps_its_mode_and_owner_and_its_draft_is_private(tmp_path, mode):
    (file := tmp_path / "a.txt").write_text("old")
    file.chmod(mode)
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    before = protection(file)
    with Location(file).publish() as opened:
        opened.write(b"new")
        [draft] = tmp_path.glob(".*.draft")
        assert protection(draft)[0] == 0o600
    assert (protection(file), file.read_text()) == (before, "new")


def test_a_symbolic_link_is_followed_and_a_hard_linked_backup_is_left(tmp_path):
    (real := tmp_path / "store" / "a.txt").parent.mkdir()
    real.write_text("old")
    (link := tmp_path / "link.txt").symlink_to("store/a.txt")
    (backup := tmp_path / "backup.txt").hardlink_to(real)
    Location(link).write_text("new")
    assert (link.is_symlink(), real.read_text(), backup.read_text()) == (True, "new", "old")


def test_only_an_ordinary_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "a.txt").symlink_to(pipe)
    with pytest.raises(OSError, match="not an ordinary file"):
        Location(tmp_path / "a.txt").write_text("new")
    assert pipe.is_fifo()


def letting_read(user):
    """An access list as Linux stores it: the owner's, one more user's, the group's, the mask and the others' rights."""
    entries = [(1, 6, -1), (2, 4, user), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def test_a_rewritten_file_keeps_its_access_list_and_gains_none_from_its_folder(tmp_path):
    shared, plain = tmp_path / "shared.txt", tmp_path / "plain.txt"
    shared.touch(), plain.touch(0o640)
    try:
        os.setxattr(shared, "user.label", b"red")
        os.setxattr(shared, "system.posix_acl_access", letting_read(1234))
        os.setxattr(tmp_path, "system.posix_acl_default", letting_read(4321))
    except (OSError, AttributeError):
        pytest.skip("this file system has no access lists")
    for file in (shared, plain):
        before = {name: os.getxattr(file, name) for name in os.listxattr(file)}, protection(file)
        Location(file).write_text("new")
        assert ({name: os.getxattr(file, name) for name in os.listxattr(file)}, protection(file)) == before


def test_the_drafts_that_a_kill_leaves_are_cleared_and_no_others(tmp_path):
    killed = (
        "import os, sys; from memcap_ray.core.storage import Location\n"
        "with Location(sys.argv[1]).publish(), Location(sys.argv[2]).publish(): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path / "a.txt", tmp_path / "b.txt"], check=False)
    (tmp_path / ".novel.draft").write_text("mine")
    assert len(list(tmp_path.iterdir())) == 3
    Location(tmp_path / "a.txt").write_text("new")
    assert not list(tmp_path.glob(".a.txt*"))
    with Location(tmp_path / "c.txt").publish() as under_way:
        Location(tmp_path).clear_drafts()
        under_way.write(b"whole")
    assert sorted(file.name for file in tmp_path.iterdir()) == [".novel.draft", "a.txt", "c.txt"]


def test_a_file_with_the_longest_name_can_be_written(tmp_path):
    Location(file := tmp_path / ("é" * 125 + "a.txt")).write_text("new")
    assert file.read_text() == "new"
