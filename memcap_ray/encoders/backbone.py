"""Any Hugging Face vision model, as a function from images to a feature map and a whole-image vector.

Shapes: B images, D width, H x W feature map, T tokens.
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

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import digest


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Load from the hub quietly, and turn its failures into one message."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the Hugging Face model {name}: {str(error).strip().splitlines()[0]}") from None


def weights_digest(module: torch.nn.Module) -> str:
    tensors = sorted(module.state_dict().items())
    # Values alone, in any order: transformers renames parameters between releases.
    return digest(*sorted(digest(tensor.float().contiguous().numpy().tobytes()) for _, tensor in tensors))


class Backbone:
    def __init__(self, name: str, image_size: int, device: str = "cpu") -> None:
        # Seeded, because a head that the checkpoint lacks (ViT's pooler) is drawn at random and is fingerprinted.
        with loading(name), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
            processor = transformers.AutoImageProcessor.from_pretrained(name)
        self.model = getattr(model, "vision_model", model).eval()  # CLIP and SigLIP hold a text tower too
        self.name, self.image_size, self.device = name, image_size, torch.device(device)
        settings = getattr(processor, "data_config", None) or {"mean": processor.image_mean, "std": processor.image_std}
        self.mean, self.std = (np.array(settings[key], np.float32) for key in ("mean", "std"))
        preprocessing = json.dumps([image_size, self.mean.tolist(), self.std.tolist()])
        self.fingerprint = digest(weights_digest(self.model), preprocessing)
        resizable = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizable else {}
        self.model.to(self.device)

    @torch.inference_mode()
    def __call__(self, images: Sequence[Image.Image]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `maps_BDHW` and `whole_BD`: the class token where there is one, or else the map's mean."""
        size = (self.image_size, self.image_size)
        pixels_BHW3 = np.stack([np.asarray(image.resize(size, Image.Resampling.BICUBIC)) for image in images])
        scaled = torch.from_numpy((pixels_BHW3.astype(np.float32) / 255 - self.mean) / self.std)
        try:
            with torch.autocast("cuda", torch.bfloat16, enabled=self.device.type == "cuda"):
                output = self.model(pixel_values=scaled.permute(0, 3, 1, 2).to(self.device), **self.options)
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.name} cannot be the backbone for {self.image_size} px images: {error}") from None
        hidden = output.last_hidden_state.float()
        if hidden.ndim == 4:
            return hidden, hidden.mean((2, 3))
        side = math.isqrt(hidden.shape[1])  # class and register tokens come first, and are fewer than two rows
        maps_BDHW = hidden[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        return maps_BDHW, hidden[:, 0] if hidden.shape[1] > side * side else maps_BDHW.mean((2, 3))
