"""Self-attention in which an image's beams, or its captions, share one copy of the keys of its prompt.

The image and the prompt are several times longer than a caption. The library's cache would copy them for each beam at
each word, and changes in place, which a decoder's state must not. So its layers call this, and it keeps no cache.

Shapes: B images, R rows, T new tokens of a row, S tokens of a row so far, P prompt tokens, N real tokens, H heads,
G heads of keys, Q = T H / G queries for each of those, D head width.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

NAME = "memcap"
Cache = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values."""


@dataclass
class Prefill:
    """Reading the prompts."""

    kept: Cache = field(default_factory=list)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        self.kept.append((key.contiguous(), value.contiguous()))
        mixed = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
        return mixed.transpose(1, 2)


@dataclass
class Continue:
    """Reading more tokens after the prompts: one for each row or, given `mask_RT`, whole captions end to end."""

    prompts: Cache
    image_R: Tensor
    past: Cache = field(default_factory=list)
    mask_RT: Tensor | None = None
    kept: Cache = field(default_factory=list)
    attention_RP: Tensor | float = 0.0
    """Summed over layers and heads."""

    @cached_property
    def _slots(self) -> tuple[Tensor | None, int]:
        """Each row's place when every image is given the same number of rows, and that number."""
        images = len(self.prompts[0][0])
        numbers_B = torch.arange(images, device=self.image_R.device)
        if torch.equal(self.image_R, numbers_B):
            return None, 1
        rank_R = (self.image_R[:, None] == numbers_B).cumsum(0).gather(1, self.image_R[:, None])[:, 0] - 1
        each = int(rank_R.max()) + 1
        return self.image_R * each + rank_R, each

    def _by_image(self, rows_RGQX: Tensor, shared_BGXY: Tensor) -> Tensor:
        """Each row times its image's matrix."""
        slot_R, each = self._slots
        if slot_R is None:
            return rows_RGQX @ shared_BGXY
        spread = rows_RGQX.new_zeros(len(shared_BGXY) * each, *rows_RGQX.shape[1:]).index_copy_(0, slot_R, rows_RGQX)
        product = spread.unflatten(0, (-1, each)).transpose(1, 2).flatten(2, 3) @ shared_BGXY
        return product.unflatten(2, (each, -1)).transpose(1, 2).flatten(0, 1).index_select(0, slot_R)

    def _padded(self, packed_1HND: Tensor) -> Tensor:
        assert self.mask_RT is not None
        padded_RTHD = packed_1HND.new_zeros(*self.mask_RT.shape, packed_1HND.shape[1], packed_1HND.shape[3])
        padded_RTHD[self.mask_RT] = packed_1HND[0].transpose(0, 1)
        return padded_RTHD.transpose(1, 2)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        if self.mask_RT is not None:
            query, key, value = map(self._padded, (query, key, value))
        else:
            if self.past:
                key, value = (torch.cat(pair, 2) for pair in zip(self.past[layer], (key, value), strict=True))
            self.kept.append((key, value))
        (rows, heads, new, width), (keys_BGPD, values_BGPD) = query.shape, self.prompts[layer]
        query_RGQD = (query * scaling).reshape(rows, key.shape[1], -1, width)
        own_RGQS = query_RGQD @ key.mT
        if new > 1:
            future_TT = torch.ones(new, new, dtype=torch.bool, device=key.device).triu(1)
            own_RGQS = own_RGQS.masked_fill(future_TT.repeat(heads // key.shape[1], 1), -torch.inf)
        weights = torch.cat([self._by_image(query_RGQD, keys_BGPD.mT), own_RGQS], 3).softmax(3, dtype=torch.float32)
        prompt_RGQP, own_RGQS = weights.to(value.dtype).tensor_split([keys_BGPD.shape[2]], 3)
        mixed_RHTD = (self._by_image(prompt_RGQP, values_BGPD) + own_RGQS @ value).view(rows, heads, new, width)
        if self.mask_RT is not None:
            return mixed_RHTD.transpose(1, 2)[self.mask_RT][None]
        self.attention_RP = prompt_RGQP.sum((1, 2), dtype=torch.float32) + self.attention_RP
        return mixed_RHTD.transpose(1, 2)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    return options["reading"].attend(module.layer_idx, query, key, value, scaling), None


def install(language_model: Any) -> None:
    """From now on the model must be called with `reading=` a `Prefill` or a `Continue`."""
    transformers.AttentionInterface.register(NAME, _attention)
    language_model.config._attn_implementation = NAME
