"""What goes over HTTP, and its limits. The OpenAPI description is made from these."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from memcap_ray.memory.evidence import Pin, Word
from memcap_ray.memory.settings import KeyRecipe, Mixing

MAX_BODY_BYTES = 32 * 2**20


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class CaptionOptions(Schema):
    """A decoding option that is left out has the model's own value."""

    evidence: bool = False
    """Add `words` and `ends`: why each word was chosen."""
    beam: int | None = Field(None, ge=1, le=8)
    """1 is greedy."""
    length_penalty: float | None = Field(None, ge=0, le=4)
    """A finished beam's log-probability is divided by its length to this power."""
    sample: bool | None = None
    """Draw each word at random, in place of beam search."""
    temperature: float | None = Field(None, ge=0.05, le=10)
    """For sampling."""
    seed: int | None = Field(None, ge=0, lt=2**32)
    """For sampling: the same seed draws the same caption."""
    max_tokens: int | None = Field(None, ge=1, le=256)
    max_sentences: int | None = Field(None, ge=1, le=32)
    trigram_penalty: float | None = Field(None, ge=0, le=100)
    """Taken from a word's log-probability for each earlier use of the trigram that it would complete."""

    def decoding(self) -> dict[str, Any]:
        return self.model_dump(exclude={"evidence"}, exclude_none=True)


class Answer(Schema):
    image: str | None
    """The upload's file name; null for raw bytes."""
    caption: str
    words: list[Word] = Field(default_factory=list)
    """Only with `evidence=true`."""
    ends: list[Word] = Field(default_factory=list)
    """The same for the decision to end each sentence."""
    pinned: Pin | None = None
    """Only when a correction gave the caption."""
    model: str
    """The model's fingerprint."""
    bank_version: int | None
    """The one version of the bank behind the whole answer; null without a bank."""
    degraded: bool
    """Whether part of the bank was left out. This server answers 503 instead, so it is false."""


class MemorySummary(Schema):
    """The keys mean what they do in `memcap memory info --json`."""

    version: int
    time: str
    images: int
    entries: int
    corrections: int
    shards: int
    model_fingerprint: str
    key: KeyRecipe
    mixing: Mixing


class Health(Schema):
    status: Literal["ok"]
    model: str
    bank_version: int | None


class Index(Schema):
    name: str
    openapi: str
    """The path of the OpenAPI description."""


class Problem(Schema):
    error: str
