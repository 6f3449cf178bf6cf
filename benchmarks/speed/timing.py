"""What the parts share: their settings, a row of results, and a fair way to time rivals."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

HEADER = "| What | Measured | Detail |\n|---|---:|---|"
"""Of a table of `Row`s."""


class Setup(NamedTuple):
    run: Path
    device: str
    keys: int
    photos: int
    gguf: Path | None
    banks: Path | None
    scratch: Path
    data: Path | None = None
    baseline: Path | None = None
    folder_photos: int = 500


class Row(NamedTuple):
    what: str
    value: float
    detail: str = ""

    def __str__(self) -> str:
        return f"| {self.what} | {self.value:.3g} | {self.detail} |"


def race(*rivals: Callable[[], object], rounds: int = 5, warm_up: int = 1) -> list[float]:
    """Each one's median seconds. They take turns, so that a slow spell of the machine falls on all."""
    seconds: list[list[float]] = [[] for _ in rivals]
    for _ in range(warm_up + rounds):
        for times, rival in zip(seconds, rivals, strict=True):
            started = time.perf_counter()
            rival()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times.append(time.perf_counter() - started)
    return [statistics.median(times[warm_up:]) for times in seconds]


def against(ours: float, theirs: float) -> str:
    return f"{1000 * ours:,.1f} ms against {1000 * theirs:,.1f}"
