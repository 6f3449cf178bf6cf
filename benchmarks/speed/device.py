"""Decoding on a GPU: what a memory on the device costs. It is skipped without one."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.speed.made import make
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.search import beam_search
from memcap_ray.memory.keys import KeyTransform
from memcap_ray.memory.mixing import MemoryDecoder, Mix
from memcap_ray.memory.retrieval.device import DeviceIndex
from memcap_ray.memory.retrieval.retrievers import DevicePart, DeviceRetriever
from memcap_ray.memory.settings import KeyRecipe

SENTENCE = DecodeConfig(max_tokens=12)
"""Random weights never end a caption, so this is its length."""


def memory(name: str, count: int, images: int = 128) -> Row:
    decoder, vocabulary, regions, _ = make(name, "cuda", images)
    width, device = decoder.eval().context_width, torch.device("cuda")
    keys = DeviceIndex(torch.randn(count, width, device=device, dtype=torch.float16).cpu().numpy(), device)
    tokens = np.random.default_rng(0).integers(4, len(vocabulary), count)
    retriever = DeviceRetriever([DevicePart(keys, tokens, np.ones(count, bool), 0)], device)
    transform = KeyTransform(KeyRecipe(), np.zeros(width, np.float32), None, width, width)
    search = retriever.open(regions.image_BG, len(vocabulary))
    mixed = MemoryDecoder(decoder, search, transform, Mix(k=64, temperature=0.3, weight=0.3))
    ours, alone = race(*(partial(beam_search, rival, regions, SENTENCE) for rival in (mixed, decoder)), warm_up=2)
    what = f"Beam 3, {name}, {images} images, exact search of {count:,} keys on the GPU / no memory"
    return Row(what, ours / alone, against(ours, alone))


def measure(setup: Setup) -> Iterator[Row]:
    if torch.cuda.is_available():
        yield from (memory("flickr8k", 356_000), memory("coco", 6_500_000))
