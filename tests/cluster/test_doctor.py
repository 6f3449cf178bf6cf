import json
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
import typer
from typer.testing import CliRunner

from memcap_ray.cli.doctor import doctor
from memcap_ray.cluster.doctor import check_cpu, check_faiss, check_gpus, check_java
from memcap_ray.cluster.sharing import check_storage
from memcap_ray.core.storage import Location
from memcap_ray.data.scenes import ScenesConfig, generate_scenes


def test_missing_java_has_a_fix(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install a Java runtime" in check_java().fix


def test_a_cache_that_cannot_be_written_has_a_fix(monkeypatch, tmp_path):
    assert not check_cpu().fix
    (tmp_path / "file").touch()
    monkeypatch.setenv("MEMCAP_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert "MEMCAP_CACHE_DIR" in check_cpu().fix


def test_faiss_that_does_not_load_or_is_installed_twice_has_a_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "memcap_ray.memory.bank.index", None)
    assert "does not work" in check_faiss().detail
    monkeypatch.setattr(metadata, "distributions", lambda name: [SimpleNamespace(version="1")])
    assert "both installed" in check_faiss().detail and "pip uninstall" in check_faiss().fix


@pytest.mark.parametrize(
    ("script", "visible", "cuda", "fix"),
    [
        (None, "0", "13.0", ""),
        ("echo NVIDIA-SMI has failed; exit 9", "0", "13.0", "install or repair the NVIDIA driver"),
        ("echo GPU 0: Card", "", "13.0", "unset CUDA_VISIBLE_DEVICES"),
        ("echo GPU 0: Card", "0", None, "install a CUDA build of torch"),
        ("echo GPU 0: Card", "0", "13.0", "upgrade the NVIDIA driver to one for CUDA 13.0"),
    ],
)
def test_each_reason_why_torch_sees_no_gpu_has_its_own_fix(monkeypatch, tmp_path, script, visible, cuda, fix):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    advice = check_gpus().fix
    assert advice.startswith(fix) and bool(advice) == bool(fix)


def test_the_command_checks_each_part_and_leaves_nothing(ray_cluster, tmp_path):
    moved = generate_scenes(ScenesConfig(train=1, val=0, test=0), tmp_path / "moved")
    Path(next(moved.examples()).image).unlink()
    app, before = typer.Typer(), set(tmp_path.rglob("*"))
    app.command()(doctor)
    done = CliRunner().invoke(app, [str(tmp_path / "new/run"), str(moved.location), "--json"], catch_exceptions=False)
    findings = {finding["check"]: finding for finding in json.loads(done.stdout)}
    assert list(findings) == [
        "GPU",
        "CPU",
        "FAISS",
        "Java",
        "Ray",
        f"Storage {tmp_path}/new/run",
        f"Storage {moved.location}",
    ]
    assert findings["FAISS"]["ok"] and findings["Ray"]["ok"] and findings[f"Storage {tmp_path}/new/run"]["ok"]
    assert done.exit_code == 1 and "import the dataset again" in findings[f"Storage {moved.location}"]["fix"]
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_folder_that_is_another_one_on_the_node_is_found_out(ray_cluster, tmp_path, monkeypatch):
    # Each process has its own folder under this one name, as each node has its own /tmp.
    monkeypatch.chdir(tmp_path)
    (tmp_path / "not-shared").mkdir()
    (finding,) = check_storage(Location("/proc/self/cwd/not-shared"), ray.nodes())
    assert "does not reach it" in finding.detail and "mount one shared file system" in finding.fix
