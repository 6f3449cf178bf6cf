"""An LSTM cell that leaves the constant part of its input to the caller, who can project it outside the loop."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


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

    def forward(self, constant_RG: Tensor, state: Hidden, *varying: Tensor) -> Hidden:
        """`constant_RG` is the bias plus the projection of every input that is not in `varying`."""
        gates_RG = torch.addmm(constant_RG, torch.cat([*varying, state.h_RH], 1), self.weight)
        switches, candidate_RH = gates_RG.split_with_sizes([3 * self.width, self.width], 1)
        write_RH, keep_RH, show_RH = switches.sigmoid().chunk(3, 1)
        # tanh is vectorised only over contiguous memory, and the copy costs less than that loses.
        c_RH = torch.addcmul(keep_RH * state.c_RH, write_RH, candidate_RH.contiguous().tanh())
        return Hidden(show_RH * c_RH.tanh(), c_RH)
