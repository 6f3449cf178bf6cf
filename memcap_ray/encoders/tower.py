"""A pretrained captioner's vision tower, which is most of its cost. Its output is stored like any other features.

Shapes: B images, M image tokens, D the language model's width.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from memcap_ray.core.batches import batched
from memcap_ray.core.storage import digest
from memcap_ray.encoders.backbone import Backbone
from memcap_ray.encoders.base import Features, grid_boxes
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.encoders.hub import load_pretrained

_REMAINDER_SCALE = 1024.0


def to_halves(vectors_MD: Tensor) -> Tensor:
    """Features are fp16, whose rounding now and then changes a word. So what it rounds away is kept beside them."""
    rounded_MD = vectors_MD.half()
    return torch.cat([rounded_MD, ((vectors_MD.float() - rounded_MD.float()) * _REMAINDER_SCALE).half()], -1)


def from_halves(halves: Tensor) -> Tensor:
    rounded, remainder = halves.float().chunk(2, -1)
    return rounded + remainder / _REMAINDER_SCALE


class TowerEncoder:
    def __init__(self, config: EncoderConfig, device: str = "cpu") -> None:
        self.pretrained = load_pretrained(str(config.captioner), device)
        self.backbone = Backbone(config.backbone, config.image_size, device)
        self.fingerprint = digest("tower 1", self.pretrained.checksum, self.backbone.fingerprint)

    def image_vectors(self, images: Sequence[Image.Image]) -> np.ndarray:
        return self.backbone(images)[1].half().cpu().numpy()

    @torch.inference_mode()
    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        model, found = self.pretrained.model, []
        # On a CPU a batch is no faster, and the processor enlarges each image on its way.
        for batch in batched(images, 1 if model.device.type == "cpu" else 16):
            pixels = self.pretrained.processor.image_processor(
                images=[[image] for image in batch], return_tensors="pt", **self.pretrained.image_options
            ).to(model.device, model.dtype)
            given = {name: value for name, value in pixels.items() if name.startswith("pixel_")}
            output = model.get_image_features(**given).pooler_output
            found += [to_halves(vectors_MD).cpu().numpy() for vectors_MD in output]
        side = math.isqrt(len(found[0]))
        # A processor that crops shows the model only part of the image, and the grid would then be misplaced.
        whole = not getattr(self.pretrained.processor.image_processor, "do_center_crop", False)
        boxes_M4 = grid_boxes(side) if whole and side * side == len(found[0]) else None
        return [Features.of(*pair, boxes_M4) for pair in zip(found, self.image_vectors(images), strict=True)]
