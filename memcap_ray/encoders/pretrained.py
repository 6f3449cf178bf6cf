"""Loading a pretrained image-text-to-text model, and its vision tower as an encoder.

The encoder and the decoder share one loaded copy. The tower is most of the model's cost, so its output is stored like
any other features.

Shapes: B images, M image tokens, D the language model's width.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from PIL import Image
from torch import Tensor

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.precision import Precision
from memcap_ray.core.storage import digest
from memcap_ray.encoders.backbone import Backbone, hub_errors
from memcap_ray.encoders.base import Features, grid_boxes
from memcap_ray.encoders.precision import AUTO, convert_encoder, draft_side, resolve_precision

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "idefics3": {"do_image_splitting": False},
    "smolvlm": {"do_image_splitting": False},
    "llava": {},
}
"""The supported architectures, with their processors' options.

Each gives a causal language model a fixed number of image tokens. Splitting would encode 17 tiles of each image.
"""
LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen3")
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
    resolved = resolve_precision(precision, torch.device(device), AUTO.get(name.partition("@")[0], ()))
    return _load(*_find(name), "cuda" if device == "cuda:0" else device, resolved)


def is_siglip(name: str) -> bool:
    """Return whether this name or folder is a SigLIP. It downloads only the model's config."""
    with hub_errors(name):
        return bool(json.loads(_config_file(name).read_bytes()).get("model_type") == "siglip")


@lru_cache
def _config_file(name: str) -> Path:
    if not name:
        raise InputError("hf: needs a model's name, as in hf:HuggingFaceTB/SmolVLM-256M-Instruct")
    if (folder := Path(name).expanduser()).is_dir():
        return folder / "config.json"
    repository, _, revision = name.partition("@")
    return Path(huggingface_hub.hf_hub_download(repository, "config.json", revision=revision or None))


@lru_cache
def _find(name: str) -> tuple[str, Path]:
    """Resolve a name to its pinned revision and its local folder, downloading it if need be."""
    with hub_errors(name):
        _check(name, config := _config_file(name))  # before gigabytes are downloaded for nothing
        if (folder := Path(name).expanduser()).is_dir():
            return str(folder.resolve()), folder.resolve()
        repository, wanted, found = name.partition("@")[0], [f"*{suffix}" for suffix in _FILES], config.parent.name
        folder = Path(
            huggingface_hub.snapshot_download(repository, revision=found, allow_patterns=wanted, ignore_patterns="*/*")
        )
    return f"{repository}@{folder.name}", folder


def _check(name: str, file: Path) -> None:
    config = json.loads(file.read_bytes())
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
    with hub_errors(name):
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, use_safetensors=True)
        processor = transformers.AutoProcessor.from_pretrained(folder)
    if precision == "int8":
        convert_encoder(model.get_encoder("image"), precision)
    checksums = []
    for file in sorted(file for file in folder.iterdir() if file.suffix in _FILES):
        with file.open("rb") as stream:
            checksums.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return Pretrained(name, digest(*checksums), model.to(device).eval().requires_grad_(False), processor, precision)


_REMAINDER_SCALE = 1024.0


def split_fp16(vectors_MD: Tensor) -> Tensor:
    """Store float32 as two fp16 parts: the rounded value and the remainder. Rounding alone can change a word."""
    rounded_MD = vectors_MD.half()
    return torch.cat([rounded_MD, ((vectors_MD.float() - rounded_MD.float()) * _REMAINDER_SCALE).half()], -1)


def join_fp16(halves: Tensor) -> Tensor:
    rounded, remainder = halves.float().chunk(2, -1)
    return rounded + remainder / _REMAINDER_SCALE


class VisionTowerEncoder:
    def __init__(self, pretrained: Pretrained, backbone: Backbone) -> None:
        self.pretrained, self.backbone, image_size = pretrained, backbone, backbone.image_size
        precision, self.options = self.pretrained.precision, self.pretrained.image_options
        self.min_side = draft_side(precision, max(image_size, self.pretrained.model.config.vision_config.image_size))
        if precision != "fp32" and "do_image_splitting" in self.options:
            # These processors first scale an image to the size that they would split, and then down to one tile.
            self.options = self.options | {"do_resize": False}
        self.fingerprint = digest("tower 1", self.pretrained.checksum, self.backbone.fingerprint)

    @torch.inference_mode()
    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        model, found = self.pretrained.model, []
        # On a CPU a batch is no faster, and the processor may enlarge each image on its way.
        for batch in batched(images, 1 if model.device.type == "cpu" else 16):
            pixels = self.pretrained.processor.image_processor(
                images=[[image] for image in batch], return_tensors="pt", **self.options
            ).to(model.device, model.dtype)
            given = {name: value for name, value in pixels.items() if name.startswith("pixel_")}
            output = model.get_image_features(**given).pooler_output
            found += [split_fp16(vectors_MD).cpu().numpy() for vectors_MD in output]
        side = math.isqrt(len(found[0]))
        # A processor that crops shows the model only part of the image, and the grid would then be misplaced.
        whole = not getattr(self.pretrained.processor.image_processor, "do_center_crop", False)
        boxes_M4 = grid_boxes(side) if whole and side * side == len(found[0]) else None
        images_BG = self.backbone(images)[1].half().cpu().numpy()
        return [Features.of(*pair, boxes_M4) for pair in zip(found, images_BG, strict=True)]
