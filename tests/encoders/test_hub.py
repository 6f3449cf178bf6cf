"""Names, revisions and the hub's failures, against a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from memcap_ray import InputError
from memcap_ray.core.storage import Location
from memcap_ray.encoders import hub as hub_module
from memcap_ray.encoders.config import EncoderConfig, load_encoder, pinned
from memcap_ray.encoders.hub import files_checksum, find_checkpoint, hub_errors
from memcap_ray.models.store import Model

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves the folders in `commits`, by commit or by a name in `refs`."""
    state = SimpleNamespace(commits={}, refs={})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            commit = state.refs.get(revision, revision)
            file = Path(state.commits[commit], name) if commit in state.commits else None
            data = file.read_bytes() if file and file.is_file() else b""
            self.send_response(200 if data else 404)
            if file:
                self.send_header("X-Repo-Commit", commit)
            if not data:
                self.send_header("X-Error-Code", "RevisionNotFound" if name and not file else "EntryNotFound")
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)  # every request now goes to this server
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("MEMCAP_CACHE_DIR", str(tmp_path / "cache"))
        yield state
        server.shutdown()
    hub_module._download_config.cache_clear()


def test_a_siglip_takes_a_revision_and_a_stored_model_keeps_the_one_it_was_made_with(hub, siglip, tiny, tmp_path):
    hub.commits, hub.refs = {OLD: siglip, NEW: tiny("siglip")}, {"main": OLD, "v1": OLD}
    model = Model.load("hf:maker/siglip")
    assert (model.source, model.manifest.encoder.backbone) == (f"hf:maker/siglip@{OLD}", f"maker/siglip@{OLD}")
    model.manifest.write(folder := Location(tmp_path / "model"))

    hub.refs["main"] = NEW
    hub_module._download_config.cache_clear()
    assert (
        Model.load("hf:maker/siglip").fingerprint != model.fingerprint == Model.load("hf:maker/siglip@v1").fingerprint
    )
    stored, local = Model.load(folder), Model.load(f"hf:{siglip}")
    assert stored.encoder.fingerprint == local.encoder.fingerprint
    assert stored.text_features(["red"])[0].image_G.tolist() == local.text_features(["red"])[0].image_G.tolist()
    with pytest.raises(InputError, match="cannot load the Hugging Face model maker/siglip@v2"):
        Model.load("hf:maker/siglip@v2")


def test_only_the_models_that_are_used_are_pinned(hub, tiny):
    hub.commits, hub.refs = {OLD: tiny("detr")}, {"main": OLD}
    config = pinned(EncoderConfig(kind="detector", detector="maker/detr", vectors="detector", backbone="no/such"))
    assert (config.detector, config.backbone) == (f"maker/detr@{OLD}", "no/such")


def test_a_siglip_runs_at_its_own_size_unless_told_otherwise(tiny):
    sizes = [
        load_encoder(EncoderConfig(backbone=tiny(name), image_size=size)).backbone.image_size
        for name, size in [("siglip", None), ("siglip", 48), ("vit", None)]
    ]
    assert sizes == [32, 48, 224]
    assert Model.load(f"hf:{tiny('siglip')}").manifest.encoder.image_size == 32


def test_a_hub_that_is_out_of_reach_is_one_message(hub, monkeypatch):
    from huggingface_hub.utils import httpx

    with pytest.raises(InputError, match=r"cannot download .* a/b: cut off\. Check the connection"), hub_errors("a/b"):
        raise httpx.RemoteProtocolError("cut off")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"cannot download .* a/b: .* Check the connection"):
        find_checkpoint("a/b")


def test_code_that_comes_with_a_model_is_not_run_or_asked_about(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("vit"), tmp_path / "model")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(own))
    (folder / "own.py").write_text("raise SystemExit('it was run')")
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail(prompt))
    with pytest.raises(InputError, match="needs code of its own"):
        load_encoder(EncoderConfig(backbone=str(folder)))


def test_weights_are_hashed_once_and_again_when_they_change(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("vit"), tmp_path / "model")
    config, files = EncoderConfig(backbone=str(folder), image_size=32), [folder / "model.safetensors"]
    fingerprint, checksum = load_encoder(config).fingerprint, files_checksum(files)
    with monkeypatch.context() as patch:
        patch.setattr(hub_module, "_sha256", pytest.fail)
        patch.setattr("memcap_ray.encoders.networks.weights_digest", pytest.fail)
        assert (load_encoder(config).fingerprint, files_checksum(files)) == (fingerprint, checksum)
    shutil.copy2(Path(tiny("vit", 1), "model.safetensors"), files[0])
    assert load_encoder(config).fingerprint != fingerprint and files_checksum(files) != checksum
