"""Whatever happens to a writer, the bank is one whole version."""

import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from memcap_ray.core.errors import MemcapError
from memcap_ray.core.storage import Location
from memcap_ray.memory.bank import commits, edits
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import LocalDatastore
from memcap_ray.methods.mixture import Mixing
from tests.memory.bank.helpers import assert_brute_force, contents, entries, files, image, new_bank, scenery, uploaded

# The forked writers below touch neither BLAS nor FAISS, whose thread pools do not survive a fork.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")

EDITS = {
    "add": lambda folder: edits.add(folder, entries(uploaded("new"), image("1.jpg", "changed words"))),
    "bound": lambda folder: edits.set_history(folder, 1),
    "remove": lambda folder: edits.remove(folder, ["2.jpg"]),
    "compact": edits.compact,
    "rollback": lambda folder: edits.rollback(folder, 1),
    "reshard": lambda folder: edits.reshard(folder, 2),
}


@pytest.fixture
def small(tmp_path):
    new_bank(tmp_path / "bank", shards=1)
    edits.add(tmp_path / "bank", entries(uploaded("0.jpg"), *scenery(4, 1)))
    edits.remove(tmp_path / "bank", ["0.jpg"])
    return tmp_path / "bank"


def failing_at(step, action, fail):
    """Wrap a system call so that its `step`-th use, counted together with the other wrapped calls, fails."""

    def call(*arguments, **options):
        if next(step) == 0:
            fail()
        return action(*arguments, **options)

    return call


def die_during(edit, folder, step):
    # A file is synced just before its rename and its folder just after, so these calls fall between all the steps.
    countdown = itertools.count(step, -1)
    for name in ("fsync", "unlink"):
        setattr(os, name, failing_at(countdown, getattr(os, name), lambda: os.kill(os.getpid(), signal.SIGKILL)))
    edit(folder)


def shape(folder):
    """The files, without the random parts of their names."""
    return sorted((name.partition("-")[0], name.rpartition(".")[2]) for name in files(folder))


@pytest.mark.parametrize("name", EDITS)
def test_a_writer_killed_at_any_step_leaves_the_old_or_the_new_version(small, tmp_path, name):
    expected = {}
    for edit in (Bank, EDITS[name]):
        copy = shutil.copytree(small, tmp_path / f"expected{len(expected)}")
        edit(copy)
        expected[Bank(copy).version] = contents(copy), shape(copy)
    seen = set()
    for step in itertools.count():
        copy = shutil.copytree(small, tmp_path / str(step))
        writer = FORK.Process(target=die_during, args=(EDITS[name], copy, step))
        writer.start()
        writer.join()
        if writer.exitcode == 0:
            break
        assert writer.exitcode == -signal.SIGKILL
        version = Bank(copy).version
        seen.add(version)
        assert contents(copy) == expected[version][0]
        assert edits.verify(copy).problems == []
        edits.set_method(copy, Mixing())  # changes nothing, but clears up
        assert shape(copy) == expected[version][1]
    assert seen == {3, 4}


@pytest.mark.parametrize("name", EDITS)
def test_a_disk_that_fills_at_any_file_leaves_the_last_version(small, monkeypatch, name):
    before, publish = (files(small), contents(small)), Location._sync

    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    for step in itertools.count():
        flush = failing_at(itertools.count(step, -1), publish, full)
        monkeypatch.setattr(Location, "_sync", lambda file, flush=flush: file.is_folder() or flush(file))
        try:
            EDITS[name](small)
            break
        except MemcapError as error:
            assert "No space left on device. Its last version is intact" in str(error)
        assert (files(small), contents(small)) == before
    assert step >= 2


def add_within_quota(folder):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    try:
        EDITS["add"](folder)
    except MemcapError:
        sys.exit(7)


def test_a_write_that_the_system_cuts_short_leaves_the_last_version(small):
    before = files(small), contents(small)
    writer = FORK.Process(target=add_within_quota, args=(small,))
    writer.start()
    writer.join()
    assert writer.exitcode == 7
    assert (files(small), contents(small)) == before


def add_one_by_one(folder, images):
    for record in images:
        edits.add(folder, entries(record))
        edits.compact(folder)


def test_two_writers_lose_nothing_while_a_reader_sees_whole_versions(small):
    writers = [FORK.Process(target=add_one_by_one, args=(small, scenery(6, start))) for start in (10, 20)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        bank = Bank(small)
        assert len(list(bank.images())) == bank.manifest.counts.images
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert_brute_force(LocalDatastore(Bank(small)), [*scenery(4, 1), *scenery(6, 10), *scenery(6, 20)], 500)


def test_threads_take_turns_too(small):
    with ThreadPoolExecutor(4) as pool:
        versions = [
            added.version for added in pool.map(lambda record: edits.add(small, entries(record)), scenery(8, 10))
        ]
    assert sorted(versions) == list(range(4, 12))


def test_a_running_job_keeps_its_staged_files(small):
    with commits.staging(Location(small)) as folder:
        (folder / "part").write_text("entries")
        edits.compact(small)
        assert (folder / "part").exists()
    assert not folder.exists()
