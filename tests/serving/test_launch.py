import pkgutil
import shutil
import socket
from pathlib import Path

import httpx
import pytest
import ray
import yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema

from memcap_ray import Captioner
from memcap_ray.cluster.resources import TORCH_WORKER
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.serving import embedded, launch
from memcap_ray.serving.app import build
from memcap_ray.serving.config import ServeConfig


@pytest.mark.parametrize("flags", [[], ["--ray"]], ids=["embedded", "ray"])
def test_what_is_wrong_is_refused_before_anything_starts(
    cli, model, ngram_bank, free_port, tmp_path, monkeypatch, flags
):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    monkeypatch.setattr(embedded, "answering", lambda *_: pytest.fail("the embedded server was started"))
    imported = shutil.copytree(model.location.path, tmp_path / "imported")
    encoder = EncoderConfig(kind="bottom_up", source="features.tsv")
    model.manifest.model_copy(update={"encoder": encoder}).write(Location(imported))

    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            ([tmp_path / "none"], "there is no model at"),
            ([model.location, "--memory", tmp_path / "none"], "there is no bank at"),
            ([model.location, "--memory", ngram_bank], "was built with another model"),
            ([imported], "cannot read pixels"),
            ([model.location, "--prompt", "What?"], "--prompt is for an hf: or openai: model"),
            ([model.location, "--shard-gpus", 0.5], "shard_gpus is for shard actors"),
            ([model.location, "--port", taken.getsockname()[1]], "already in use"),
            ([model.location, "--host", "0.0.0.0"], "set MEMCAP_API_TOKEN to"),
        ]:
            port = [] if "--port" in arguments else ["--port", free_port()]
            result = cli("serve", *flags, *port, "--model", *arguments)
            assert (result.code, result.out) == (2, "") and message in result.err and result.err.count("\n") == 1


@pytest.mark.parametrize(
    ("settings", "on_ray"),
    [
        ({}, False),
        ({"shard_replicas": 0}, False),
        ({"shard_replicas": 1}, True),
        ({"min_replicas": 2, "shard_replicas": 0}, True),
        ({"max_replicas": 2}, True),
        ({"shard_gpus": 0.5}, True),
        ({"degraded": True}, True),
    ],
)
def test_ray_is_used_for_what_one_process_cannot_give(model, bank, settings, on_ray):
    assert bool(embedded.why_ray_is_needed(ServeConfig(model=model.source, memory=str(bank), **settings))) == on_ray


def test_ray_is_used_for_a_huge_bank_and_for_a_running_cluster(model, bank, monkeypatch):
    config = ServeConfig(model=model.source, banks={"shop": str(bank)})
    monkeypatch.setattr("memcap_ray.memory.bank.manifest.HUGE_FROM", 100)
    assert "shop is too large" in embedded.why_ray_is_needed(config)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert "RAY_ADDRESS" in embedded.why_ray_is_needed(config)


def test_the_builder_checks_its_arguments(model):
    with pytest.raises(InputError, match="model=MODEL"):
        build({})
    with pytest.raises(InputError, match="did you mean 'memory'"):
        build({"model": str(model.location), "memroy": "bank"})


@pytest.mark.parametrize("name", ["config.yaml", "cluster.yaml", "rayservice.yaml"])
def test_a_shipped_config_names_what_the_builder_makes(model, bank, name):
    fields = yaml.safe_load((Path(__file__).parents[2] / "serve" / name).read_text())
    in_a_pod = "spec" in fields
    config = ServeDeploySchema.model_validate(yaml.safe_load(fields["spec"]["serveConfigV2"]) if in_a_pod else fields)
    [declared] = config.applications
    assert config.http_options.host == ("0.0.0.0" if in_a_pod else "127.0.0.1")
    assert pkgutil.resolve_name(declared.import_path) is pkgutil.resolve_name("serve.app:build") is build
    built = build({**declared.args, "model": model.source, "memory": str(bank)})._bound_deployment
    assert [deployment.name for deployment in declared.deployments] == [built.name]
    assert declared.deployments[0].ray_actor_options.runtime_env == TORCH_WORKER
    scaling = built._deployment_config.autoscaling_config
    assert (scaling and scaling.max_replicas) == declared.args.get("max_replicas")


def test_a_pretrained_models_name_is_not_made_a_path():
    name = "hf:owner/model?prompt=Say what/where.."
    config = ServeConfig(model=name, memory="bank")
    assert (config.model, config.memory) == (name, str(Path.cwd() / "bank"))


@pytest.mark.cluster
def test_rays_own_deployment_does_not_start_beyond_loopback_with_no_token(ray_cluster, model, free_port):
    launch.start_serve("127.1", free_port())  # the system takes this for loopback, and memcap does not
    try:
        with pytest.raises(RuntimeError):
            serve.run(build({"model": model.source}))
        assert "set MEMCAP_API_TOKEN to" in serve.status().applications["default"].deployments["captioner"].message
    finally:
        serve.shutdown()


@pytest.mark.cluster
def test_imap_with_a_bank_is_served_beside_another_application(
    ray_cluster, imap_model, paragraphs, make_bank, free_port, tmp_path
):
    bank, port = make_bank(imap_model, tmp_path / "memory"), free_port()
    config = ServeConfig(model=str(imap_model.location), memory=str(bank))
    photo = Location(next(paragraphs.examples("test")).image).read_bytes()
    expected = Captioner.load(imap_model.location, bank).explain(photo)

    # It holds every CPU of the cluster.
    other = serve.deployment(ray_actor_options={"num_cpus": ray.cluster_resources()["CPU"]})(lambda request: "other")
    launch.start_serve("127.0.0.1", port)
    try:
        serve.run(other.options(graceful_shutdown_wait_loop_s=0.1).bind(), name="other", route_prefix="/other")
        with pytest.raises(InputError, match=f"--port {port}"), launch.serving(config, "127.0.0.1", port - 1):
            pass
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http:
            with launch.serving(config, "127.0.0.1", port):
                answer = http.post("/v1/caption?evidence=true", content=photo).json()
                with pytest.raises(InputError, match="already serves"), launch.serving(config, "127.0.0.1", port):
                    pass
                assert http.get("/healthz").status_code == 200
            assert set(serve.status().applications) == {"other"} and http.get("/other").text == "other"
    finally:
        serve.shutdown()

    assert answer["caption"] == expected.caption
    assert [word["sentence"] for word in answer["words"]] == [word.sentence for word in expected.words]
    assert answer["words"][-1]["sentence"] > 0
    tokens = [word["tokens"][0] for word in answer["words"]]
    assert [token["p_memory"] for token in tokens] == pytest.approx(
        [w.tokens[0].p_memory for w in expected.words], abs=1e-4
    )
    assert max(token["weight"] * token["p_memory"] for token in tokens) > 0
