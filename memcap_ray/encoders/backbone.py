"""A Hugging Face vision model as a backbone, and regions pooled from its feature map: on a grid, or over boxes.

Shapes: B images, M regions, D width, H x W feature map, N cells along one side.
"""

import inspect
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors import SafetensorError

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import digest
from memcap_ray.encoders.base import Features, grid_boxes
from memcap_ray.encoders.precision import AUTO, autocast, convert_encoder, draft_side, resolve_precision

_CPU_BATCH = 4
"""A larger batch's activations do not stay in a CPU's cache."""


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Silence transformers' logging, and turn a failure to load into an InputError."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load the Hugging Face model {name}: {str(error).strip().splitlines()[0]}") from None


def weights_digest(module: torch.nn.Module) -> str:
    """Hash a module's weights."""
    tensors = sorted(module.state_dict().items())
    # Values alone, in any order: transformers renames parameters between releases.
    return digest(*sorted(digest(tensor.float().contiguous().numpy().tobytes()) for _, tensor in tensors))


class Backbone:
    """Maps images to a feature map and a whole-image vector."""

    def __init__(
        self, name: str, image_size: int, device: str = "cpu", precision: str | None = None, pooled: bool = True
    ) -> None:
        self.name, self.image_size, self.device = name, image_size, torch.device(device)
        self.precision = resolve_precision(precision, self.device, AUTO.get(name, ()))
        self.min_side = draft_side(self.precision, image_size)
        # Seeded, because a head that the checkpoint lacks (ViT's pooler) is drawn at random and is fingerprinted.
        with hub_errors(name), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
            processor = transformers.AutoImageProcessor.from_pretrained(name)
        self.model = getattr(model, "vision_model", model).eval()  # CLIP and SigLIP hold a text tower too
        settings = getattr(processor, "data_config", None) or {"mean": processor.image_mean, "std": processor.image_std}
        self.mean, self.std = (np.array(settings[key], np.float32) for key in ("mean", "std"))
        self.pooled = pooled and self.model.config.model_type == "siglip_vision_model"
        """Whether the image's vector comes from a pooling head that was trained to match the text tower."""
        preprocessing = json.dumps([image_size, self.mean.tolist(), self.std.tolist(), *["pooled"] * self.pooled])
        self.fingerprint = digest(weights_digest(self.model), preprocessing)
        resizable = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizable else {}
        convert_encoder(self.model, self.precision)
        self.model.to(self.device)

    @torch.inference_mode()
    def __call__(self, images: Sequence[Image.Image]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `maps_BDHW` and `whole_BD`: SigLIP's pooled vector, a class token, or else the map's mean."""
        size = (self.image_size, self.image_size)
        pixels_BHW3 = np.stack([np.asarray(image.resize(size, Image.Resampling.BICUBIC)) for image in images])
        scaled = torch.from_numpy((pixels_BHW3.astype(np.float32) / 255 - self.mean) / self.std)
        parts = (
            scaled.permute(0, 3, 1, 2).to(self.device).split(_CPU_BATCH if self.device.type == "cpu" else len(images))
        )
        try:
            with autocast(self.precision, self.device):
                outputs = [self.model(pixel_values=part, **self.options) for part in parts]
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.name} cannot be the backbone for {self.image_size} px images: {error}") from None
        hidden = torch.cat([output.last_hidden_state for output in outputs]).float()
        if hidden.ndim == 4:
            return hidden, hidden.mean((2, 3))
        side = math.isqrt(hidden.shape[1])  # class and register tokens come first, and are fewer than two rows
        maps_BDHW = hidden[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        if self.pooled:
            return maps_BDHW, torch.cat([output.pooler_output for output in outputs]).float()
        return maps_BDHW, hidden[:, 0] if hidden.shape[1] > side * side else maps_BDHW.mean((2, 3))


class GridEncoder:
    """Gives the whole image as the first region, then the grid's cells in reading order."""

    def __init__(self, backbone: Backbone, grid: int) -> None:
        self.backbone, self.grid, self.min_side = backbone, grid, backbone.min_side
        self.boxes_M4 = np.concatenate([grid_boxes(1), grid_boxes(grid)])
        self.fingerprint = digest(f"grid {grid}", self.backbone.fingerprint)

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        maps_BDHW, whole_BD = self.backbone(images)
        cells_BMD = torch.nn.functional.adaptive_avg_pool2d(maps_BDHW, self.grid).flatten(2).transpose(1, 2)
        regions_BMD = torch.cat([whole_BD[:, None], cells_BMD], 1).cpu().numpy()
        return [Features.of(regions_MD, regions_MD[0], self.boxes_M4) for regions_MD in regions_BMD]


WHOLE_PHRASE = "whole image"


def pool_boxes(map_DHW: torch.Tensor, boxes_M4: np.ndarray) -> torch.Tensor:
    """Average the feature map over each box, weighting each cell by its overlap with the box."""
    left, top, right, bottom = torch.as_tensor(boxes_M4, dtype=map_DHW.dtype, device=map_DHW.device).T
    rows_MH, columns_MW = _cell_weights(top, bottom, map_DHW.shape[1]), _cell_weights(left, right, map_DHW.shape[2])
    return (rows_MH[:, :, None] * columns_MW[:, None]).flatten(1) @ map_DHW.flatten(1).T


def _cell_weights(start_M: torch.Tensor, end_M: torch.Tensor, cells: int) -> torch.Tensor:
    edges_N = torch.arange(cells, device=start_M.device)
    sliver = 1e-3  # a box with no extent takes the cell that it lies in
    first_M1 = (start_M * cells).clamp(0, cells - sliver)[:, None]
    last_M1 = torch.maximum((end_M * cells)[:, None], first_M1 + sliver)
    overlap_MN = (torch.minimum(last_M1, edges_N + 1) - torch.maximum(first_M1, edges_N)).clamp(min=0)
    return overlap_MN / overlap_MN.sum(1, keepdim=True)


def region_features(
    whole_D: torch.Tensor, vectors_MD: torch.Tensor, boxes_M4: np.ndarray, phrases: list[str]
) -> Features:
    """Make features with the whole image as the first region, followed by the boxes."""
    regions_MD = torch.cat([whole_D[None], vectors_MD]).cpu().numpy()
    return Features.of(regions_MD, regions_MD[0], np.concatenate([grid_boxes(1), boxes_M4]), [WHOLE_PHRASE, *phrases])
