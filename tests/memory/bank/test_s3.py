"""A bank in S3 keeps the guarantees of one on a disk, against killed and stalled writers and a server that stops."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from memcap_ray.core import locks, s3
from memcap_ray.core.errors import InputError, StorageError
from memcap_ray.core.storage import Location
from memcap_ray.memory.bank import commits, edits
from memcap_ray.memory.bank.manifest import Damaged, VersionGone
from memcap_ray.memory.bank.repair import repair
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import LocalDatastore
from memcap_ray.methods.mixture import Mixing
from tests.memory.bank.helpers import assert_brute_force, contents, entries, image, new_bank, scenery, uploaded
from tests.s3_proxy import s3_error
from tests.support import upload

pytestmark = pytest.mark.slow

EDITS = {
    "add": lambda bank: edits.add(bank, entries(uploaded("new"), image("1.jpg", "changed words"))),
    "remove": lambda bank: edits.remove(bank, ["2.jpg"]),
    "compact": edits.compact,
}


@pytest.fixture
def local(tmp_path):
    new_bank(tmp_path / "bank", shards=1)
    edits.add(tmp_path / "bank", entries(uploaded("0.jpg"), *scenery(4, 1)))
    edits.remove(tmp_path / "bank", ["0.jpg"])
    return tmp_path / "bank"


@pytest.fixture
def remote(local, bucket):
    return upload(local, bucket / "bank")


def lapse(bank):
    """Do to the lease what time does."""
    (bank / ".lock").unlink()


def before_each_write(monkeypatch, action):
    """Call `action(uri)` before this thread changes any object but a lease."""
    thread = threading.current_thread()

    def watched(write):
        def call(uri, *arguments):
            if threading.current_thread() is thread and not uri.endswith(".lock"):
                action(uri)
            return write(uri, *arguments)

        return call

    for name in ("put", "put_if", "upload", "delete"):
        monkeypatch.setattr(s3, name, watched(getattr(s3, name)))


def elsewhere(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def shape(bank):
    return sorted((name.partition("-")[0], name.rpartition(".")[2]) for name in Location(bank).walk())


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", EDITS)
def test_a_writer_that_stops_at_any_request_leaves_the_old_or_the_new_version(local, bucket, tmp_path, name):
    EDITS[name](edited := shutil.copytree(local, tmp_path / "edited"))
    expected, seen = {3: local, 4: edited}, set()
    for step in itertools.count():
        bank, countdown = upload(local, bucket / str(step)), itertools.count(step, -1)

        def die(uri, countdown=countdown):
            if next(countdown) <= 0:
                raise Killed

        with pytest.MonkeyPatch.context() as patch:
            before_each_write(patch, die)
            try:
                EDITS[name](bank)
                break
            except Killed:
                pass
        seen.add(version := Bank(bank).version)
        assert contents(bank) == contents(expected[version]) and edits.verify(bank).problems == []
        edits.set_method(bank, Mixing())  # changes nothing, but clears up
        assert shape(bank) == shape(expected[version])
    assert seen == {3, 4}


@pytest.mark.parametrize("rival", ["edits", "only clears up"])
def test_a_writer_that_stalls_at_any_request_and_loses_its_lease_harms_nothing(local, bucket, rival):
    outcomes = set()
    for step in itertools.count():
        bank, countdown = upload(local, bucket / str(step)), itertools.count(step, -1)

        def stall(uri, bank=bank, countdown=countdown):
            if next(countdown) == 0:
                lapse(bank)
                theirs = entries(uploaded("rival"))
                elsewhere(lambda: edits.add(bank, theirs) if rival == "edits" else edits.set_method(bank, Mixing()))

        with pytest.MonkeyPatch.context() as patch:
            before_each_write(patch, stall)
            try:
                stored = bool(edits.add(bank, entries(uploaded("slow"))))
            except commits.BankBusy:
                stored = False
        if next(countdown) >= 0:
            break
        outcomes.add(stored)
        ids = {record.id for record in Bank(bank).images()}
        assert ("slow" in ids, "rival" in ids) == (stored, rival == "edits") and edits.verify(bank).problems == []
    assert outcomes == {False, True}


def test_a_commit_whose_answer_is_lost_is_acknowledged(remote, monkeypatch):
    put_if = s3.put_if
    monkeypatch.setattr(s3, "put_if", lambda *given: put_if(*given) and put_if(*given))  # as boto3 sends it again
    assert edits.add(remote, entries(image("new"))).version == 4


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_stored_though_each_of_its_writes_first_gets_a_conflict(local, remote, s3_proxy, name):
    writes = itertools.count()

    def conflict(request):
        if request.method in ("PUT", "DELETE") and next(writes) % 2 == 0:
            return s3_error(409, "ConditionalRequestConflict")
        return None

    s3_proxy.intercept = conflict
    EDITS[name](remote)
    EDITS[name](local)
    assert Bank(remote).version == 4 and contents(remote) == contents(local)


def test_a_server_that_rejects_conditions_is_refused(remote, s3_proxy):
    s3_proxy.intercept = lambda request: s3_error(501, "NotImplemented") if request.is_conditional else None
    with pytest.raises(InputError, match="has no conditional writes"):
        edits.compact(remote)
    assert Bank(remote).version == 3


def test_writers_take_turns_while_a_reader_sees_whole_versions(remote):
    def write(images):
        for record in images:
            edits.add(remote, entries(record))
            edits.compact(remote)

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, scenery(3, start)) for start in (10, 20)]
        while not all(writer.done() for writer in writers):
            datastore = LocalDatastore.newest(remote)
            assert len(list(datastore.bank.images())) == datastore.bank.manifest.counts.images
        assert [writer.exception() for writer in writers] == [None, None]
    assert_brute_force(LocalDatastore(Bank(remote)), [*scenery(4, 1), *scenery(3, 10), *scenery(3, 20)], 500)


def test_a_lease_lasts_while_it_is_renewed_and_then_lapses(remote, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    with commits.locked(remote), commits.lock_timeout(3.5), pytest.raises(commits.BankBusy):
        edits.compact(remote)
    (remote / ".lock").write_text("a writer that was killed")
    assert edits.compact(remote).version == 4


def test_a_server_that_ignores_conditions_is_refused(remote, monkeypatch):
    monkeypatch.setattr(s3, "put_if", lambda uri, data, etag: s3.put(uri, data) or "etag")
    with pytest.raises(InputError, match="ignores conditional writes"):
        edits.compact(remote)
    assert Bank(remote).version == 3


def test_a_running_job_keeps_its_staged_files_and_a_dead_one_does_not(remote):
    (dead := remote / "staging/dead/part").write_text("entries")
    with commits.staging(remote) as folder:
        (folder / "part").write_text("entries")
        edits.compact(remote)
        assert (folder / "part").exists() and not dead.exists()
    assert not (folder / "part").exists()


def test_segments_are_fetched_once_and_mapped_and_erasing_reaches_the_copies(remote, tmp_path, monkeypatch):
    expected, unread = contents(remote), Bank(remote)
    copies = {file.name for file in (tmp_path / "cache").rglob("*.*")}
    assert copies == set((remote / "segments").names())
    with monkeypatch.context() as patch:
        patch.setattr(s3, "download", lambda *_: pytest.fail("fetched again"))
        loaded = LocalDatastore(Bank(remote))
        assert contents(remote) == expected
    edits.compact(remote)
    assert copies.isdisjoint(file.name for file in (tmp_path / "cache").rglob("*"))
    assert_brute_force(loaded, scenery(4, 1), 500)
    with pytest.raises(VersionGone):
        LocalDatastore(unread)


def test_damage_to_a_copy_heals_and_no_copy_hides_damage_to_the_bank(remote, tmp_path):
    expected = contents(remote)
    [copy] = (tmp_path / "cache").rglob("*.entries.parquet")
    copy.unlink()
    copy.write_bytes(b"rot")
    with pytest.raises(Damaged):
        contents(remote)
    assert contents(remote) == expected
    edits.add(remote, entries(*scenery(3, 10)))  # which merges that segment into a new one
    [newest] = Bank(remote).segments.values()
    newest.file("keys.safetensors").write_bytes(b"rot")
    assert "keys.safetensors fails its checksum" in edits.verify(remote).problems[0]
    assert repair(remote, lambda bank, images: []).gone and edits.verify(remote).problems == []
    assert contents(remote) == expected


def test_a_server_that_stops_is_named_is_not_taken_for_damage_and_loses_nothing(remote, s3_server, monkeypatch):
    edits.add(remote, entries(uploaded("acknowledged")))
    expected = contents(remote)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    try:
        with monkeypatch.context() as patch, pytest.raises(StorageError, match="may have been stored"):
            before_each_write(patch, lambda uri: uri.endswith("manifest.json") and s3_server.stop())
            edits.remove(remote, ["1.jpg"])
        for use in (edits.verify, lambda bank: (bank / "manifest.json").read_bytes()):
            with pytest.raises(StorageError, match=f"the S3 server at {s3_server.url} is not answering"):
                use(remote)
    finally:
        s3_server.stop()
        s3_server.start()
    lapse(remote)
    assert contents(remote) == expected and edits.verify(remote).problems == []
    assert edits.remove(remote, ["1.jpg"]).version == 5
