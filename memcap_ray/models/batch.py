"""Images and captions as padded tensors.

Shapes: B images, M regions, D region width, G whole-image width, P words of a phrase, C captions, T tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from memcap_ray.encoders.base import Features
from memcap_ray.text.lexicon import BREAK, END, START, Lexicon

PHRASE_WORDS = 8


@dataclass
class Regions:
    """A batch of images' features, padded to the same number of regions."""

    vectors_BMD: Tensor
    mask_BM: Tensor
    """True for real regions."""
    image_BG: Tensor
    phrases_BMP: Tensor | None = None
    """Tokens, padded with START. A real region's phrase can be all padding."""

    def __len__(self) -> int:
        return len(self.mask_BM)

    @classmethod
    def collate(
        cls, features: Sequence[Features], vocabulary: Lexicon, device: torch.device | str = "cpu"
    ) -> "Regions":
        counts_B = np.array([len(one.vectors_MD) for one in features])
        mask_BM = np.arange(counts_B.max()) < counts_B[:, None]
        vectors_BMD = np.zeros((*mask_BM.shape, features[0].vectors_MD.shape[1]), np.float16)
        vectors_BMD[mask_BM] = np.concatenate([one.vectors_MD for one in features])
        phrases_BMP = None
        if all(one.phrases is not None for one in features):
            phrases = [phrase for one in features for phrase in one.phrases or ()]
            tokens = {phrase: _phrase_tokens(vocabulary, phrase) for phrase in set(phrases)}
            phrases_NP = pad([tokens[phrase] for phrase in phrases])
            padded_BMP = np.full((*mask_BM.shape, phrases_NP.shape[1]), START)
            padded_BMP[mask_BM] = phrases_NP
            phrases_BMP = torch.from_numpy(padded_BMP).to(device)
        return cls(
            torch.from_numpy(vectors_BMD).to(device).float(),
            torch.from_numpy(mask_BM).to(device),
            torch.from_numpy(np.stack([one.image_G for one in features])).to(device).float(),
            phrases_BMP,
        )


@dataclass
class Captions:
    """A batch of captions for teacher forcing. Per-token results are flat: N rows, in the order of `targets_N`."""

    tokens_CT: Tensor
    """The target tokens, padded with START. A caption ends with END, unless sampling reached `max_tokens`."""
    image_C: Tensor
    """The row of `Regions` that each caption describes; one image's captions share its work."""

    @classmethod
    def collate(cls, by_image: Sequence[Sequence[Sequence[int]]], device: torch.device | str = "cpu") -> "Captions":
        tokens_CT = pad([caption for captions in by_image for caption in captions])
        image_C = [row for row, captions in enumerate(by_image) for _ in captions]
        return cls(torch.from_numpy(tokens_CT).to(device), torch.tensor(image_C, device=device))

    @cached_property
    def mask_CT(self) -> Tensor:
        return self.tokens_CT != START

    @cached_property
    def inputs_CT(self) -> Tensor:
        """The input tokens: the targets shifted right by one."""
        return torch.nn.functional.pad(self.tokens_CT[:, :-1], (1, 0), value=START)

    @cached_property
    def targets_N(self) -> Tensor:
        return self.tokens_CT[self.mask_CT]


def _phrase_tokens(vocabulary: Lexicon, phrase: str) -> list[int]:
    tokens = (piece.token for piece in vocabulary.pieces(phrase))
    return list(takewhile(lambda token: token not in (END, BREAK), tokens))[:PHRASE_WORDS]


def pad(rows: Sequence[Sequence[int]]) -> np.ndarray:
    padded = np.full((len(rows), max(1, *map(len, rows))), START, np.int64)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return padded
