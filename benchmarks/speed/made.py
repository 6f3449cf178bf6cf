"""Models with random weights at the shipped configs' sizes, and batches shaped like their data."""

from typing import NamedTuple

import numpy as np
import torch

from memcap_ray.core.config import load_config
from memcap_ray.encoders.base import Features
from memcap_ray.models.decoder import Captions, Regions, TrainableDecoder
from memcap_ray.models.folder import Architecture
from memcap_ray.recipe import RunConfig
from memcap_ray.text.lexicon import BREAK, END, SPECIAL_TOKENS, Vocabulary


class Shape(NamedTuple):
    words: int
    regions: int
    width: int
    captions: int
    sentences: tuple[int, int]


SHAPES = {
    "flickr8k": Shape(2500, 17, 384, 5, (1, 1)),
    "coco": Shape(10_000, 37, 384, 5, (1, 1)),
    "imap_small": Shape(700, 11, 384, 1, (5, 5)),
    "imap_stanford": Shape(4500, 51, 384, 1, (3, 6)),
}


def make(name: str, device: str, images: int | None = None) -> tuple[TrainableDecoder, Vocabulary, Regions, Captions]:
    config, shape, random = load_config(RunConfig, name), SHAPES[name], np.random.default_rng(0)
    vocabulary = Vocabulary(words=[*SPECIAL_TOKENS, *(f"w{number}" for number in range(shape.words))])
    torch.manual_seed(0)
    decoder = Architecture(model=config.model, region_width=shape.width, image_width=shape.width).build(vocabulary)

    def caption() -> list[int]:
        # Flickr8k's sentences have 11 words, give or take 4.
        lengths = random.gamma(7.5, 11 / 7.5, random.integers(*shape.sentences, endpoint=True)).round().clip(2, 30)
        sentences = (
            [*random.integers(len(SPECIAL_TOKENS), len(vocabulary), int(length)).tolist(), BREAK] for length in lengths
        )
        return [*[token for sentence in sentences for token in sentence][:-1], END]

    images, phrases = images or config.train.batch_images, ["w1 w2 w3 w4"] * shape.regions
    features = [Features.of(random.normal(size=(shape.regions, shape.width)), phrases=phrases) for _ in range(images)]
    captions = Captions.collate([[caption() for _ in range(shape.captions)] for _ in range(images)], device)
    return decoder.to(device), vocabulary, Regions.collate(features, vocabulary, device), captions
