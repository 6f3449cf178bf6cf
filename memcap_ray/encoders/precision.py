"""The precision that torch computes in: for training, on a GPU, and for a pretrained language model."""

from functools import cache

import torch

from memcap_ray.core.cpu import has_bf16
from memcap_ray.core.errors import InputError
from memcap_ray.core.precision import Precision, chosen_precision
from memcap_ray.core.progress import log


def resolve_precision(precision: str | None, device: torch.device, suits_cpu_bf16: bool = False) -> Precision:
    """Return fp32 or bf16. `auto` is bf16 on a GPU that has it, and on such a CPU for work that suits it.

    torch runs nothing in int8, which is for converted encoders. Beside them it computes in float32.
    """
    chosen, is_native = chosen_precision(precision), _has_bf16(device)
    if chosen == "auto":
        return "bf16" if is_native and (device.type != "cpu" or suits_cpu_bf16) else "fp32"
    if chosen == "int8" and device.type != "cpu":
        raise InputError(f"the precision int8 is for CPUs: on the device {device}, use bf16 or fp32")
    if chosen == "bf16" and not is_native:
        _warn_of_emulation(device.type)
    return "bf16" if chosen == "bf16" else "fp32"


def native_precisions(device: torch.device) -> list[Precision]:
    """Return the precisions below fp32 that the device has instructions for, the more exact first."""
    native: list[Precision] = ["bf16"] if _has_bf16(device) else []
    return [*native, "int8"] if device.type == "cpu" else native


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and has_bf16()


@cache
def _warn_of_emulation(device: str) -> None:
    log.warning("Warning: memcap finds no bf16 instructions on this %s device, so bf16 may be slower than fp32", device)


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    """Return the context to call a float32 model in."""
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")
