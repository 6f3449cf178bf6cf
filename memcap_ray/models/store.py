"""A loaded model: its encoder, and its decoder or chat model.

It comes from a folder, or from hf:NAME or openai:NAME.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from memcap_ray.core.config import validate
from memcap_ray.core.devices import choose_device
from memcap_ray.core.errors import InputError, NoCaption
from memcap_ray.core.precision import Precision, chosen_precision
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.data.images import ImageInput
from memcap_ray.encoders.base import Encoder, Features, encode_images, load_for
from memcap_ray.encoders.config import (
    EncoderConfig,
    encoder_fingerprint,
    load_encoder,
    load_matching_encoder,
    pinned,
    vision_tower_config,
    without_vision_tower,
)
from memcap_ray.encoders.hub import find_checkpoint
from memcap_ray.encoders.text import load_text_tower
from memcap_ray.models.chat import Chat
from memcap_ray.models.config import DECODE, REMOTE_SCHEME, SCHEME, SIGLIP, ModelConfig, PretrainedConfig, is_pretrained
from memcap_ray.models.decoder import Regions, TrainableDecoder
from memcap_ray.models.endpoint import Endpoint
from memcap_ray.models.folder import (
    TRAINED_ON,
    VOCABULARY,
    WEIGHTS,
    Architecture,
    ModelManifest,
)
from memcap_ray.text.lexicon import Lexicon, Vocabulary
from memcap_ray.text.splitting import word_number

if TYPE_CHECKING:
    from memcap_ray.encoders.pretrained import Pretrained

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.@-]+")
IMAGE_BACKBONE = EncoderConfig().backbone
"""The backbone that computes an hf:NAME model's whole-image vectors."""
BLANK = Image.new("RGB", (64, 64), "gray")


@dataclass
class Model:
    """An encoder and, unless its captions come from a bank alone, a decoder or a model that follows prompts."""

    source: str
    """The folder or name that it was loaded from."""
    manifest: ModelManifest
    language: tuple[Lexicon, TrainableDecoder] | None
    device: torch.device
    precision: Precision = field(default_factory=chosen_precision)
    """That of the encoder and of a pretrained language model. A decoder that memcap trained runs in float32."""
    chat: Chat | None = None
    _word_vectors: dict[int, np.ndarray] = field(default_factory=dict, repr=False)

    @classmethod
    def load(
        cls,
        where: Where,
        device: str | None = "cpu",
        precision: str | None = None,
        encoder: EncoderConfig | None = None,
        decode: dict[str, Any] = DECODE,
    ) -> "Model":
        """Load a model's folder, hf:NAME or openai:NAME. `device=None` takes MEMCAP_DEVICE, or else any working GPU.

        A captioner that is given by name has no config, so it takes `encoder`, to find similar images, and `decode`.
        """
        device, precision = choose_device(device), chosen_precision(precision)
        if is_pretrained(where):
            config = validate(PretrainedConfig, PretrainedConfig.fields_of(str(where)))
            if not config.is_remote and find_checkpoint(config.name).is_siglip:
                kind = ModelConfig(kind="ngram", pretrained=PretrainedConfig(prompt=config.prompt))
                model = cls.ngram(kind, EncoderConfig(backbone=config.name), DECODE, device, precision)
                return replace(model, source=config.model_copy(update={"name": model.manifest.encoder.backbone}).source)
            return cls.pretrained(config, encoder or usual_encoder(config), decode, device, precision)
        location = Location(where)
        if _HUB_NAME.fullmatch(str(where)) and not location.parent.exists():
            raise InputError(f"there is no model at {location}: it does not exist. If it is on the hub, say hf:{where}")
        manifest = ModelManifest.read(location)
        if manifest.architecture.model.kind == "pretrained":
            config = manifest.architecture.model.pretrained
            model = cls.pretrained(config, manifest.encoder, manifest.decode, device, precision)
            if model.fingerprint != manifest.fingerprint:
                raise InputError(f"the files of {model.source} or its backbone have changed since {location} was made")
            return replace(model, source=str(location))
        if manifest.architecture.model.kind == "ngram":
            return cls(str(location), manifest, None, torch.device(device), precision)
        weights = (location / WEIGHTS).read_bytes()
        words = (location / VOCABULARY).read_bytes()
        if digest(weights, words) != manifest.fingerprint:
            raise InputError(f"the model at {location} is damaged: its files do not match its fingerprint")
        vocabulary = Vocabulary.model_validate_json(words)
        decoder = manifest.architecture.build(vocabulary)
        decoder.load_state_dict(safetensors.torch.load(weights))
        return cls(str(location), manifest, (vocabulary, decoder.to(device).eval()), torch.device(device), precision)

    @classmethod
    def pretrained(
        cls,
        config: PretrainedConfig,
        encoder: EncoderConfig,
        decode: dict[str, Any],
        device: str = "cpu",
        precision: str | None = None,
    ) -> "Model":
        """Load a captioner that memcap did not train. Of `encoder`, only the whole-image vector is used."""
        if config.is_remote:
            encoder = pinned(without_vision_tower(encoder))
            endpoint = Endpoint(config.name.removeprefix(REMOTE_SCHEME), encoder.pixels, config.tiles)
            manifest = _pretrained_manifest(config, encoder, decode, config.source)  # the address is no part of it
            return cls(config.source, manifest, None, torch.device(device), chosen_precision(precision), endpoint)

        from memcap_ray.encoders.pretrained import load_pretrained  # transformers takes seconds to import
        from memcap_ray.models.local_chat import LocalChat
        from memcap_ray.models.model_inputs import ModelInputs
        from memcap_ray.models.pretrained import PretrainedDecoder

        pretrained = load_pretrained(config.name, device, precision, config.bits)
        config = config.model_copy(update={"name": pretrained.name})
        encoder = pinned(captioner_encoder(config, encoder, pretrained))
        stores_tower = encoder.kind == "pretrained"
        decoder = PretrainedDecoder(ModelInputs(pretrained, config, encoder.pixels, stores_tower))
        # A stored tower's fingerprint has the weights' checksum in it already.
        identity = [] if stores_tower else [pretrained.checksum, config.model_dump_json(include={"tiles", "bits"})]
        tower = load_encoder(encoder, device, precision) if stores_tower else None
        manifest = _pretrained_manifest(config, encoder, decode, "".join([*identity, config.prompt]), tower)
        chat = LocalChat(decoder, torch.device(device)) if decoder.inputs.follows_prompts else None
        language = decoder.vocabulary, decoder.eval()
        model = cls(config.source, manifest, language, torch.device(device), chosen_precision(precision), chat)
        if tower:
            model.encoder = tower
        return model

    @classmethod
    def ngram(
        cls,
        config: ModelConfig,
        encoder: EncoderConfig,
        decode: dict[str, Any],
        device: str = "cpu",
        precision: str | None = None,
    ) -> "Model":
        """Make a model that is a SigLIP backbone alone, for the methods that need no decoder."""
        if not has_text_tower(encoder):
            raise InputError(
                f"the n-gram model needs a SigLIP's pooled vector: set encoder.kind=grid encoder.backbone={SIGLIP}"
            )
        encoder = pinned(encoder)
        loaded = load_encoder(encoder, device, precision)
        width = len(loaded.encode([BLANK])[0].image_G)
        manifest = ModelManifest(
            fingerprint=digest("ngram 1", loaded.fingerprint),
            architecture=Architecture(model=config, region_width=width, image_width=width),
            encoder=encoder,
            encoder_fingerprint=loaded.fingerprint,
            decode=decode,
        )
        model = cls(SCHEME + encoder.backbone, manifest, None, torch.device(device), chosen_precision(precision))
        model.encoder = loaded
        return model

    @property
    def has_decoder(self) -> bool:
        return self.language is not None

    @property
    def speaks(self) -> bool:
        """Whether it has words of its own, so that it can caption with no bank."""
        return self.has_decoder or self.chat is not None

    @property
    def endpoint(self) -> Endpoint | None:
        return self.chat if isinstance(self.chat, Endpoint) else None

    @property
    def vocabulary(self) -> Lexicon:
        assert self.language
        return self.language[0]

    @property
    def decoder(self) -> TrainableDecoder:
        assert self.language
        return self.language[1]

    @cached_property
    def has_text_tower(self) -> bool:
        return not self.speaks or has_text_tower(self.manifest.encoder)  # a model with no words is a SigLIP

    @cached_property
    def image_fingerprint(self) -> str:
        """A hash of the part of the encoder that gives the whole-image vector."""
        config = self.manifest.encoder
        if config.kind not in ("grid", "pretrained"):
            return self.manifest.encoder_fingerprint
        return digest(self.encoder.backbone.fingerprint, config.pixels.model_dump_json())  # type: ignore[attr-defined]

    @property
    def is_trained(self) -> bool:
        return self.manifest.architecture.model.is_trained

    def load_parts(self) -> None:
        """Load now what would otherwise be loaded when first needed. A fallback that fails to load gives a warning."""
        self.encoder  # noqa: B018
        if self.endpoint:
            self.endpoint.announce()
        elif self.has_decoder:
            self.decoder.context_width  # noqa: B018  # which loads a pretrained model's weights
        if not self.speaks and self.manifest.architecture.model.fallback and isinstance(self._fallback, str):
            log.warning("Warning: %s. Each unfamiliar image will get this error", self._fallback)

    @property
    def speaker(self) -> "Model":
        """The model that captions with no memory: this one or, if it has no words, its pretrained fallback."""
        if self.speaks:
            return self
        if not self.manifest.architecture.model.fallback:
            raise NoCaption(f"the model at {self.source} has no words of its own, so it needs a bank of examples")
        if isinstance(self._fallback, str):
            raise NoCaption(self._fallback)
        return self._fallback

    @cached_property
    def _fallback(self) -> "Model | str":
        """The fallback, or why it cannot be loaded. A download that failed is not tried again for every image."""
        config = self.manifest.architecture.model.pretrained
        log.info("Loading %s, for images that the memory cannot caption", config.name)
        try:
            fallback = Model.pretrained(config, self.manifest.encoder, DECODE, str(self.device), self.precision)
            fallback.load_parts()
            return fallback
        except Exception as error:  # the hub's client raises its transport's own errors
            return f"the fallback model for unfamiliar images did not load: {error}"

    def word_vectors(self, words: Iterable[str]) -> dict[int, np.ndarray]:
        """Return the text tower's fp16 vector for each word, by its number. Only a new word loads the tower."""
        numbered = {word_number(word): word.lower() for word in words}
        if new := sorted((word, number) for number, word in numbered.items() if number not in self._word_vectors):
            vectors_UG = self._text_vectors([word for word, _ in new])
            self._word_vectors.update(zip((number for _, number in new), vectors_UG, strict=True))
        return {number: self._word_vectors[number] for number in numbered}

    def _text_vectors(self, texts: Sequence[str]) -> np.ndarray:
        tower = load_text_tower(self.manifest.encoder.backbone, str(self.device), self.precision)
        return tower(texts).astype(np.float16)

    @cached_property
    def _blank(self) -> Features:
        return self.encoder.encode([BLANK])[0]

    def text_features(self, captions: Sequence[str]) -> list[Features]:
        """Return features for captions that have no image: a blank image's, with the text's own vector."""
        if not self.has_text_tower:
            raise InputError(
                f"captions with no image are found through a SigLIP's text tower, and the model at {self.source} has "
                f"none. `memcap memory rebuild BANK --model {SCHEME}{SIGLIP}` moves a bank to one that has"
            )
        return [replace(self._blank, image_G=vector_G, source=BLANK) for vector_G in self._text_vectors(captions)]

    @property
    def location(self) -> Location:
        return Location(self.source)

    @cached_property
    def encoder(self) -> Encoder:
        """The model's encoder. It is loaded on first use, since stored features need none."""
        config = self.manifest.encoder
        if not config.reads_pixels_alone:
            raise InputError(
                f"the model at {self.source} was trained on imported {config.kind} features, so it cannot read "
                "pixels: caption a dataset's images by id, with `memcap caption ID --data DATASET`"
            )
        return load_matching_encoder(config, self.manifest.encoder_fingerprint, str(self.device), self.precision)

    def load_image(self, source: ImageInput, name: str | None = None) -> Image.Image:
        return load_for(self.encoder, source, name)

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        """Encode images from `load_image`."""
        return encode_images(self.encoder, images)

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    def regions(self, features: Sequence[Features]) -> Regions:
        if collate := getattr(self.decoder, "collate", None):
            return collate(features, self.device)
        return Regions.collate(features, self.vocabulary, self.device)

    @property
    def reads_pixels(self) -> bool:
        """Whether its decoder needs an image's file, and not just its features."""
        return self.has_decoder and not self.is_trained and self.manifest.encoder.kind != "pretrained"

    def training_hashes(self) -> set[str]:
        """The content hash of every image that the weights learnt from, in any stage."""
        return set((self.location / TRAINED_ON).read_table()["hash"].to_pylist())

    def trained_on(self, hashes: Sequence[str]) -> list[bool | None]:
        """Return whether each content hash was trained on, or None where that is unknown (a pretrained model)."""
        if not self.is_trained:
            return [None] * len(hashes)
        seen = self.training_hashes()
        return [key in seen for key in hashes]


def _pretrained_manifest(
    config: PretrainedConfig,
    encoder: EncoderConfig,
    decode: dict[str, Any],
    identity: str,
    loaded: Encoder | None = None,
) -> ModelManifest:
    fingerprint = loaded.fingerprint if loaded else encoder_fingerprint(encoder)
    return ModelManifest(
        fingerprint=digest(fingerprint, identity),
        architecture=Architecture(model=ModelConfig(kind="pretrained", pretrained=config)),
        encoder=encoder,
        encoder_fingerprint=fingerprint,
        decode=decode,
    )


def captioner_encoder(
    config: PretrainedConfig, encoder: EncoderConfig, loaded: "Pretrained | None" = None
) -> EncoderConfig:
    """Return a pretrained captioner's encoder: this one, with the model's vision tower if that can run apart."""
    if config.is_remote or config.tiles or config.bits or encoder.kind not in ("grid", "pretrained"):
        return without_vision_tower(encoder)
    from memcap_ray.encoders.pretrained import load_pretrained

    pretrained = loaded or load_pretrained(config.name)
    return (
        vision_tower_config(encoder, pretrained.name) if pretrained.can_store_tower else without_vision_tower(encoder)
    )


def usual_encoder(config: PretrainedConfig) -> EncoderConfig:
    """Return the encoder that finds similar images for a captioner that is given by name, with no bank's to borrow."""
    if config.is_remote:
        return EncoderConfig(backbone=SIGLIP)
    return EncoderConfig(backbone=config.name if find_checkpoint(config.name).is_siglip else IMAGE_BACKBONE)


def has_text_tower(encoder: EncoderConfig) -> bool:
    """Return whether the encoder's whole-image vectors can be compared with text."""
    if encoder.kind not in ("grid", "pretrained") or not encoder.pooled:
        return False
    return find_checkpoint(encoder.backbone).is_siglip
