"""The decoder interface that search, SCST, the bank and serving use, and the layers that decoders share.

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
