"""What goes into a bank: images, and one entry for each token of their captions.

Shapes: N entries, D key width.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class BankImage:
    source: str
    id: str
    """With `source`, the image's identity."""
    hash: str
    captions: list[str]
    location: str
    """The image file, or "" when there is none."""
    dataset: str
    """The folder of the dataset that holds its features, or ""."""
    vector: np.ndarray
    """The fp16 whole-image vector."""
    pin: float | None = None
    """For a correction: the similarity from which an image counts as a copy of this one."""
    pixels: bytes | None = None
    """The image's file, for the bank to keep so that it can be encoded again for another model."""
    sketch: bytes | None = None
    upload: str | None = None
    """The content hash under which the bank keeps that file in `pixels/`."""


@dataclass(frozen=True)
class Entries:
    images: list[BankImage]
    keys_ND: np.ndarray
    """fp16."""
    tokens_N: np.ndarray
    """int64, negative for a word outside the model's vocabulary."""
    spellings: list[str]
    image_N: np.ndarray
    """A row of `images`."""
    caption_N: np.ndarray
    """A row of that image's captions."""
    position_N: np.ndarray
