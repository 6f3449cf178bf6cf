"""Stepping any transformers model a token at a time, by its own forward pass and cache.

`generate` prepares what each architecture needs: encoder outputs, positions, masks and the cache. Its `custom_generate`
hook hands that over, and from there memcap's own search chooses the tokens.

Shapes: R rows, S tokens so far, T new tokens, V vocabulary, H the width of the output layer's input.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache
from transformers.utils import ModelOutput

from memcap_ray.core.errors import InputError

_ONLY_FOR_THE_PROMPT = ("pixel_", "mm_encoder_outputs", "inputs_embeds")
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
"""These replace their tensors as they grow. Others, such as those of linear attention, write into theirs."""


class ForwardOutput(NamedTuple):
    logits_RV: Tensor
    """The logits of the next token."""
    contexts_RTH: Tensor
    """The input of the output layer at each new token: Fei's key."""
    attentions: Any


@dataclass(frozen=True)
class Generation:
    """The state of some rows partway through decoding. It never changes, so a search may continue from it twice."""

    model: Any
    """The one that `generate` steps, which for BLIP and its like is the text decoder inside."""
    config: Any
    tokens_RS: Tensor
    arguments: Mapping[str, Any]

    @classmethod
    @torch.no_grad()
    def of_prompts(cls, model: Any, inputs: Mapping[str, Any]) -> tuple["Generation", ForwardOutput]:
        """Read the prompts, with their images, and predict each one's first token."""
        prepared: list[Generation] = []

        def hand_over(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **rest: Any,
        ) -> Tensor:
            prepared.append(cls(model, generation_config, input_ids, rest))
            return input_ids

        plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
        model.generate(**inputs, **plain, max_new_tokens=1, cache_implementation="dynamic", custom_generate=hand_over)
        generation, output = prepared[0]._forward(None, is_first_iteration=True)
        lasting = {
            name: value for name, value in generation.arguments.items() if not name.startswith(_ONLY_FOR_THE_PROMPT)
        }
        generation = replace(generation, arguments=lasting)
        if (opening := generation.config.forced_bos_token_id) is not None:  # as Florence-2's, before every answer
            return generation.advanced(generation.tokens_RS.new_full((len(generation.tokens_RS), 1), opening))
        return generation, output

    @property
    def takes_many_tokens(self) -> bool:
        """Whether several tokens at once are sure to give what they would one by one."""
        return all(type(layer) in _PLAIN_LAYERS for layer in _layers(self.arguments.get("cache")))

    @torch.no_grad()
    def advanced(self, tokens_RT: Tensor, attentions: bool = False) -> tuple["Generation", ForwardOutput]:
        """Read more tokens."""
        count = tokens_RT.shape[1]
        # This lengthens the masks and positions. It is private, but every `custom_generate` function calls it.
        arguments = self.model._update_model_kwargs_for_generation(
            ModelOutput(), _with_own_cache(self.arguments), self.model.config.is_encoder_decoder, num_new_tokens=count
        )
        if "logits_to_keep" in arguments:
            arguments["logits_to_keep"] = count
        tokens_RS = torch.hstack([self.tokens_RS, tokens_RT.to(self.tokens_RS.device)])
        return replace(self, tokens_RS=tokens_RS, arguments=arguments)._forward(count, attentions=attentions)

    def _forward(
        self, count: int | None, is_first_iteration: bool = False, attentions: bool = False
    ) -> tuple["Generation", ForwardOutput]:
        contexts: list[Tensor] = []

        def note_context(layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            contexts.append(inputs[0][:, -(count or 1) :])
            return inputs[0][:, -1:], *inputs[1:]  # the other places' logits are never read, and would take gigabytes

        inputs = self.model.prepare_inputs_for_generation(
            self.tokens_RS, next_sequence_length=count, is_first_iteration=is_first_iteration, **self.arguments
        )
        with self.model.get_output_embeddings().register_forward_pre_hook(note_context):
            outputs = self.model(**inputs | ({"output_attentions": True} if attentions else {}), return_dict=True)
        if not contexts or outputs.get("cache") is None:
            raise InputError(f"{type(self.model).__name__} does not write a token at a time, so memcap cannot step it")
        output = ForwardOutput(outputs.logits[:, -1], contexts[-1], outputs.get("attentions"))
        return replace(self, arguments={**self.arguments, "cache": outputs["cache"]}), output

    def selected(self, rows_R: Tensor) -> "Generation":
        """Keep these rows. Some may be repeated, and others left out."""
        arguments, count = _with_own_cache(self.arguments), len(self.tokens_RS)
        arguments["cache"].reorder_cache(rows_R)
        arguments = {name: _rows_of(name, value, rows_R, count) for name, value in arguments.items()}
        return replace(self, tokens_RS=self.tokens_RS[rows_R.to(self.tokens_RS.device)], arguments=arguments)


def _rows_of(name: str, value: Any, rows_R: Tensor, count: int) -> Any:
    if isinstance(value, ModelOutput):
        return type(value)(**{key: _rows_of(key, part, rows_R, count) for key, part in value.items()})
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    axis = 1 if name == "position_ids" and value.ndim == 3 else 0  # Qwen-VL has positions in time, height and width
    return value.index_select(axis, rows_R.to(value.device)) if value.shape[axis] == count else value


def _layers(cache: Cache) -> list[Any]:
    if isinstance(cache, EncoderDecoderCache):
        return [*cache.self_attention_cache.layers, *cache.cross_attention_cache.layers]
    return list(cache.layers)


def _with_own_cache(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the cache, since a forward pass changes it. The tensors that are never written into are shared."""
    plain = (layer for layer in _layers(arguments["cache"]) if type(layer) in _PLAIN_LAYERS)
    shared = {id(tensor): tensor for layer in plain for tensor in (layer.keys, layer.values)}
    return {**arguments, "cache": copy.deepcopy(arguments["cache"], shared)}
