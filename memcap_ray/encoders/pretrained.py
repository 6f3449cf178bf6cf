"""Loading a pretrained image-text-to-text model, and its vision tower as an encoder.

The encoder and the decoder share one loaded copy. The tower is most of the model's cost, so where it can run apart, its
output is stored like any other features.

Shapes: B images, S the side of an image, M image tokens, D the language model's width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers
from huggingface_hub.utils import disable_progress_bars
from PIL import Image
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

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

STORED_TOWERS: dict[str, dict[str, Any]] = {
    "idefics3": {"do_image_splitting": False},
    "smolvlm": {"do_image_splitting": False},
    "llava": {},
}
"""The architectures whose vision tower can run apart, with their processors' options for one tile.

Each then gives its language model a fixed number of image tokens. Any other model reads the pixels itself.
"""
_BATCH_IMAGES = 16
_FILES = (".json", ".safetensors", ".txt", ".model", ".jinja")
_OLD_WEIGHTS = "pytorch_model*.bin"
_ONE_GPU_SHARE = 0.7
"""Weights that take more than this share of a GPU's free memory are spread over all the devices."""


@dataclass(frozen=True, eq=False)
class Pretrained:
    """A pretrained model's files, with its config, processor and weights, each loaded when it is first used."""

    name: str
    """An absolute folder, or NAME@REVISION with the revision that was found."""
    folder: Path
    device: str
    precision: Precision
    bits: int | None = None

    @cached_property
    def _files(self) -> list[Path]:
        files = [file for file in self.folder.iterdir() if file.suffix in _FILES]
        return sorted(files if _has_safetensors(self.folder) else [*files, *self.folder.glob(_OLD_WEIGHTS)])

    @cached_property
    def checksum(self) -> str:
        """A hash of its weights, tokenizer and settings, so a revision that changes none of them has the same one."""
        return files_checksum(self._files)

    @cached_property
    def config(self) -> Any:
        return self._load(transformers.AutoConfig)

    @cached_property
    def processor(self) -> Any:
        processor = self._load(transformers.AutoProcessor)
        # A vision encoder that was joined to a text decoder has no processor of its own.
        return processor if hasattr(processor, "image_processor") else self._load(transformers.AutoImageProcessor)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = getattr(self.processor, "tokenizer", None) or self._load(transformers.AutoTokenizer)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    @property
    def is_quantised(self) -> bool:
        return bool(self.bits or getattr(self.config, "quantization_config", None))

    @property
    def can_store_tower(self) -> bool:
        has_template = bool(getattr(self.processor, "chat_template", None))
        return self.config.model_type in STORED_TOWERS and has_template and not self.is_quantised

    @cached_property
    def model(self) -> Any:
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        options = {"dtype": dtype, "device_map": self.device if self._fits_device else "auto"}
        if self.bits:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=self.bits == 4,
                load_in_8bit=self.bits == 8,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=dtype,
            )
        elif self.is_quantised:
            options["dtype"] = "auto"  # its kernels were made for the type that it was saved in
        return self._load(transformers.AutoModelForImageTextToText, **options).eval().requires_grad_(False)

    @cached_property
    def _fits_device(self) -> bool:
        """Whether to load the whole model on `device`. Only plain "cuda" lets it spread over several devices."""
        if self.device != "cuda":
            return True
        stored_bytes = sum(file.stat().st_size for file in self._files)
        loaded_bits = self.bits or (16 if self.precision == "bf16" or self.is_quantised else 32)
        stored_bits = 32 if self.config.dtype == torch.float32 else 16
        return stored_bytes * loaded_bits / stored_bits <= _ONE_GPU_SHARE * torch.cuda.mem_get_info()[0]

    def _load(self, part: Any, **options: Any) -> Any:
        return Checkpoint(str(self.folder)).load(part, **options)


def load_pretrained(
    name: str, device: str = "cpu", precision: str | None = None, bits: int | None = None
) -> Pretrained:
    """Find a model by name or folder, and download it if need be. Its parts are loaded when they are first used."""
    if bits and not find_spec("bitsandbytes"):
        raise InputError(f"loading a model in {bits} bits needs bitsandbytes: pip install bitsandbytes")
    return _shared(*_find(name), device, resolve_precision(precision, torch.device(device)), bits)


_shared = lru_cache(1)(Pretrained)


@lru_cache
def _find(name: str) -> tuple[str, Path]:
    """Resolve a name to its pinned revision and its local folder."""
    checkpoint = find_checkpoint(name)
    _check(name, checkpoint.config)  # before gigabytes are downloaded for nothing
    if not checkpoint.commit:
        folder = Path(name).expanduser().resolve()
        return str(folder), folder

    def download(patterns: list[str]) -> Path:
        unwanted = ["*/*", "consolidated*"]  # other formats of the same weights
        with hub_errors(name), disable_progress_bars():  # it would show one even when it has every file
            snapshot = huggingface_hub.snapshot_download(
                checkpoint.path, revision=checkpoint.commit, allow_patterns=patterns, ignore_patterns=unwanted
            )
        return Path(snapshot)

    folder = download([f"*{suffix}" for suffix in _FILES])
    return checkpoint.name, folder if _has_safetensors(folder) else download([_OLD_WEIGHTS])


def _has_safetensors(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def _check(name: str, config: dict[str, Any]) -> None:
    kind = config.get("model_type")
    if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return
    problem = f"has the architecture {kind!r}, which transformers {transformers.__version__} does not caption with"
    if config.get("auto_map"):
        problem = "needs code of its own, which memcap does not run"
    raise InputError(f"{name} {problem}. Behind a server such as vLLM, it can be used as openai:NAME")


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
        self.pretrained, self.backbone, config = pretrained, backbone, pretrained.config
        if config.model_type not in STORED_TOWERS:
            raise InputError(f"the vision tower of {pretrained.name} cannot run apart: use encoder.kind=grid")
        self.options = STORED_TOWERS[config.model_type]
        self.min_side = draft_side(backbone.precision, max(backbone.image_size, config.vision_config.image_size))
        self.fingerprint = digest("tower 1", pretrained.checksum, backbone.fingerprint)
        network = Network(
            f"the vision tower of {pretrained.name.partition('@')[0]}",
            network_folder("captioner", pretrained.checksum),
            lambda: CaptionerNetwork(pretrained.model),
            lambda: self._pixels(probe_images()),
        )
        # A model that was loaded in bf16 runs as it is. Asking for "fp32" keeps it on torch, unconverted.
        runner_precision = "fp32" if pretrained.precision == "bf16" else backbone.precision
        self.runner = load_runner(network, backbone.device, runner_precision)
        is_reference = self.runner.precision == pretrained.precision == "fp32"
        if "do_image_splitting" in self.options and not is_reference:
            # These processors first scale an image to the size that they would split, and then down to one tile.
            # Leaving out the first step is quicker, and changes the pixels a little.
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
