"""The encoder's config, and the factory that builds an encoder from it."""

import json
from functools import partial
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from memcap_ray.core.config import Plugin, Section
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.pixels import USUAL_RULE, PixelRule
from memcap_ray.encoders.base import Encoder
from memcap_ray.encoders.hub import find_checkpoint

USUAL_SIZE = 224
DEFAULT_REGIONS = {"detector": 16, "densecap": 50, "visual_genome": 50, "bottom_up": 100}


class EncoderConfig(Section):
    kind: Literal["grid", "builtin", "detector", "densecap", "visual_genome", "bottom_up", "pretrained", "custom"] = (
        "grid"
    )
    backbone: str = "facebook/dinov2-small"
    """A Hugging Face vision model's NAME or NAME@REVISION, or a folder. A model stores the revision that it used."""
    image_size: int | None = Field(None, ge=16, le=2048)
    """Images are resized to this square, and nothing is cropped away. By default a SigLIP's own size, or else 224."""
    pixels: PixelRule = USUAL_RULE
    """How deep and many-banded images are read. A run takes it from its dataset, and its model then keeps it."""
    grid: int = Field(4, ge=1, le=64)
    """The backbone's feature map is pooled to `grid` x `grid` regions."""
    pooled: bool = True
    """Take a SigLIP backbone's whole-image vector from its pooling head. False takes the patches' mean."""
    phrases: tuple[str, ...] = ()
    """Each region of a grid gets the one of these that matches it best. The backbone must be a SigLIP."""
    regions: int | None = Field(None, ge=1, le=1000)
    """The most boxes kept for an image; by default, the kind's entry in `DEFAULT_REGIONS`."""
    detector: str = "facebook/detr-resnet-50"
    """A Hugging Face detector of the DETR family, by name or folder."""
    detector_size: int = Field(384, ge=32, le=2048)
    """The square that the detector sees."""
    min_score: float = Field(0.3, ge=0, le=1)
    """A box that scores less is kept, but its phrase does not name the detector's guess."""
    vectors: Literal["backbone", "detector"] = "backbone"
    """A detected box's vector: pooled from the backbone's feature map, or the detector's own query state."""
    source: str | None = None
    """The file or folder that an imported kind reads."""
    source_tag: str = ""
    """Names what made the source. Imports with different tags are stored apart, and fit different models."""
    captioner: str | None = None
    """The pretrained model whose vision tower gives the regions. `backbone` then gives the whole-image vector."""
    custom: Plugin | None = None

    @field_validator("source")
    @classmethod
    def _absolute(cls, source: str | None) -> str | None:
        return str(Location(source)) if source else None  # workers run in other folders

    @model_validator(mode="after")
    def _source_fits_kind(self) -> Self:
        if self.reads_pixels_alone and self.source:
            raise ValueError(f"kind {self.kind} reads no source; set kind to densecap, visual_genome or bottom_up")
        if not self.reads_pixels_alone and not self.source:
            raise ValueError(f"kind {self.kind} needs a source, the file to import")
        if self.kind == "pretrained" and not self.captioner:
            raise ValueError("kind pretrained needs a captioner; model.kind=pretrained sets both")
        if self.phrases and self.kind != "grid":
            raise ValueError("phrases can be given only for kind=grid")
        if (self.kind == "custom") != (self.custom is not None):
            raise ValueError("kind=custom and custom.path, the class to import, go together")
        return self

    @property
    def reads_pixels_alone(self) -> bool:
        """Whether any image can be encoded. The other kinds look a dataset's images up in `source`."""
        return self.kind in ("grid", "builtin", "detector", "pretrained", "custom")

    @property
    def lacks_phrases(self) -> bool:
        """Whether its regions are known to come with no phrases. A custom encoder's may have them."""
        return self.kind in ("grid", "bottom_up", "pretrained") and not self.phrases

    @property
    def has_backbone(self) -> bool:
        if self.kind == "detector":
            return self.vectors == "backbone"
        return self.kind in ("grid", "densecap", "visual_genome", "pretrained")

    @property
    def side(self) -> int:
        """The image size in effect. To find a SigLIP's own, its config is downloaded."""
        if self.image_size or not self.has_backbone:
            return self.image_size or USUAL_SIZE
        model = find_checkpoint(self.backbone).config
        if model.get("model_type") not in ("siglip", "siglip_vision_model"):
            return USUAL_SIZE
        return int(model.get("vision_config", model).get("image_size", USUAL_SIZE))

    @property
    def max_regions(self) -> int:
        return self.regions or DEFAULT_REGIONS[self.kind]


def with_image_size(config: EncoderConfig) -> EncoderConfig:
    return config.model_copy(update={"image_size": config.side})


def pinned(config: EncoderConfig) -> EncoderConfig:
    """Return the config to store with a model: it names its image size, and the commit of each model on the hub."""
    used = {"backbone": config.has_backbone, "detector": config.kind == "detector"}
    names = {key: find_checkpoint(getattr(config, key)).name for key in used if used[key]}
    return with_image_size(config.model_copy(update=names))


def with_pixel_rule(config: EncoderConfig, dataset: Dataset) -> EncoderConfig:
    """Give an encoder that has no pixel rule of its own the one that the dataset was imported with."""
    rule = dataset.manifest.pixels
    if config.pixels != USUAL_RULE or rule == USUAL_RULE:
        return config
    return config.model_copy(update={"pixels": rule})


def vision_tower_config(config: EncoderConfig, captioner: str) -> EncoderConfig:
    """Return the config of a pretrained captioner's vision tower, keeping this config's backbone."""
    kept = config.model_dump(include={"backbone", "image_size", "pooled", "pixels"})
    return EncoderConfig(kind="pretrained", captioner=captioner, **kept)


def backbone_alone(config: EncoderConfig) -> EncoderConfig:
    """Return a grid encoder with this config's backbone, which is all that a pretrained captioner's run uses."""
    return EncoderConfig(**config.model_dump(include={"backbone", "image_size", "pooled", "pixels", "grid"}))


def without_vision_tower(config: EncoderConfig) -> EncoderConfig:
    """Return the config of an encoder that gives the same whole-image vector, and runs no captioner."""
    return config.model_copy(update={"kind": "grid", "captioner": None}) if config.kind == "pretrained" else config


def load_encoder(config: EncoderConfig, device: str = "cpu", precision: str | None = None) -> Encoder:
    """Build the encoder that the config describes. Built-in and custom ones have no precision to choose."""
    encoder = _unloaded_encoder(config, device, precision)
    if config.has_backbone:
        # The network is loaded here, so that a failure to load it is not blamed on the first image.
        encoder.backbone.runner  # type: ignore[attr-defined]  # noqa: B018
    return encoder


def encoder_fingerprint(config: EncoderConfig) -> str:
    """Return the encoder's fingerprint. A backbone that this machine has used before is not loaded for it."""
    return _unloaded_encoder(config, "cpu", "fp32").fingerprint


def _unloaded_encoder(config: EncoderConfig, device: str, precision: str | None) -> Encoder:
    encoder = _build_encoder(config, device, precision)
    if config.pixels != USUAL_RULE:
        encoder.pixel_rule = config.pixels  # type: ignore[attr-defined]
        encoder.fingerprint = digest(encoder.fingerprint, config.pixels.model_dump_json())
    return encoder


def _build_encoder(config: EncoderConfig, device: str, precision: str | None) -> Encoder:
    # Imported on demand: torch and transformers take seconds to load, and most kinds do without them.
    if config.kind == "builtin":
        from memcap_ray.encoders.builtin import BuiltinEncoder

        return BuiltinEncoder()
    if config.custom:
        encoder = config.custom.build(Encoder, device=device)  # type: ignore[type-abstract]
        if not isinstance(getattr(encoder, "fingerprint", None), str):
            raise InputError(f"{config.custom.path} needs a `fingerprint`: a string that changes when its features do")
        encoder.fingerprint = digest(json.dumps([encoder.fingerprint, config.custom.options], sort_keys=True))
        return encoder
    if config.kind == "bottom_up":
        from memcap_ray.encoders.imported import BottomUpEncoder

        return BottomUpEncoder(str(config.source), config.source_tag, config.max_regions)
    from memcap_ray.encoders.backbone import Backbone, GridEncoder

    backbone = partial(Backbone, config.backbone, config.side, device, precision, config.pooled)
    if config.kind == "pretrained":
        from memcap_ray.encoders.pretrained import VisionTowerEncoder, load_pretrained

        return VisionTowerEncoder(load_pretrained(str(config.captioner), device, precision), backbone())
    if config.phrases:
        from memcap_ray.encoders.phrases import PhraseEncoder

        return PhraseEncoder(backbone(head_grid=config.grid), config.grid, config.phrases)
    if config.kind == "detector":
        from memcap_ray.encoders.detector import Detector, DetectorEncoder

        boxes = config.detector, config.detector_size, config.max_regions, config.min_score
        return DetectorEncoder(
            Detector(*boxes, device, precision), backbone() if config.vectors == "backbone" else None
        )
    if config.kind in ("densecap", "visual_genome"):
        from memcap_ray.encoders.densecap import DenseCaptionEncoder

        return DenseCaptionEncoder(config.kind, str(config.source), config.source_tag, config.max_regions, backbone())
    return GridEncoder(backbone(), config.grid)


def load_matching_encoder(
    config: EncoderConfig, fingerprint: str, device: str = "cpu", precision: str | None = None
) -> Encoder:
    """Load an encoder, and refuse it unless it is the one that a model or its features were made with."""
    encoder = load_encoder(config, device, precision)
    if encoder.fingerprint != fingerprint:
        raise InputError(
            f"the {config.kind} encoder ({config.backbone}) is not the one that the model was trained with: "
            f"its fingerprint is {encoder.fingerprint[:12]}, not {fingerprint[:12]}"
        )
    return encoder
