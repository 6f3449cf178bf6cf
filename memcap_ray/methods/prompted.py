"""Prompting: a chat model, here or behind an endpoint, is shown the similar examples and the facts with the image.

With no bank, or no examples yet, it is the model alone. `methods/prompts.py` has the prompt's words.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from pydantic import Field

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.memory.evidence import Token, Word, cite, whole_image_words
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.memory.settings import MethodSettings, TuneConfig
from memcap_ray.methods.base import Candidate, Method, Proposal, Query, TuningStep
from memcap_ray.methods.copying import shortened
from memcap_ray.methods.prompts import fitting, recites, write_prompt
from memcap_ray.models.chat import ChatAnswer, Prompt, Sampling
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import END, OpenVocabulary
from memcap_ray.text.replies import caption_in


class Prompting(MethodSettings):
    METHOD = "prompted"

    nearest_images: int = Field(8, ge=1, le=1024)
    """The prompt has the captions of this many of the most similar examples."""
    shown_images: int = Field(0, ge=0, le=16)
    """It has the images of this many of them too, for a model that takes several."""


class Prompted(Method):
    Settings = Prompting

    def __init__(self, model: Model, memory: Memory | None, queries: Sequence[Query], tuning: bool = False) -> None:
        super().__init__(model, memory, queries, tuning)
        self._answers: dict[tuple[object, ...], list[ChatAnswer]] = {}

    def propose(self, settings: Prompting, config: DecodeConfig, evidence: bool) -> list[Proposal]:
        assert self.model.chat
        examples = [fitting(query.similar(settings.nearest_images)) for query in self.queries]
        asked = settings.nearest_images, settings.shown_images, config.model_copy(update={"beam": 1})
        if asked not in self._answers:  # so that tuning a vote does not wait again for a request that timed out
            prompts = [self._prompt(*pair, settings, config) for pair in zip(self.queries, examples, strict=True)]
            sampling = Sampling(config.max_tokens)
            if config.sample:
                sampling = Sampling(config.max_tokens, config.temperature, config.seed)
            self._answers[asked] = self.model.chat.answer(prompts, sampling)
        return [self._proposal(*pair, config) for pair in zip(self._answers[asked], examples, strict=True)]

    def _prompt(self, query: Query, examples: list[SimilarImage], settings: Prompting, config: DecodeConfig) -> Prompt:
        shown = [(example.source, example.image_id) for example in examples[: settings.shown_images]]
        files = dict(self.memory.bank.files(shown)) if self.memory and shown else {}
        return write_prompt(self.model.manifest.architecture.model.pretrained.prompt, query, examples, files, config)

    def _proposal(self, answer: ChatAnswer, examples: list[SimilarImage], config: DecodeConfig) -> Proposal:
        if answer.failure:
            return Proposal([], failure=answer.failure)
        house_style = [config.prefix or "", *(example.captions[0] for example in examples)]
        said = caption_in(answer.text, house_style)
        if recites(said, [] if self.tag_separator else examples):  # a list of tags may well hold two shorter lists
            return Proposal([], failure="the model repeated its prompt. It may be too small to follow one")
        text, was_cut = shortened(said, config, self.tag_separator)
        # A cut-off answer can still hold a whole caption, if what it lost was a remark after it or an extra sentence.
        lost_its_end = answer.truncated and _unspaced(answer.text).endswith(_unspaced(text))
        words = [piece.spelling for piece in OpenVocabulary(self.tag_separator).unspaced_pieces(text)[:-1]]
        log_probs = word_log_probs(words, answer.log_probs)
        explain = partial(self._explain, text, log_probs, examples)
        return Proposal([Candidate(text, log_probs=log_probs, truncated=was_cut or lost_its_end, explain=explain)])

    def _explain(self, text: str, log_probs: Sequence[float], examples: Sequence[SimilarImage]) -> list[Word]:
        """Each word cites the prompt's examples that have it. Their weight is 0, since nothing was mixed."""
        lexicon, tokens = OpenVocabulary(self.tag_separator), []
        labels = [
            [lexicon.label(piece.spelling) for piece in lexicon.unspaced_pieces(example.captions[0])]
            for example in examples
        ]
        pieces = lexicon.pieces(text)
        for place, piece in enumerate(pieces):
            label = lexicon.label(piece.spelling)
            chance = math.exp(log_probs[place]) if place < len(log_probs) else 1.0
            neighbours = [
                cite(example, example.captions[0], own_labels.index(label), label, 1 / len(examples))
                for example, own_labels in zip(examples, labels, strict=True)
                if label in own_labels and piece.token != END
            ]
            tokens.append(
                Token(label, chance, chance, sum(neighbour.share for neighbour in neighbours), neighbours=neighbours)
            )
        return whole_image_words(lexicon, pieces, tokens)

    @classmethod
    def why_not(cls, model: Model) -> str | None:
        return None if model.chat else "it follows no prompt"

    @classmethod
    def needs_examples(cls, settings: Prompting) -> bool:
        return False

    @classmethod
    def steps(cls, memory: Memory, config: TuneConfig) -> Sequence[TuningStep]:
        """Each trial asks the model about every image, so there are few."""
        return [
            [{"nearest_images": count} for count in config.prompt_captions],
            [{"shown_images": count} for count in config.prompt_images],
        ]

    @classmethod
    def describe(cls, settings: Prompting) -> str:
        images = f" and {settings.shown_images} of their images" if settings.shown_images else ""
        return f"the {settings.nearest_images} nearest captions{images} in the prompt"


def _unspaced(text: str) -> str:
    return "".join(text.split())


def word_log_probs(words: Sequence[str], pieces: Sequence[tuple[str, float]]) -> list[float]:
    """Sum the log-probabilities of the model's own tokens over each word.

    The list is empty if the tokens do not spell the words. A token that covers two words counts for the first.
    """
    spellings = [_unspaced(spelling) for spelling, _ in pieces]
    said, starts = "".join(spellings), list(accumulate(map(len, spellings), initial=0))
    words = list(map(_unspaced, words))
    place, sums = max(0, said.rfind("".join(words))), []
    for word in words:
        if (place := said.find(word, place)) < 0:
            return []
        span = range(place, place + len(word))
        sums.append(min(0.0, sum(value for start, (_, value) in zip(starts, pieces, strict=False) if start in span)))
        place = span.stop
    return sums
