"""From features to captions: pins first, then the search, with or without a memory, then the nearest images' vote."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from memcap_ray.core.batches import batched
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.rows import Hypothesis
from memcap_ray.decoding.search import follow, ranked_beams, sample
from memcap_ray.encoders.base import Features
from memcap_ray.memory.consensus import Vote, elect
from memcap_ray.memory.evidence import Caption, Pin, explain, explain_pin, with_evidence
from memcap_ray.memory.mixing import MemoryDecoder
from memcap_ray.memory.neighbours import SimilarImage
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import Consensus
from memcap_ray.memory.spelling import spell
from memcap_ray.memory.uploads import nearest_to_model
from memcap_ray.models.decoder import Decoder
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import Piece, first_sentences

BATCH_ROWS = 384
"""Images times beams that are decoded together."""


class Candidate(NamedTuple):
    text: str
    pieces: list[Piece]
    path: Hypothesis


def caption_features(
    model: Model,
    features: Sequence[Features],
    config: DecodeConfig,
    memory: Memory | None = None,
    evidence: bool = False,
) -> list[Caption]:
    mixed = memory if memory and memory.mixing.weight else None
    consensus = mixed.mixing.consensus if mixed and not config.sample else None
    config = widened(config, consensus)
    captions: list[Caption] = []
    for batch in batched(features, max(1, BATCH_ROWS // config.beam // (4 if evidence else 1))):
        pins = memory.pins(batch) if memory else [None] * len(batch)
        free = [one for one, pin in zip(batch, pins, strict=True) if pin is None]
        searched = iter(_search(model, free, config, mixed, consensus, evidence) if free else [])
        captions += [
            _pinned(model, one, pin, evidence) if pin else next(searched) for one, pin in zip(batch, pins, strict=True)
        ]
    return captions


def widened(config: DecodeConfig, consensus: Consensus | None) -> DecodeConfig:
    return config.model_copy(update={"beam": max(config.beam, consensus.beams)}) if consensus else config


def candidates(
    model: Model,
    decoder: Decoder,
    features: Sequence[Features],
    config: DecodeConfig,
    memory: Memory | None,
    every_beam: bool,
) -> list[list[Candidate]]:
    """For each image, the best first."""
    regions, vocabulary = model.regions(features), model.vocabulary
    if config.sample:
        found = [[one] for one in sample(decoder, regions, config)]
    else:
        found = [beams if every_beam else beams[:1] for beams in ranked_beams(decoder, regions, config)]
    spelt = spell([path for paths in found for path in paths], vocabulary, memory)
    kept = (first_sentences(vocabulary, pieces, config.max_sentences) for pieces in spelt)
    return [
        [Candidate(vocabulary.render(pieces), pieces, path) for path, pieces in zip(paths, kept, strict=False)]
        for paths in found
    ]


def chosen(
    model: Model, found: list[Candidate], similar: list[SimilarImage], consensus: Consensus, config: DecodeConfig
) -> tuple[str, Vote | None]:
    if not similar:
        return found[0].text, None
    # A correction is the exact caption of its own image alone, so it votes but is not quoted.
    texts = dict.fromkeys(text for image in similar[: consensus.quotes] if image.pin is None for text in image.captions)
    quotable = []
    for pieces in map(model.vocabulary.pieces, texts):
        if first_sentences(model.vocabulary, pieces, config.max_sentences)[: config.max_tokens] == pieces:
            quotable.append(model.vocabulary.render(pieces))
    return elect([(one.text, one.path.score) for one in found], similar, consensus, quotable)


def _search(
    model: Model,
    features: list[Features],
    config: DecodeConfig,
    memory: Memory | None,
    consensus: Consensus | None,
    evidence: bool,
) -> list[Caption]:
    found = candidates(model, _decoder(model, memory, evidence), features, config, memory, consensus is not None)
    results: list[tuple[str, Vote | None]] = [(some[0].text, None) for some in found]
    if memory and consensus:
        similar = memory.similar_images(features, consensus.images)
        results = [chosen(model, *pair, consensus, config) for pair in zip(found, similar, strict=True)]
    if not evidence:
        return [Caption(text) for text, _ in results]
    captions = []
    for (text, vote), some, image in zip(results, found, features, strict=True):
        winner = next((one for one in some if one.text == text), None) or _followed(model, image, text, memory)
        words = explain(model.vocabulary, winner.path, winner.pieces, image, memory)
        captions.append(replace(with_evidence(Caption(text), words), consensus=vote))
    return captions


def _decoder(model: Model, memory: Memory | None, evidence: bool) -> Decoder:
    if memory is None:
        return model.decoder
    search = nearest_to_model(memory.search, model)
    return MemoryDecoder(model.decoder, model.vocabulary, search, memory.transform, memory.mixing, evidence)


def _followed(model: Model, features: Features, text: str, memory: Memory | None) -> Candidate:
    """A caption that no search found, with what the decoder makes of each of its tokens."""
    decoder, pieces = _decoder(model, memory, True), model.vocabulary.pieces(text)
    if isinstance(decoder, MemoryDecoder):
        pieces = [Piece(decoder.number(piece), piece.spelling) for piece in pieces]
    return Candidate(text, pieces, follow(decoder, model.regions([features]), [piece.token for piece in pieces]))


def _pinned(model: Model, features: Features, pin: SimilarImage, evidence: bool) -> Caption:
    caption = Caption(pin.captions[0], pinned=Pin(pin.image_id, pin.similarity, pin.pin or 0))
    if not evidence:
        return caption
    _, pieces, path = _followed(model, features, caption.caption, None)
    return with_evidence(caption, explain_pin(model.vocabulary, pin, path, pieces, features))
