"""The one way from an image to its caption. Python, the CLI, bulk jobs, evaluation, tuning and the server all call it.

image -> encoder -> pin? -> retriever, opened for the batch -> [decoder step -> neighbours -> mix] -> vote -> caption
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from PIL import Image

from memcap_ray.core.batches import batched
from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Where
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.images import MAX_PIXELS
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.search import Hypothesis, force_decode, ranked_beams, sample
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.store import FeatureStore, read_features, sync_with_source
from memcap_ray.memory.consensus import Vote, elect
from memcap_ray.memory.evidence import Caption, Pin, explain, explain_pin, spell, with_evidence
from memcap_ray.memory.mixing import MemoryDecoder
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage, stored_token
from memcap_ray.memory.retrieval.retrievers import Search, retriever_for
from memcap_ray.memory.settings import Consensus, Mixing
from memcap_ray.models.decoder import Decoder
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import Piece, first_sentences

Source = TypeVar("Source")

ENCODED_TOGETHER = 16
BATCH_ROWS = 384
"""The most images times beams that are decoded together."""
_CPU_BATCH_BYTES = 1 << 30
"""A node may run several workers, and on a CPU a larger batch is no quicker."""
NO_MEMORY = Mixing(weight=0)


def decode_config(model: Model, changes: Mapping[str, Any] | None = None) -> DecodeConfig:
    """The model's own decoding settings, with a caller's changes."""
    return validate(DecodeConfig, {**model.manifest.decode, **(changes or {})})


def caption_images(
    model: Model,
    sources: Sequence[Source],
    load: Callable[[Source], Image.Image],
    config: DecodeConfig,
    memory: Memory | None = None,
    evidence: bool = False,
) -> list[Caption | Exception]:
    """Each image's caption, or the error that it caused. One bad image does not cost the others theirs."""
    encoded = encode_images(model, sources, load)
    good = [one for one in encoded if isinstance(one, Features)]
    captions = iter(caption_features(model, good, config, memory, evidence))
    return [one if isinstance(one, Exception) else next(captions) for one in encoded]


def encode_images(
    model: Model, sources: Iterable[Source], load: Callable[[Source], Image.Image]
) -> list[Features | Exception]:
    """Each image's features, or its error. Few are held at once, since small files can decode to gigabytes."""
    model.encoder  # noqa: B018  # a failure to load it is no image's fault
    found: dict[int, Features | Exception] = {}
    held: dict[int, Image.Image] = {}

    def encode(images: dict[int, Image.Image]) -> None:
        try:
            found.update(zip(images, model.encode(list(images.values())), strict=True))
        except Exception as error:
            if len(images) == 1:
                found.update(dict.fromkeys(images, error))
            else:  # find the image that caused it
                for row, image in images.items():
                    encode({row: image})

    for row, source in enumerate(sources):
        try:
            held[row] = load(source)
        except Exception as error:  # Pillow's decoders raise nearly anything at a damaged file
            found[row] = error if isinstance(error, InputError) else InputError(f"cannot read the image: {error!r}")
        if len(held) == ENCODED_TOGETHER or sum(one.width * one.height for one in held.values()) > MAX_PIXELS // 2:
            encode(held)
            held.clear()
    encode(held)
    return [found[row] for row in range(len(found))]


def stored_features(model: Model, dataset: Where, ids: Sequence[str]) -> Iterator[list[Features]]:
    """Yield the features of a dataset's images, a few at a time. An unknown id is refused before the first."""
    opened = Dataset(dataset)
    store = FeatureStore(opened, model.manifest.encoder_fingerprint)
    sync_with_source(store, model.manifest.encoder, from_model=True)
    for addresses in batched(store.locate([example.hash for example in opened.find(ids)]), 2 * ENCODED_TOGETHER):
        yield read_features(store.location, addresses)


def caption_features(
    model: Model,
    features: Sequence[Features],
    config: DecodeConfig,
    memory: Memory | None = None,
    evidence: bool = False,
) -> list[Caption]:
    """An image that a correction's pin recognises gets that caption. The others are decoded, a batch at a time."""
    mixing = memory.mixing if memory else NO_MEMORY
    captions: list[Caption] = []
    rows = BATCH_ROWS // _widened(config, mixing).beam // (4 if evidence else 1)
    for some in batched(features, images_that_fit(model, config, memory, mixing, rows)):
        pairs = list(zip(some, memory.pins(some) if memory else [None] * len(some), strict=True))
        unpinned = [one for one, pin in pairs if pin is None]
        decoded = iter(Batch(model, unpinned, memory).captions(config, mixing, evidence) if unpinned else [])
        captions += [_pinned(model, one, pin, evidence) if pin else next(decoded) for one, pin in pairs]
    return captions


def images_that_fit(model: Model, config: DecodeConfig, memory: Memory | None, mixing: Mixing, at_most: int) -> int:
    """Size a batch so that its KV cache and its nearest images' keys take a quarter of the device's free memory."""
    cache_bytes = getattr(model.decoder, "cache_bytes", lambda beam, tokens: 0)
    each = cache_bytes(_widened(config, mixing).beam, config.max_tokens)
    if memory and mixing.nearest_images:
        counts = memory.bank.manifest.counts
        each += (
            4
            * memory.transform.width
            * counts.entries
            * mixing.nearest_images
            // max(counts.images, mixing.nearest_images)
        )
    return max(1, min(at_most, _spare_bytes(model.device) // each) if each else at_most)


def _spare_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return min(psutil.virtual_memory().available // 4, _CPU_BATCH_BYTES)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 4


class Candidate(NamedTuple):
    text: str
    pieces: list[Piece]
    path: Hypothesis


class Batch:
    """Images that are decoded together. Each stage is a method, so that tuning can cache it between trials."""

    def __init__(self, model: Model, features: Sequence[Features], memory: Memory | None) -> None:
        self.model, self.features, self.memory = model, features, memory
        self.decoder: Decoder = model.decoder
        self.regions = model.regions(features)
        self._searches: dict[int | None, Search] = {}

    def captions(self, config: DecodeConfig, mixing: Mixing, evidence: bool = False) -> list[Caption]:
        consensus = _consensus(config, mixing)
        found = self.candidates(_widened(config, mixing), mixing, evidence, every_beam=consensus is not None)
        chosen: list[tuple[str, Vote | None]] = [(some[0].text, None) for some in found]
        if consensus:
            voters = self.similar_images(consensus.images)
            chosen = [self._vote(*pair, consensus, config) for pair in zip(found, voters, strict=True)]
        if not evidence:
            return [Caption(text) for text, _ in chosen]
        captions = []
        for (text, vote), some, image in zip(chosen, found, self.features, strict=True):
            winner = next((one for one in some if one.text == text), None)
            winner = winner or Batch(self.model, [image], self.memory).force_decode(text, mixing)  # a quoted caption
            words = explain(self.model.vocabulary, winner.path, winner.pieces, image, self.memory)
            captions.append(replace(with_evidence(Caption(text), words), consensus=vote))
        return captions

    def search(self, mixing: Mixing) -> Search:
        if mixing.nearest_images not in self._searches:
            self._searches[mixing.nearest_images] = self.open_retriever(mixing)
        return self._searches[mixing.nearest_images]

    def open_retriever(self, mixing: Mixing) -> Search:
        assert self.memory
        retriever = retriever_for(self.memory.datastore, self.model.device, mixing.nearest_images)
        return retriever.open(self.regions.image_BG, len(self.model.vocabulary))

    def with_memory(self, mixing: Mixing, evidence: bool) -> Decoder:
        """The decoder that mixes the neighbours' words into each step or, at weight 0, the model's own."""
        if not (self.memory and mixing.weight):
            return self.decoder
        return MemoryDecoder(self.decoder, self.search(mixing), self.memory.transform, mixing, evidence)

    def candidates(
        self, config: DecodeConfig, mixing: Mixing, evidence: bool, every_beam: bool
    ) -> list[list[Candidate]]:
        """Run the search, and spell what it found: for each image, the best first."""
        decoder, vocabulary = self.with_memory(mixing, evidence), self.model.vocabulary
        if config.sample:
            found = [[one] for one in sample(decoder, self.regions, config)]
        else:
            found = [beams if every_beam else beams[:1] for beams in ranked_beams(decoder, self.regions, config)]
        spelt = spell([path for paths in found for path in paths], vocabulary, self.memory)
        kept = (first_sentences(vocabulary, pieces, config.max_sentences) for pieces in spelt)
        return [
            [Candidate(vocabulary.render(pieces), pieces, path) for path, pieces in zip(paths, kept, strict=False)]
            for paths in found
        ]

    def similar_images(self, count: int) -> list[list[SimilarImage]]:
        assert self.memory
        return self.memory.similar_images(self.features, count)

    def _vote(
        self, found: list[Candidate], similar: list[SimilarImage], consensus: Consensus, config: DecodeConfig
    ) -> tuple[str, Vote | None]:
        if not similar:
            return found[0].text, None
        # A correction is the exact caption of its own image alone, so it votes but is not quoted.
        quoted = (image for image in similar[: consensus.quotes] if image.pin is None)
        vocabulary, quotable = self.model.vocabulary, []
        for pieces in map(vocabulary.pieces, dict.fromkeys(text for image in quoted for text in image.captions)):
            if first_sentences(vocabulary, pieces, config.max_sentences)[: config.max_tokens] == pieces:
                quotable.append(vocabulary.render(pieces))
        return elect([(one.text, one.path.score) for one in found], similar, consensus, quotable)

    def force_decode(self, text: str, mixing: Mixing) -> Candidate:
        """Teacher-force a caption that no search found, for a batch of one, to get each token's evidence."""
        pieces = self.model.vocabulary.pieces(text)
        if self.memory and mixing.weight:
            vocabulary = self.search(mixing).vocabulary
            pieces = [Piece(vocabulary.number(stored_token(one)), one.spelling) for one in pieces]
        path = force_decode(self.with_memory(mixing, True), self.regions, [piece.token for piece in pieces])
        return Candidate(text, pieces, path)


def _consensus(config: DecodeConfig, mixing: Mixing) -> Consensus | None:
    return mixing.consensus if mixing.weight and not config.sample else None


def _widened(config: DecodeConfig, mixing: Mixing) -> DecodeConfig:
    """A vote needs at least its own number of beams."""
    consensus = _consensus(config, mixing)
    return config.model_copy(update={"beam": max(config.beam, consensus.beams)}) if consensus else config


def _pinned(model: Model, features: Features, pin: SimilarImage, evidence: bool) -> Caption:
    caption = Caption(pin.captions[0], pinned=Pin(pin.image_id, pin.similarity, pin.pin or 0))
    if not evidence:
        return caption
    _, pieces, path = Batch(model, [features], None).force_decode(caption.caption, NO_MEMORY)
    return with_evidence(caption, explain_pin(model.vocabulary, pin, path, pieces, features))
