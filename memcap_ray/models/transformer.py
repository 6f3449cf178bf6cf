"""Fei's other base captioner: a Transformer decoder (Vaswani et al. 2017) that attends to the regions.

Its layers are pre-norm. Everything but attention itself runs on the real tokens alone, without padding.

Shapes: B images, M regions and the whole image, C captions, T tokens, N real tokens, R rows, H width, A heads,
D head width.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memcap_ray.models.config import TransformerConfig
from memcap_ray.models.decoder import (
    Captions,
    Regions,
    Step,
    TrainableDecoder,
    apply_word_dropout,
    log_softmax_float,
    projection,
)

KeyValue = tuple[Tensor, Tensor]
"""Keys and values, each as rows, heads, positions and head width."""
Layout = Callable[[Tensor], Tensor]


class TransformerState(NamedTuple):
    cross_cache: list[KeyValue]
    """Each layer's cross-attention cache, with one row for each image."""
    mask_BM: Tensor
    image_R: Tensor
    self_cache: list[KeyValue]
    """Each layer's self-attention cache."""


class DecoderLayer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        # Stored weights have these names. Self-attention's projections are `own` (queries, keys and values) and
        # `own_output`. Cross-attention's are `asks` (queries), `sees` (keys and values) and `seen_output`.
        self.own = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.asks = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.sees = nn.Linear(width, 2 * width)
        self.own_output, self.seen_output = nn.Linear(width, width), nn.Linear(width, width)
        inner = config.feed_forward
        self.feed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))
        self.dropout = nn.Dropout(config.dropout)

    def _split_heads(self, vectors_RTX: Tensor, parts: int) -> tuple[Tensor, ...]:
        return vectors_RTX.unflatten(2, (parts, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def cross_key_value(self, regions_BMH: Tensor) -> KeyValue:
        keys_BAMD, values_BAMD = self._split_heads(self.sees(regions_BMH), 2)
        return keys_BAMD, values_BAMD

    def forward(
        self,
        x_NH: Tensor,
        cross_cache: KeyValue,
        mask_RM: Tensor,
        self_cache: KeyValue | None,
        pad: Layout,
        unpad: Layout,
    ) -> tuple[Tensor, KeyValue, Tensor]:
        """Return the output, the extended self-attention cache, and the cross-attention weights `attention_RATM`.

        `pad` lays the N tokens out as R x T, and `unpad` undoes that.
        """
        query, key, value = self._split_heads(pad(self.own(x_NH)), 3)
        if self_cache:
            key = torch.cat([self_cache[0], key], 2)
            value = torch.cat([self_cache[1], value], 2)
        attended_RATD = F.scaled_dot_product_attention(query, key, value, is_causal=self_cache is None)
        x_NH = x_NH + self.dropout(self.own_output(unpad(attended_RATD.transpose(1, 2).flatten(2))))

        [query] = self._split_heads(pad(self.asks(x_NH)), 1)
        scores_RATM = query @ cross_cache[0].mT * query.shape[3] ** -0.5
        attention_RATM = scores_RATM.masked_fill(~mask_RM[:, None, None], -torch.inf).softmax(3)
        x_NH = x_NH + self.dropout(
            self.seen_output(unpad((attention_RATM @ cross_cache[1]).transpose(1, 2).flatten(2)))
        )
        return x_NH + self.dropout(self.feed(x_NH)), (key, value), attention_RATM


class Transformer(TrainableDecoder):
    def __init__(self, config: TransformerConfig, vocabulary_size: int, region_width: int, image_width: int) -> None:
        super().__init__()
        self.context_width = width = config.width
        self.regions = projection(region_width, width, config.feature_dropout, nn.LayerNorm(width))
        self.whole = projection(image_width, width, config.feature_dropout, nn.LayerNorm(width))
        self.embedding = nn.Embedding(vocabulary_size, width)
        nn.init.normal_(self.embedding.weight, std=0.5)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.layers))
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, vocabulary_size)
        self.dropout = nn.Dropout(config.dropout)
        self.word_dropout = nn.Dropout(config.word_dropout)

    def start(self, regions: Regions) -> TransformerState:
        regions_BMH = torch.cat([self.regions(regions.vectors_BMD), self.whole(regions.image_BG)[:, None]], 1)
        cross_cache = [layer.cross_key_value(regions_BMH) for layer in self.layers]  # type: ignore[operator]
        mask_BM = F.pad(regions.mask_BM, (0, 1), value=True)
        return TransformerState(cross_cache, mask_BM, torch.arange(len(regions), device=mask_BM.device), [])

    def _forward(
        self, state: TransformerState, tokens_N: Tensor, positions_N: Tensor, pad: Layout, unpad: Layout
    ) -> tuple[Tensor, list[KeyValue], Tensor]:
        # Sinusoids, since a bank's captions can be longer than any in training.
        rates = 1000 ** -torch.linspace(0, 1, self.context_width // 2, device=positions_N.device)
        angles = positions_N[:, None] * rates
        x_NH = self.dropout(self.embedding(tokens_N) + 0.5 * torch.cat([angles.sin(), angles.cos()], 1))
        mask_RM, new_cache = state.mask_BM[state.image_R], []
        for number, layer in enumerate(self.layers):
            cross_cache = tuple(part.index_select(0, state.image_R) for part in state.cross_cache[number])
            self_cache = state.self_cache[number] if state.self_cache else None
            x_NH, pair, attention_RATM = layer(x_NH, cross_cache, mask_RM, self_cache, pad, unpad)
            new_cache.append(pair)
        return self.norm(x_NH), new_cache, attention_RATM

    def step(self, state: TransformerState, tokens_R: Tensor) -> Step:
        position = tokens_R.new_full((1,), state.self_cache[0][0].shape[2] if state.self_cache else 0)
        context_RH, self_cache, attention_RA1M = self._forward(
            state, tokens_R, position, lambda x: x[:, None], lambda x: x[:, 0]
        )
        attention_RM = F.normalize(attention_RA1M[:, :, 0, :-1].sum(1), p=1)  # the last layer's, over the regions
        return Step(
            log_softmax_float(self.output(context_RH)), context_RH, attention_RM, state._replace(self_cache=self_cache)
        )

    def reorder(self, state: TransformerState, rows_R: Tensor) -> TransformerState:
        self_cache = [
            (keys.index_select(0, rows_R), values.index_select(0, rows_R)) for keys, values in state.self_cache
        ]
        return state._replace(image_R=state.image_R[rows_R], self_cache=self_cache)

    def contexts(self, regions: Regions, captions: Captions) -> Tensor:
        count, length = captions.mask_CT.shape
        real_N = captions.mask_CT.flatten().nonzero()[:, 0]

        def pad(x_NX: Tensor) -> Tensor:
            return x_NX.new_zeros(count * length, x_NX.shape[1]).index_copy(0, real_N, x_NX).view(count, length, -1)

        def unpad(x_CTX: Tensor) -> Tensor:
            return x_CTX.flatten(0, 1).index_select(0, real_N)

        state = self.start(regions)._replace(image_R=captions.image_C)
        tokens_N = apply_word_dropout(captions.inputs_CT.flatten()[real_N], self.word_dropout)
        return self._forward(state, tokens_N, real_N % length, pad, unpad)[0]

    def log_probs(self, regions: Regions, captions: Captions) -> Tensor:
        return log_softmax_float(self.output(self.dropout(self.contexts(regions, captions))))
