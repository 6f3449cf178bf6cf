"""Running a model in bf16 or int8, and what `auto` picks.

Shapes: R rows (tokens), I input width, O output width, G channels that are rotated together.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from memcap_ray.core.errors import InputError
from memcap_ray.core.precision import Precision, chosen_precision
from memcap_ray.core.progress import log
from memcap_ray.encoders.torch_internals import ZERO_POINT, fp16_product, int8_product

Choices = Sequence[tuple[Precision, str]]
"""Precisions in order of preference, each with the CPU instructions that make it quicker than float32."""

BF16: Choices = [("bf16", "avx512_bf16")]
AUTO: dict[str, Choices] = {
    "facebook/dinov2-small": [*BF16, ("int8", "avx512_vnni"), ("int8", "avx_vnni")],
    "google/siglip2-base-patch16-224": [*BF16, ("int8", "avx2")],
    "HuggingFaceTB/SmolVLM-256M-Instruct": [("int8", "avx2")],
}
"""What `auto` may pick on a CPU. The int8 choices have been scored; bf16 is listed for its near-equal vectors."""


def resolve_precision(precision: str | None, device: torch.device, on_cpu: Choices = ()) -> Precision:
    """Return fp32, bf16 or int8. `auto` is bf16 on a GPU that has it, and the first of `on_cpu` that a CPU has."""
    chosen, native = chosen_precision(precision), native_precisions(device)
    if chosen == "auto":
        quick = native if device.type == "cuda" else [one for one, needs in on_cpu if one in native and _has(needs)]
        return quick[0] if quick else "fp32"
    if chosen == "int8" and chosen not in native:
        raise InputError(f"the precision int8 needs an x86 CPU with AVX2, and this {device.type} device is not one")
    if chosen == "bf16" and chosen not in native:
        _warn_of_emulation(device.type)
    return chosen


def native_precisions(device: torch.device) -> list[Precision]:
    """Return the precisions below fp32 that the device has instructions for, the more exact first."""
    if device.type == "cuda":
        return ["bf16"] if torch.cuda.is_bf16_supported(including_emulation=False) else []
    least: Choices = [*BF16, ("int8", "avx2")] if device.type == "cpu" else []
    return [precision for precision, needs in least if _has(needs)]


def _has(instructions: str) -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get(instructions))


@cache
def _warn_of_emulation(device: str) -> None:
    log.warning("Warning: memcap finds no bf16 instructions on this %s device, so bf16 may be slower than fp32", device)


def draft_side(precision: Precision, image_size: int) -> int | None:
    """Return `load_image`'s `min_side` for a model that sees this size. fp32, the reference, reads every pixel."""
    return None if precision == "fp32" else 2 * image_size


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    """Return the context to call a model in, after `convert_encoder`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")


def convert_encoder(model: nn.Module, precision: Precision) -> None:
    """Convert a vision model in place. Fingerprint its weights first."""
    from transformers.activations import GELUTanh  # training needs this file, and not transformers

    if precision == "int8":
        _replace(model, lambda layer: Int8Linear(layer) if type(layer) is nn.Linear else layer)
        # On a CPU the exact GELU is three times as quick as this approximation of it, and within 0.0005.
        _replace(model, lambda layer: nn.GELU() if isinstance(layer, GELUTanh) else layer)
    elif precision == "bf16":  # or autocast would convert the weights at every call
        _replace(model, lambda layer: layer.bfloat16() if type(layer) is nn.Linear else layer)


def _replace(model: nn.Module, convert: Callable[[nn.Module], nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            setattr(parent, name, convert(child))


class Fp16Linear(nn.Module):
    """A linear layer with fp16 weights. A decoding step has few rows, so its cost is in reading the weights."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.product = fp16_product(linear.weight.detach(), linear.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.product(inputs)


class Int8Linear(nn.Module):
    """A linear layer in int8, with a scale for each output channel and for each input row.

    A scale for the whole input would make a row depend on the others. A few channels of a transformer's activations
    are far larger than the rest, and would leave those few levels, so inputs and weights are first rotated by one
    Hadamard matrix, as in QuaRot. That spreads the outliers and leaves the product as it was.
    """

    ROTATED = 32

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias  # some models read these without calling the layer
        self.rotation_GG = _hadamard(math.gcd(linear.in_features, self.ROTATED))
        # Without VNNI, the kernel adds pairs of products in 16 bits, which 8-bit weights would overflow.
        weight_OI, scale_O1 = self._rotate(linear.weight.detach(), levels=63)
        self.product = int8_product(weight_OI.div_(scale_O1).round_().to(torch.int8), scale_O1[:, 0])
        self.bias_O = torch.zeros(linear.out_features) if linear.bias is None else linear.bias.detach()
        # Adding 2 ** 23 rounds a float32 to a whole number, which is then its lowest byte.
        self.offset = torch.tensor(2.0**23 + ZERO_POINT)

    def _rotate(self, rows_RI: Tensor, levels: int) -> tuple[Tensor, Tensor]:
        """Return the rotated rows, and the scales that fit them into this many levels on each side of zero."""
        rotated_RI = (rows_RI.reshape(-1, len(self.rotation_GG)) @ self.rotation_GG).view(rows_RI.shape)
        largest_R1 = torch.maximum(rotated_RI.amax(1, keepdim=True), -rotated_RI.amin(1, keepdim=True))
        return rotated_RI, largest_R1.clamp_(min=1e-30) / levels

    def forward(self, inputs: Tensor) -> Tensor:
        rows_RI, scale_R1 = self._rotate(inputs.flatten(0, -2), levels=127)
        torch.addcmul(self.offset, rows_RI, 1 / scale_R1, out=rows_RI)
        product_RO = self.product(rows_RI.view(torch.int32).to(torch.uint8))
        return torch.addcmul(self.bias_O, product_RO, scale_R1, out=product_RO).unflatten(0, inputs.shape[:-1])


def _hadamard(size: int) -> Tensor:
    """Return an orthogonal matrix whose entries are all equally large. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    # With random signs, a row of equal values is spread too, and not gathered into one channel.
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return matrix * signs / math.sqrt(size)
