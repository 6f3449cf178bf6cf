"""A Hugging Face vision model as a backbone, and regions pooled from its feature map: on a grid, or over boxes.

Once the model has been converted for the CPU, nothing here imports torch or transformers.

Shapes: B images, S the side of an image, M regions, D width, H x W feature map, N cells along one side.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from memcap_ray.core.cache import remembered
from memcap_ray.core.precision import chosen_precision
from memcap_ray.core.storage import digest
from memcap_ray.core.threads import map_ahead
from memcap_ray.encoders.base import Features, cell_spans, draft_side, grid_boxes, probe_images
from memcap_ray.encoders.hub import find_checkpoint
from memcap_ray.encoders.runtimes.base import Network, Runner
from memcap_ray.encoders.runtimes.choice import load_runner, network_folder

if TYPE_CHECKING:
    from memcap_ray.encoders.networks import ImageNetwork


class Backbone:
    """Maps images to a feature map and a whole-image vector. Its fingerprint is known before its weights are loaded."""

    def __init__(
        self,
        name: str,
        image_size: int,
        device: str = "cpu",
        precision: str | None = None,
        pooled: bool = True,
        head_grid: int = 0,
    ) -> None:
        self.checkpoint = find_checkpoint(name)
        self.image_size = image_size
        self.device = device
        self.precision = chosen_precision(precision)
        self.min_side = draft_side(self.precision, image_size)
        self._options = pooled, head_grid
        self._folder = network_folder("image", self.checkpoint.identity, image_size, *self._options)
        about = remembered(self._folder / "about.json", self._describe)
        self.mean = np.array(about["mean"], np.float32)
        self.std = np.array(about["std"], np.float32)
        self.pooled: bool = about["pooled"]
        """Whether the image's vector comes from a pooling head that was trained to match the text tower."""
        pooling = ["pooled"] if self.pooled else []
        preprocessing = json.dumps([image_size, self.mean.tolist(), self.std.tolist(), *pooling])
        self.fingerprint = digest(about["weights"], preprocessing)

    @cached_property
    def _module(self) -> "ImageNetwork":
        from memcap_ray.encoders.networks import ImageNetwork

        return ImageNetwork(self.checkpoint, *self._options)

    def _describe(self) -> dict[str, Any]:
        from transformers import AutoImageProcessor

        from memcap_ray.encoders.networks import weights_digest

        about = {"weights": weights_digest(self._module.model), "pooled": self._module.pooled}
        processor = self.checkpoint.load(AutoImageProcessor)
        scaling = getattr(processor, "data_config", None) or {"mean": processor.image_mean, "std": processor.image_std}
        return about | {key: scaling[key] for key in ("mean", "std")}

    @cached_property
    def runner(self) -> Runner:
        network = Network(
            self.checkpoint.path, self._folder, lambda: self._module, lambda: self._pixels(probe_images())
        )
        runner = load_runner(network, self.device, self.precision)
        vars(self).pop("_module", None)  # a converted network has no more use for it
        return runner

    def _pixels(self, images: Sequence[Image.Image]) -> np.ndarray:
        def resize(image: Image.Image) -> np.ndarray:
            return np.asarray(image.resize((self.image_size, self.image_size), Image.Resampling.BICUBIC))

        pixels_BSS3 = np.stack(list(map_ahead(resize, images)))
        pixels_B3SS = pixels_BSS3.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        return (pixels_B3SS / 255 - self.mean.reshape(-1, 1, 1)) / self.std.reshape(-1, 1, 1)

    def __call__(self, images: Sequence[Image.Image]) -> list[np.ndarray]:
        """Return `maps_BHWD`, `whole_BD` and, with a `head_grid`, its cells as SigLIP's head pools them."""
        return self.runner(self._pixels(images))


class GridEncoder:
    """Gives the whole image as the first region, then the grid's cells in reading order."""

    def __init__(self, backbone: Backbone, grid: int) -> None:
        self.backbone, self.grid, self.min_side = backbone, grid, backbone.min_side
        self.boxes_M4 = np.concatenate([grid_boxes(1), grid_boxes(grid)])
        self.fingerprint = digest(f"grid {grid}", self.backbone.fingerprint)

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        maps_BHWD, whole_BD = self.backbone(images)
        spans = product(*(cell_spans(side, self.grid) for side in maps_BHWD.shape[1:3]))
        regions_BMD = np.stack([whole_BD, *(maps_BHWD[:, rows, columns].mean((1, 2)) for rows, columns in spans)], 1)
        return [Features.of(regions_MD, regions_MD[0], self.boxes_M4) for regions_MD in regions_BMD]


WHOLE_PHRASE = "whole image"


def pool_boxes(map_HWD: np.ndarray, boxes_M4: np.ndarray) -> np.ndarray:
    """Average the feature map over each box, weighting each cell by its overlap with the box."""
    height, width, _ = map_HWD.shape
    left, top, right, bottom = np.asarray(boxes_M4, np.float32).T
    rows_MH = _cell_weights(top, bottom, height)
    columns_MW = _cell_weights(left, right, width)
    return np.tensordot(rows_MH[:, :, None] * columns_MW[:, None], map_HWD)


def _cell_weights(start_M: np.ndarray, end_M: np.ndarray, cells: int) -> np.ndarray:
    edges_N = np.arange(cells, dtype=np.float32)
    sliver = 1e-3  # a box with no extent takes the cell that it lies in
    first_M1 = (start_M * cells).clip(0, cells - sliver)[:, None]
    last_M1 = np.maximum((end_M * cells)[:, None], first_M1 + sliver)
    overlap_MN = (np.minimum(last_M1, edges_N + 1) - np.maximum(first_M1, edges_N)).clip(min=0)
    return overlap_MN / overlap_MN.sum(1, keepdims=True)


def region_features(whole_D: np.ndarray, vectors_MD: np.ndarray, boxes_M4: np.ndarray, phrases: list[str]) -> Features:
    """Make features with the whole image as the first region, followed by the boxes."""
    regions_MD = np.concatenate([whole_D[None], vectors_MD])
    return Features.of(regions_MD, regions_MD[0], np.concatenate([grid_boxes(1), boxes_M4]), [WHOLE_PHRASE, *phrases])
