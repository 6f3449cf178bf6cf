"""Choosing a device. The GPUs are stand-ins, so this shows what memcap decides, and not that a GPU works."""

import os
import subprocess
import sys

import pytest
import torch
from torch.backends import python_native

from memcap_ray import InputError
from memcap_ray.cluster.doctor import check_gpus
from memcap_ray.core import devices
from memcap_ray.core.devices import choose_device, try_kernels


@pytest.fixture
def gpus(monkeypatch):
    """`gpus(2)` makes torch see two cards, on which a kernel raises `error` if one is given."""

    def install(count, error=None):
        def run(device):
            if error:
                raise RuntimeError(error)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(devices, "try_kernels", run)
        monkeypatch.setattr("memcap_ray.cluster.doctor.try_kernels", run)
        devices.gpu_or_cpu.cache_clear()

    yield install
    devices.gpu_or_cpu.cache_clear()


def test_a_card_with_no_kernels_is_passed_over_with_one_warning_and_refused_by_name(gpus, monkeypatch):
    gpus(1, "CUDA error: no kernel image is available\nmore lines")
    warnings = []
    monkeypatch.setattr(devices.log, "warning", lambda text, *values: warnings.append(text % values))
    assert [choose_device(), choose_device("auto")] == ["cpu", "cpu"]
    assert len(warnings) == 1 and "no kernel image is available)" in warnings[0]
    with pytest.raises(InputError, match="no kernel image"):
        choose_device("cuda")
    assert "no kernel image" in check_gpus().detail


def test_an_argument_wins_over_the_variable_and_that_over_the_first_gpu(gpus, monkeypatch):
    gpus(2)
    assert choose_device() == "cuda"
    monkeypatch.setenv("MEMCAP_DEVICE", "cuda:1")
    assert [choose_device(), choose_device(torch.device("cpu"))] == ["cuda:1", "cpu"]
    with pytest.raises(InputError, match="only 2 GPUs"):
        choose_device("cuda:2")


@pytest.mark.parametrize(("device", "message"), [("mps", "Apple's GPU"), ("gpu", "cuda:N"), ("cuda", "sees no GPU")])
def test_a_device_that_cannot_be_used_is_one_message(cli, model, files, gpus, device, message):
    gpus(0)
    result = cli("caption", files[0], "--model", model.source, "--device", device)
    assert result.code == 2 and message in result.err
    assert not os.environ.get("MEMCAP_DEVICE")


def test_the_flag_keeps_a_job_off_the_gpu(cli, model, files, gpus, tmp_path):
    gpus(1)  # the model could not be moved there
    assert cli("caption", files[0], "--model", model.source, "--device", "cpu", "--out", tmp_path / "a.csv").code == 0


def test_an_outer_product_is_kept_from_triton():
    try_kernels("cpu")
    assert python_native.is_operation_disabled("bmm")


@pytest.mark.parametrize("use", ["main(['caption', 'a.jpg'])", "from memcap_ray import Captioner"])
def test_windows_is_told_to_use_wsl_before_anything_needs_posix(use):
    script = (
        f"import sys; from memcap_ray.cli.main import main; sys.platform = 'win32'; sys.modules['fcntl'] = None; {use}"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode and "WSL" in done.stderr.splitlines()[-1]
