"""Converted networks agree with torch, are converted once, and tell no one that they are in use."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from memcap_ray import InputError
from memcap_ray.encoders.runtimes import choice, conversion, converted, quantization
from memcap_ray.encoders.runtimes.base import Network
from memcap_ray.encoders.runtimes.choice import load_runner
from memcap_ray.encoders.runtimes.conversion import Measurement
from memcap_ray.encoders.runtimes.on_onnxruntime import OnnxInt8Runner, OnnxRunner
from memcap_ray.encoders.runtimes.on_openvino import OpenVinoRunner
from memcap_ray.encoders.text import TextTower

pytestmark = pytest.mark.slow

needs_openvino = pytest.mark.skipif(not choice.find_spec("openvino"), reason="OpenVINO is for x86")


class Linear(torch.nn.Linear):
    def forward(self, rows):
        return (super().forward(rows),)


class Unexportable(Linear):
    def forward(self, rows):
        return super().forward(rows if rows.sum() > 0 else -rows)


def tokens():
    """As in a transformer, some tokens and one channel are far larger than the rest."""
    rows = np.random.default_rng(0).standard_normal((3, 5, 96), np.float32) * np.logspace(-2, 3, 5, dtype="f")[:, None]
    rows[..., 7] *= 30
    rows[0, 0] = 0
    return rows


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "_EXACT_LAYERS", 0)
    torch.manual_seed(0)
    module = Linear(96, 40)
    return Network("the layer", tmp_path / "network", lambda: module, tokens)


@pytest.fixture
def converts_small_networks(monkeypatch):
    monkeypatch.setattr(conversion, "SMALLEST_CONVERTED", 0)


def converted_only(network):
    return network._replace(build=lambda: pytest.fail("it was loaded in torch again"))


@pytest.mark.parametrize(
    ("kind", "error"),
    [(OnnxRunner, 1e-5), (OnnxInt8Runner, 0.03), pytest.param(OpenVinoRunner, 0.02, marks=needs_openvino)],
)
def test_each_token_is_near_torchs_and_the_same_in_any_batch_on_any_threads(network, monkeypatch, kind, error):
    conversion.convert(network, kind)
    runner, [expected] = kind(network.folder / kind.precision), load_runner(network, "cpu", "fp32")(tokens())
    [outputs] = runner(tokens())
    assert (np.linalg.norm(outputs - expected, axis=2) <= error * np.linalg.norm(expected, axis=2)).all()
    monkeypatch.setattr(converted, "thread_count", lambda: 2)
    np.testing.assert_array_equal(runner(tokens())[0], outputs)
    np.testing.assert_array_equal(runner(tokens()[1:2])[0], outputs[1:2])


def test_the_largest_inputs_do_not_overflow_the_kernels_sums(network, monkeypatch):
    monkeypatch.setattr(quantization, "_GROUP", 1)  # unrotated, every input below is at the highest level
    rows = np.ones((1, 5, 96), np.float32) * np.array([1, -1, 1, -1, 1], np.float32)[:, None]
    [expected], [outputs] = (load_runner(network, "cpu", precision)(rows) for precision in ("fp32", "int8"))
    np.testing.assert_allclose(outputs, expected, atol=0.02)


def test_a_conversion_is_kept_and_a_damaged_one_is_made_again(network):
    [expected] = load_runner(network, "cpu", "int8")(tokens())
    np.testing.assert_array_equal(load_runner(converted_only(network), "cpu", "int8")(tokens())[0], expected)
    (network.folder / "int8" / "weights").write_bytes(b"cut short")
    np.testing.assert_array_equal(load_runner(network, "cpu", "int8")(tokens())[0], expected)


@needs_openvino
@pytest.mark.usefixtures("converts_small_networks")
@pytest.mark.parametrize(
    ("bf16", "int8", "winner"),
    [
        (Measurement(0.25, 0.999), Measurement(0.1, 0.99), ("ONNX Runtime", "int8")),
        (Measurement(0.25, 0.999), Measurement(0.24, 0.99), ("OpenVINO", "bf16")),
        (Measurement(0.95, 0.999), Measurement(0.1, 0.9), ("ONNX Runtime", "fp32")),
    ],
)
def test_auto_takes_the_quickest_that_is_exact_enough_and_measures_once(network, monkeypatch, bf16, int8, winner):
    trials = {"fp32": Measurement(1, 1), "bf16": bf16, "int8": int8}
    monkeypatch.setattr(choice, "has_bf16", lambda: True)
    monkeypatch.setattr(conversion, "_try", lambda runner, *_: trials[runner.precision])
    for runner in load_runner(network, "cpu", "auto"), load_runner(converted_only(network), "cpu", "auto"):
        assert (runner.runtime, runner.precision) == winner
    assert [folder.name for folder in network.folder.iterdir() if folder.is_dir()] == [winner[1]]


@pytest.mark.usefixtures("converts_small_networks")
def test_another_cpu_measures_for_itself(network, monkeypatch):
    load_runner(network, "cpu", "auto")
    monkeypatch.setattr(choice, "cpu_name", lambda: "another")
    load_runner(network, "cpu", "auto")
    records = [json.loads(file.read_text()) for file in network.folder.glob("auto-*.json")]
    assert len(records) == 2
    assert all(0.99 < record["int8"]["cosine"] < record["fp32"]["cosine"] for record in records)


def test_auto_leaves_a_small_network_to_torch(network):
    runner = load_runner(network, "cpu", "auto")
    assert (runner.runtime, runner.precision) == ("torch", "fp32")


@pytest.mark.usefixtures("converts_small_networks")
@pytest.mark.parametrize(
    ("obstacle", "message"),
    [("export", "cannot convert the layer to int8"), ("cache", "MEMCAP_CACHE_DIR"), ("package", "pip install")],
)
def test_where_it_cannot_convert_auto_runs_on_torch_and_int8_says_why(network, monkeypatch, obstacle, message):
    if obstacle == "export":
        network = network._replace(build=lambda: Unexportable(96, 40))
    elif obstacle == "cache":
        network.folder.write_text("a file is in the way")
    else:
        monkeypatch.setattr(choice, "find_spec", lambda package: None)
    assert load_runner(network, "cpu", "auto").runtime == "torch"
    with pytest.raises(InputError, match=message):
        load_runner(network, "cpu", "int8")


def test_the_text_tower_in_int8_is_near_float32(siglip, monkeypatch, tmp_path):
    monkeypatch.setenv("MEMCAP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(quantization, "_LARGE_TABLE", 1000)
    texts = ["ring", "a red circle", "Ring", "far too many words " * 20]
    exact, quick = (TextTower(siglip, "cpu", precision)(texts) for precision in ("fp32", "int8"))
    assert (exact * quick).sum(1).min() > 0.99 > exact[0] @ exact[1]
    np.testing.assert_array_equal(quick[0], quick[2])


@pytest.fixture
def new_process(tmp_path):
    """Runs a script in a home of its own, and returns what it prints as JSON."""

    def run(script):
        environment = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key and key != "CI"}
        done = subprocess.run(
            [sys.executable, "-c", f"import json, os, sys\n{script}"],
            env=environment | {"HOME": str(home)},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    (home := tmp_path / "home").mkdir()
    return SimpleNamespace(run=run, home=home)


def test_converted_towers_need_neither_torch_nor_transformers(siglip, files, new_process):
    script = f"""
from memcap_ray.data.images import load_image
from memcap_ray.encoders.config import EncoderConfig, load_encoder
from memcap_ray.encoders.text import TextTower
encoder = load_encoder(EncoderConfig(backbone={str(siglip)!r}), "cpu", "int8")
image, text = encoder.encode([load_image({files[0]!r})])[0].image_G, TextTower({str(siglip)!r}, "cpu", "int8")(["red"])
print(json.dumps([encoder.fingerprint, image.tolist(), text.tolist()]))
"""
    assert new_process.run(script) == new_process.run(f"sys.modules.update(torch=None, transformers=None){script}")
    assert not list(new_process.home.glob("**/*onnxruntime*")), "ONNX Runtime stored an id for its telemetry"


@needs_openvino
@pytest.mark.parametrize("kind", [OnnxRunner, OpenVinoRunner])
def test_telemetry_is_turned_off_before_a_runtime_is_imported(new_process, kind):
    """The import is stopped at its start, so that nothing is sent even when this fails."""
    variable = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}[kind.package]
    script = f"""
def stop_at_import(event, arguments):
    if event == "import" and arguments[0] == {kind.package!r}:
        print(json.dumps(os.environ.get({variable!r})), flush=True)
        os._exit(0)
sys.addaudithook(stop_at_import)
from {kind.__module__} import {kind.__name__} as Runner
Runner(None).open(1, 1)
"""
    assert new_process.run(script) == "1"
