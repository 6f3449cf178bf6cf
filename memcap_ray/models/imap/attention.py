"""Key-value attention (Eq. 12 to 16), and the two simpler attentions that the paper compares it with.

The visual and the language memory have separate weights. They are stacked, so that one operation serves both.
Shapes: S memories (visual, then language), R rows, M regions, D slot width, A attention width, H hidden width.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from memcap_ray.models.config import ImapConfig

GATE_BIAS = -3.0
"""The erase and add gates start nearly shut. Half open, they would overwrite the keys within a sentence."""


class Slots(NamedTuple):
    """The key memory and the value memory, with one slot for each region."""

    keys: Tensor
    """`keys_SRMD`. The attentions that never erase hold theirs already projected, as `keys_SRMA`."""
    values_SRMD: Tensor
    padding_RM: Tensor
    """Added to scores: 0 for a real region, and minus infinity for padding."""

    def rows(self, rows: Tensor | slice) -> "Slots":
        return Slots(self.keys[:, rows], self.values_SRMD[:, rows], self.padding_RM[rows])


class Read(NamedTuple):
    """The result of one attention step."""

    context_SRD: Tensor
    alpha_SRM1: Tensor
    projected_SRMA: Tensor
    """The keys' share of g's first layer, which Eq. 12 and Eq. 15 have in common."""


class Attention(nn.Module):
    """Additive attention that keeps no record of where it has looked: the paper's IAP."""

    def __init__(self, config: ImapConfig) -> None:
        super().__init__()
        self.memories = 2 if config.language else 1
        self.key_SDA = self._weights(config.slot_width, config.attention_width)
        self.query_SHA = self._weights(config.hidden_width, config.attention_width)
        self.bias_S1A = nn.Parameter(torch.zeros(self.memories, 1, config.attention_width))
        self.score_S1A = nn.Parameter(self._weights(config.attention_width, 1).detach().mT.contiguous())

    def _weights(self, inputs: int, outputs: int) -> nn.Parameter:
        return nn.Parameter(torch.randn(self.memories, inputs, outputs) * inputs**-0.5)

    def start(self, values_SRMD: Tensor, mask_RM: Tensor) -> Slots:
        padding_RM = values_SRMD.new_zeros(mask_RM.shape).masked_fill(~mask_RM, -torch.inf)
        return Slots(self._first_keys(values_SRMD), values_SRMD, padding_RM)

    def _first_keys(self, values_SRMD: Tensor) -> Tensor:
        return self._project(values_SRMD).to(values_SRMD.dtype)

    def _project(self, keys_SRMD: Tensor) -> Tensor:
        return torch.bmm(keys_SRMD.flatten(1, 2), self.key_SDA).view(*keys_SRMD.shape[:3], -1)

    def _projected_keys(self, slots: Slots) -> Tensor:
        return slots.keys

    def _address(self, slots: Slots, projected_SRMA: Tensor, query_RH: Tensor, guided: bool) -> Tensor:
        """Eq. 12 and 15: return `weights_SRM1`, the softmax of g over the regions.

        `guided` adds the visual scores to the language ones. That is the renormalised product of the two attentions.
        """
        query_SRA = _stacked_linear(query_RH, self.query_SHA, self.bias_S1A)
        # g's tanh(x) is 2 sigmoid(2x) - 1, which a CPU computes in a third of the time, and the softmax ignores the 1.
        hidden_SRMA = (projected_SRMA + query_SRA.unsqueeze(2)).mul_(2).sigmoid_()
        halves_SRM = torch.bmm(self.score_S1A, hidden_SRMA.flatten(1, 2).mT).view(hidden_SRMA.shape[:3])
        scores_SRM = slots.padding_RM.add(halves_SRM, alpha=2)
        return (scores_SRM.cumsum(0) if guided else scores_SRM).softmax(2).unsqueeze(3)

    def read(self, slots: Slots, query_RH: Tensor) -> Read:
        projected_SRMA = self._projected_keys(slots)
        alpha_SRM1 = self._address(slots, projected_SRMA, query_RH, guided=self.memories > 1)  # Eq. 12
        return Read((alpha_SRM1 * slots.values_SRMD).sum(2), alpha_SRM1, projected_SRMA)  # Eq. 13

    def write(self, slots: Slots, read: Read, h_RH: Tensor, live_R1: Tensor | None) -> Slots:
        """Record one attention step in the rows that have not halted. `live_R1` is None if no row has."""
        return slots


class CoverageAttention(Attention):
    """The paper's ICAP: g also reads the attention that each region has had so far (Tu et al. 2016)."""

    def __init__(self, config: ImapConfig) -> None:
        super().__init__(config)
        # Zero at first: coverage grows with every word, and would saturate g's tanh.
        self.coverage_S11A = nn.Parameter(torch.zeros(self.memories, 1, 1, config.attention_width))

    def write(self, slots: Slots, read: Read, h_RH: Tensor, live_R1: Tensor | None) -> Slots:
        alpha_SRM1 = read.alpha_SRM1 if live_R1 is None else read.alpha_SRM1 * live_R1.unsqueeze(2)
        # g's first layer is linear in the coverage, so the running sum can live in the projected keys.
        return slots._replace(keys=torch.addcmul(slots.keys, alpha_SRM1, self.coverage_S11A))


class KeyValueAttention(Attention):
    """The paper's IMAP: the decoder rewrites the keys after every read, and the values stay as they are."""

    def __init__(self, config: ImapConfig) -> None:
        super().__init__(config)
        # W_e and W_a side by side.
        self.gates_SHG = self._weights(config.hidden_width, 2 * config.slot_width)
        self.gates_bias_S1G = nn.Parameter(torch.full((self.memories, 1, 2 * config.slot_width), GATE_BIAS))

    def _first_keys(self, values_SRMD: Tensor) -> Tensor:
        return values_SRMD

    def _projected_keys(self, slots: Slots) -> Tensor:
        return self._project(slots.keys)

    def write(self, slots: Slots, read: Read, h_RH: Tensor, live_R1: Tensor | None) -> Slots:
        omega_SRM1 = self._address(slots, read.projected_SRMA, h_RH, guided=False)  # Eq. 15
        if live_R1 is not None:
            omega_SRM1 = omega_SRM1 * live_R1.unsqueeze(2)
        gates_SRG = _stacked_linear(h_RH, self.gates_SHG, self.gates_bias_S1G).sigmoid()
        erase_SR1D, add_SR1D = gates_SRG.unsqueeze(2).chunk(2, 3)
        # Eq. 14 (erase) and Eq. 16 (add): K (1 - omega F) + omega F~ = K + omega (F~ - K F)
        change_SRMD = add_SR1D.addcmul(slots.keys, erase_SR1D, value=-1)
        return slots._replace(keys=slots.keys.addcmul(omega_SRM1, change_SRMD))


def _stacked_linear(inputs_RI: Tensor, weight_SIO: Tensor, bias_S1O: Tensor) -> Tensor:
    """Apply each memory's linear layer to the same inputs."""
    return torch.baddbmm(bias_S1O, inputs_RI.expand(len(weight_SIO), -1, -1), weight_SIO)


ATTENTIONS: dict[str, type[Attention]] = {
    "key_value": KeyValueAttention,
    "plain": Attention,
    "coverage": CoverageAttention,
}
