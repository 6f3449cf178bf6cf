"""A pretrained captioner's language model as a decoder. The regions are its vision tower's output.

The image and the prompt are several times longer than a caption. transformers' KV cache would copy them for each beam
at each token, and changes in offset, which a decoder's state must not. So the model runs without that cache, and its
layers call an attention function of ours, in which an image's beams or captions share the prompt's keys and values.

Shapes: B images, M image tokens, P prompt tokens, R rows, C captions, T new tokens of a row, S tokens of a row so far,
N real tokens, V vocabulary. In attention: H heads, G key-value heads, Q = T H / G queries for each of those, D head
width. Elsewhere H is the model's width.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from memcap_ray.core.errors import InputError
from memcap_ray.encoders.pretrained import Pretrained, join_fp16
from memcap_ray.models.decoder import Captions, Regions, Step, TrainableDecoder
from memcap_ray.text.lexicon import END, SUBWORD_OFFSET, Subwords

_ATTENTION_NAME = "memcap"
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


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    return options["phase"].attend(module.layer_idx, query, key, value, scaling), None


def _use_shared_prefix_attention(language_model: Any) -> None:
    """Switch the model to our attention. It must then be called with `phase=` a `Prefill` or a `Decode`."""
    transformers.AttentionInterface.register(_ATTENTION_NAME, _attention)
    language_model.set_attn_implementation(_ATTENTION_NAME)


PREFILL_IMAGES = 16
_SAMPLE_ANSWER = "\u2042"


class State(NamedTuple):
    prompts: KVCache
    image_R: Tensor
    past: KVCache


class PretrainedDecoder(TrainableDecoder):
    waits_for_host = True
    """Each step synchronises with the GPU anyway, so a search may as well drop finished rows."""

    def __init__(self, pretrained: Pretrained, prompt: str) -> None:
        super().__init__()
        model, tokenizer = pretrained.model, pretrained.processor.tokenizer
        self.language, self.head = model.get_decoder(), model.get_output_embeddings()
        self.context_width = self.head.in_features
        _use_shared_prefix_attention(self.language)

        if marker := next((token for token in tokenizer.all_special_tokens if token in prompt), None):
            raise InputError(f"the prompt cannot hold {marker}, which is one of the model's special tokens")
        # The processor counts the image's tokens, and that count does not depend on the image.
        tokens_P = pretrained.inputs(Image.new("RGB", (64, 64)), prompt)["input_ids"][0].to(model.device)
        self.prompt_P, self.last_of_prompt = tokens_P[:-1], int(tokens_P[-1])
        self.image_M = (self.prompt_P == model.config.image_token_id).nonzero()[:, 0]
        ends = model.generation_config.eos_token_id
        self.ends = SUBWORD_OFFSET + torch.tensor(tokenizer.eos_token_id if ends is None else ends).flatten().to(
            model.device
        )

        asked, answered = pretrained.chat(prompt), pretrained.chat(prompt, _SAMPLE_ANSWER)
        answer_prefix = answered[len(asked) : answered.rindex(_SAMPLE_ANSWER)]
        # SentencePiece puts a space before the first word by itself.
        adds_space = tokenizer.tokenize("a")[0].startswith("▁")
        self.vocabulary = Subwords(
            tokenizer, self.head.out_features, "" if adds_space and answer_prefix == " " else answer_prefix
        )

    def start(self, regions: Regions) -> State:
        """Prefill all of the prompt but its last token, which takes the place of START."""
        parts = []
        for vectors_BMH in join_fp16(regions.vectors_BMD).split(PREFILL_IMAGES):
            inputs_BPH = self.language.get_input_embeddings()(self.prompt_P).repeat(len(vectors_BMH), 1, 1)
            inputs_BPH[:, self.image_M] = vectors_BMH.to(inputs_BPH.dtype)
            self.language(inputs_embeds=inputs_BPH, use_cache=False, phase=(phase := Prefill()))
            parts.append(phase.cache)
        prompts = [
            (torch.cat([k for k, _ in layer]), torch.cat([v for _, v in layer])) for layer in zip(*parts, strict=True)
        ]
        return State(prompts, torch.arange(len(regions), device=self.prompt_P.device), [])

    def _forward(self, tokens: Tensor, offsets: Tensor, phase: Decode) -> Tensor:
        numbers, positions = (
            (tokens - SUBWORD_OFFSET).where(tokens >= SUBWORD_OFFSET, self.last_of_prompt),
            offsets + len(self.prompt_P),
        )
        output = self.language(input_ids=numbers, position_ids=positions, use_cache=False, phase=phase)
        return output.last_hidden_state.flatten(0, 1)

    def _predict(self, context_RH: Tensor) -> Tensor:
        log_probs_RV = torch.nn.functional.pad(self.head(context_RH).float(), (SUBWORD_OFFSET, 0), value=-torch.inf)
        log_probs_RV[:, END] = log_probs_RV[:, self.ends].logsumexp(1)
        return log_probs_RV.index_fill_(1, self.ends, -torch.inf).log_softmax(1)

    def step(self, state: State, tokens_R: Tensor) -> Step:
        phase = Decode(state.prompts, state.image_R, state.past)
        offset = tokens_R.new_full((1, 1), state.past[0][0].shape[2] if state.past else 0)
        context_RH = self._forward(tokens_R[:, None], offset, phase)
        assert isinstance(phase.attention_RP, Tensor)
        attention_RM = torch.nn.functional.normalize(phase.attention_RP[:, self.image_M], p=1)
        return Step(self._predict(context_RH), context_RH, attention_RM, state._replace(past=phase.cache))

    def reorder(self, state: State, rows_R: Tensor) -> State:
        if torch.equal(rows_R, torch.arange(len(state.image_R), device=rows_R.device)):
            return state
        past = [(keys.index_select(0, rows_R), values.index_select(0, rows_R)) for keys, values in state.past]
        return State(state.prompts, state.image_R[rows_R], past)

    def contexts(self, regions: Regions, captions: Captions) -> Tensor:
        mask_CT = captions.mask_CT
        phase = Decode(self.start(regions).prompts, captions.image_C, mask_RT=mask_CT)
        return self._forward(captions.inputs_CT[mask_CT][None], mask_CT.nonzero()[None, :, 1], phase)

    def log_probs(self, regions: Regions, captions: Captions) -> Tensor:
        return self._predict(self.contexts(regions, captions))
