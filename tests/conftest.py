"""What the tests share: one Ray cluster, small scenes, and a small model of each kind, made without Ray."""

import contextlib
import gc
import io
import os
import shutil
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tests import support

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and Ray needs the other cores
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark every test that uses the shared Ray cluster, before `-m` selects by the marks."""
    for item in items:
        if "ray_cluster" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the modules of torch, Ray and transformers


@pytest.fixture(scope="session", autouse=True)
def _own_surroundings(tmp_path_factory):
    """No test joins the user's cluster, calls the user's endpoint, or writes to the user's tracker or cache."""
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.pop("MEMCAP_PRECISION", None)
    os.environ.pop("MEMCAP_DEVICE", None)
    for name in [name for name in os.environ if "OPENAI_" in name]:
        del os.environ[name]
    os.environ["MEMCAP_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture(scope="session", autouse=True)
def _no_real_challenger():
    """The scenes' captions are English prose, for which `run auto` would try the real pretrained captioner."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("memcap_ray.pipeline.auto.PRETRAINED_UP_TO", 0)
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def ray_cluster(_own_surroundings):
    from memcap_ray.cluster.runtime import cluster

    with cluster():
        yield


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from benchmarks.cluster.s3_server import S3Server

    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed: see .ci/run")
    (server := S3Server(tmp_path_factory.mktemp("s3"))).start()
    yield server
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    """A new folder in the S3 server's bucket."""
    from benchmarks.cluster.s3_server import BUCKET

    for name, value in (s3_server.environment | {"MEMCAP_CACHE_DIR": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    return support.Location(f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}")


@pytest.fixture
def s3_proxy(bucket, s3_server, monkeypatch):
    """Stands between memcap and the `bucket`."""
    from tests.s3_proxy import S3Proxy

    with S3Proxy(s3_server.url).running() as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.url)
        yield proxy


@pytest.fixture
def endpoint(monkeypatch, tmp_path):
    """A stand-in for an OpenAI-compatible server, at which `openai:NAME` is aimed. No answer is cached yet."""
    from benchmarks.models.stand_in import StandIn

    with StandIn().running() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.address)
        monkeypatch.setattr("memcap_ray.models.answer_cache.answers_folder", lambda: tmp_path / "answers")
        monkeypatch.setattr("memcap_ray.models.connection.FIRST_PAUSE", 0.001)
        yield server


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Sentence scenes, with their features stored."""
    return support.make_scenes(tmp_path_factory.mktemp("scenes"), train=96, val=12, test=12, max_objects=1)


@pytest.fixture(scope="session")
def paragraphs(tmp_path_factory):
    """Paragraph scenes, with their features stored."""
    folder = tmp_path_factory.mktemp("paragraphs")
    return support.make_scenes(
        folder, "paragraphs", train=48, val=6, test=6, min_objects=2, max_objects=3, style="paragraph"
    )


@pytest.fixture(scope="session")
def model(scenes, tmp_path_factory):
    return support.train_here(scenes, tmp_path_factory.mktemp("lstm"), "train.epochs=12")


@pytest.fixture(scope="session")
def imap_model(paragraphs, tmp_path_factory):
    return support.train_here(paragraphs, tmp_path_factory.mktemp("imap"), "model.kind=imap", "train.epochs=6")


@pytest.fixture(scope="session")
def transformer_model(scenes, tmp_path_factory):
    settings = "model.kind=transformer", "train.epochs=12", "train.learning_rate=0.01"
    return support.train_here(scenes, tmp_path_factory.mktemp("transformer"), *settings)


@pytest.fixture(scope="session")
def pretrained_model(tmp_path_factory):
    from memcap_ray.models.store import Model

    return Model.load(support.tiny_pretrained(tmp_path_factory.mktemp("pretrained")))


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    from tests import tiny_hub

    return str(tiny_hub.siglip(tmp_path_factory.mktemp("siglip")))


@pytest.fixture(scope="session")
def real_siglip():
    """The default backbone's name, once its weights are on this machine."""
    from huggingface_hub import snapshot_download

    from memcap_ray.models.config import SIGLIP

    try:
        snapshot_download(SIGLIP, allow_patterns=["*.json", "*.model", "*.safetensors"])
    except Exception as error:  # the hub's client passes on whatever its HTTP library raises
        pytest.skip(f"the weights of {SIGLIP} cannot be had: {type(error).__name__}")
    return SIGLIP


@pytest.fixture(scope="session")
def ngram_model(siglip, pretrained_model, tmp_path_factory):
    """Its fallback is the tiny pretrained captioner."""
    from memcap_ray.encoders.config import EncoderConfig
    from memcap_ray.models.config import ModelConfig
    from memcap_ray.models.store import Model

    config = ModelConfig(
        kind="ngram", fallback=True, pretrained=pretrained_model.manifest.architecture.model.pretrained
    )
    manifest = Model.ngram(config, EncoderConfig(backbone=siglip), {"beam": 1, "max_tokens": 24}).manifest
    manifest.write(folder := support.Location(tmp_path_factory.mktemp("ngram")))
    return Model.load(folder)


@pytest.fixture(scope="session")
def ngram_bank(ngram_model, scenes, tmp_path_factory):
    """Of 40 training scenes. Copy it before editing."""
    from memcap_ray.methods.ngram import NgramSettings

    folder = tmp_path_factory.mktemp("ngram-bank") / "memory"
    return support.make_bank(ngram_model, folder, dataset=scenes, mixing=NgramSettings(), limit=40)


@pytest.fixture(scope="session")
def make_bank():
    return support.make_bank


@pytest.fixture(scope="session")
def bank(model, tmp_path_factory):
    """Of the training scenes, in 2 shards. Copy it before editing."""
    return support.make_bank(model, tmp_path_factory.mktemp("bank") / "memory")


@pytest.fixture
def own_bank(bank, tmp_path):
    return shutil.copytree(bank.path, tmp_path / "memory")


@pytest.fixture
def project(cli, siglip, tmp_path, monkeypatch):
    """A user's folder, which is the working one: a table of 12 photos, on which `run auto` has yet to be run."""
    from tests.project import Project

    (tmp_path / "shop").mkdir()
    monkeypatch.chdir(tmp_path / "shop")
    return Project(cli, siglip)


@pytest.fixture(scope="session")
def shop(cli, siglip, scenes, tmp_path_factory):
    """Its facts are Brand and colour. Copy the bank's parent before editing."""
    from tests.shop import make_shop

    return make_shop(cli, siglip, scenes, tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="module")
def files(scenes):
    return [example.image for example in scenes.examples("test")]


@pytest.fixture(scope="session")
def cli():
    """Runs the command in this process."""
    from memcap_ray.cli.main import main
    from memcap_ray.core.progress import log

    def run(*arguments):
        out, err = io.StringIO(), io.StringIO()
        log.handlers.clear()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        log.handlers.clear()
        log.propagate = True
        return SimpleNamespace(code=stopped.value.code, out=out.getvalue(), err=err.getvalue())

    return run
