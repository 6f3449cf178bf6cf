"""The torch.distributed operations that training needs. With one worker they do nothing."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import distributed, nn

T = TypeVar("T")


class Workers:
    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        joined = distributed.is_initialized()
        self.rank, self.count = (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)

    def parallel(self, module: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(module) if self.count > 1 else module

    def total(self, values: Mapping[str, float]) -> dict[str, float]:
        """Sum each value over the workers (all-reduce)."""
        summed = torch.tensor(list(values.values()), dtype=torch.float64, device=self.device)
        if self.count > 1:
            distributed.all_reduce(summed)
        return dict(zip(values, summed.tolist(), strict=True))

    def gather(self, value: T) -> list[T]:
        """Return every worker's value, by rank (all-gather)."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def autocast(self) -> torch.autocast:
        return torch.autocast(
            self.device.type, torch.bfloat16, self.device.type == "cuda" and torch.cuda.is_bf16_supported()
        )
