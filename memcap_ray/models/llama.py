"""The forward pass of a pretrained captioner's language model: Llama, Mistral, Qwen2 or Qwen3.

transformers' own has two costs that matter here. Its KV cache copies the image and the prompt, which are several times
longer than a caption, for each beam at each token; here an image's beams or captions share them. And a small model's
step is mostly the overhead of its many small operations; here the projections are fused, and there are far fewer.

Shapes: B images, P prompt tokens, R rows, T new tokens of a row, S tokens of a row so far, N real tokens, E the model's
width, H heads, G key-value heads, Q = T H / G queries for each of those, D head width.
"""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from memcap_ray.encoders.pretrained import Pretrained

KVCache = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values."""


@dataclass
class Prefill:
    """Attention over the prompts, which fills `cache` with their keys and values."""

    cache: KVCache = field(default_factory=list)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        self.cache.append((key.contiguous(), value.contiguous()))
        mixed = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
        return mixed.transpose(1, 2)


@dataclass
class Decode:
    """Attention for the tokens after the prompts: one for each row or, given `mask_RT`, packed whole captions."""

    prompts: KVCache
    image_R: Tensor
    past: KVCache = field(default_factory=list)
    mask_RT: Tensor | None = None
    cache: KVCache = field(default_factory=list)
    attention_RP: Tensor | float = 0.0
    """Summed over layers and heads."""

    @cached_property
    def _slots(self) -> tuple[Tensor | None, int]:
        """Each row's index when every image is padded to the same number of rows, and that number."""
        images = len(self.prompts[0][0])
        numbers_B = torch.arange(images, device=self.image_R.device)
        if torch.equal(self.image_R, numbers_B):
            return None, 1
        rank_R = (self.image_R[:, None] == numbers_B).cumsum(0).gather(1, self.image_R[:, None])[:, 0] - 1
        each = int(rank_R.max()) + 1
        return self.image_R * each + rank_R, each

    def _by_image(self, rows_RGQX: Tensor, shared_BGXY: Tensor) -> Tensor:
        """Multiply each row by its image's matrix, without copying the matrix for each row."""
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
            self.cache.append((key, value))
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


def _fused(*linears: nn.Linear) -> nn.Linear:
    """Return one layer whose output is theirs side by side."""
    widths = [linear.out_features for linear in linears]
    whole = nn.Linear(linears[0].in_features, sum(widths), linears[0].bias is not None, "meta")
    for name, _ in list(whole.named_parameters()):
        joined = torch.cat([getattr(linear, name) for linear in linears])
        setattr(whole, name, nn.Parameter(joined, requires_grad=False))
        for linear, part in zip(linears, joined.split(widths), strict=True):
            getattr(linear, name).data = part  # so that the weights are held once
    return whole


def _normed(inputs: Tensor, norm: Any) -> Tensor:
    return rms_norm(inputs, inputs.shape[-1:], norm.weight, norm.variance_epsilon)


class _Layer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.number, self.scaling, self.head_width = attention.layer_idx, attention.scaling, attention.head_dim
        self.heads = [one.out_features // self.head_width for one in (attention.q_proj, attention.k_proj)]
        self.norms = layer.input_layernorm, layer.post_attention_layernorm
        self.head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()  # Qwen3
        self.qkv = _fused(attention.q_proj, attention.k_proj, attention.v_proj)
        self.gate_up, self.activation = _fused(mlp.gate_proj, mlp.up_proj), mlp.act_fn
        self.out, self.down = attention.o_proj, mlp.down_proj

    def forward(self, hidden_RTE: Tensor, cos: Tensor, sin: Tensor, phase: Prefill | Decode) -> Tensor:
        heads = self.qkv(_normed(hidden_RTE, self.norms[0])).unflatten(2, (-1, self.head_width)).transpose(1, 2)
        query_key, value = heads.tensor_split([sum(self.heads)], 1)
        if self.head_norms:
            query_key = torch.cat(list(map(_normed, query_key.split(self.heads, 1), self.head_norms)), 1)
        query, key = (query_key * cos).addcmul_(query_key.roll(self.head_width // 2, 3), sin).split(self.heads, 1)
        hidden_RTE = self.out(phase.attend(self.number, query, key, value, self.scaling).flatten(2)).add_(hidden_RTE)
        gate, up = self.gate_up(_normed(hidden_RTE, self.norms[1])).chunk(2, 2)
        return self.down(self.activation(gate).mul_(up)).add_(hidden_RTE)


class LanguageModel(nn.Module):
    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        theirs = pretrained.model.get_decoder()
        self.embedding, self.rotary, self.norm = theirs.get_input_embeddings(), theirs.rotary_emb, theirs.norm
        self.layers = nn.ModuleList(_Layer(layer) for layer in theirs.layers)
        self.head = pretrained.model.get_output_embeddings()
        widths = (2 * layer.self_attn.k_proj.out_features for layer in theirs.layers)
        self.token_bytes = sum(widths) * self.embedding.weight.element_size()
        """The size of one token's keys and values."""

    @torch.inference_mode()
    def _run(self, hidden_RTE: Tensor, positions_1T: Tensor, phase: Prefill | Decode) -> Tensor:
        cos, sin = self.rotary(hidden_RTE, positions_1T)
        sin[..., : sin.shape[-1] // 2] *= -1  # so that the rotary embedding's `rotate_half` is one roll
        for layer in self.layers:
            hidden_RTE = layer(hidden_RTE, cos, sin, phase)
        return hidden_RTE

    def forward(self, hidden_RTE: Tensor, positions_1T: Tensor, phase: Prefill | Decode) -> Tensor:
        return _normed(self._run(hidden_RTE, positions_1T, phase), self.norm)


language_model = lru_cache(1)(LanguageModel)
"""Models that differ only in their prompt share one."""
