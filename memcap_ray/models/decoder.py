"""The decoder interface that search, SCST, the bank and serving use, its input batches, and the layers decoders share.

Shapes: B images, M regions, D region width, G whole-image width, P words of a phrase, C captions, T tokens,
N real tokens of a batch of captions, R rows being decoded, V vocabulary, H context width.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from memcap_ray.encoders.base import Features
from memcap_ray.text.lexicon import BREAK, END, START, UNKNOWN, Lexicon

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
    def none(cls, images: int) -> "Regions":
        """Return a batch of this many images with no regions, for a decoder that has already read them."""
        return cls(torch.zeros(images, 0, 0), torch.zeros(images, 0, dtype=torch.bool), torch.zeros(images, 0))

    @classmethod
    def collate(
        cls, features: Sequence[Features], vocabulary: Lexicon, device: torch.device | str = "cpu"
    ) -> "Regions":
        counts_B = np.array([len(image.vectors_MD) for image in features])
        mask_BM = np.arange(counts_B.max()) < counts_B[:, None]
        vectors_BMD = np.zeros((*mask_BM.shape, features[0].vectors_MD.shape[1]), np.float16)
        vectors_BMD[mask_BM] = np.concatenate([image.vectors_MD for image in features])
        phrases_BMP = None
        if all(image.phrases is not None for image in features):
            phrases = [phrase for image in features for phrase in image.phrases or ()]
            tokens = {phrase: _phrase_tokens(vocabulary, phrase) for phrase in set(phrases)}
            phrases_NP = pad([tokens[phrase] for phrase in phrases])
            padded_BMP = np.full((*mask_BM.shape, phrases_NP.shape[1]), START)
            padded_BMP[mask_BM] = phrases_NP
            phrases_BMP = torch.from_numpy(padded_BMP).to(device)
        return cls(
            torch.from_numpy(vectors_BMD).to(device).float(),
            torch.from_numpy(mask_BM).to(device),
            torch.from_numpy(np.stack([image.image_G for image in features])).to(device).float(),
            phrases_BMP,
        )


@dataclass
class Captions:
    """A batch of captions for teacher forcing. Per-token results are flat: N rows, in the order of `targets_N`."""

    tokens_CT: Tensor
    """The target tokens, padded with START. A caption ends with END, unless sampling reached `max_tokens`."""
    image_C: Tensor
    """The row of `Regions` that each caption describes. An image is encoded once for all its captions."""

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


@dataclass
class Step:
    """The output of one decoding step."""

    log_probs_RV: Tensor
    """Normalised, in float32 or wider."""
    context_RH: Tensor
    """The vector that enters the output layer: the key of Fei's memory."""
    attention_RM: Tensor
    state: Any
    recall: Any = None
    """The retrieved neighbours and their share of the probability, if this decoder has a memory."""


class Decoder(Protocol):
    """Predicts a token at a time. Its state is opaque and immutable: a search may step or reorder one twice."""

    def start(self, regions: Regions) -> Any:
        """Return the state before the first token, with one row for each image."""
        ...

    def step(self, state: Any, tokens_R: Tensor) -> Step:
        """Read each row's last token (START at first) and predict the next."""
        ...

    def reorder(self, state: Any, rows_R: Tensor) -> Any:
        """Select rows of the state. Some may be repeated and others left out."""
        ...


class TrainableDecoder(nn.Module, ABC):
    """A decoder with weights. A parameter that has a row for each token has the vocabulary as its first axis."""

    context_width: int

    @abstractmethod
    def start(self, regions: Regions) -> Any: ...

    @abstractmethod
    def step(self, state: Any, tokens_R: Tensor) -> Step: ...

    @abstractmethod
    def reorder(self, state: Any, rows_R: Tensor) -> Any: ...

    # A decoder overrides these three when it has a faster way than stepping.

    def contexts(self, regions: Regions, captions: Captions) -> Tensor:
        """Return `contexts_NH`: each real token's context vector, under teacher forcing."""
        return torch.stack([step.context_RH for step in self._steps(regions, captions)], 1)[captions.mask_CT]

    def log_probs(self, regions: Regions, captions: Captions) -> Tensor:
        """Return `log_probs_NV`: each real token's predicted distribution, under teacher forcing."""
        return torch.stack([step.log_probs_RV for step in self._steps(regions, captions)], 1)[captions.mask_CT]

    def loss(self, regions: Regions, captions: Captions, label_smoothing: float = 0.0) -> Tensor:
        """Return the XE loss, summed over the captions. Every parameter must take part in it, for DDP."""
        log_probs_NV = self.log_probs(regions, captions)
        loss = nn.functional.nll_loss(log_probs_NV, captions.targets_N, reduction="sum")
        return loss.lerp(-log_probs_NV.mean(1).sum(), label_smoothing) if label_smoothing else loss

    def _steps(self, regions: Regions, captions: Captions) -> Iterator[Step]:
        state = self.reorder(self.start(regions), captions.image_C)
        for tokens_C in captions.inputs_CT.T:
            step = self.step(state, tokens_C)
            state = step.state
            yield step


def projection(width: int, out_width: int, feature_dropout: float, last: nn.Module) -> nn.Module:
    """Make the layers that normalise and project features, since backbones differ in width and scale."""
    norm = nn.LayerNorm(width, elementwise_affine=False)
    return nn.Sequential(norm, nn.Dropout(feature_dropout), nn.Linear(width, out_width), nn.GELU(), last)


def log_softmax_float(logits_RV: Tensor) -> Tensor:
    """Log-probabilities, in float32 even under autocast."""
    return logits_RV.log_softmax(1, dtype=torch.promote_types(logits_RV.dtype, torch.float32))


def apply_word_dropout(inputs_N: Tensor, dropout: nn.Dropout) -> Tensor:
    """Replace random input words with UNKNOWN in training. A bank's new word is read as UNKNOWN too."""
    dropped_N = dropout(torch.ones_like(inputs_N, dtype=torch.float32)) == 0
    return inputs_N.masked_fill(dropped_N & (inputs_N != START), UNKNOWN)
