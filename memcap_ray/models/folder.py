"""A model's folder: a manifest, the weights, the vocabulary, and its training images' hashes.

The folder of a pretrained or an n-gram model has only the manifest, which names its Hugging Face models.
"""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import safetensors.torch
import torch
from pydantic import BaseModel

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST, Manifest
from memcap_ray.core.storage import Location, digest
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.models.config import ModelConfig
from memcap_ray.models.decoder import TrainableDecoder
from memcap_ray.models.imap.model import Imap
from memcap_ray.models.lstm import AttentionLstm
from memcap_ray.models.transformer import Transformer
from memcap_ray.text.lexicon import Vocabulary

WEIGHTS, VOCABULARY, TRAINED_ON = "weights.safetensors", "vocabulary.json", "trained_on.parquet"
SIZES = "vocabulary_size", "region_width", "image_width"
"""The keyword arguments of a decoder's constructor."""


class Architecture(BaseModel):
    """What is needed to build a decoder before its weights are loaded."""

    model: ModelConfig
    region_width: int = 0
    image_width: int = 0
    """Both widths are 0 for a pretrained model."""

    def build(self, vocabulary: Vocabulary) -> TrainableDecoder:
        if self.model.kind == "imap":
            return Imap(self.model.imap, len(vocabulary), self.region_width, self.image_width)
        sizes = dict(zip(SIZES, (len(vocabulary), self.region_width, self.image_width), strict=True))
        if self.model.custom:
            decoder = self.model.custom.build(TrainableDecoder, **sizes)  # type: ignore[type-abstract]
            if not hasattr(decoder, "context_width"):
                raise InputError(f"{self.model.custom.path} needs a `context_width`: that of its steps' `context_RH`")
            return decoder
        if self.model.kind == "transformer":
            return Transformer(self.model.transformer, **sizes)
        return AttentionLstm(self.model.lstm, **sizes)


class ModelManifest(Manifest):
    KIND = "model"
    FORMAT = 4
    IN_A_RUN = "model"

    fingerprint: str = ""
    """A hash of the weights, the vocabulary and any prompt. `save_model` fills it in."""
    architecture: Architecture
    encoder: EncoderConfig
    encoder_fingerprint: str
    decode: dict[str, Any] = {}  # noqa: RUF012
    """The decoding settings that it uses by default."""
    training: dict[str, Any] = {}  # noqa: RUF012
    """The settings that made it, and each stage's curve."""

    @classmethod
    def upgraded(cls, fields: dict[str, Any], file: Location) -> dict[str, Any]:
        if fields["format_version"] <= 3:  # `phrases` holds the phrases that this key asked for
            trained_with = fields.get("training", {}).get("settings", {}).get("encoder", {})
            for encoder in (fields["encoder"], trained_with):
                encoder.pop("retrieved_phrases", None)
        if fields["format_version"] in (1, 2):  # which took the mean of a SigLIP's patches
            return fields | {"encoder": fields["encoder"] | {"pooled": False}}
        return fields


def copy_model(source: Location, target: Location) -> None:
    """Replace the model in `target`. As in saving one, the manifest goes first and comes back last."""
    (target / MANIFEST).delete()
    for name in (WEIGHTS, VOCABULARY, TRAINED_ON, MANIFEST):
        if (source / name).exists():
            (source / name).copy_to(target / name)


def save_model(
    location: Location,
    manifest: ModelManifest,
    vocabulary: Vocabulary,
    weights: dict[str, torch.Tensor],
    trained_on: Iterable[str],
) -> None:
    """Write a model's folder. The manifest goes last, so that a folder with one is complete."""
    tensors = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in weights.items()})
    words = vocabulary.model_dump_json().encode()
    (location / MANIFEST).delete()
    (location / WEIGHTS).write_bytes(tensors)
    (location / VOCABULARY).write_bytes(words)
    (location / TRAINED_ON).write_table(pa.table({"hash": pa.array(sorted(trained_on), pa.string())}))
    manifest.model_copy(update={"fingerprint": digest(tensors, words)}).write(location)
