"""Exporting a torch module to ONNX, which both converted runtimes read."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir
import torch

_OPSET = 20
"""The first with GELU as one operator."""
_LOGGERS = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")


def export(module: torch.nn.Module, example: np.ndarray) -> onnx_ir.Model:
    """Return the module's graph, for inputs of exactly the example's shape."""
    with _quietly(), torch.no_grad():
        program = torch.onnx.export(module, (torch.tensor(example),), opset_version=_OPSET, verbose=False)
    assert program
    return program.model


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's remarks, which a user can do nothing about."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
