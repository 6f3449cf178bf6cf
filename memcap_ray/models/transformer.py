"""Fei's other base captioner: a Transformer decoder (Vaswani et al. 2017) that attends to the regions.

Layers are normalised before each block. All but attention itself runs on real tokens alone, never on padding.

Shapes: B images, M regions and the whole image, C captions, T tokens, N real tokens, R rows, H width, A heads,
D head width.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memcap_ray.models.batch import Captions, Regions
from memcap_ray.models.config import TransformerConfig
from memcap_ray.models.decoder import Step, TrainableDecoder, normalised, projection, with_unknown_words

Pair = tuple[Tensor, Tensor]
"""Keys and values, each as rows, heads, places and head width."""
Layout = Callable[[Tensor], Tensor]


class State(NamedTuple):
    seen: list[Pair]
    """Of the regions, for each layer: one row for each image."""
    mask_BM: Tensor
    image_R: Tensor
    said: list[Pair]


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.own = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.asks = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.sees = nn.Linear(width, 2 * width)
        self.own_output, self.seen_output = nn.Linear(width, width), nn.Linear(width, width)
        inner = config.feed_forward
        self.feed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))
        self.dropout = nn.Dropout(config.dropout)

    def _heads(self, vectors_RTX: Tensor, parts: int) -> tuple[Tensor, ...]:
        return vectors_RTX.unflatten(2, (parts, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def see(self, regions_BMH: Tensor) -> Pair:
        keys_BAMD, values_BAMD = self._heads(self.sees(regions_BMH), 2)
        return keys_BAMD, values_BAMD

    def forward(
        self, x_NH: Tensor, seen: Pair, mask_RM: Tensor, said: Pair | None, spread: Layout, pack: Layout
    ) -> tuple[Tensor, Pair, Tensor]:
        """Gives the output, the keys and values so far, and `attention_RATM`.

        `spread` lays the N tokens out as R x T, and `pack` undoes that.
        """
        query, key, value = self._heads(spread(self.own(x_NH)), 3)
        if said:
            key, value = torch.cat([said[0], key], 2), torch.cat([said[1], value], 2)
        own_RATD = F.scaled_dot_product_attention(query, key, value, is_causal=said is None)
        x_NH = x_NH + self.dropout(self.own_output(pack(own_RATD.transpose(1, 2).flatten(2))))

        [query] = self._heads(spread(self.asks(x_NH)), 1)
        scores_RATM = query @ seen[0].mT * query.shape[3] ** -0.5
        attention_RATM = scores_RATM.masked_fill(~mask_RM[:, None, None], -torch.inf).softmax(3)
        x_NH = x_NH + self.dropout(self.seen_output(pack((attention_RATM @ seen[1]).transpose(1, 2).flatten(2))))
        return x_NH + self.dropout(self.feed(x_NH)), (key, value), attention_RATM


class Transformer(TrainableDecoder):
    def __init__(self, config: TransformerConfig, vocabulary_size: int, region_width: int, image_width: int) -> None:
        super().__init__()
        self.context_width = width = config.width
        self.regions = projection(region_width, width, config.feature_dropout, nn.LayerNorm(width))
        self.whole = projection(image_width, width, config.feature_dropout, nn.LayerNorm(width))
        self.embedding = nn.Embedding(vocabulary_size, width)
        nn.init.normal_(self.embedding.weight, std=0.5)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, vocabulary_size)
        self.dropout, self.word_dropout = nn.Dropout(config.dropout), nn.Dropout(config.word_dropout)

    def start(self, regions: Regions) -> State:
        regions_BMH = torch.cat([self.regions(regions.vectors_BMD), self.whole(regions.image_BG)[:, None]], 1)
        seen = [layer.see(regions_BMH) for layer in self.layers]  # type: ignore[operator]
        mask_BM = F.pad(regions.mask_BM, (0, 1), value=True)
        return State(seen, mask_BM, torch.arange(len(regions), device=mask_BM.device), [])

    def _read(
        self, state: State, tokens_N: Tensor, places_N: Tensor, spread: Layout, pack: Layout
    ) -> tuple[Tensor, list[Pair], Tensor]:
        # Sinusoids, since a bank's captions can be longer than any in training.
        rates = 1000 ** -torch.linspace(0, 1, self.context_width // 2, device=places_N.device)
        angles = places_N[:, None] * rates
        x_NH = self.dropout(self.embedding(tokens_N) + 0.5 * torch.cat([angles.sin(), angles.cos()], 1))
        mask_RM, kept = state.mask_BM[state.image_R], []
        for number, layer in enumerate(self.layers):
            seen = tuple(part.index_select(0, state.image_R) for part in state.seen[number])
            said = state.said[number] if state.said else None
            x_NH, pair, attention_RATM = layer(x_NH, seen, mask_RM, said, spread, pack)
            kept.append(pair)
        return self.norm(x_NH), kept, attention_RATM

    def step(self, state: State, tokens_R: Tensor) -> Step:
        place = tokens_R.new_full((1,), state.said[0][0].shape[2] if state.said else 0)
        context_RH, said, attention_RA1M = self._read(state, tokens_R, place, lambda x: x[:, None], lambda x: x[:, 0])
        attention_RM = F.normalize(attention_RA1M[:, :, 0, :-1].sum(1), p=1)  # the last layer's, over the regions
        return Step(normalised(self.output(context_RH)), context_RH, attention_RM, state._replace(said=said))

    def reorder(self, state: State, rows_R: Tensor) -> State:
        said = [(keys.index_select(0, rows_R), values.index_select(0, rows_R)) for keys, values in state.said]
        return state._replace(image_R=state.image_R[rows_R], said=said)

    def contexts(self, regions: Regions, captions: Captions) -> Tensor:
        count, length = captions.mask_CT.shape
        real_N = captions.mask_CT.flatten().nonzero()[:, 0]

        def spread(x_NX: Tensor) -> Tensor:
            return x_NX.new_zeros(count * length, x_NX.shape[1]).index_copy(0, real_N, x_NX).view(count, length, -1)

        def pack(x_CTX: Tensor) -> Tensor:
            return x_CTX.flatten(0, 1).index_select(0, real_N)

        state = self.start(regions)._replace(image_R=captions.image_C)
        tokens_N = with_unknown_words(captions.inputs_CT.flatten()[real_N], self.word_dropout)
        return self._read(state, tokens_N, real_N % length, spread, pack)[0]

    def log_probs(self, regions: Regions, captions: Captions) -> Tensor:
        return normalised(self.output(self.dropout(self.contexts(regions, captions))))
