"""The equations that take most of an attention step, each as one node of autograd's graph.

At IMAP's sizes a node takes longer to visit than to compute. `forward` is the equation, and `backward` its derivative,
which the tests compare with autograd's own.

Shapes: S memories, R rows, M regions, D slot width, A attention width, H hidden width, G gates, I inputs.
"""

from typing import Any

import torch
from torch import Tensor

from memcap_ray.models.imap.reuse import Reused

Gradients = tuple[Tensor | None, ...]

_tanh_backward, _sigmoid_backward = torch.ops.aten.tanh_backward.default, torch.ops.aten.sigmoid_backward.default


class Lstm(torch.autograd.Function):
    """Gives h and c."""

    @staticmethod
    def forward(
        ctx: Any, layer: Reused, weight_IG: Tensor, constant_RG: Tensor, old_RH: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        inputs_RI, width = torch.cat(inputs, 1), old_RH.shape[1]
        switches, candidate_RH = torch.addmm(constant_RG, inputs_RI, weight_IG).split_with_sizes([3 * width, width], 1)
        # tanh is vectorised only over contiguous memory, and the copy costs less than that loses.
        switches, candidate_RH = switches.sigmoid(), candidate_RH.contiguous().tanh_()
        write_RH, keep_RH, show_RH = switches.chunk(3, 1)
        c_RH = (keep_RH * old_RH).addcmul_(write_RH, candidate_RH)
        shown_RH = c_RH.tanh()
        ctx.layer, ctx.widths = layer, [part.shape[1] for part in inputs]
        ctx.save_for_backward(inputs_RI, switches, write_RH, keep_RH, show_RH, candidate_RH, old_RH, shown_RH)
        return show_RH * shown_RH, c_RH

    @staticmethod
    def backward(ctx: Any, dh_RH: Tensor, dc_RH: Tensor) -> Gradients:
        inputs_RI, switches, write_RH, keep_RH, show_RH, candidate_RH, old_RH, shown_RH = ctx.saved_tensors
        dc_RH = _tanh_backward(dh_RH * show_RH, shown_RH).add_(dc_RH)
        d_switches = _sigmoid_backward(torch.cat([dc_RH * candidate_RH, dc_RH * old_RH, dh_RH * shown_RH], 1), switches)
        d_gates_RG = torch.cat([d_switches, _tanh_backward(dc_RH * write_RH, candidate_RH)], 1)
        d_inputs = ctx.layer.back(ctx, inputs_RI, d_gates_RG).split_with_sizes(ctx.widths, 1)
        return None, None, d_gates_RG if ctx.needs_input_grad[2] else None, dc_RH.mul_(keep_RH), *d_inputs


class Address(torch.autograd.Function):
    """Eq. 12 and 15: `weights_SRM1`, the softmax of g over the regions.

    g's tanh(x) is 2 sigmoid(2x) - 1, which a CPU computes in a third of the time, and the softmax ignores the 1.
    `guided` adds the visual scores to the language ones, which gives the renormalised product of the two attentions.
    """

    @staticmethod
    def forward(
        ctx: Any,
        layer: Reused,
        weight_SHA: Tensor,
        query_RH: Tensor,
        projected_SRMA: Tensor,
        score_S1A: Tensor,
        padding_RM: Tensor,
        guided: bool,
    ) -> Tensor:
        hidden_SRMA = projected_SRMA + layer(query_RH).unsqueeze(2)
        hidden_SRMA.add_(hidden_SRMA).sigmoid_()
        halves_SRM = torch.bmm(score_S1A, hidden_SRMA.flatten(1, 2).mT).view(hidden_SRMA.shape[:3])
        scores_SRM = padding_RM.add(halves_SRM, alpha=2)
        if guided:
            scores_SRM[1].add_(scores_SRM[0])
        weights_SRM = scores_SRM.softmax(2)
        ctx.layer, ctx.guided = layer, guided
        ctx.save_for_backward(query_RH, hidden_SRMA, score_S1A, weights_SRM)
        return weights_SRM.unsqueeze(3)

    @staticmethod
    def backward(ctx: Any, d_weights_SRM1: Tensor) -> Gradients:
        query_RH, hidden_SRMA, score_S1A, weights_SRM = ctx.saved_tensors
        d_scores_SRM = torch._softmax_backward_data(d_weights_SRM1.squeeze(3), weights_SRM, 2, weights_SRM.dtype)
        if ctx.guided:
            d_scores_SRM[0].add_(d_scores_SRM[1])
        d_halves_S1X = d_scores_SRM.add_(d_scores_SRM).to(hidden_SRMA.dtype).view(len(score_S1A), 1, -1)  # X = R M
        d_score_S1A = torch.bmm(d_halves_S1X, hidden_SRMA.flatten(1, 2))
        d_hidden_SRMA = (d_halves_S1X.mT * (score_S1A + score_S1A)).view_as(hidden_SRMA)
        d_projected_SRMA = _sigmoid_backward(d_hidden_SRMA, hidden_SRMA)
        d_query_RH = ctx.layer.back(ctx, query_RH, d_projected_SRMA.sum(2))
        return None, None, d_query_RH, d_projected_SRMA, d_score_S1A, None, None


class Rewrite(torch.autograd.Function):
    """Eq. 14 (erase) and Eq. 16 (add): K (1 - omega F) + omega F~ = K + omega (F~ - K F)"""

    @staticmethod
    def forward(
        ctx: Any, layer: Reused, weight_SHG: Tensor, h_RH: Tensor, keys_SRMD: Tensor, omega_SRM1: Tensor
    ) -> Tensor:
        gates_SR1G = layer(h_RH).sigmoid_().unsqueeze(2)
        ctx.layer = layer
        ctx.save_for_backward(h_RH, keys_SRMD, omega_SRM1, gates_SR1G)
        erase_SR1D, add_SR1D = gates_SR1G.chunk(2, 3)
        return keys_SRMD.addcmul(omega_SRM1, add_SR1D.addcmul(keys_SRMD, erase_SR1D, value=-1))

    @staticmethod
    def backward(ctx: Any, d_new_SRMD: Tensor) -> Gradients:
        h_RH, keys_SRMD, omega_SRM1, gates_SR1G = ctx.saved_tensors
        erase_SR1D, add_SR1D = gates_SR1G.chunk(2, 3)
        d_omega_SRM1 = add_SR1D.addcmul(keys_SRMD, erase_SR1D, value=-1).mul_(d_new_SRMD).sum(3, keepdim=True)
        d_change_SRMD = d_new_SRMD * omega_SRM1
        d_keys_SRMD, d_add_SRD = d_new_SRMD.addcmul(d_change_SRMD, erase_SR1D, value=-1), d_change_SRMD.sum(2)
        d_gates_SRG = torch.cat([d_change_SRMD.mul_(keys_SRMD).sum(2).neg_(), d_add_SRD], 2)
        d_h_RH = ctx.layer.back(ctx, h_RH, _sigmoid_backward(d_gates_SRG, gates_SR1G.squeeze(2)))
        return None, None, d_h_RH, d_keys_SRMD, d_omega_SRM1


class Confidence(torch.autograd.Function):
    """Eq. 5's logit, from two layers with a ReLU between them."""

    @staticmethod
    def forward(ctx: Any, layers: tuple[Reused, Reused], first_HA: Tensor, second_A1: Tensor, h_RH: Tensor) -> Tensor:
        hidden_RA = layers[0](h_RH).relu_()
        ctx.layers = layers
        ctx.save_for_backward(h_RH, hidden_RA)
        return layers[1](hidden_RA)

    @staticmethod
    def backward(ctx: Any, d_logit_R1: Tensor) -> Gradients:
        (h_RH, hidden_RA), (first, second) = ctx.saved_tensors, ctx.layers
        return None, None, None, first.back(ctx, h_RH, second.back(ctx, hidden_RA, d_logit_R1).mul_(hidden_RA.sign()))
