"""Layers that every attention step of a paragraph applies, with their weights' gradients taken once for all steps.

Left to itself, autograd would make a gradient as large as the weight at each of those hundreds of steps, from a few
rows, and add it to the last. That costs more than all the rest of the step.

Shapes: R rows, I inputs, O outputs. Several weights may be stacked along a first axis, and so then are the outputs.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

_Uses = dict[int, tuple[Tensor, Tensor]]
"""Each step's inputs, and the gradient of its outputs. A step that a second backward pass visits counts once."""


class Reused:
    """A linear layer, for one forward pass."""

    def __init__(self, weight: Tensor | nn.Linear, bias_O: Tensor | None = None) -> None:
        weight_IO, bias_O = (weight.weight.T, weight.bias) if isinstance(weight, nn.Linear) else (weight, bias_O)
        device = weight_IO.device.type
        self._dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight_IO.dtype
        self._uses: _Uses = {}
        self.bias_O = None if bias_O is None else bias_O.detach().to(self._dtype)
        self.weight_IO = _Summed.apply(weight_IO.to(self._dtype), bias_O, self._uses)
        """An autograd function that takes this as an input calls `back`, and gives it no gradient of its own."""

    def __call__(self, inputs_RI: Tensor) -> Tensor:
        """For a layer with a bias, within such a function."""
        assert self.bias_O is not None
        if self.weight_IO.dim() == 2:
            return torch.addmm(self.bias_O, inputs_RI, self.weight_IO)
        return torch.baddbmm(self.bias_O, inputs_RI.expand(len(self.bias_O), -1, -1), self.weight_IO)

    def back(self, step: object, inputs_RI: Tensor, gradient_RO: Tensor) -> Tensor:
        """The inputs' gradient."""
        gradient_RO = gradient_RO.to(self._dtype)
        self._uses[id(step)] = inputs_RI.detach(), gradient_RO
        gradient_RI = gradient_RO @ self._weight_OI
        return gradient_RI if gradient_RI.dim() == 2 else gradient_RI.sum(0)

    @cached_property
    def _weight_OI(self) -> Tensor:
        return self.weight_IO.detach().mT.contiguous()


Reuse = Callable[..., Reused]


def one_pass() -> Reuse:
    """Takes what `Reused` does, and gives the same one for it every time."""
    return cache(Reused)


class _Summed(torch.autograd.Function):
    """Autograd comes here last, since every step has its output as an input."""

    @staticmethod
    def forward(ctx: Any, weight_IO: Tensor, bias_O: Tensor | None, uses: _Uses) -> Tensor:
        ctx.uses = uses
        ctx.set_materialize_grads(False)
        return weight_IO.detach()

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        inputs_RI, gradient_RO = (torch.cat(steps, -2) for steps in zip(*ctx.uses.values(), strict=True))
        ctx.uses.clear()
        bias_1O = gradient_RO.sum(-2, keepdim=True) if ctx.needs_input_grad[1] else None
        return inputs_RI.to(gradient_RO).T @ gradient_RO, bias_1O, None
