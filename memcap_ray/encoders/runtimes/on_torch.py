"""A network on torch: the reference, and the runtime for GPUs."""

import numpy as np
import torch
from torch import nn

from memcap_ray.encoders.precision import autocast, resolve_precision

_CPU_BATCH = 4
"""A larger batch's activations do not stay in a CPU's cache."""


class TorchRunner:
    runtime = "torch"

    def __init__(self, module: nn.Module, device: str = "cpu", precision: str = "fp32") -> None:
        self.device = torch.device(device)
        self.precision = resolve_precision(precision, self.device)
        if self.precision == "bf16":
            for layer in module.modules():
                if type(layer) is nn.Linear:  # or autocast would convert the weights at every call
                    layer.bfloat16()
        self.module = module.to(self.device)

    @torch.inference_mode()
    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        batches = torch.tensor(inputs, device=self.device).split(
            _CPU_BATCH if self.device.type == "cpu" else len(inputs)
        )
        with autocast(self.precision, self.device):
            outputs = [self.module(batch) for batch in batches]
        return [torch.cat(parts).float().cpu().numpy() for parts in zip(*outputs, strict=True)]
