"""From boxes to features: the whole image first, then each box with its vector and phrase.

Shapes: M boxes, D width, H x W feature map, N cells along one side.
"""

import numpy as np
import torch

from memcap_ray.encoders.base import Features, grid_boxes

WHOLE_PHRASE = "whole image"


def pool_boxes(map_DHW: torch.Tensor, boxes_M4: np.ndarray) -> torch.Tensor:
    """The mean of the map over each box, in which a cell counts by the share of it that the box covers."""
    left, top, right, bottom = torch.as_tensor(boxes_M4, dtype=map_DHW.dtype, device=map_DHW.device).T
    rows_MH, columns_MW = _coverage(top, bottom, map_DHW.shape[1]), _coverage(left, right, map_DHW.shape[2])
    return (rows_MH[:, :, None] * columns_MW[:, None]).flatten(1) @ map_DHW.flatten(1).T


def _coverage(start_M: torch.Tensor, end_M: torch.Tensor, cells: int) -> torch.Tensor:
    edges_N = torch.arange(cells, device=start_M.device)
    sliver = 1e-3  # a box with no extent takes the cell that it lies in
    first_M1 = (start_M * cells).clamp(0, cells - sliver)[:, None]
    last_M1 = torch.maximum((end_M * cells)[:, None], first_M1 + sliver)
    overlap_MN = (torch.minimum(last_M1, edges_N + 1) - torch.maximum(first_M1, edges_N)).clamp(min=0)
    return overlap_MN / overlap_MN.sum(1, keepdim=True)


def region_features(
    whole_D: torch.Tensor, vectors_MD: torch.Tensor, boxes_M4: np.ndarray, phrases: list[str]
) -> Features:
    regions_MD = torch.cat([whole_D[None], vectors_MD]).cpu().numpy()
    return Features.of(regions_MD, regions_MD[0], np.concatenate([grid_boxes(1), boxes_M4]), [WHOLE_PHRASE, *phrases])
