"""Loading a pretrained image-text-to-text model, and its vision tower as an encoder.

The encoder and the decoder share one loaded copy. The tower is most of the model's cost, so its output is stored like
any other features.

Shapes: B images, S the side of an image, M image tokens, D the language model's width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers
from huggingface_hub.utils import disable_progress_bars
from PIL import Image
from torch import Tensor, nn

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.precision import Precision
from memcap_ray.core.storage import digest
from memcap_ray.encoders.backbone import Backbone
from memcap_ray.encoders.base import Features, draft_side, grid_boxes, probe_images
from memcap_ray.encoders.hub import Checkpoint, files_checksum, find_checkpoint, hub_errors
from memcap_ray.encoders.precision import resolve_precision
from memcap_ray.encoders.runtimes.base import Network
from memcap_ray.encoders.runtimes.choice import load_runner, network_folder

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "idefics3": {"do_image_splitting": False},
    "smolvlm": {"do_image_splitting": False},
    "llava": {},
}
"""The supported architectures, with their processors' options.

Each gives a causal language model a fixed number of image tokens. Splitting would encode 17 tiles of each image.
"""
LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen3")
_BATCH_IMAGES = 16
_FILES = (".json", ".safetensors", ".txt", ".model", ".jinja")


@dataclass(frozen=True, eq=False)
class Pretrained:
    name: str
    """An absolute folder, or NAME@REVISION with the revision that was found."""
    checksum: str
    """A hash of its weights, tokenizer and settings, so a revision that changes none of them has the same one."""
    model: Any
    processor: Any
    precision: Precision

    @property
    def image_options(self) -> dict[str, Any]:
        return ARCHITECTURES[self.model.config.model_type]

    def chat(self, prompt: str, answer: str | None = None) -> str:
        """Apply the model's chat template to an image, a prompt and optionally an answer."""
        turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
        turns += [] if answer is None else [{"role": "assistant", "content": [{"type": "text", "text": answer}]}]
        with hub_errors(self.name):
            return str(self.processor.apply_chat_template(turns, add_generation_prompt=answer is None))

    def inputs(self, image: Image.Image, prompt: str) -> Any:
        """Return the inputs that transformers' `generate` takes for this image and prompt."""
        text, start = self.chat(prompt), self.processor.tokenizer.bos_token
        has_start = bool(start and text.startswith(start))
        return self.processor(
            text=[text], images=[[image]], add_special_tokens=not has_start, return_tensors="pt", **self.image_options
        )


def load_pretrained(name: str, device: str = "cpu", precision: str | None = None) -> Pretrained:
    """Load a model by name or folder."""
    resolved = resolve_precision(precision, torch.device(device))
    return _load(*_find(name), "cuda" if device == "cuda:0" else device, resolved)


@lru_cache
def _find(name: str) -> tuple[str, Path]:
    """Resolve a name to its pinned revision and its local folder, downloading it if need be."""
    checkpoint = find_checkpoint(name)
    _check(name, checkpoint.config)  # before gigabytes are downloaded for nothing
    if not checkpoint.commit:
        folder = Path(name).expanduser().resolve()
        return str(folder), folder
    wanted = [f"*{suffix}" for suffix in _FILES]
    with hub_errors(name), disable_progress_bars():  # it would show one even when it has every file
        snapshot = huggingface_hub.snapshot_download(
            checkpoint.path, revision=checkpoint.commit, allow_patterns=wanted, ignore_patterns="*/*"
        )
    return checkpoint.name, Path(snapshot)


def _check(name: str, config: dict[str, Any]) -> None:
    kind, language = config.get("model_type"), (config.get("text_config") or {}).get("model_type", "llama")
    if kind not in ARCHITECTURES:
        raise InputError(
            f"{name} has the architecture {kind!r}, which memcap cannot caption with; it takes "
            f"{', '.join(ARCHITECTURES)}. Another can be plugged in as a custom decoder"
        )
    if language not in LANGUAGE_MODELS:
        raise InputError(f"{name} has the language model {language!r}; memcap takes {', '.join(LANGUAGE_MODELS)}")


@lru_cache(1)
def _load(name: str, folder: Path, device: str, precision: Precision) -> Pretrained:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    files = Checkpoint(str(folder))
    model = files.load(transformers.AutoModelForImageTextToText, dtype=dtype, use_safetensors=True)
    processor = files.load(transformers.AutoProcessor)
    checksum = files_checksum(sorted(file for file in folder.iterdir() if file.suffix in _FILES))
    return Pretrained(name, checksum, model.to(device).eval().requires_grad_(False), processor, precision)


_REMAINDER_SCALE = 1024.0


def split_fp16(vectors_MD: Tensor) -> Tensor:
    """Store float32 as two fp16 parts: the rounded value and the remainder. Rounding alone can change a word."""
    rounded_MD = vectors_MD.half()
    return torch.cat([rounded_MD, ((vectors_MD.float() - rounded_MD.float()) * _REMAINDER_SCALE).half()], -1)


def join_fp16(halves: Tensor) -> Tensor:
    rounded, remainder = halves.float().chunk(2, -1)
    return rounded + remainder / _REMAINDER_SCALE


class CaptionerNetwork(nn.Module):
    """Maps `pixels_B3SS` to the language model's image tokens, `vectors_BMD`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.dtype, self.vision = model.dtype, model.get_encoder("image")
        self.connector = getattr(model.base_model, "connector", None)
        self.whole = None if self.connector else model.base_model
        self.eval()

    def forward(self, pixels_B3SS: Tensor) -> tuple[Tensor]:
        pixels_B3SS = pixels_B3SS.to(self.dtype)
        if self.whole:
            return (torch.stack(list(self.whole.get_image_features(pixel_values=pixels_B3SS).pooler_output)),)
        assert self.connector
        # Idefics3's own method searches for padding, which cannot be exported. One square tile has none.
        side = pixels_B3SS.shape[-1] // self.vision.patch_size
        patches = self.vision.embeddings(pixels_B3SS, pixels_B3SS.new_ones(len(pixels_B3SS), side, side).bool())
        return (self.connector(self.vision.post_layernorm(self.vision.encoder(patches).last_hidden_state)),)


class VisionTowerEncoder:
    def __init__(self, pretrained: Pretrained, backbone: Backbone) -> None:
        self.pretrained, self.backbone, model = pretrained, backbone, pretrained.model
        self.options = pretrained.image_options
        self.min_side = draft_side(backbone.precision, max(backbone.image_size, model.config.vision_config.image_size))
        self.fingerprint = digest("tower 1", pretrained.checksum, backbone.fingerprint)
        network = Network(
            f"the vision tower of {pretrained.name.partition('@')[0]}",
            network_folder("captioner", pretrained.checksum),
            lambda: CaptionerNetwork(model),
            lambda: self._pixels(probe_images()),
        )
        # A model that was loaded in bf16 runs as it is.
        self.runner = load_runner(
            network, backbone.device, "fp32" if model.dtype != torch.float32 else backbone.precision
        )
        if "do_image_splitting" in self.options and {self.runner.precision, pretrained.precision} != {"fp32"}:
            # These processors first scale an image to the size that they would split, and then down to one tile.
            self.options = self.options | {"do_resize": False}

    def _pixels(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Process the images one at a time, since the processor may enlarge each on its way."""
        process = partial(self.pretrained.processor.image_processor, return_tensors="pt", **self.options)
        return np.concatenate([process(images=[[image]])["pixel_values"].flatten(0, -4).numpy() for image in images])

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        outputs = (self.runner(self._pixels(batch))[0] for batch in batched(images, _BATCH_IMAGES))
        tokens = [split_fp16(torch.from_numpy(vectors_MD)).numpy() for output in outputs for vectors_MD in output]
        side = math.isqrt(len(tokens[0]))
        # A processor that crops shows the model only part of the image, and the grid would then be misplaced.
        whole = not getattr(self.pretrained.processor.image_processor, "do_center_crop", False)
        boxes_M4 = grid_boxes(side) if whole and side * side == len(tokens[0]) else None
        images_BG = self.backbone(images)[1]
        return [Features.of(*pair, boxes_M4) for pair in zip(tokens, images_BG, strict=True)]
