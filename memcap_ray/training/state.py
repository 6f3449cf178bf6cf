"""What a training worker holds: its place among the workers, and a stage's weights, optimiser and checkpoint."""

import copy
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import safetensors.torch
import torch
from pydantic import BaseModel
from torch import distributed, nn

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.encoders.precision import autocast, resolve_precision
from memcap_ray.models.decoder import TrainableDecoder
from memcap_ray.models.lstm import AttentionLstm
from memcap_ray.training.config import StageConfig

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

    def autocast(self, precision: str = "auto", suits_cpu_bf16: bool = False) -> torch.autocast:
        """Return the context of a forward pass. On a CPU, `auto` is bf16 only for a step that suits it."""
        asked = "auto" if precision == "int8" else precision  # int8 is for inference
        return autocast(resolve_precision(asked, self.device, suits_cpu_bf16), self.device)


def suits_cpu_bf16(decoder: TrainableDecoder) -> bool:
    """Whether its XE step is mostly large matrix products. Small ones are no quicker in bf16."""
    return isinstance(decoder, AttentionLstm) and decoder.context_width >= 512


class StageProgress(BaseModel):
    step: int = 0
    best_score: float = -1.0
    """The highest validation CIDEr times its captions' `soundness`. The next two fields are of that epoch."""
    best_cider: float = -1.0
    best_epoch: int = 0
    sums: dict[str, float] = {}
    """The loss and counts, summed over the epoch so far."""
    dead_steps: int = 0
    """Consecutive SCST steps in which every advantage was zero."""
    curve: list[dict[str, Any]] = []


class TrainingState:
    def __init__(self, decoder: TrainableDecoder, config: StageConfig, steps_per_epoch: int) -> None:
        self.decoder, self.config, self.steps_per_epoch = decoder, config, steps_per_epoch
        self.average = copy.deepcopy(decoder).eval().requires_grad_(False)
        self.best = copy.deepcopy(self.average).cpu()
        self.position = StageProgress()
        matrices = [parameter for parameter in decoder.parameters() if parameter.ndim > 1]
        vectors = [parameter for parameter in decoder.parameters() if parameter.ndim <= 1]
        groups = [{"params": matrices, "weight_decay": config.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        self.optimiser = torch.optim.AdamW(groups, config.learning_rate, betas=(0.9, 0.99), fused=True)

    def learning_rate(self) -> float:
        """Return this step's rate: linear warm-up, then cosine decay."""
        config = self.config
        steps = config.epochs * self.steps_per_epoch
        rising = (self.position.step + 1) / max(1, config.warmup * steps)
        falling = (1 + math.cos(math.pi * self.position.step / steps)) / 2
        return config.learning_rate * min(rising, config.final_rate + (1 - config.final_rate) * falling)

    def update(self) -> None:
        """Clip the gradients, step the optimiser, and update the moving average of the weights."""
        torch.nn.utils.clip_grad_norm_(self.decoder.parameters(), self.config.clip_norm)
        for group in self.optimiser.param_groups:
            group["lr"] = self.learning_rate()
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.position.step += 1
        # The window grows with the run at first, so that the average soon forgets where it began.
        window = max(1, min(self.config.average_epochs * self.steps_per_epoch, self.position.step / 5))
        for averaged, current in zip(self.average.parameters(), self.decoder.parameters(), strict=True):
            averaged.lerp_(current.detach(), 1 / window)

    def _modules(self) -> torch.nn.ModuleDict:
        return torch.nn.ModuleDict({"current": self.decoder, "average": self.average, "best": self.best})

    def save(self, file: Location) -> None:
        tensors = {f"weights/{name}": tensor for name, tensor in self._modules().state_dict().items()}
        for index, moments in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{name}": tensor for name, tensor in moments.items()}
        tensors["position"] = torch.frombuffer(bytearray(self.position.model_dump_json().encode()), dtype=torch.uint8)
        file.write_bytes(safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))

    def restore(self, file: Location) -> None:
        try:
            self._load(safetensors.torch.load(file.read_bytes()))
        except (safetensors.SafetensorError, ValueError, LookupError, RuntimeError) as error:
            reason = " ".join(str(error).split())[:200]
            raise InputError(
                f"cannot resume from {file} ({reason}). If it is damaged, delete it to train that stage from its start"
            ) from None

    def _load(self, tensors: dict[str, torch.Tensor]) -> None:
        self.position = StageProgress.model_validate_json(tensors.pop("position").numpy().tobytes())
        weights: dict[str, torch.Tensor] = {}
        moments: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            kind, *names = key.split("/")
            if kind == "weights":
                weights[names[0]] = tensor
            else:
                moments.setdefault(int(names[0]), {})[names[1]] = tensor
        self._modules().load_state_dict(weights)
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": moments})
