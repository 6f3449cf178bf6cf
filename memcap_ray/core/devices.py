"""Choosing the device that models run on, and checking that it can compute. torch is imported only when needed."""

import os
import re
from functools import cache

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import counted, log

DEVICE_VARIABLE = "MEMCAP_DEVICE"


def named_device(device: object = None) -> str | None:
    """Return the given device, or else the environment's. None leaves the choice to memcap."""
    name = str(device or os.environ.get(DEVICE_VARIABLE) or "auto")
    if name.startswith("mps"):
        raise InputError("memcap does not run on Apple's GPU (mps): use the device cpu")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        what = "the device" if device else DEVICE_VARIABLE
        raise InputError(f"{what} cannot be {name!r}: it is auto, cpu, cuda, or cuda:N for GPU number N")
    return None if name == "auto" else name


def choose_device(device: object = None) -> str:
    """Return the named device, which must work, or else a GPU if one works, or else the CPU."""
    name = named_device(device)
    if name is None:
        return gpu_or_cpu()
    if name != "cpu" and (problem := gpu_problem(name)):
        raise InputError(f"the device {name!r} was asked for, and {problem}: `memcap doctor` says how to mend it")
    return name


@cache
def gpu_or_cpu() -> str:
    import torch

    if not torch.cuda.is_available():
        return "cpu"
    if problem := gpu_problem("cuda"):
        log.warning("Warning: memcap runs on the CPU, since there is a GPU but %s. See `memcap doctor`", problem)
        return "cpu"
    return "cuda"


def gpu_problem(device: str) -> str | None:
    """Prepare a GPU and try it. torch calls a card available even if it was built with no kernels for it."""
    import torch

    if not torch.cuda.is_available():
        return "torch sees no GPU"
    if (torch.device(device).index or 0) >= (count := torch.cuda.device_count()):
        return f"torch sees only {counted(count, 'GPU')}, numbered from 0"
    try:
        try_kernels(device)
    except RuntimeError as error:
        return f"it cannot compute ({str(error).splitlines()[0]})"
    return None


def try_kernels(device: str) -> None:
    """Compute an outer product, as IMAP's backward pass and rotary embeddings do. Raises RuntimeError if it fails."""
    import torch
    from torch.backends import python_native

    # torch would send this shape to Triton, which needs a C compiler and Python's headers at run time.
    python_native.disable_operations("bmm")  # type: ignore[attr-defined]
    column = torch.ones(2, 8, 1, device=device)
    torch.bmm(column, column.mT).sum().item()
