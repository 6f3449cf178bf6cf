"""Grid regions from a vision backbone: the whole image first, then the cells in reading order."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from memcap_ray.core.storage import digest
from memcap_ray.encoders.backbone import Backbone
from memcap_ray.encoders.base import Features, grid_boxes


class GridEncoder:
    def __init__(self, backbone: str, image_size: int, grid: int, device: str = "cpu") -> None:
        self.backbone, self.grid = Backbone(backbone, image_size, device), grid
        self.boxes_M4 = np.concatenate([grid_boxes(1), grid_boxes(grid)])
        self.fingerprint = digest(f"grid {grid}", self.backbone.fingerprint)

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        maps_BDHW, whole_BD = self.backbone(images)
        cells_BMD = torch.nn.functional.adaptive_avg_pool2d(maps_BDHW, self.grid).flatten(2).transpose(1, 2)
        regions_BMD = torch.cat([whole_BD[:, None], cells_BMD], 1).cpu().numpy()
        return [Features.of(regions_MD, regions_MD[0], self.boxes_M4) for regions_MD in regions_BMD]
