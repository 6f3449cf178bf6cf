"""The one way from an image to its caption. Python, the CLI, bulk jobs, evaluation, tuning and the server all call it.

image -> encoder -> pin? -> familiar? -> retriever -> [decoder step -> neighbours -> mix] -> vote -> caption, confidence
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from PIL import Image

from memcap_ray.core.batches import batched
from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Where
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.images import MAX_PIXELS, ImageInput
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.constraints import (
    Constraints,
    WithNewWords,
    beam_for,
    given_pieces,
    prefix_pieces,
    required_pieces,
)
from memcap_ray.decoding.search import Hypothesis, force_decode, ranked_beams, sample
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.store import FeatureStore, sync_with_source
from memcap_ray.memory import confidence
from memcap_ray.memory.consensus import Vote, elect, vote_weights
from memcap_ray.memory.evidence import Caption, Pin, explain, explain_pin, spell, with_evidence
from memcap_ray.memory.mixing import MemoryDecoder
from memcap_ray.memory.ngram import Neighbourhood, NgramSearch
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage, stored_token
from memcap_ray.memory.retrieval.retrievers import ExtendedVocabulary, Search, retriever_for
from memcap_ray.memory.settings import Consensus, Mixing
from memcap_ray.models.decoder import Decoder
from memcap_ray.models.store import FallbackFailed, Model
from memcap_ray.text.lexicon import END, Piece, first_sentences

ENCODED_TOGETHER = 16
BATCH_ROWS = 384
"""The most images times beams that are decoded together."""
_CPU_BATCH_BYTES = 1 << 30
"""A node may run several workers, and on a CPU a larger batch is no quicker."""
NO_MEMORY = Mixing(weight=0)


def decode_config(model: Model, changes: Mapping[str, Any] | None = None) -> DecodeConfig:
    """The model's own decoding settings, with a caller's changes."""
    return validate(DecodeConfig, {**model.manifest.decode, **(changes or {})})


def settings_without_effect(model: Model, changes: Mapping[str, Any], mixing: Mixing | None) -> list[str]:
    """Return a warning for each of a caller's decoding settings that the search will not use as given."""
    config, given = decode_config(model, changes), {key for key, value in changes.items() if value is not None}
    if config.sample:
        return [f"{key} has no effect with sample" for key in ("beam", "length_penalty") if key in given]
    warnings = [f"{key} has no effect without sample" for key in ("temperature", "seed") if key in given]
    if "beam" in given and (beam := _widened(config, mixing or NO_MEMORY).beam) > config.beam:
        need = "the required words need" if beam == beam_for(config) else "the bank's vote among captions needs"
        warnings.append(f"beam {config.beam} is raised to {beam}, which {need}")
    return warnings


def warn_of_settings(model: Model, changes: Mapping[str, Any], mixing: Mixing | None) -> None:
    for warning in settings_without_effect(model, changes, mixing):
        log.warning("Warning: %s", warning)


def caption_images(
    model: Model,
    sources: Sequence[ImageInput],
    config: DecodeConfig,
    memory: Memory | None = None,
    evidence: bool = False,
) -> list[Caption | Exception]:
    """Each image's caption, or the error that it caused. One bad image does not cost the others theirs."""
    encoded = encode_images(model, sources)
    good = [one for one in encoded if isinstance(one, Features)]
    captions = iter(_caption_or_isolate(model, good, config, memory, evidence))
    return [one if isinstance(one, Exception) else next(captions) for one in encoded]


def _caption_or_isolate(
    model: Model, features: Sequence[Features], config: DecodeConfig, memory: Memory | None, evidence: bool
) -> Sequence[Caption | Exception]:
    try:
        return caption_features(model, features, config, memory, evidence)
    except FallbackFailed as error:
        if len(features) == 1:
            return [error]
        return [_caption_or_isolate(model, [image], config, memory, evidence)[0] for image in features]


def encode_images(
    model: Model, sources: Sequence[ImageInput], names: Sequence[str | None] = ()
) -> list[Features | Exception]:
    """Each image's features, or its error. Few are held at once, since small files can decode to gigabytes.

    `names` are what the errors call the images; by default, their paths.
    """
    model.encoder  # noqa: B018  # a failure to load it is no image's fault
    found: dict[int, Features | Exception] = {}
    held: dict[int, Image.Image] = {}

    def encode(images: dict[int, Image.Image]) -> None:
        try:
            for row, features in zip(images, model.encode(list(images.values())), strict=True):
                found[row] = replace(features, source=sources[row])
        except Exception as error:
            if len(images) == 1:
                found.update(dict.fromkeys(images, error))
            else:  # find the image that caused it
                for row, image in images.items():
                    encode({row: image})

    for row, source in enumerate(sources):
        try:
            held[row] = model.load_image(source, names[row] if names else None)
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
    examples = opened.find(ids)
    store.locate([example.hash for example in examples])
    yield from map(store.of_examples, batched(examples, 2 * ENCODED_TOGETHER))


def caption_features(
    model: Model,
    features: Sequence[Features],
    config: DecodeConfig,
    memory: Memory | None = None,
    evidence: bool = False,
    own_captions: bool = True,
) -> list[Caption]:
    """An image that is in the bank gets its own caption, unless `own_captions` is off. The familiar use the memory."""
    mixing = memory.mixing if memory else NO_MEMORY
    captions: list[Caption] = []
    rows = BATCH_ROWS // _widened(config, mixing).beam // (4 if evidence else 1)
    for some in batched(features, images_that_fit(model, config, memory, mixing, rows)):
        pins = enumerate(_own_records(some, config, memory) if memory and own_captions else ())
        found = {
            row: _pinned(model, some[row], pin, evidence) for row, pin in pins if pin and config.allows(pin.captions[0])
        }
        unpinned = [row for row in range(len(some)) if row not in found]
        familiar = _familiar(model, [some[row] for row in unpinned], memory)
        for is_familiar in set(familiar):
            group = [row for row, one in zip(unpinned, familiar, strict=True) if one == is_familiar]
            decoded = _decode(model, [some[row] for row in group], config, memory, evidence, is_familiar)
            found.update(zip(group, decoded, strict=True))
        captions += [found[row] for row in range(len(some))]
    return captions


def _own_records(features: Sequence[Features], config: DecodeConfig, memory: Memory) -> list[SimilarImage | None]:
    """Return each image's correction or, unless variety is asked for, the example that it is."""
    examples = [None] * len(features) if config.sample else memory.own_examples(features)
    pairs = zip(memory.corrections(features), examples, strict=True)
    return [correction.record if correction else example for correction, example in pairs]


def _familiar(model: Model, features: Sequence[Features], memory: Memory | None) -> list[bool]:
    if not (features and memory and (memory.bank.manifest.calibration or model.is_ngram)):
        return [True] * len(features)
    return [
        confidence.is_familiar(one, memory.bank.manifest.calibration) for one in memory.similar_examples(features, 1)
    ]


def _decode(
    model: Model,
    features: Sequence[Features],
    config: DecodeConfig,
    memory: Memory | None,
    evidence: bool,
    familiar: bool,
) -> list[Caption]:
    if not familiar:
        speaks = model.manifest.architecture.model.fallback
        captions = _without_memory(model, features, config, evidence) if speaks else [Caption("")] * len(features)
        return [replace(caption, confidence=0.0, unfamiliar=True) for caption in captions]
    if memory and (memory.mixing.weight or not model.is_ngram):
        return Batch(model, features, memory).captions(config, memory.mixing, evidence)
    return _without_memory(model, features, config, evidence)


def _without_memory(model: Model, features: Sequence[Features], config: DecodeConfig, evidence: bool) -> list[Caption]:
    if model.is_ngram:
        model, sources = model.fallback, [image.source for image in features if image.source is not None]
        if len(sources) < len(features):
            raise FallbackFailed("the memory holds nothing like this image, and the fallback model needs its file")
        features = all_encoded(encode_images(model, sources))
    return Batch(model, features, None).captions(config, NO_MEMORY, evidence)


def all_encoded(encoded: Sequence[Features | Exception]) -> list[Features]:
    """Return the features from `encode_images`, or raise its first error."""
    for error in (one for one in encoded if isinstance(one, Exception)):
        raise error
    return [one for one in encoded if isinstance(one, Features)]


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


class Voters(NamedTuple):
    similar: Sequence[SimilarImage]
    weights_I: np.ndarray
    match: Callable[[Sequence[Piece]], float] = lambda pieces: 0.0
    """What a candidate gains for how well its words match the image."""


class Choice(NamedTuple):
    """An image's caption, and how it was chosen."""

    text: str
    vote: Vote | None
    candidates: list[Candidate]

    @property
    def winner(self) -> Candidate | None:
        """None for a quoted caption, which the search did not find."""
        return next((one for one in self.candidates if one.text == self.text), None)


class Batch:
    """Images that are decoded together. Each stage is a method, so that tuning can cache it between trials."""

    def __init__(self, model: Model, features: Sequence[Features], memory: Memory | None) -> None:
        self.model, self.features, self.memory = model, features, memory
        self.decoder: Decoder = model.decoder
        self.regions = model.regions(features)
        self._searches: dict[int | None, Search] = {}
        self._given: list[Piece] = []
        """The words of the prefix and the required phrases."""
        self._forced = 0
        """How many tokens the prefix has."""

    def captions(self, config: DecodeConfig, mixing: Mixing, evidence: bool = False) -> list[Caption]:
        choices = self.choose(config, mixing, evidence)
        if calibration := self.memory.bank.manifest.calibration if self.memory else None:
            sureness = [confidence.confidence(calibration, found) for found in self.signals(choices, mixing)]
        else:
            sureness = [confidence.mean_probability(self._log_probs(choice)) for choice in choices]
        captions = []
        for choice, sure, image in zip(choices, sureness, self.features, strict=True):
            truncated = bool(
                choice.winner
                and len(choice.winner.pieces) == config.max_tokens
                and choice.winner.path.tokens[-1] != END
            )
            caption = Caption(choice.text, confidence=round(sure, 3), truncated=truncated)
            if evidence:
                winner = choice.winner or Batch(self.model, [image], self.memory).force_decode(choice.text, mixing)
                words = explain(self.model.vocabulary, winner.path, winner.pieces, image, self.memory)
                caption = replace(with_evidence(caption, words), consensus=choice.vote)
            captions.append(caption)
        return captions

    def choose(self, config: DecodeConfig, mixing: Mixing, evidence: bool = False) -> list[Choice]:
        consensus = _consensus(config, mixing)
        found = self.candidates(_widened(config, mixing), mixing, evidence, every_beam=consensus is not None)
        if not consensus:
            return [Choice(some[0].text, None, some) for some in found]
        return [
            self._vote(*pair, consensus, config)
            for pair in zip(found, self.voters(mixing, consensus.images), strict=True)
        ]

    def signals(self, choices: Sequence[Choice], mixing: Mixing) -> list[dict[str, float]]:
        """Return each caption's inputs to the confidence. With no similar example there are none."""
        return [
            confidence.signals(choice.text, self._log_probs(choice), voters.similar, voters.weights_I)
            if voters.similar
            else {}
            for choice, voters in zip(choices, self.voters(mixing, confidence.SIMILAR_IMAGES), strict=True)
        ]

    def _log_probs(self, choice: Choice) -> list[float]:
        return (choice.winner or choice.candidates[0]).path.log_probs[self._forced :]

    def search(self, mixing: Mixing) -> Search:
        if mixing.nearest_images not in self._searches:
            self._searches[mixing.nearest_images] = self.open_retriever(mixing)
        return self._searches[mixing.nearest_images]

    def open_retriever(self, mixing: Mixing) -> Search:
        assert self.memory
        memory, known = self.memory, len(self.model.vocabulary)
        if not mixing.ngram:
            texts = bool(memory.bank.manifest.counts.texts)
            retriever = retriever_for(memory.datastore, self.model.device, mixing.nearest_images, texts)
            return retriever.open(self.regions.image_BG, known)
        similar = self.similar_examples(mixing.nearest_images or 1)
        handles = sorted({one.handle for some in similar for one in some})
        entries = dict(zip(handles, memory.datastore.image_entries(handles), strict=True))
        keys_NG = self.model.word_vectors([piece.spelling for piece in self._given]) - memory.transform.mean_H
        given = dict(zip(map(stored_token, self._given), keys_NG, strict=True))
        neighbourhoods = [
            Neighbourhood(image.image_G, some, [entries[one.handle] for one in some], mixing.ngram, given)
            for image, some in zip(self.features, similar, strict=True)
        ]
        return NgramSearch(neighbourhoods, ExtendedVocabulary(known), memory.transform.scale)

    def with_memory(self, mixing: Mixing, evidence: bool) -> Decoder:
        """The decoder that mixes the neighbours' words into each step or, at weight 0, the model's own."""
        if not (self.memory and mixing.weight):
            return self.decoder
        return MemoryDecoder(self.decoder, self.search(mixing), self.memory.transform, mixing, evidence)

    def candidates(
        self, config: DecodeConfig, mixing: Mixing, evidence: bool, every_beam: bool
    ) -> list[list[Candidate]]:
        """Run the search, and spell what it found: for each image, the best first."""
        lexicon, constraints, spellings = self.model.vocabulary, None, {}
        if config.prefix or config.require or config.ban:
            self._given = given_pieces(config, lexicon)
            decoder = self.with_memory(mixing, evidence)
            known = len(lexicon)
            words = self.search(mixing).vocabulary if decoder is not self.decoder else ExtendedVocabulary(known)
            constraints = Constraints(config, lexicon, lambda piece: words.number(stored_token(piece)))
            spellings = {
                words.number(stored_token(piece)): piece.spelling for piece in required_pieces(config, lexicon)
            }
            decoder = WithNewWords(decoder, known, len(words)) if decoder is self.decoder else decoder
            self._forced, every_beam = len(constraints.prefix), True
        else:
            decoder = self.with_memory(mixing, evidence)
        if config.sample:
            found = [[one] for one in sample(decoder, self.regions, config, constraints=constraints)]
        else:
            beams = ranked_beams(decoder, self.regions, config, constraints)
            found = beams if every_beam else [some[:1] for some in beams]
        spelt = spell(
            [path for paths in found for path in paths],
            lexicon,
            self.memory,
            spellings,
            prefix_pieces(lexicon, config.prefix),
        )
        kept = (first_sentences(lexicon, pieces, config.max_sentences) for pieces in spelt)
        render = constraints.render if constraints else lexicon.render
        candidates = [
            [Candidate(render(pieces), pieces, path) for path, pieces in zip(paths, kept, strict=False)]
            for paths in found
        ]
        return [_allowed(some, constraints) for some in candidates] if constraints else candidates

    def similar_examples(self, count: int) -> list[list[SimilarImage]]:
        assert self.memory
        return self.memory.similar_examples(self.features, count)

    def voters(self, mixing: Mixing, count: int) -> Sequence[Voters]:
        """Return each image's similar examples, weighted. The n-gram model has weighted its own already."""
        if mixing.ngram and isinstance(search := self.search(mixing), NgramSearch):
            return [Voters(one.similar, one.weights_I, one.match) for one in search.neighbourhoods]
        return [Voters(some, vote_weights(some) if some else np.zeros(0)) for some in self.similar_examples(count)]

    def _vote(self, found: list[Candidate], voters: Voters, consensus: Consensus, config: DecodeConfig) -> Choice:
        if not voters.similar:
            return Choice(found[0].text, None, found)
        # A correction is the exact caption of its own image alone, so it votes but is not quoted.
        quoted = (image for image in voters.similar[: consensus.quotes] if not image.kind.is_correction)
        lexicon, quotable = self.model.vocabulary, {}
        for pieces in map(lexicon.pieces, dict.fromkeys(text for image in quoted for text in image.captions)):
            fits = first_sentences(lexicon, pieces, config.max_sentences)[: config.max_tokens] == pieces
            if fits and config.allows(text := lexicon.render(pieces)):
                quotable[text] = pieces
        spelt = quotable | {one.text: one.pieces for one in found}
        scored = [(one.text, one.path.score) for one in found]
        text, vote = elect(
            scored, voters.similar, consensus, list(quotable), voters.weights_I, lambda text: voters.match(spelt[text])
        )
        return Choice(text, vote, found)

    def force_decode(self, text: str, mixing: Mixing) -> Candidate:
        """Teacher-force a caption that no search found, for a batch of one, to get each token's evidence."""
        pieces = self.model.vocabulary.pieces(text)
        if self.memory and mixing.weight:
            vocabulary = self.search(mixing).vocabulary
            pieces = [one._replace(token=vocabulary.number(stored_token(one))) for one in pieces]
        path = force_decode(self.with_memory(mixing, True), self.regions, [piece.token for piece in pieces])
        return Candidate(text, pieces, path)


def _allowed(found: list[Candidate], constraints: Constraints) -> list[Candidate]:
    """Keep the candidates whose text meets the constraints, which the search could check only token by token."""
    if allowed := [one for one in found if constraints.config.allows(one.text)]:
        return allowed
    pieces = constraints.before_banned(found[0].pieces)
    return [Candidate(constraints.render(pieces), pieces, found[0].path)]


def _consensus(config: DecodeConfig, mixing: Mixing) -> Consensus | None:
    return mixing.consensus if mixing.weight and not config.sample else None


def _widened(config: DecodeConfig, mixing: Mixing) -> DecodeConfig:
    """A vote needs at least its own number of beams, and so do constraints."""
    consensus = _consensus(config, mixing)
    return config.model_copy(update={"beam": max(beam_for(config), consensus.beams if consensus else 1)})


def _pinned(model: Model, features: Features, pin: SimilarImage, evidence: bool) -> Caption:
    caption = Caption(
        pin.captions[0], pinned=Pin(pin.image_id, pin.similarity, "correction" if pin.kind.is_correction else "example")
    )
    if not evidence:
        return caption
    _, pieces, path = Batch(model, [features], None).force_decode(caption.caption, NO_MEMORY)
    return with_evidence(caption, explain_pin(model.vocabulary, pin, path, pieces, features))
