"""The settings of evaluation."""

from typing import Annotated

from pydantic import Field

from memcap_ray.core.config import Section


class EvaluateConfig(Section):
    split: str = "test"
    images: int | None = Field(None, ge=2)
    meteor: bool = True
    """METEOR takes about 20 s and 1.5 GB to start."""
    bank_fractions: tuple[Annotated[float, Field(gt=0, le=1)], ...] = ()
    """Also score these shares of the bank, and plot the score against its size in the report and in MLflow."""
