"""A decoder and an encoder of your own. docs/reference/python.md says how to use them."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from memcap_ray.plugins import Encoder, Features, Regions, Step, TrainableDecoder


class GruDecoder(TrainableDecoder):
    def __init__(self, vocabulary_size: int, region_width: int, image_width: int, width: int = 128) -> None:
        super().__init__()
        self.context_width = width
        self.see = nn.Linear(image_width, width)
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.cell = nn.GRUCell(2 * width, width)
        self.output = nn.Linear(width, vocabulary_size)

    def start(self, regions: Regions) -> tuple[Tensor, ...]:
        image = self.see(regions.image_BG)
        attention = regions.mask_BM / regions.mask_BM.sum(1, keepdim=True)  # it looks everywhere alike
        return image, attention, torch.zeros_like(image)

    def step(self, state: tuple[Tensor, ...], tokens: Tensor) -> Step:
        image, attention, hidden = state
        hidden = self.cell(torch.cat([self.embedding(tokens), image], 1), hidden)
        return Step(self.output(hidden).float().log_softmax(1), hidden, attention, (image, attention, hidden))

    def reorder(self, state: tuple[Tensor, ...], rows: Tensor) -> tuple[Tensor, ...]:
        return tuple(part[rows] for part in state)


class ColourEncoder(Encoder):
    fingerprint = "cell colours 1"

    def __init__(self, device: str, side: int = 3) -> None:
        self.side = side

    def encode(self, images: list[Image.Image]) -> list[Features]:
        cells = [1 - np.asarray(image.resize((self.side, self.side))).reshape(-1, 3) / 255 for image in images]
        return [Features.of(4 * colours, image_G=4 * colours.ravel()) for colours in cells]
