"""A run's whole config: the sections of each part, put together."""

from typing import Annotated, Literal

from pydantic import Field

from memcap_ray.core.config import Section
from memcap_ray.core.precision import Precision
from memcap_ray.data.config import DataConfig
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.evaluation.config import EvaluateConfig, TuneConfig
from memcap_ray.memory.bank.manifest import MAX_SHARDS
from memcap_ray.memory.settings import KeyRecipe, Mixing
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
    mixing: Mixing = Mixing()
    """Where tuning starts or, with tuning off, what is used."""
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
    seed: int = Field(0, ge=0, lt=2**63)
    precision: Precision | None = None
    """What the encoder, a pretrained model and training compute in. By default MEMCAP_PRECISION, or else auto."""
    method: Literal["ngram", "pretrained", "lstm"] | None = None
    """With `model.kind=auto`, take this kind, with the settings that suit the examples, in place of choosing one."""
    data: DataConfig = DataConfig()
    encoder: EncoderConfig = EncoderConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    scst: ScstConfig = ScstConfig()
    decode: DecodeConfig = DecodeConfig()
    memory: MemoryConfig = MemoryConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    study: StudyConfig = StudyConfig()
