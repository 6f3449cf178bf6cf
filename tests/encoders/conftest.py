"""Tiny randomly initialised Hugging Face models, saved as a download would be."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from memcap_ray.core.storage import digest
from memcap_ray.data.dataset import Example

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**LAYERS, "image_size": 32, "patch_size": 8}
TEXT = {**LAYERS, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
LABELS = {"id2label": {0: "Dining_Table", 1: "couch", 2: "cat"}}
DETR = {
    **LABELS,
    **{f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")},
    **{"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 12, "init_std": 0.5},
}


def stem():
    return hf.ResNetConfig(**RESNET, out_features=["stage2"])


MODELS = {
    "vit": lambda: (hf.ViTModel(hf.ViTConfig(**VISION), add_pooling_layer=False), hf.ViTImageProcessor()),
    "dinov2": lambda: (hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**VISION)), hf.BitImageProcessor()),
    "resnet": lambda: (hf.ResNetModel(hf.ResNetConfig(**RESNET)), hf.ConvNextImageProcessor()),
    "clip": lambda: (hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VISION)), hf.CLIPImageProcessor()),
    "siglip": lambda: (
        hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=VISION)),
        hf.SiglipImageProcessor(),
    ),
    "detr": lambda: (hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=stem(), **DETR)), hf.DetrImageProcessor()),
    "conditional_detr": lambda: (
        hf.ConditionalDetrForObjectDetection(hf.ConditionalDetrConfig(backbone_config=stem(), **DETR)),
        hf.ConditionalDetrImageProcessor(),
    ),
    "yolos": lambda: (
        hf.YolosForObjectDetection(
            hf.YolosConfig(**LAYERS, **LABELS, image_size=[32, 32], num_detection_tokens=12, initializer_range=0.5)
        ),
        hf.YolosImageProcessor(),
    ),
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("vit")` is the folder of such a model."""

    @cache
    def save(name, seed=0):
        folder = tmp_path_factory.mktemp(name)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            for part in MODELS[name]():
                part.save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture
def pictures():
    rng = np.random.default_rng(0)
    blocks = [Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)) for _ in range(3)]
    return [block.resize(size) for block, size in zip(blocks, [(80, 40), (32, 32), (30, 90)], strict=True)]


@pytest.fixture
def example(tmp_path):
    """An example, with its picture saved under `name` if it has one."""

    def make(id, picture=None, name=None):
        file = tmp_path / (name or f"{id}.png")
        if picture:
            picture.save(file, "PNG")
        return Example(id, str(file) if picture else "", digest(id), ["a thing"], "train")

    return make
