"""The precision setting: which number format the encoders and a pretrained language model compute in.

It is no part of a fingerprint and is stored nowhere, so what is made at one precision works at another.
"""

import os
from typing import Literal, cast, get_args

from memcap_ray.core.errors import InputError

Precision = Literal["auto", "fp32", "bf16", "int8"]
PRECISION_VARIABLE = "MEMCAP_PRECISION"


def chosen_precision(precision: str | None = None) -> Precision:
    """Return the given precision, or else the environment's, or else auto."""
    chosen = precision or os.environ.get(PRECISION_VARIABLE) or "auto"
    if chosen not in get_args(Precision):
        what = "the precision" if precision else PRECISION_VARIABLE
        raise InputError(f"{what} cannot be {chosen!r}: it is one of {', '.join(get_args(Precision))}")
    return cast(Precision, chosen)
