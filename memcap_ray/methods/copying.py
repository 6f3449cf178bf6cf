"""Copying: an image gets one of its similar examples' captions, word for word."""

from collections.abc import Sequence
from functools import partial

from pydantic import Field

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.memory.evidence import quoted_words
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.memory.settings import Consensus, MethodSettings, TuneConfig
from memcap_ray.methods.base import Candidate, Method, Proposal, Query, TuningStep
from memcap_ray.text.lexicon import OpenVocabulary, first_sentences


class CopyingSettings(MethodSettings):
    METHOD = "copying"

    nearest_images: int = Field(5, ge=1, le=1024)
    """The captions of this many of the most similar images are the candidates."""
    consensus: Consensus | None = Consensus()


def shortened(caption: str, config: DecodeConfig, tag_separator: str | None) -> tuple[str, bool]:
    """Cut a caption to `max_sentences` and `max_tokens`. Return it, and whether `max_tokens` cut it off."""
    lexicon = OpenVocabulary(tag_separator)
    pieces = lexicon.pieces(caption)[:-1]
    kept = first_sentences(lexicon, pieces, config.max_sentences)
    truncated = len(kept) > config.max_tokens
    if truncated or len(kept) < len(pieces):
        return lexicon.render(kept[: config.max_tokens]), truncated
    return caption, False


def copy_of(record: SimilarImage, caption: str, config: DecodeConfig, tag_separator: str | None) -> Candidate:
    text, truncated = caption, False
    if config.max_sentences or record.split.tokens_N.size > config.max_tokens:
        text, truncated = shortened(caption, config, tag_separator)
    explain = partial(quoted_words, record, caption, tag_separator)
    return Candidate(text, score=record.similarity, truncated=truncated, explain=explain)


class Copying(Method):
    Settings = CopyingSettings

    def propose(self, settings: CopyingSettings, config: DecodeConfig, evidence: bool) -> list[Proposal]:
        return [Proposal(self._candidates(query, settings, config)) for query in self.queries]

    def _candidates(self, query: Query, settings: CopyingSettings, config: DecodeConfig) -> list[Candidate]:
        # A correction is the exact caption of its own image alone, so it is copied only if nothing else can be.
        similar = query.similar(len(query.images) + len(query.texts))
        examples = [record for record in similar if not record.kind.is_correction] or similar
        allowed = examples
        if config.has_rules:
            allowed = [record for record in examples if any(map(config.allows, record.captions))] or examples
        images = [record for record in allowed if not record.text_only]
        texts = [record for record in allowed if record.text_only]
        nearest = images[: settings.nearest_images] + texts[: settings.nearest_images]
        return [
            copy_of(record, caption, config, self.tag_separator) for record in nearest for caption in record.captions
        ]

    @classmethod
    def steps(cls, memory: Memory, config: TuneConfig) -> Sequence[TuningStep]:
        counts = [{"nearest_images": count} for count in (1, 3, 5, 10, 20, 40)]
        return [counts, [{"consensus": {"images": count}} for count in (5, 20)], counts]

    @classmethod
    def describe(cls, settings: CopyingSettings) -> str:
        return f"copying from the {settings.nearest_images} nearest images"
