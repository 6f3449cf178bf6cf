"""Which server gets the requests, and what becomes of its errors."""

import multiprocessing
import pickle

import boto3
import pytest
from pyarrow.fs import PyFileSystem

from memcap_ray import tracking
from memcap_ray.core import s3, s3_client
from memcap_ray.core.errors import InputError, StorageError
from memcap_ray.core.locks import job_lock
from tests.s3_proxy import s3_error

PROFILES = {
    "endpoint_url": "[profile shop]\nendpoint_url = {url}\n",
    "services": "[profile shop]\nservices = own\n[services own]\ns3 =\n  endpoint_url = {url}\n",
}


@pytest.fixture(params=PROFILES)
def profile(request, bucket, s3_proxy, tmp_path, monkeypatch):
    """Only a profile names the proxy. That is checked before any request, so that a fault sends none to Amazon."""
    (tmp_path / "config").write_text(PROFILES[request.param].format(url=s3_proxy.url))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "shop")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
    assert s3_client.current_client().meta.endpoint_url == s3_proxy.url
    assert isinstance(bucket.resolve()[0], PyFileSystem)


def test_a_profiles_endpoint_gets_every_request(profile, bucket, s3_proxy):
    file = bucket / "folder/a.txt"
    for operation in (
        lambda: file.write_text("words"),
        file.exists,
        file.read_bytes,
        lambda: file.open().read(),
        bucket.names,
        bucket.walk,
        lambda: file.copy_to(bucket / "copy"),
        bucket.delete,
    ):
        s3_proxy.requests.clear()
        operation()
        assert s3_proxy.requests
    assert not bucket.exists()


def test_ray_trains_records_go_to_the_profiles_endpoint(profile, bucket, s3_proxy):
    from memcap_ray.cluster.jobs.training import run_config

    config = run_config(bucket, max_failures=0)
    assert isinstance(config.storage_filesystem, PyFileSystem)
    assert b"testing" not in pickle.dumps(config.storage_filesystem)
    records = pickle.loads(pickle.dumps(config)).storage_context  # which writes a file there, and looks for it
    with records.storage_filesystem.open_output_stream(f"{records.experiment_fs_path}/snapshot") as snapshot:
        snapshot.write(b"state")
    assert (bucket / config.name / "snapshot").read_bytes() == b"state"
    assert {request.method for request in s3_proxy.requests} == {"PUT", "HEAD", "GET"}


def test_mlflows_artifacts_go_to_the_profiles_endpoint(profile, bucket, s3_proxy, tmp_path, monkeypatch):
    client = tracking.import_mlflow().MlflowClient(tracking.tracking_uri())
    from mlflow.store.artifact import s3_artifact_repo

    # Both keep what they found for the rest of the process.
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    s3_artifact_repo._cached_get_s3_client.cache_clear()
    assert s3_artifact_repo._get_s3_client().meta.endpoint_url == s3_proxy.url
    client.create_experiment(bucket.name, artifact_location=bucket.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", bucket.name)
    (tmp_path / "ablation.md").write_text("table")
    with tracking.Tracker.start("study", {}, tmp_path) as tracker:
        tracker.artifact(tmp_path / "ablation.md")
    assert bucket.walk() == [f"{tracker.run_id}/artifacts/ablation.md"]


def test_a_variable_wins_over_the_profile(profile, bucket, s3_server, s3_proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url)
    (bucket / "a.txt").write_text("words")
    assert bucket.names() == ["a.txt"] and s3_proxy.requests == []


def test_an_outage_names_the_profiles_server(profile, bucket, s3_proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    s3_proxy.intercept = lambda request: s3_error(503, "SlowDown")
    for operation in (bucket.exists, bucket.names, bucket.read_bytes, bucket.read_table, bucket.delete):
        with pytest.raises(StorageError, match=f"the S3 server at {s3_proxy.url} is not answering"):
            operation()


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("AWS_PROFILE", "typo", r"profile \(typo\) could not be found"), ("AWS_ENDPOINT_URL_S3", "a b", "endpoint")],
)
def test_a_wrong_setting_is_named(bucket, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=f"cannot use {bucket}.*{cause}"):
        bucket.exists()


def test_wrong_credentials_are_not_taken_for_an_empty_folder_or_a_busy_one(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for operation in (bucket.exists, bucket.names, job_lock(bucket / ".lock", bucket).__enter__):
        with pytest.raises(PermissionError, match=f"refuses a request for {bucket}"):
            operation()


def test_a_conflict_is_retried_and_is_no_lost_race(bucket, s3_proxy):
    uri, etag = (bucket / "file").uri, None
    for data in (b"created", b"replaced"):
        conflicts = [s3_error(409, "ConditionalRequestConflict")] * 2
        s3_proxy.intercept = lambda request, conflicts=conflicts: conflicts.pop() if conflicts else None
        etag = s3.put_if(uri, data, etag)
        assert (s3.get(uri).data, s3.get(uri).etag, conflicts) == (data, etag, [])


def test_a_conflict_with_a_write_that_succeeded_is_a_lost_race(bucket, s3_proxy):
    uri = (bucket / "file").uri

    def rival_wins(request):
        s3_proxy.intercept = lambda request: None
        s3.put(uri, b"theirs")
        return s3_error(409, "ConditionalRequestConflict")

    s3_proxy.intercept = rival_wins
    assert s3.put_if(uri, b"ours", None) is None and s3.get(uri).data == b"theirs"


def test_a_conflict_that_never_ends_is_an_outage(bucket, s3_proxy):
    s3_proxy.intercept = lambda request: s3_error(409, "ConditionalRequestConflict")
    with pytest.raises(StorageError, match="ConditionalRequestConflict"):
        s3.put_if((bucket / "file").uri, b"ours", None)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_reads_and_writes_and_so_does_its_parent(bucket):
    (bucket / "a.txt").write_text("words")
    child = multiprocessing.get_context("fork").Process(target=(bucket / "a.txt").copy_to, args=[bucket / "b.txt"])
    child.start()
    child.join(60)
    child.kill()
    assert (bucket / "b.txt").read_bytes() == b"words"
