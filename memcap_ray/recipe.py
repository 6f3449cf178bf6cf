"""A run's whole config: the sections of each part, put together."""

from collections.abc import Container
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from memcap_ray.core.config import Section
from memcap_ray.core.precision import Precision
from memcap_ray.data.config import DataConfig
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.config import DEFAULT_REGIONS, EncoderConfig
from memcap_ray.evaluation.config import EvaluateConfig
from memcap_ray.memory.bank.manifest import MAX_SHARDS
from memcap_ray.memory.settings import KeyRecipe, TuneConfig
from memcap_ray.models.config import ModelConfig
from memcap_ray.training.config import ScstConfig, TrainConfig


class MemoryConfig(Section):
    """The bank that a run builds and tunes."""

    enabled: bool = True
    shards: int = Field(2, ge=1, le=MAX_SHARDS)
    images: int | None = Field(None, ge=1)
    """Build from a sample of this many training images."""
    exact: bool = False
    """Search every segment exactly, however large."""
    key: KeyRecipe = KeyRecipe()
    mixing: dict[str, JsonValue] = {}  # noqa: RUF012
    """Any of the method's settings. They are where tuning starts or, with tuning off, what is used."""
    tune: TuneConfig = TuneConfig()


class StudyConfig(Section):
    seeds: tuple[int, ...] = Field((0, 1, 2), min_length=1)
    variants: tuple[Literal["IMAP", "w/o memory", "w/o language", "coverage"], ...] = Field(
        ("IMAP", "w/o memory", "w/o language"), min_length=1
    )
    """For `study ablation`; by default the rows of the paper's Table 2."""
    fractions: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field((0.125, 0.25, 0.5, 1.0), min_length=1)
    """For `study memory-scale`: the shares of the training split that the banks hold."""


class RunConfig(Section):
    out: str | None = None
    """By default, runs/ and the config's name."""
    overwrite: bool = False
    """Replace a model or bank in `out` that was made with other settings or data."""
    fit_to_data: bool = False
    """Choose the unset epochs, vocabulary and limits on length, and IMAP's sizes, from the data and the hardware."""
    seed: int = Field(0, ge=0, lt=2**63)
    precision: Precision | None = None
    """What the encoder, a pretrained model and training compute in. By default MEMCAP_PRECISION, or else auto."""
    method: str | None = None
    """With `model.kind=auto`, take this in place of a race: a method's name, or pretrained, lstm or imap."""
    data: DataConfig = DataConfig()
    encoder: EncoderConfig = EncoderConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    scst: ScstConfig = ScstConfig()
    decode: DecodeConfig = DecodeConfig()
    memory: MemoryConfig = MemoryConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    study: StudyConfig = StudyConfig()

    def why_unused(self, key: str) -> str | None:
        """Return any setting that leaves a dotted key with nothing to do, as in "with model.kind=ngram"."""
        model, encoder = self.model.kind, "pretrained" if self.model.kind == "pretrained" else self.encoder.kind
        by_model = {
            "model.lstm": ("lstm",),
            "model.imap": ("imap",),
            "model.transformer": ("transformer",),
            "model.pretrained": ("pretrained", "ngram"),
            "method": (),
        } | dict.fromkeys(
            ("train", "scst", "model.min_count", "fit_to_data"), ("lstm", "imap", "transformer", "custom")
        )
        with_backbone = ("grid", "detector", "densecap", "visual_genome", "pretrained")
        by_encoder: dict[str, Container[str]] = {"encoder.grid": ("grid",), "encoder.regions": DEFAULT_REGIONS}
        by_encoder |= {f"encoder.{name}": with_backbone for name in ("backbone", "image_size", "pooled")}
        by_encoder |= {
            f"encoder.{name}": ("detector",) for name in ("detector", "detector_size", "min_score", "vectors")
        }
        rules = [
            *((part, model not in (*kinds, "auto"), f"model.kind={model}") for part, kinds in by_model.items()),
            *((part, encoder not in kinds, f"encoder.kind={encoder}") for part, kinds in by_encoder.items()),
            ("model", bool(self.train.init), "train.init"),
            ("encoder", bool(self.train.init), "train.init"),
            ("scst", not self.scst.epochs, "scst.epochs=0"),
            ("memory", not self.memory.enabled, "memory.enabled=false"),
            ("memory.tune", not self.memory.tune.enabled, "memory.tune.enabled=false"),
        ]
        causes = (cause for part, is_idle, cause in rules if is_idle and f"{key}.".startswith(f"{part}."))
        return next((f"with {cause}" for cause in causes if not cause.startswith(f"{key}=")), None)
