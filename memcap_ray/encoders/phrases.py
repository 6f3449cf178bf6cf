"""Regions with phrases and no detector: each cell of a grid takes one of the given phrases, by SigLIP's text tower.

Shapes: B images, M regions, D width, P phrases.
"""

import json
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import digest
from memcap_ray.encoders.backbone import Backbone
from memcap_ray.encoders.base import Features, grid_boxes
from memcap_ray.encoders.text import load_text_tower


class PhraseEncoder:
    """Gives the whole image, then the grid's cells, each pooled by SigLIP's own head and so comparable with text."""

    def __init__(self, backbone: Backbone, grid: int, phrases: Sequence[str]) -> None:
        if not backbone.pooled:
            raise InputError(
                f"encoder.phrases needs a SigLIP backbone with its pooled vector, not {backbone.checkpoint.path}"
            )
        self.backbone, self.grid, self.phrases, self.min_side = backbone, grid, phrases, backbone.min_side
        self.boxes_M4 = np.concatenate([grid_boxes(1), grid_boxes(grid)])
        self.fingerprint = digest(f"phrases {grid}", json.dumps(list(phrases)), backbone.fingerprint)

    @cached_property
    def _phrases_PD(self) -> np.ndarray:
        backbone = self.backbone
        vectors_PD = load_text_tower(backbone.checkpoint.name, backbone.device, backbone.precision)(self.phrases)
        centred_PD = vectors_PD - vectors_PD.mean(0)  # or a vague phrase would be nearest to everything
        return centred_PD / np.linalg.norm(centred_PD, axis=1, keepdims=True).clip(min=1e-12)

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        _, whole_BD, cells_BMD = self.backbone(images)
        regions_BMD = np.concatenate([whole_BD[:, None], cells_BMD], 1)
        return [
            Features.of(regions_MD, regions_MD[0], self.boxes_M4, self._retrieve(regions_MD))
            for regions_MD in regions_BMD
        ]

    def _retrieve(self, regions_MD: np.ndarray) -> list[str]:
        """Give each region its best phrase that no earlier region has taken.

        Every cell's vector also reflects the whole scene, so without this most cells would get the same phrase.
        """
        chosen: list[int] = []
        for ranked_P in np.argsort(-(regions_MD @ self._phrases_PD.T), axis=1):
            chosen.append(next((phrase for phrase in ranked_P if phrase not in chosen), ranked_P[0]))
        return [self.phrases[phrase] for phrase in chosen]
