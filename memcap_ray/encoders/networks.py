"""The image and text towers as torch modules. Only a tower that runs on torch, or is being converted, needs this file.

Shapes: B images or texts, S the side of an image, H x W feature map, N tokens, M vectors, D width, G whole-image width.
"""

import inspect
import math
from itertools import product
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import digest
from memcap_ray.encoders.base import cell_spans
from memcap_ray.encoders.hub import Checkpoint


def load_model(checkpoint: Checkpoint, model_class: Any) -> Any:
    # Seeded, because a head that the checkpoint lacks (ViT's pooler) is drawn at random and is fingerprinted.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        return checkpoint.load(model_class, dtype=torch.float32).eval()


def weights_digest(module: nn.Module) -> str:
    """Hash a module's weights."""
    tensors = module.state_dict().values()
    # Values alone, in any order: transformers renames parameters between releases.
    return digest(*sorted(digest(tensor.float().contiguous().numpy().tobytes()) for tensor in tensors))


class ImageNetwork(nn.Module):
    """Maps `pixels_B3SS` to `maps_BHWD` and `whole_BD`, and with a `head_grid` to `cells_BMD` too.

    The whole-image vector is SigLIP's pooled one, a class token, or else the map's mean. The cells are those of a grid,
    each pooled by SigLIP's head.
    """

    def __init__(self, checkpoint: Checkpoint, pooled: bool, head_grid: int) -> None:
        super().__init__()
        model = load_model(checkpoint, transformers.AutoModel)
        self.model = getattr(model, "vision_model", model)  # CLIP and SigLIP hold a text tower too
        self.name, self.head_grid = checkpoint.name, head_grid
        self.pooled = pooled and self.model.config.model_type == "siglip_vision_model"
        resizable = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizable else {}
        self.eval()

    def forward(self, pixels_B3SS: Tensor) -> tuple[Tensor, ...]:
        try:
            output = self.model(pixel_values=pixels_B3SS, **self.options)
        except (ValueError, TypeError) as error:
            side = pixels_B3SS.shape[-1]
            raise InputError(f"{self.name} cannot be the backbone for {side} px images: {error}") from None
        hidden = output.last_hidden_state.float()
        if hidden.ndim == 4:
            return hidden.permute(0, 2, 3, 1), hidden.mean((2, 3))
        side = math.isqrt(hidden.shape[1])  # class and register tokens come first, and are fewer than two rows
        maps_BHWD = hidden[:, -side * side :].unflatten(1, (side, side))
        if not self.pooled:
            return maps_BHWD, hidden[:, 0] if hidden.shape[1] > side * side else hidden.mean(1)
        if not self.head_grid:
            return maps_BHWD, output.pooler_output
        spans = cell_spans(side, self.head_grid)
        cells = [self.model.head(maps_BHWD[:, rows, columns].flatten(1, 2)) for rows, columns in product(spans, spans)]
        return maps_BHWD, output.pooler_output, torch.stack(cells, 1)


class TextNetwork(nn.Module):
    """Maps `tokens_BN` to SigLIP's `vectors_BG`.

    The padding cannot be dropped: SigLIP was trained with no mask, computes in those positions, and pools the last.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.model = load_model(checkpoint, transformers.SiglipTextModel)
        self.eval()

    def forward(self, tokens_BN: Tensor) -> tuple[Tensor]:
        *layers, last = self.model.encoder.layers
        hidden_BND = self.model.embeddings(input_ids=tokens_BN)
        for layer in layers:
            hidden_BND = layer(hidden_BND, None)
        # After the last layer's attention, only the pooled position is read.
        hidden_BD = (hidden_BND + last.self_attn(last.layer_norm1(hidden_BND))[0])[:, -1]
        hidden_BD = hidden_BD + last.mlp(last.layer_norm2(hidden_BD))
        return (self.model.head(self.model.final_layer_norm(hidden_BD)),)
