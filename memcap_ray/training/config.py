"""The settings of the two stages: cross-entropy (XE), then self-critical training (SCST)."""

from typing import Literal, Self

from pydantic import Field, model_validator

from memcap_ray.core.config import Section


class StageConfig(Section):
    epochs: int = Field(10, ge=0)
    """0 leaves the stage out."""
    batch_images: int = Field(32, ge=1)
    """The global batch size, over all workers. An image comes with all of its captions."""
    learning_rate: float = Field(1e-3, gt=0)
    """The peak rate: a linear warm-up over `warmup` of the steps, then a cosine decay to `final_rate` times this."""
    warmup: float = Field(0.03, ge=0, lt=1)
    final_rate: float = Field(0.1, ge=0, le=1)
    weight_decay: float = Field(0.0, ge=0)
    clip_norm: float = Field(1.0, gt=0)
    average_epochs: float = Field(1.0, ge=0)
    """Validate and keep a moving average of the weights over about this many epochs. 0 turns it off."""


class TrainConfig(StageConfig):
    """XE, and the settings that SCST shares with it."""

    label_smoothing: float = Field(0.1, ge=0, lt=1)
    init: str | None = None
    """A model to continue from. Its architecture and encoder are used, in place of `model` and `encoder`."""
    images: int | None = Field(None, ge=1)
    """Train on a sample of this many images."""
    validation_images: int = Field(5000, ge=2)
    workers: int | None = Field(None, ge=1)
    """By default one for each GPU or, with none, for each node. With no cluster, `run auto` trains in one process."""
    threads: int | None = Field(None, ge=1)
    """Torch threads for each worker; by default its share of the cores. A very small model is quickest with 1."""
    gpu: bool | None = None
    checkpoint_minutes: float = Field(10, ge=0)
    """The time between checkpoints within an epoch. There is one after every epoch too."""
    max_failures: int = Field(3, ge=0)


class ScstConfig(StageConfig):
    epochs: int = Field(0, ge=0)
    learning_rate: float = Field(5e-5, gt=0)
    average_epochs: float = Field(0.5, ge=0)
    samples: int = Field(5, ge=1)
    baseline: Literal["mean", "greedy"] = "mean"
    """The mean reward of the image's other samples, or that of its greedy caption, as in the paper."""
    trigram_penalty: float | None = Field(None, ge=0)
    """By default, `decode.trigram_penalty`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.baseline == "mean" and self.samples < 2:
            raise ValueError("the mean baseline needs at least 2 samples; with 1, set scst.baseline=greedy")
        return self
