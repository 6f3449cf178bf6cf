"""The precision setting: which number format the encoders and a pretrained language model compute in.

It is no part of a fingerprint and is stored nowhere, so what is made at one precision works at another. A command or a
run sets it in the environment, where every model that it loads finds it, and from where Ray's workers are given it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def default_precision(precision: str | None) -> Iterator[None]:
    """Make this the precision of the models and workers that start inside the block. None changes nothing."""
    before = os.environ.get(PRECISION_VARIABLE)
    os.environ[PRECISION_VARIABLE] = chosen_precision(precision)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(PRECISION_VARIABLE, None)
        else:
            os.environ[PRECISION_VARIABLE] = before
