"""An LSTM cell that leaves the constant part of its input to the caller, who can project it outside the loop."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from memcap_ray.models.imap import fused
from memcap_ray.models.imap.reuse import Reuse


class Hidden(NamedTuple):
    h_RH: Tensor
    c_RH: Tensor

    def where(self, chosen_R1: Tensor, other: "Hidden") -> "Hidden":
        """This state in the chosen rows, and the other in the rest."""
        return Hidden(self.h_RH.where(chosen_R1, other.h_RH), self.c_RH.where(chosen_R1, other.c_RH))

    def rows(self, rows: Tensor | slice) -> "Hidden":
        return Hidden(self.h_RH[rows], self.c_RH[rows])


class Cell(nn.Module):
    """The gates are ordered input, forget, output, candidate, so that one sigmoid serves the first three."""

    def __init__(self, varying_width: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.weight = nn.Parameter(torch.empty(varying_width + width, 4 * width))
        nn.init.normal_(self.weight, std=len(self.weight) ** -0.5)

    def forward(self, reuse: Reuse, constant_RG: Tensor, state: Hidden, *varying: Tensor) -> Hidden:
        """`constant_RG` is the bias plus the projection of every input that is not in `varying`, or a bias alone."""
        layer = reuse(self.weight, constant_RG if constant_RG.dim() == 1 else None)
        constant_RG = constant_RG if layer.bias_O is None else layer.bias_O
        return Hidden(*fused.Lstm.apply(layer, layer.weight_IO, constant_RG, state.c_RH, *varying, state.h_RH))
