"""Choosing an encoder."""

from typing import Literal

from pydantic import Field

from memcap_ray.core.config import Section
from memcap_ray.encoders.base import Encoder


class EncoderConfig(Section):
    kind: Literal["grid", "builtin"] = "grid"
    backbone: str = "facebook/dinov2-small"
    """A Hugging Face vision model, by name or folder."""
    image_size: int = Field(224, ge=16, le=2048)
    """Images are resized to this square, whole: nothing is cropped away."""
    grid: int = Field(4, ge=1, le=64)
    """The backbone's feature map is pooled to `grid` x `grid` regions."""


def load_encoder(config: EncoderConfig, device: str = "cpu") -> Encoder:
    # Imported on demand: transformers takes seconds to load, and the built-in encoder does without it.
    if config.kind == "builtin":
        from memcap_ray.encoders.builtin import BuiltinEncoder

        return BuiltinEncoder()
    from memcap_ray.encoders.grid import GridEncoder

    return GridEncoder(config.backbone, config.image_size, config.grid, device)
