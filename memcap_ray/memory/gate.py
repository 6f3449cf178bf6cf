"""A weight that depends on the neighbours: high where they are near and agree, so one bank can serve several domains.

Shapes: R rows, K neighbours, S signals.
"""

import numpy as np
import torch
from torch import Tensor

from memcap_ray.memory.settings import SIGNALS, Mixing, Signal


def signals(distances_RK: Tensor, tokens_RK: Tensor, shares_RK: Tensor, p_model_RK: Tensor) -> dict[Signal, Tensor]:
    """Distances are in units of the bank's scale."""
    found_RK = distances_RK.isfinite()
    distances_RK = distances_RK.double().clamp(min=0).where(found_RK, 0)
    same_RKK = (tokens_RK[:, :, None] == tokens_RK[:, None]).float()
    p_memory_RK = (same_RKK @ shares_RK[:, :, None].float())[:, :, 0]
    return {
        "bias": torch.ones_like(distances_RK[:, 0]),
        "nearest": (distances_RK[:, 0] + 0.05).log(),
        "farthest": (distances_RK.amax(1) + 0.05).log(),
        "agreement": p_memory_RK.amax(1),
        "variety": (found_RK / same_RKK.sum(2)).sum(1).log1p(),
        "model_support": ((shares_RK * p_model_RK).sum(1) + 1e-3).log(),
    }


def memory_weight(
    mixing: Mixing, distances_RK: Tensor, tokens_RK: Tensor, shares_RK: Tensor, p_model_RK: Tensor
) -> Tensor:
    weight_R = mixing.weight * distances_RK[:, 0].isfinite().double()  # an empty bank has no say
    if mixing.gate is None:
        return weight_R
    columns = signals(distances_RK, tokens_RK, shares_RK, p_model_RK)
    return weight_R * torch.stack([mixing.gate.get(name, 0) * columns[name] for name in SIGNALS]).sum(0).sigmoid()


def fit_gate(signals_RS: np.ndarray, p_model_R: np.ndarray, p_memory_R: np.ndarray) -> dict[Signal, float]:
    """The coefficients under which the true next words, which had these two probabilities, are likeliest."""
    inputs_RS = torch.from_numpy(signals_RS)
    experts_R2 = torch.from_numpy(np.column_stack([p_memory_R, p_model_R]).astype(np.float64) + 1e-9).log()
    coefficients_S = torch.zeros(len(SIGNALS), dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([coefficients_S], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        logits_R = inputs_RS @ coefficients_S
        log_weights_R2 = torch.nn.functional.logsigmoid(torch.stack([logits_R, -logits_R], 1))
        value = -(log_weights_R2 + experts_R2).logsumexp(1).mean() + 1e-4 * coefficients_S.square().sum()
        value.backward()
        return value.detach()

    with torch.enable_grad():
        optimiser.step(loss)
    return {name: round(value, 4) for name, value in zip(SIGNALS, coefficients_S.tolist(), strict=True)}
