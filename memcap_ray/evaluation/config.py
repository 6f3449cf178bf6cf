"""The settings of evaluation."""

from pydantic import Field

from memcap_ray.core.config import Section


class EvaluateConfig(Section):
    split: str = "test"
    images: int | None = Field(None, ge=2)
    meteor: bool = True
    """METEOR takes about 20 s and 1.5 GB to start."""
