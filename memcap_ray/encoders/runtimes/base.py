"""What the runtimes share: the network that they are given, and the runner that each makes of it."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from memcap_ray.core.precision import Precision

if TYPE_CHECKING:
    from torch import nn


class Network(NamedTuple):
    """A frozen network. It takes one tensor and returns a tuple of them, each with a row for every input."""

    name: str
    """What messages call it."""
    folder: Path
    """Its folder in the cache. A network with other weights or settings gets another."""
    build: Callable[[], "nn.Module"]
    """Loads it in torch, in float32. Once it has been converted, this is not called."""
    probe: Callable[[], np.ndarray]
    """Makes a few inputs, on which it is exported, checked and timed."""


class Runner(Protocol):
    runtime: str
    precision: Precision

    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        """Return the network's outputs in float32. A row does not depend on the others."""
        ...
