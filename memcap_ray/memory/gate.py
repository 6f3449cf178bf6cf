"""A weight that depends on the neighbours: high where they are near and agree, so one bank can serve several domains.

Shapes: R rows, K neighbours, S signals.
"""

import numpy as np
import torch

from memcap_ray.memory.settings import SIGNALS, Mixing, Signal


def signals(
    distances_RK: np.ndarray, tokens_RK: np.ndarray, shares_RK: np.ndarray, p_model_RK: np.ndarray
) -> np.ndarray:
    """One column for each of `SIGNALS`. Distances are in units of the bank's scale."""
    found_RK = np.isfinite(distances_RK)
    distances_RK = np.where(found_RK, np.maximum(distances_RK, 0), 0)
    same_RKK = tokens_RK[:, :, None] == tokens_RK[:, None]
    p_memory_RK = np.einsum("rkj,rj->rk", same_RKK, shares_RK)
    columns = {
        "bias": np.ones(len(tokens_RK)),
        "nearest": np.log(distances_RK[:, 0] + 0.05),
        "farthest": np.log(distances_RK.max(1) + 0.05),
        "agreement": p_memory_RK.max(1),
        "variety": np.log1p((found_RK / same_RKK.sum(2)).sum(1)),
        "model_support": np.log((shares_RK * p_model_RK).sum(1) + 1e-3),
    }
    return np.column_stack([columns[name] for name in SIGNALS])


def memory_weight(
    mixing: Mixing, distances_RK: np.ndarray, tokens_RK: np.ndarray, shares_RK: np.ndarray, p_model_RK: np.ndarray
) -> np.ndarray:
    weight_R = mixing.weight * np.isfinite(distances_RK[:, 0])  # an empty bank has no say
    if mixing.gate is None:
        return weight_R
    logits_R = signals(distances_RK, tokens_RK, shares_RK, p_model_RK) @ [mixing.gate.get(name, 0) for name in SIGNALS]
    return weight_R * (1 + np.tanh(logits_R / 2)) / 2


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
