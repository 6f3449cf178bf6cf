"""One job at a time writes to an output, on a disk and in S3."""

import subprocess
import sys

import pytest

from memcap_ray.core import locks, s3
from memcap_ray.core.errors import MemcapError
from memcap_ray.core.locks import OutputBusy, job_lock
from memcap_ray.core.storage import Location
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.store import Bank
from memcap_ray.pipeline.erasing import erase
from tests.s3_proxy import s3_error


@pytest.fixture(params=["disk", "s3"])
def out(request, tmp_path):
    return Location(tmp_path / "new/out") if request.param == "disk" else request.getfixturevalue("bucket") / "out"


def test_a_second_job_is_refused_and_the_first_leaves_nothing(out):
    with job_lock(out / ".lock", out), pytest.raises(OutputBusy, match=f"another job is writing to {out}"):
        job_lock(out / ".lock", out).__enter__()
    assert not (out / ".lock").exists()
    with pytest.raises(KeyboardInterrupt), job_lock(out / ".lock", out):
        raise KeyboardInterrupt
    assert not (out / ".lock").exists()


def test_a_killed_jobs_lock_is_taken_over(out, monkeypatch):
    killed = (
        "import os, sys; from memcap_ray.core.locks import Location, job_lock\n"
        "with job_lock(Location(sys.argv[1]) / '.lock', Location(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", killed, str(out)], check=False).returncode == -9
    assert (out / ".lock").exists()
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    with job_lock(out / ".lock", out):
        pass
    assert not (out / ".lock").exists()


def test_a_job_that_lost_its_lease_says_so_and_leaves_it_to_the_new_holder(bucket):
    with pytest.raises(MemcapError, match=f"lost its lock on {bucket}"), job_lock(bucket / ".lock", bucket):
        (bucket / ".lock").write_text("a rival")
    assert (bucket / ".lock").read_bytes() == b"a rival"


def test_a_renewal_whose_answer_is_lost_keeps_the_lease(bucket, s3_proxy):
    def store_and_fail(request):
        if request.is_conditional:
            s3_proxy.intercept = lambda request: None
            assert s3_proxy.forward(request).status == 200
            return s3_error(500, "InternalError")
        return None

    with job_lock(bucket / ".lock", bucket):
        s3_proxy.intercept = store_and_fail
    assert s3_proxy.intercept is not store_and_fail and not (bucket / ".lock").exists()


def test_a_job_goes_on_with_a_warning_where_the_server_ignores_conditions(bucket, monkeypatch, caplog):
    monkeypatch.setattr(s3, "put_if", lambda uri, data, etag: s3.put(uri, data) or "etag")
    with job_lock(bucket / ".lock", bucket):
        assert f"the storage of {bucket} has no locks" in caplog.text
    assert not (bucket / ".lock").exists()


def test_a_job_goes_on_with_a_warning_where_the_server_rejects_conditions(bucket, s3_proxy, caplog):
    s3_proxy.intercept = lambda request: s3_error(501, "NotImplemented") if request.is_conditional else None
    with job_lock(bucket / ".lock", bucket):
        assert f"the storage of {bucket} has no locks" in caplog.text


def test_a_job_goes_on_with_a_warning_in_googles_storage(caplog):
    out = Location("gs://bucket/out")
    with job_lock(out / ".lock", out):
        assert f"the storage of {out} has no locks" in caplog.text


def test_a_second_run_in_s3_is_refused(bucket, scenes, cli):
    with job_lock(bucket / ".run.lock", bucket):
        refused = cli("run", "scenes", f"data.dataset={scenes.location}", f"out={bucket}")
    assert refused.code == 2 and f"another job is writing to {bucket}" in refused.err
    assert bucket.names() == []


def test_a_bulk_job_in_s3_keeps_a_second_job_and_an_erasure_away(bucket, own_bank, files, cli):
    out, progress = bucket / "out.csv", bucket / "out.csv.progress"
    command = "caption", *files[:2], "--memory", own_bank, "--out", out
    assert cli(*command).code == 0
    first, second, *_ = Bank(own_bank).images()
    edits.remove(own_bank, [first.id])
    with job_lock(progress / ".lock", out):
        assert f"another job is writing to {out}" in cli(*command, "--overwrite").err
        assert any(line.startswith(f"{progress}: a job is writing there") for line in erase(own_bank).out_of_reach)
    edits.remove(own_bank, [second.id])
    assert str(progress) in erase(own_bank).erased
    assert progress.names() == ["manifest.json"]
