"""Turning prompts into what a pretrained captioner's `generate` takes, by its own processor and chat template.

Shapes: B prompts, P tokens of a prompt, M image tokens, H the language model's width.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from memcap_ray.core.errors import InputError, NoCaption
from memcap_ray.data.pixels import PixelRule
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.pretrained import Pretrained, join_fp16
from memcap_ray.models.chat import Prompt, shown_image, source_of
from memcap_ray.models.config import USUAL_PROMPTS, PretrainedConfig

_TASKS = {
    "florence2": "<CAPTION>",
    "paligemma": "<image>caption en",
    "kosmos-2": "An image of",
    "instructblip": "A short image description:",
}
"""How to ask a model with no chat template for a caption. The others, such as BLIP, take the image alone."""
_TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan", "do_split_image", "slice_mode")
_SAMPLE_ANSWER = "\u2042"


class ModelInputs:
    def __init__(self, pretrained: Pretrained, config: PretrainedConfig, rule: PixelRule, stores_tower: bool) -> None:
        """With `stores_tower`, an image's features are the vision tower's output, and its pixels are not read again."""
        self.pretrained, self.tiles, self.rule, self.stores_tower = pretrained, config.tiles, rule, stores_tower
        self.processor, self.tokenizer = pretrained.processor, pretrained.tokenizer
        self.follows_prompts = bool(getattr(self.processor, "chat_template", None))
        self.task: str | None = config.prompt
        if not self.follows_prompts and config.prompt in USUAL_PROMPTS:
            self.task = _TASKS.get(pretrained.config.model_type)
        image_processor = getattr(self.processor, "image_processor", self.processor)
        self._tiling = {name: config.tiles for name in _TILING_SWITCHES if hasattr(image_processor, name)}
        self.tokens_around_tower = lru_cache(1)(self._tokens_around_tower)
        special = self.tokenizer.all_special_tokens if self.follows_prompts else ()
        if marker := next((token for token in special if token in config.prompt), None):
            raise InputError(f"the prompt cannot hold {marker}, which is one of the model's special tokens")

    def plain_prompt(self, image: Features) -> Prompt:
        return Prompt([image, self.task] if self.task else [image])

    def reads_pixels(self, prompts: Sequence[Prompt]) -> bool:
        return not self.stores_tower or any(isinstance(part, bytes) for prompt in prompts for part in prompt.parts)

    def __call__(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        if not self.reads_pixels(prompts):
            return self._embedded(prompts)
        turns = [[self._shown(part) for part in prompt.parts] for prompt in prompts]
        try:
            inputs = self.processed(turns)
        except ValueError as error:  # an image may be too narrow, or the model may take only one
            raise NoCaption(f"the processor of {self.pretrained.name} refuses the image: {error}") from None
        return dict(inputs.to(device=self.pretrained.model.device, dtype=self.pretrained.model.dtype))

    def _shown(self, part: str | bytes | Features) -> str | Image.Image:
        return part if isinstance(part, str) else shown_image(source_of(part), self.rule, self.tiles)

    def processed(self, turns: Sequence[Sequence[str | Image.Image]], **options: Any) -> Any:
        """Run the processor. A special token in a text stays text."""
        options |= self._tiling
        if self.follows_prompts:
            return self.processor.apply_chat_template(
                [[_user_turn(list(map(self._as_text, parts)))] for parts in turns],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs=options | ({"padding": True, "padding_side": "left"} if len(turns) > 1 else {}),
                **self._without_thinking,
            )
        texts = {"text": [self.task] * len(turns)} if self.task else {}
        return self.processor(images=[parts[0] for parts in turns], **texts, return_tensors="pt", **options)

    def _as_text(self, part: str | Image.Image) -> str | Image.Image:
        """Put a space into each special token. transformers' own `sanitize_control_tokens` fails with Idefics3."""
        for token in self._special_tokens:
            while isinstance(part, str) and token in part:
                part = part.replace(token, f"{token[0]} {token[1:]}")
        return part

    @cached_property
    def _special_tokens(self) -> list[str]:
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        tokens = sorted({*self.tokenizer.all_special_tokens, *added})
        return [token for token in tokens if len(token) > 1 and not any(map(str.isspace, token))]

    @property
    def _without_thinking(self) -> dict[str, bool]:
        return {"enable_thinking": False} if "enable_thinking" in str(self.processor.chat_template) else {}

    def _embedded(self, prompts: Sequence[Prompt]) -> dict[str, Tensor]:
        """Put the stored output of the vision tower in the places of the image's tokens."""
        model, rows = self.pretrained.model, []
        embedding = model.get_input_embeddings()
        for prompt in prompts:
            texts = tuple(part if isinstance(part, str) else None for part in prompt.parts)
            tokens_P = self.tokens_around_tower(texts).to(embedding.weight.device)
            inputs_PH = embedding(tokens_P)
            image_MH = join_fp16(torch.tensor(prompt.image.vectors_MD))
            inputs_PH[tokens_P == model.config.image_token_id] = image_MH.to(inputs_PH)
            rows.append(inputs_PH)
        masks = [inputs_PH.new_ones(len(inputs_PH), dtype=torch.long) for inputs_PH in rows]
        return {
            "inputs_embeds": pad_sequence(rows, batch_first=True, padding_side="left"),
            "attention_mask": pad_sequence(masks, batch_first=True, padding_side="left"),
        }

    def _tokens_around_tower(self, texts: tuple[str | None, ...]) -> Tensor:
        """Return a prompt's tokens, where None stands for the image.

        These models give every image the same number of tokens, so a blank image is processed in its place.
        """
        options = {"do_resize": False} if "do_image_splitting" in self._tiling else {}
        parts = [Image.new("RGB", (64, 64)) if text is None else text for text in texts]
        return self.processed([parts], **options)["input_ids"][0]

    def image_places(self) -> Tensor:
        """Return where the stored tower's output stands in the plain prompt."""
        return (self.tokens_around_tower((None, self.task)) == self.pretrained.config.image_token_id).nonzero()[:, 0]

    def answer_prefix(self) -> str:
        """Return the space, if any, that the chat template puts before an answer."""
        if not self.follows_prompts:
            return ""
        question = _user_turn([Image.new("RGB", (64, 64)), "?"])
        answer = {"role": "assistant", "content": [{"type": "text", "text": _SAMPLE_ANSWER}]}
        asked = self.processor.apply_chat_template([question], add_generation_prompt=True, **self._without_thinking)
        answered = self.processor.apply_chat_template([question, answer], **self._without_thinking)
        prefix = answered.rpartition(_SAMPLE_ANSWER)[0].removeprefix(asked)
        adds_space = self.tokenizer.tokenize("a")[0].startswith("▁")  # as SentencePiece does by itself
        return prefix if prefix.isspace() and not (adds_space and prefix == " ") else ""


def _user_turn(parts: Sequence[str | Image.Image]) -> dict[str, Any]:
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return {"role": "user", "content": content}
