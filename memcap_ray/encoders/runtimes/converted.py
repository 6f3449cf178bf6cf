"""The base of the runtimes that run a converted network on the CPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from memcap_ray.core.cpu import thread_count
from memcap_ray.core.precision import Precision

if TYPE_CHECKING:
    import onnx_ir

Session = Callable[[np.ndarray], list[np.ndarray]]
"""Runs the network on a batch of one. Several threads may call it at once."""


class ConversionError(Exception):
    """The network holds something that the exporter or a runtime cannot take."""


class ConvertedRunner(ABC):
    """Runs each input by itself, so that its outputs are the same in any batch."""

    runtime: str
    precision: Precision
    package: ClassVar[str]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sessions: dict[tuple[int, int], Session] = {}

    @classmethod
    @abstractmethod
    def save(cls, graph: "onnx_ir.Model", folder: Path) -> None:
        """Write this runtime's form of a float32 graph, which is left as it was."""

    @abstractmethod
    def open(self, callers: int, threads: int) -> Session:
        """Load the network for this many callers at once, each of which gets this many threads."""

    def session(self, callers: int, threads: int) -> Session:
        if (callers, threads) not in self._sessions:
            self._sessions[callers, threads] = self.open(callers, threads)
        return self._sessions[callers, threads]

    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        rows, threads = np.ascontiguousarray(inputs)[:, None], thread_count()
        if len(rows) >= threads > 1:  # with an input each, threads never wait for one another
            with ThreadPoolExecutor(threads) as pool:
                outputs = list(pool.map(self.session(threads, 1), rows))
        else:
            outputs = list(map(self.session(1, threads), rows))
        return [np.concatenate(parts) for parts in zip(*outputs, strict=True)]
