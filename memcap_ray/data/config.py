"""Where a run's data comes from."""

from pydantic import Field

from memcap_ray.core.config import Section
from memcap_ray.data.scenes import ScenesConfig


class DataConfig(Section):
    """Where the images come from: `dataset` if it is set, else `source`, else `scenes`."""

    dataset: str | None = None
    """A dataset that is already imported. It is used where it lies."""
    source: str | None = None
    """An annotation file or folder to import, as `memcap data import` does."""
    images: str | None = None
    format: str | None = None
    name: str | None = None
    max_bad_images: int | None = Field(None, ge=0)
    scenes: ScenesConfig | None = None
    """Generate the built-in scenes."""
