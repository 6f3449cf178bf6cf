"""From features to captions: pins first, then the search, with or without a memory."""

from collections.abc import Sequence

import torch

from memcap_ray.core.batches import batched
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.search import decode
from memcap_ray.encoders.base import Features
from memcap_ray.memory.evidence import Caption, Pin, explain, explain_pin, spell, with_evidence
from memcap_ray.memory.mixing import MemoryDecoder
from memcap_ray.memory.neighbours import SimilarImage
from memcap_ray.memory.reader import Memory
from memcap_ray.models.decoder import Decoder
from memcap_ray.models.store import Model
from memcap_ray.text.vocabulary import START, UNKNOWN

BATCH_ROWS = 384
"""Images times beams that are decoded together."""


def caption_features(
    model: Model,
    features: Sequence[Features],
    config: DecodeConfig,
    memory: Memory | None = None,
    evidence: bool = False,
) -> list[Caption]:
    captions: list[Caption] = []
    for batch in batched(features, max(1, BATCH_ROWS // config.beam // (4 if evidence else 1))):
        pins = memory.pins([one.image_G for one in batch]) if memory else [None] * len(batch)
        free = [one for one, pin in zip(batch, pins, strict=True) if pin is None]
        searched = iter(_search(model, free, config, memory, evidence) if free else [])
        captions += [
            _pinned(model, one, pin, evidence) if pin else next(searched) for one, pin in zip(batch, pins, strict=True)
        ]
    return captions


def _search(
    model: Model, features: list[Features], config: DecodeConfig, memory: Memory | None, evidence: bool
) -> list[Caption]:
    decoder: Decoder = model.decoder
    if memory and memory.mixing.weight:
        decoder = MemoryDecoder(
            decoder, len(model.vocabulary), memory.search, memory.transform, memory.mixing, evidence
        )
    found = decode(decoder, model.regions(features), config)
    captions = []
    for one, pieces, image in zip(found, spell(found, model.vocabulary, memory), features, strict=True):
        caption = Caption(model.vocabulary.render(pieces))
        captions.append(with_evidence(caption, explain(one, pieces, image, memory)) if evidence else caption)
    return captions


@torch.no_grad()
def _pinned(model: Model, features: Features, pin: SimilarImage, evidence: bool) -> Caption:
    caption = Caption(pin.captions[0], pinned=Pin(pin.image_id, pin.similarity, pin.pin or 0))
    if not evidence:
        return caption
    pieces = model.vocabulary.pieces(caption.caption)
    state, last, p_model, attention = model.decoder.start(model.regions([features])), START, [], []
    for token, _ in pieces:
        step = model.decoder.step(state, torch.tensor([last], device=model.device))
        p_model.append(0.0 if token == UNKNOWN else step.log_probs_RV[0, token].exp().item())
        attention.append(step.attention_RM[0].float().cpu().numpy())
        state, last = step.state, token
    return with_evidence(caption, explain_pin(pin, pieces, p_model, attention, features))
