"""Replaying a function of tensors as a CUDA graph. A decoder's step is hundreds of kernels too small to fill a GPU."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

KEPT_SHAPES = 16
EAGER_CALLS = 3
"""A shape is recorded once it has come this often, which also warms its kernels up."""


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class Graphed:
    """The function takes and gives nested tuples of tensors, and must not wait for the host. One thread may use it."""

    def __init__(self) -> None:
        self._shapes: OrderedDict[object, _Recording | int] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Graphed, ()  # a recording reads the weights of the module that it was made from, never a copy's

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        given, structure = tree_flatten(arguments)
        shape = tuple((tensor.shape, tensor.dtype) for tensor in given)
        known = self._shapes.pop(shape, 0)
        if known == EAGER_CALLS:
            graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in given]
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                known = _Recording(graph, inputs, function(*tree_unflatten(inputs, structure)))
        self._shapes[shape] = known + 1 if isinstance(known, int) else known
        if len(self._shapes) > KEPT_SHAPES:
            self._shapes.popitem(last=False)
        if isinstance(known, int):
            return function(*arguments)
        for ours, theirs in zip(known.inputs, given, strict=True):
            ours.copy_(theirs)
        known.graph.replay()
        return tree_map_only(Tensor, Tensor.clone, known.outputs)
