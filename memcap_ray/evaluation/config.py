"""The settings of tuning and evaluation."""

from typing import Annotated

from pydantic import Field

from memcap_ray.core.config import Section
from memcap_ray.memory.settings import Consensus, KeyRecipe


class TuneConfig(Section):
    """The values that tuning tries, one setting at a time. Weight 0 is always among them."""

    enabled: bool = True
    images: int = Field(1000, ge=2)
    """Tune on at most this many images of each dataset."""
    weights: tuple[Annotated[float, Field(ge=0, le=1)], ...] = (0.2, 0.4, 0.6, 0.8, 0.99)
    temperatures: tuple[Annotated[float, Field(gt=0)], ...] = (0.03, 0.1, 0.3, 1.0)
    ks: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = (8, 32, 64)
    gate: bool = True
    """Also try a weight that depends on the neighbours. False keeps the paper's fixed one."""
    consensus: tuple[Consensus, ...] | None = None
    """The votes to try. By default the usual ones or, with `gate` off, none, since the paper has no vote."""
    nearest_images: tuple[Annotated[int, Field(ge=1, le=1024)] | None, ...] | None = Field(None, min_length=1)
    """The searches to try; null is the whole bank. By default the bank's own and, with `gate`, null, 16 and 64."""
    keys: tuple[KeyRecipe, ...] = ()
    """Key recipes to compare with the bank's own, on a sample of it. The bank is rebuilt if another wins."""
    key_sample: int = Field(500, ge=2)
    key_images: int = Field(200, ge=2)
    """The comparison's size: images of the bank, and of each dataset's split."""


class EvaluateConfig(Section):
    split: str = "test"
    images: int | None = Field(None, ge=2)
    meteor: bool = True
    """METEOR takes about 20 s and 1.5 GB to start."""
