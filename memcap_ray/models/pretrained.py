"""Any model that transformers' `AutoModelForImageTextToText` loads, as a decoder.

Shapes: B images, M image tokens, R rows, C captions, T tokens, N real tokens, S tokens so far, V vocabulary,
H the width of the output layer's input.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize, pad

from memcap_ray.core.batches import batched
from memcap_ray.encoders.base import Features
from memcap_ray.models.chat import LONGEST_SIDE, LONGEST_TILED_SIDE, Prompt
from memcap_ray.models.decoder import Captions, Regions, Step, TrainableDecoder
from memcap_ray.models.generation import ForwardOutput, Generation
from memcap_ray.models.model_inputs import ModelInputs
from memcap_ray.text.lexicon import END, SUBWORD_OFFSET, Subwords

READ_TOGETHER = 8
"""The most images that go through a vision tower at once, and the most captions that are read at once."""


@dataclass
class RegionsWithFeatures(Regions):
    """A batch that keeps each image's features whole, since they say where its pixels are."""

    features: Sequence[Features] = ()


class PretrainedState(NamedTuple):
    generation: Generation
    first: ForwardOutput | None
    """The prompts' own prediction, until the first step has taken it."""


class PretrainedDecoder(TrainableDecoder):
    """A pretrained model as a decoder. Its weights load when first needed, so a job's driver never holds them."""

    waits_for_host = True
    """Each step synchronises with the GPU anyway, so a search may as well drop finished rows."""

    def __init__(self, inputs: ModelInputs) -> None:
        super().__init__()
        self.inputs, self.pretrained, self._maps_attention = inputs, inputs.pretrained, False
        self._text_config = self.pretrained.config.get_text_config(decoder=True)
        self.vocabulary = Subwords(inputs.tokenizer, self._text_config.vocab_size, inputs.answer_prefix())

    @cached_property
    def context_width(self) -> int:  # type: ignore[override]
        parts = (part for part in self.pretrained.model.modules() if hasattr(part, "get_output_embeddings"))
        heads = (part.get_output_embeddings() for part in parts)  # BLIP's is its text decoder's
        return int(next(head for head in heads if head is not None).in_features)

    @property
    def most_images(self) -> int | None:
        return None if self.inputs.stores_tower else READ_TOGETHER

    @cached_property
    def _prompt_tokens(self) -> int:
        """The length of the prompt for an image of the largest size, or 0 for one that only an encoder reads."""
        side = LONGEST_TILED_SIDE if self.inputs.tiles else LONGEST_SIDE
        parts: list[str | Image.Image] = [Image.new("RGB", (side, side)), *filter(None, [self.inputs.task])]
        return len(self.inputs.processed([parts]).get("input_ids", [[]])[0])

    def cache_bytes(self, beam: int, tokens: int) -> int:
        """Return about the most memory that one image's keys and values take. Each is held twice while it is copied."""
        text, heads = self._text_config, getattr(self._text_config, "num_attention_heads", 1)
        head_width = getattr(text, "head_dim", None) or self.context_width // heads
        width = head_width * (getattr(text, "num_key_value_heads", None) or heads)
        token_bytes = 2 * width * getattr(text, "num_hidden_layers", 32) * self.pretrained.model.dtype.itemsize
        return 2 * token_bytes * beam * (self._prompt_tokens + tokens)

    def with_attention(self) -> "PretrainedDecoder":
        """Return the same decoder, with a map of each step's attention if the image's tokens have known places."""
        mapping = copy.copy(self)
        mapping._maps_attention = self.inputs.stores_tower
        return mapping

    def collate(self, features: Sequence[Features], device: torch.device) -> RegionsWithFeatures:
        plain = Regions.collate(
            [Features(image.vectors_MD[:1], image.image_G) for image in features], self.vocabulary, device
        )
        return RegionsWithFeatures(plain.vectors_BMD, plain.mask_BM, plain.image_BG, features=features)

    def start(self, regions: Regions) -> PretrainedState:
        assert isinstance(regions, RegionsWithFeatures)
        return self.start_from([self.inputs.plain_prompt(image) for image in regions.features])

    def start_from(self, prompts: Sequence[Prompt]) -> PretrainedState:
        return PretrainedState(*Generation.of_prompts(self.pretrained.model, self.inputs(prompts)))

    def step(self, state: PretrainedState, tokens_R: Tensor) -> Step:
        generation, output = state
        if output is None:
            with self._eager_attention():
                generation, output = generation.advanced(_numbers(tokens_R[:, None]), self._maps_attention)
        log_probs_RV = self._log_probs(output.logits_RV.to(tokens_R.device), generation)
        context_RH = output.contexts_RTH[:, -1].to(tokens_R.device)
        return Step(
            log_probs_RV, context_RH, self._attention(output).to(tokens_R.device), PretrainedState(generation, None)
        )

    def _log_probs(self, logits_RV: Tensor, generation: Generation) -> Tensor:
        """Number the tokens as memcap does, with one END for all of the model's ways to end."""
        ends = generation.config.eos_token_id
        ends = torch.tensor(self.inputs.tokenizer.eos_token_id if ends is None else ends, device=logits_RV.device)
        ends = SUBWORD_OFFSET + ends.flatten().unique()
        margins = SUBWORD_OFFSET, len(self.vocabulary) - SUBWORD_OFFSET - logits_RV.shape[1]
        logits_RV = pad(logits_RV.float(), margins, value=-torch.inf)
        logits_RV[:, END] = logits_RV[:, ends].logsumexp(1)
        return logits_RV.index_fill_(1, ends, -torch.inf).log_softmax(1)

    @contextmanager
    def _eager_attention(self) -> Iterator[None]:
        """The fused kernels give no attention weights."""
        if not self._maps_attention:
            yield
            return
        language = self.pretrained.model.get_decoder()
        usual = language.config._attn_implementation
        language.set_attn_implementation("eager")
        try:
            yield
        finally:
            language.set_attn_implementation(usual)

    def _attention(self, output: ForwardOutput) -> Tensor:
        """Return the attention to each image token, summed over the layers and heads.

        It has no columns if it was not asked for, and is 0 if the model does not give it.
        """
        rows = len(output.logits_RV)
        if not self._maps_attention:
            return torch.zeros(rows, 0)
        places_M = self.inputs.image_places()
        whole = [layer for layer in output.attentions or () if layer.shape[-1] > places_M[-1]]
        longest = max((layer.shape[-1] for layer in whole), default=0)  # a sliding window's layers have fewer keys
        maps = [layer[:, :, -1].sum(1, dtype=torch.float32).cpu() for layer in whole if layer.shape[-1] == longest]
        return normalize(torch.stack(maps).sum(0)[:, places_M], p=1) if maps else torch.zeros(rows, len(places_M))

    def reorder(self, state: PretrainedState, rows_R: Tensor) -> PretrainedState:
        generation, first = state
        if torch.equal(rows_R, torch.arange(len(generation.tokens_RS), device=rows_R.device)):
            return state
        if first:
            rows_R = rows_R.to(first.logits_RV.device)
            first = ForwardOutput(
                first.logits_RV[rows_R], first.contexts_RTH[rows_R.to(first.contexts_RTH.device)], None
            )
        return PretrainedState(generation.selected(rows_R), first)

    def contexts(self, regions: Regions, captions: Captions) -> Tensor:
        assert isinstance(regions, RegionsWithFeatures)
        lengths, image_of = captions.mask_CT.sum(1).tolist(), captions.image_C.tolist()
        contexts: dict[int, Tensor] = {}
        for images in batched(sorted(set(image_of)), READ_TOGETHER):
            start = self.start_from([self.inputs.plain_prompt(regions.features[image]) for image in images])
            theirs = sorted((row for row, image in enumerate(image_of) if image in images), key=lengths.__getitem__)
            for rows in batched(theirs, READ_TOGETHER):  # of like lengths, so that little is padding
                state = self.reorder(start, captions.image_C.new_tensor([images.index(image_of[row]) for row in rows]))
                contexts_CTH = _forced(state, _numbers(captions.inputs_CT[rows, 1 : lengths[rows[-1]]]))
                contexts |= {row: own_TH[: lengths[row]] for row, own_TH in zip(rows, contexts_CTH, strict=True)}
        return torch.cat([contexts[row] for row in range(len(lengths))]).to(captions.image_C.device)


def _forced(state: PretrainedState, tokens_CT: Tensor) -> Tensor:
    """Return `contexts_CTH`: the context after the prompt, and then the context after each token."""
    generation, first = state
    assert first
    contexts = [first.contexts_RTH]
    at_once = max(1, tokens_CT.shape[1]) if generation.takes_many_tokens else 1
    for place in range(0, tokens_CT.shape[1], at_once):
        generation, output = generation.advanced(tokens_CT[:, place : place + at_once])
        contexts.append(output.contexts_RTH)
    return torch.cat(contexts, 1)


def _numbers(tokens: Tensor) -> Tensor:
    """Return the tokenizer's numbers. memcap's special tokens are read only as padding, where any number will do."""
    return (tokens - SUBWORD_OFFSET).clamp(min=0)
