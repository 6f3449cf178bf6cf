"""A pretrained captioner that runs here, as a model that answers prompts.

Shapes: R rows, V vocabulary.
"""

import json
from collections.abc import Sequence

import torch

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError, NoCaption
from memcap_ray.core.storage import digest
from memcap_ray.models.chat import ChatAnswer, Prompt, Sampling, checked
from memcap_ray.models.pretrained import READ_TOGETHER, PretrainedDecoder
from memcap_ray.text.lexicon import END, START, Piece

_MOST_KEPT = 10_000


class LocalChat:
    def __init__(self, decoder: PretrainedDecoder, device: torch.device) -> None:
        self.decoder, self.device = decoder, device
        self._kept: dict[str, ChatAnswer] = {}
        """The answers about a dataset's images, which tuning and scoring ask for several times."""

    def answer(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[ChatAnswer]:
        keys = [_key(prompt, sampling) for prompt in prompts]
        answers = {row: self._kept[key] for row, key in enumerate(keys) if key in self._kept}
        for rows in batched((row for row in range(len(prompts)) if row not in answers), READ_TOGETHER):
            answers |= zip(rows, self._answers_or_failures([prompts[row] for row in rows], sampling), strict=True)
        if len(self._kept) > _MOST_KEPT:
            self._kept.clear()
        self._kept |= {key: answers[row] for row, key in enumerate(keys) if key}
        return [answers[row] for row in range(len(prompts))]

    def _answers_or_failures(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[ChatAnswer]:
        """Answer the prompts together. If that fails, answer each alone, so that only the bad ones fail."""
        self.decoder.pretrained.model  # noqa: B018  # loaded here, so that a failure to load is not blamed on an image
        try:
            return self._generate(prompts, sampling)
        except InputError as error:
            if len(prompts) > 1:
                return [answer for prompt in prompts for answer in self._answers_or_failures([prompt], sampling)]
            if not isinstance(error, NoCaption):
                raise
            return [ChatAnswer(failure=str(error))]

    def _generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[ChatAnswer]:
        state = self.decoder.start_from(prompts)
        said = [list[tuple[int, float]]() for _ in prompts]
        prompt_R = torch.arange(len(prompts), device=self.device)
        token_R = torch.full_like(prompt_R, START)
        generator = None if sampling.seed is None else torch.Generator(self.device).manual_seed(sampling.seed)
        for _ in range(sampling.max_tokens):
            step = self.decoder.step(state, token_R)
            token_R = step.log_probs_RV.argmax(1)
            if sampling.temperature:
                probabilities_RV = (step.log_probs_RV / sampling.temperature).softmax(1)
                token_R = probabilities_RV.multinomial(1, generator=generator)[:, 0]
            log_prob_R = step.log_probs_RV.gather(1, token_R[:, None])[:, 0]
            for prompt, token, log_prob in zip(prompt_R.tolist(), token_R.tolist(), log_prob_R.tolist(), strict=True):
                said[prompt].append((token, log_prob))
            live_R = (token_R != END).nonzero()[:, 0]
            if not len(live_R):
                break
            state = self.decoder.reorder(step.state, live_R)
            prompt_R = prompt_R[live_R]
            token_R = token_R[live_R]
        return [checked(self._read(tokens)) for tokens in said]

    def _read(self, said: list[tuple[int, float]]) -> ChatAnswer:
        lexicon = self.decoder.vocabulary
        pieces = [Piece(token, "") for token, _ in said if token != END]
        words = [(word, sum(said[place][1] for place in places)) for word, _, places in lexicon.spans(pieces)]
        return ChatAnswer(lexicon.render(pieces), truncated=len(pieces) == len(said), log_probs=words)


def _key(prompt: Prompt, sampling: Sampling) -> str | None:
    if not (prompt.image.hash and sampling.is_repeatable):
        return None
    parts = [
        part if isinstance(part, str) else digest(part) if isinstance(part, bytes) else None for part in prompt.parts
    ]
    return digest(json.dumps([prompt.image.hash, parts, sampling]))
