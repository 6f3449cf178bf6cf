"""The n-gram model's decoder. It has no weights and no words: the bank says everything (`memory/ngram.py`).

Shapes: R rows, M regions, N words, G SigLIP's width.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from memcap_ray.encoders.text import load_text_tower
from memcap_ray.models.decoder import Regions, Step, TrainableDecoder
from memcap_ray.text.lexicon import END, SPECIAL_TOKENS


class NgramDecoder(TrainableDecoder):
    waits_for_host = True

    def __init__(self, backbone: str, width: int, precision: str | None) -> None:
        super().__init__()
        self.backbone, self.context_width, self.precision = backbone, width, precision
        silence_V = torch.full((len(SPECIAL_TOKENS),), -torch.inf).index_fill(0, torch.tensor(END), 0)
        self.silence_V = nn.Parameter(silence_V, requires_grad=False)
        self._vectors = {SPECIAL_TOKENS[END]: np.zeros(width, np.float32)}

    def word_vectors(self, words: Sequence[str]) -> np.ndarray:
        """Return `vectors_NG`, from SigLIP's text tower. They are this model's keys, so only new words need it."""
        if new := sorted({word.lower() for word in words} - self._vectors.keys()):
            tower = load_text_tower(self.backbone, str(self.silence_V.device), self.precision)
            self._vectors.update(zip(new, tower(new), strict=True))
        return np.array([self._vectors[word.lower()] for word in words], np.float32).reshape(-1, self.context_width)

    def start(self, regions: Regions) -> Tensor:
        """The state is each row's attention, which is all on the whole image."""
        return torch.zeros_like(regions.vectors_BMD[:, :, 0]).index_fill(1, regions.mask_BM.new_zeros(1).long(), 1)

    def step(self, state: Tensor, tokens_R: Tensor) -> Step:
        return Step(
            self.silence_V.expand(len(state), -1), state.new_zeros(len(state), self.context_width), state, state
        )

    def reorder(self, state: Tensor, rows_R: Tensor) -> Tensor:
        return state[rows_R]
