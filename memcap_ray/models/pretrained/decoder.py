"""A pretrained captioner's language model behind the decoder seam. The regions are its vision tower's output.

Shapes: B images, M image tokens, P prompt tokens, R rows, C captions, T tokens, N real tokens, H width, V vocabulary.
"""

from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from memcap_ray.core.errors import InputError
from memcap_ray.encoders.hub import Pretrained, from_halves
from memcap_ray.models.batch import Captions, Regions
from memcap_ray.models.decoder import Step, TrainableDecoder
from memcap_ray.models.pretrained import attention
from memcap_ray.models.pretrained.attention import Cache, Continue, Prefill
from memcap_ray.text.lexicon import END
from memcap_ray.text.subwords import OFFSET, Subwords

PREFILL_IMAGES = 16
_SAMPLE_ANSWER = "\u2042"


class State(NamedTuple):
    prompts: Cache
    image_R: Tensor
    said: Cache


class PretrainedDecoder(TrainableDecoder):
    waits_for_host = True
    """It counts each image's rows at every step, so a search may as well drop the finished ones."""

    def __init__(self, pretrained: Pretrained, prompt: str) -> None:
        super().__init__()
        model, tokenizer = pretrained.model, pretrained.processor.tokenizer
        self.language, self.head = model.get_decoder(), model.get_output_embeddings()
        self.context_width = self.head.in_features
        attention.install(self.language)

        if marker := next((token for token in tokenizer.all_special_tokens if token in prompt), None):
            raise InputError(f"the prompt cannot hold {marker}, which is one of the model's special tokens")
        # The processor counts the image's tokens, and that count does not depend on the image.
        tokens_P = pretrained.inputs(Image.new("RGB", (64, 64)), prompt)["input_ids"][0].to(model.device)
        self.prompt_P, self.last_of_prompt = tokens_P[:-1], int(tokens_P[-1])
        self.image_M = (self.prompt_P == model.config.image_token_id).nonzero()[:, 0]
        ends = model.generation_config.eos_token_id
        self.ends = OFFSET + torch.tensor(tokenizer.eos_token_id if ends is None else ends).flatten().to(model.device)

        asked, answered = pretrained.chat(prompt), pretrained.chat(prompt, _SAMPLE_ANSWER)
        lead = answered[len(asked) : answered.rindex(_SAMPLE_ANSWER)]
        # SentencePiece puts a space before the first word by itself.
        adds_space = tokenizer.tokenize("a")[0].startswith("▁")
        self.vocabulary = Subwords(tokenizer, self.head.out_features, "" if adds_space and lead == " " else lead)

    def start(self, regions: Regions) -> State:
        """Reads all of the prompt but its last token, which stands for START."""
        parts = []
        for vectors_BMH in from_halves(regions.vectors_BMD).split(PREFILL_IMAGES):
            inputs_BPH = self.language.get_input_embeddings()(self.prompt_P).repeat(len(vectors_BMH), 1, 1)
            inputs_BPH[:, self.image_M] = vectors_BMH.to(inputs_BPH.dtype)
            self.language(inputs_embeds=inputs_BPH, use_cache=False, reading=(reading := Prefill()))
            parts.append(reading.kept)
        prompts = [
            (torch.cat([k for k, _ in layer]), torch.cat([v for _, v in layer])) for layer in zip(*parts, strict=True)
        ]
        return State(prompts, torch.arange(len(regions), device=self.prompt_P.device), [])

    def _read(self, tokens: Tensor, places: Tensor, reading: Continue) -> Tensor:
        numbers, positions = (tokens - OFFSET).where(tokens >= OFFSET, self.last_of_prompt), places + len(self.prompt_P)
        output = self.language(input_ids=numbers, position_ids=positions, use_cache=False, reading=reading)
        return output.last_hidden_state.flatten(0, 1)

    def _predict(self, context_RH: Tensor) -> Tensor:
        log_probs_RV = torch.nn.functional.pad(self.head(context_RH).float(), (OFFSET, 0), value=-torch.inf)
        log_probs_RV[:, END] = log_probs_RV[:, self.ends].logsumexp(1)
        return log_probs_RV.index_fill_(1, self.ends, -torch.inf).log_softmax(1)

    def step(self, state: State, tokens_R: Tensor) -> Step:
        reading = Continue(state.prompts, state.image_R, state.said)
        place = tokens_R.new_full((1, 1), state.said[0][0].shape[2] if state.said else 0)
        context_RH = self._read(tokens_R[:, None], place, reading)
        assert isinstance(reading.attention_RP, Tensor)
        attention_RM = torch.nn.functional.normalize(reading.attention_RP[:, self.image_M], p=1)
        return Step(self._predict(context_RH), context_RH, attention_RM, state._replace(said=reading.kept))

    def reorder(self, state: State, rows_R: Tensor) -> State:
        if torch.equal(rows_R, torch.arange(len(state.image_R), device=rows_R.device)):
            return state
        said = [(keys.index_select(0, rows_R), values.index_select(0, rows_R)) for keys, values in state.said]
        return State(state.prompts, state.image_R[rows_R], said)

    def contexts(self, regions: Regions, captions: Captions) -> Tensor:
        mask_CT = captions.mask_CT
        reading = Continue(self.start(regions).prompts, captions.image_C, mask_RT=mask_CT)
        return self._read(captions.inputs_CT[mask_CT][None], mask_CT.nonzero()[None, :, 1], reading)

    def log_probs(self, regions: Regions, captions: Captions) -> Tensor:
        return self._predict(self.contexts(regions, captions))
