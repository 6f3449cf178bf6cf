"""A trained model and its folder: a manifest, the weights, the vocabulary, and the hashes of what it learnt from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import safetensors.torch
import torch
from PIL import Image
from pydantic import BaseModel

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST, Manifest
from memcap_ray.core.storage import Location, Where, digest
from memcap_ray.encoders.base import Encoder, Features, encode_images
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.encoders.known import load_known_encoder
from memcap_ray.models.batch import Regions
from memcap_ray.models.config import ModelConfig
from memcap_ray.models.decoder import TrainableDecoder
from memcap_ray.models.imap.model import Imap
from memcap_ray.models.lstm import AttentionLstm
from memcap_ray.text.vocabulary import Vocabulary

WEIGHTS, VOCABULARY, TRAINED_ON = "weights.safetensors", "vocabulary.json", "trained_on.parquet"


class Architecture(BaseModel):
    model: ModelConfig
    region_width: int
    image_width: int

    def build(self, vocabulary: Vocabulary) -> TrainableDecoder:
        if self.model.kind == "imap":
            return Imap(self.model.imap, len(vocabulary), self.region_width)
        return AttentionLstm(self.model.lstm, len(vocabulary), self.region_width, self.image_width)


class ModelManifest(Manifest):
    KIND = "model"

    fingerprint: str = ""
    """Covers the weights and the vocabulary. `save_model` fills it in."""
    architecture: Architecture
    encoder: EncoderConfig
    encoder_fingerprint: str
    decode: dict[str, Any] = {}  # noqa: RUF012
    """The decoding settings that it uses by default."""
    training: dict[str, Any] = {}  # noqa: RUF012
    """The settings that made it, and each stage's curve."""


@dataclass
class Model:
    source: str
    """What `load` takes to give this model again."""
    manifest: ModelManifest
    vocabulary: Vocabulary
    decoder: TrainableDecoder

    @classmethod
    def load(cls, where: Where, device: str | None = "cpu") -> "Model":
        """`device=None` takes a GPU when there is one."""
        if str(where).startswith("hf:"):
            raise InputError(f"{where}: pretrained captioners are not supported; give the folder of a trained model")
        location = Location(where)
        if not (location / MANIFEST).exists() and (location / "model" / MANIFEST).exists():
            raise InputError(f"{location} is a run's folder; its model is {location / 'model'}")
        manifest = ModelManifest.read(location)
        weights, words = (location / WEIGHTS).read_bytes(), (location / VOCABULARY).read_bytes()
        if digest(weights, words) != manifest.fingerprint:
            raise InputError(f"the model at {location} is damaged: its files do not match its fingerprint")
        vocabulary = Vocabulary.model_validate_json(words)
        decoder = manifest.architecture.build(vocabulary)
        decoder.load_state_dict(safetensors.torch.load(weights))
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        return cls(str(location), manifest, vocabulary, decoder.to(device).eval())

    @property
    def location(self) -> Location:
        return Location(self.source)

    @cached_property
    def encoder(self) -> Encoder:
        """Loaded when first asked for: stored features need none."""
        config = self.manifest.encoder
        if not config.reads_pixels_alone:
            raise InputError(
                f"the model at {self.source} was trained on imported {config.kind} features, so it cannot read "
                "pixels: caption a dataset's images by id, with `memcap caption ID --data DATASET`"
            )
        return load_known_encoder(config, self.manifest.encoder_fingerprint, str(self.device))

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        """Takes images from `load_image`."""
        return encode_images(self.encoder, images)

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    @property
    def device(self) -> torch.device:
        return next(self.decoder.parameters()).device

    def regions(self, features: Sequence[Features]) -> Regions:
        return Regions.collate(features, self.vocabulary, self.device)

    def training_hashes(self) -> set[str]:
        """The content hash of every image that the weights learnt from, in any stage."""
        return set((self.location / TRAINED_ON).read_table()["hash"].to_pylist())

    def trained_on(self, hashes: Sequence[str]) -> list[bool]:
        seen = self.training_hashes()
        return [key in seen for key in hashes]


def save_model(
    location: Location,
    manifest: ModelManifest,
    vocabulary: Vocabulary,
    weights: dict[str, torch.Tensor],
    trained_on: Iterable[str],
) -> None:
    """The manifest goes last, so that a folder with one is whole."""
    tensors = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in weights.items()})
    words = vocabulary.model_dump_json().encode()
    (location / MANIFEST).delete()
    (location / WEIGHTS).write_bytes(tensors)
    (location / VOCABULARY).write_bytes(words)
    (location / TRAINED_ON).write_table(pa.table({"hash": pa.array(sorted(trained_on), pa.string())}))
    manifest.model_copy(update={"fingerprint": digest(tensors, words)}).write(location)
