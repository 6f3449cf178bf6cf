"""The decoder seam. Search, SCST, the bank and serving know this much about a model and no more.

Shapes: R rows being decoded, V vocabulary, H context width, M regions, N real tokens of a batch of captions.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from memcap_ray.models.batch import Captions, Regions
from memcap_ray.text.lexicon import START, UNKNOWN


@dataclass
class Step:
    log_probs_RV: Tensor
    """Normalised, in float32 or wider."""
    context_RH: Tensor
    """The vector that enters the output layer: the key of Fei's memory."""
    attention_RM: Tensor
    state: Any
    recall: Any = None
    """What the memory contributed, when this decoder has one."""


class Decoder(Protocol):
    """A state is opaque, and is never changed in place: a search may step or reorder one twice."""

    def start(self, regions: Regions) -> Any:
        """The state before the first word: one row for each image."""
        ...

    def step(self, state: Any, tokens_R: Tensor) -> Step:
        """Read each row's last token (START at first) and predict the next."""
        ...

    def reorder(self, state: Any, rows_R: Tensor) -> Any:
        """The state of the given rows, which may repeat some and leave others out."""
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
        """`contexts_NH`: what stepping through the captions gives."""
        return torch.stack([step.context_RH for step in self._steps(regions, captions)], 1)[captions.mask_CT]

    def log_probs(self, regions: Regions, captions: Captions) -> Tensor:
        """`log_probs_NV`: what stepping through the captions gives."""
        return torch.stack([step.log_probs_RV for step in self._steps(regions, captions)], 1)[captions.mask_CT]

    def loss(self, regions: Regions, captions: Captions, label_smoothing: float = 0.0) -> Tensor:
        """The XE objective, summed over the captions. Every parameter takes part in it."""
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
    """Backbones differ in width and scale; this gives a decoder the same kind of vector from any of them."""
    norm = nn.LayerNorm(width, elementwise_affine=False)
    return nn.Sequential(norm, nn.Dropout(feature_dropout), nn.Linear(width, out_width), nn.GELU(), last)


def normalised(logits_RV: Tensor) -> Tensor:
    """Log-probabilities, in float32 even under autocast."""
    return logits_RV.log_softmax(1, dtype=torch.promote_types(logits_RV.dtype, torch.float32))


def with_unknown_words(inputs_N: Tensor, dropout: nn.Dropout) -> Tensor:
    """In training, some words read as the unknown word, which is also what a bank's new word is read as."""
    dropped_N = dropout(torch.ones_like(inputs_N, dtype=torch.float32)) == 0
    return inputs_N.masked_fill(dropped_N & (inputs_N != START), UNKNOWN)
