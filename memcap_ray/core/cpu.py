"""What this machine's CPU is, and how much of it this process may use. It does not import torch."""

import os
import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def _description() -> dict[str, str]:
    """Return Linux's fields for the first core. Other systems have none."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return {}


def cpu_name() -> str:
    return _description().get("model name") or platform.machine()


def cpu_flags() -> list[str]:
    """Return the names of the CPU's instruction sets."""
    return sorted((_description().get("flags") or _description().get("Features", "")).split())


def has_bf16() -> bool:
    return "avx512_bf16" in cpu_flags() or "amx_bf16" in cpu_flags()


def thread_count() -> int:
    """Return torch's number of threads, which servers and workers set, or else the number that it would choose."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    if (setting := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(setting):
        return int(setting)
    import psutil

    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cores
