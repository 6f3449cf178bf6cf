"""A pretrained captioner's language model as a decoder. The regions are its vision tower's output.

Shapes: B images, M image tokens, P prompt tokens, R rows, C captions, T tokens, V vocabulary, H the model's width.
"""

from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize, pad

from memcap_ray.core.errors import InputError
from memcap_ray.encoders.pretrained import Pretrained, join_fp16
from memcap_ray.models.decoder import Captions, Regions, Step, TrainableDecoder
from memcap_ray.models.llama import Decode, KVCache, Prefill, language_model
from memcap_ray.text.lexicon import END, SUBWORD_OFFSET, Subwords

PREFILL_IMAGES = 8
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
        self.language, head = language_model(pretrained), model.get_output_embeddings()
        self.context_width = head.in_features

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
            tokenizer, head.out_features, "" if adds_space and answer_prefix == " " else answer_prefix
        )

    def cache_bytes(self, beam: int, tokens: int) -> int:
        """Return the most memory that one image's keys and values take. Each is held twice while it is copied."""
        return 2 * self.language.token_bytes * (len(self.prompt_P) + beam * tokens)

    def start(self, regions: Regions) -> State:
        """Prefill all of the prompt but its last token, which takes the place of START."""
        parts, positions_1P = [], torch.arange(len(self.prompt_P), device=self.prompt_P.device)[None]
        for vectors_BMH in join_fp16(regions.vectors_BMD).split(PREFILL_IMAGES):
            inputs_BPH = self.language.embedding(self.prompt_P).repeat(len(vectors_BMH), 1, 1)
            inputs_BPH[:, self.image_M] = vectors_BMH.to(inputs_BPH.dtype)
            self.language(inputs_BPH, positions_1P, phase := Prefill())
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
        return self.language(self.language.embedding(numbers), positions, phase).flatten(0, 1)

    def _predict(self, context_RH: Tensor) -> Tensor:
        log_probs_RV = pad(self.language.head(context_RH).float(), (SUBWORD_OFFSET, 0), value=-torch.inf)
        log_probs_RV[:, END] = log_probs_RV[:, self.ends].logsumexp(1)
        return log_probs_RV.index_fill_(1, self.ends, -torch.inf).log_softmax(1)

    def step(self, state: State, tokens_R: Tensor) -> Step:
        phase = Decode(state.prompts, state.image_R, state.past)
        offset = tokens_R.new_full((1, 1), state.past[0][0].shape[2] if state.past else 0)
        context_RH = self._forward(tokens_R[:, None], offset, phase)
        assert isinstance(phase.attention_RP, Tensor)
        attention_RM = normalize(phase.attention_RP[:, self.image_M], p=1)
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
