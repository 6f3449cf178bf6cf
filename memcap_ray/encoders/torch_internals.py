"""Two x86 matrix kernels that torch has, but offers through no public API that is not deprecated.

`pyproject.toml` caps torch's version for this file's sake. `tests/encoders/test_precision.py` checks both.

Shapes: R rows, I input width, O output width.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]
"""Takes `rows_RI`, and returns their product with the packed weights in float32."""

ZERO_POINT = 128


def int8_product(weight_OI: Tensor, scale_O: Tensor) -> Product:
    """Pack int8 weights for oneDNN. The rows are uint8, offset by `ZERO_POINT`: the kernel is slower on signed ones."""
    packed, zeros_O = torch.ops.onednn.qlinear_prepack(weight_OI, None), torch.zeros(len(scale_O), dtype=torch.int64)
    plain_output: tuple = None, 1.0, 0, torch.float32, "none", [], ""  # no bias, requantization or activation
    return lambda rows_RI: torch.ops.onednn.qlinear_pointwise(
        rows_RI, 1.0, ZERO_POINT, packed, scale_O, zeros_O, *plain_output
    )


def fp16_product(weight_OI: Tensor, bias_O: Tensor | None) -> Product:
    """Pack weights in fp16 for FBGEMM. The rows, which may have more axes, and all the arithmetic are float32."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight_OI, bias_O)
    return lambda rows_RI: torch.ops.quantized.linear_dynamic_fp16(rows_RI, packed)
