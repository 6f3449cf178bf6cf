"""The HTTP request and response bodies, and their limits. The OpenAPI description is made from these."""

from typing import Annotated, Any, Literal, Self

from fastapi import Path, Query
from pydantic import BaseModel, ConfigDict, Field, Json, model_validator

from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.data.readers.annotations import MAX_CAPTION, MAX_NAME
from memcap_ray.decoding.config import CONSTRAINTS, DecodeConfig
from memcap_ray.memory.bank.listing import PAGE
from memcap_ray.memory.bank.manifest import EditKind
from memcap_ray.memory.consensus import Vote
from memcap_ray.memory.evidence import Gap, Word
from memcap_ray.memory.facts import parsed_facts
from memcap_ray.memory.settings import Fact, KeyRecipe

MAX_BODY_BYTES = 32 * 2**20
MAX_FACTS = 64
MAX_IMAGES = 64
"""The most corrections in one request."""

Id = Annotated[str, Path(max_length=MAX_NAME, description="An image's id, which may hold slashes.")]
_WHICH_BANK = "The bank's name; by default the token's bank, or else the one called default."
BankName = Annotated[str | None, Query(max_length=MAX_NAME, description=_WHICH_BANK)]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class WhichBank(Schema):
    bank: str | None = Field(None, max_length=MAX_NAME, description=_WHICH_BANK)


class CaptionOptions(WhichBank):
    """A decoding option that is left out has the model's own value."""

    evidence: bool = False
    """Add `words` and `ends`: why each word was chosen."""
    memory: bool = True
    """With false the model answers alone: no neighbours, and no corrections."""
    thumbnail: int | None = Field(None, ge=16, le=1024)
    """Add `thumbnail`, with at most this many pixels on a side."""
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
    drop_repeats: bool | None = None
    """Leave out a sentence that says again what an earlier one said."""
    prefix: str | None = None
    """The caption begins with exactly this."""
    require: list[str] | None = None
    """A word or phrase that the caption must have. It may be repeated."""
    ban: list[str] | None = None
    """A word or phrase that it must not have. It may be repeated."""
    fact: list[str] | None = Field(None, max_length=MAX_FACTS)
    """What you know of the image, as NAME=VALUE, such as brand=Puma. It may be repeated."""
    unsure: Literal["omit", "mark", "keep"] | None = None
    """What becomes of unsure words. By default a bank from `run auto` omits them, and any other keeps them."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        try:
            validate(DecodeConfig, self.model_dump(include=set(CONSTRAINTS)))
            parsed_facts(self.fact or ())
        except InputError as error:
            raise ValueError(str(error)) from None
        return self

    def decoding(self) -> dict[str, Any]:
        return self.model_dump(exclude={"bank", "evidence", "memory", "thumbnail", "fact"}, exclude_none=True)


class Pin(Schema):
    id: str | None
    """The record's id; null when the server redacts, or the token can only caption."""
    similarity: float
    kind: Literal["correction", "example"]


class Answer(Schema):
    image: str | None
    """The upload's file name; null for raw bytes."""
    caption: str
    confidence: float
    """From 0 to 1. With a tuned bank, the expected overlap (F1) of its words with those you would write."""
    unfamiliar: bool
    """Whether the bank holds nothing like the image. The confidence is then 0, and only a fallback gives a caption."""
    truncated: bool
    """Whether the caption was cut off at `max_tokens`."""
    unsure: list[Gap] | None = None
    """Only when some words are too unsure to say."""
    words: list[Word] = Field(default_factory=list)
    """Only with `evidence=true`."""
    ends: list[Word] = Field(default_factory=list)
    """The same for the decision to end each sentence."""
    pinned: Pin | None = None
    """Only when the image is in the bank, as a correction or an example, and so got its own caption."""
    consensus: Vote | None = None
    """Only with `evidence=true`, when the nearest images chose the caption and the server does not redact."""
    thumbnail: str | None = None
    """Only on request: the image as the model saw it, as a JPEG's data URI."""
    model: str
    """The model's fingerprint."""
    bank_version: int | None
    """The one version of the bank behind the whole answer; null without a bank, or with `memory=false`."""
    degraded: bool
    """Whether a lost shard was left out. Only a server that is set to allow it answers so; others give a 503."""
    warnings: list[str] = Field(default_factory=list)
    """Only if an option had no effect, or not the one asked for."""


class Example(Schema):
    """The fields beside `image`."""

    caption: str = Field(max_length=MAX_CAPTION)
    id: str | None = Field(None, max_length=MAX_NAME)
    """By default, made from the image's bytes."""
    fact: list[str] = Field(default_factory=list, max_length=MAX_FACTS)
    """What you know of the image, as NAME=VALUE. It may be repeated. A correction with none keeps those that it has."""
    pin: bool = False
    """Make it a correction: this image and its copies get exactly this caption."""
    replace: bool = False
    """Without `pin`: take the place of another image with this id, or put back one that was removed."""
    teach: bool | None = None
    """With `pin`: let similar images learn from it too. Left out, it stays as the picture's correction has it."""
    exact: bool | None = None
    """With `pin`: for exactly these pixels, and for no copy. Left out, it stays too."""


class Fixes(Schema):
    """The fields beside the images."""

    caption: list[Annotated[str, Field(max_length=MAX_CAPTION)]]
    """One for each image, in their order."""
    fact: list[str] = Field(default_factory=list, max_length=MAX_FACTS)
    """What you know of all the images, as NAME=VALUE. It may be repeated."""
    facts: list[Json[dict[str, Any]]] = Field(default_factory=list)
    """A JSON object for each image, in their order, such as {"brand": "Puma"}. Its values go before `fact`'s."""
    teach: bool | None = None
    """Let similar images learn from them too. Left out, it stays as each picture's correction has it."""
    exact: bool | None = None
    """For exactly these pixels, and for no copies. Left out, it stays too."""
    replace: bool = False
    """Put back the images that were removed from the bank, in place of skipping them."""
    partial: bool = False
    """Store the good ones even if others are bad, and give each bad one's reason in `errors`."""


class WhichRecords(WhichBank):
    search: str | None = Field(None, max_length=MAX_CAPTION)
    """Words that the captions, the id or the name must hold, in any order and case, with or without accents."""
    corrections: bool = False
    """List only the corrections."""
    offset: int = Field(0, ge=0)
    limit: int = Field(PAGE, ge=1, le=1000)


class Listed(Schema):
    id: str
    source: str
    captions: list[str]
    kind: Literal["example", "correction", "text"]
    added: str | None
    """When it was added or last changed, in UTC. Null for what an older format stored."""
    teaches: bool
    """Whether other images' captions can draw on it."""
    exact: bool
    """Whether it is a correction for exactly its own pixels."""
    name: str | None
    """Its file's name, if it was added singly or as a correction."""
    facts: dict[str, str]


class Listing(Schema):
    bank_version: int
    total: int
    """How many match, on all pages."""
    records: list[Listed]


class Version(Schema):
    version: int
    time: str
    kind: EditKind
    action: str
    """The same in words."""
    images: int
    corrections: int


class History(Schema):
    versions: list[Version]
    undoable: int | None
    """The last addition or correction that is still in effect. Rolling back to the version before it undoes it."""


class Change(Schema):
    """One record, which is null in the version that does not hold it."""

    before: Listed | None
    after: Listed | None


class Changes(Schema):
    total: int
    """How many records differ from the version before. Those that have since been removed are not counted."""
    changes: list[Change]
    """The first few."""


class Rollback(WhichBank):
    version: int = Field(ge=1)
    """The version to publish again."""
    newest: int | None = Field(None, ge=1)
    """Refuse unless this is the newest version, so that nobody else's edit is undone unseen."""


class WhichSource(WhichBank):
    source: str | None = Field(None, max_length=MAX_NAME)
    """Whose id it is. Needed only when several sources have it."""


class Edit(Schema):
    model: str
    """The model's fingerprint."""
    bank_version: int
    """Every later request, on any replica, sees this version or a newer one."""


class Stored(Edit):
    id: str | None
    """Null for a correction that was given no id, when the server redacts."""
    source: str
    before: str | None = None
    """Only with `pin`: the image's caption just before."""
    after: str | None = None
    """Only with `pin`: its caption now."""
    lookalikes: list[str] = Field(default_factory=list)
    """Only with `pin`: the bank's examples that are copies, and so get it too. Empty when the server redacts."""
    overlaps: str | None = None
    """Only with `pin`: an earlier correction of the picture that stays. Null when the server redacts."""


class Corrected(Edit):
    """`ids`, `lookalikes` and `overlaps` have an item for each image. They are empty when the server redacts."""

    ids: list[str | None]
    """Null for an image that was not stored."""
    lookalikes: list[list[str]]
    overlaps: list[str | None]
    skipped: list[int]
    """The places, from 0, of the images that were left out because they had been removed from the bank."""
    errors: list[str | None]
    """For each image, why it was refused. Only with `partial` can an answer have any."""


class Removed(Schema):
    source: str
    id: str
    trained_on: bool | None
    """Whether the model's weights were trained on it; null when that is not known."""
    twins: list[str]
    """The ids under which the bank still holds the same pixels. Empty when the server redacts."""


class Removal(Edit):
    id: str
    removed: list[Removed]


class MemorySummary(Schema):
    """All but the last two keys mean what they do in `memcap memory info --json`."""

    version: int
    time: str
    images: int
    entries: int
    corrections: int
    texts: int
    untaught: int
    shards: int
    model_fingerprint: str
    method: str
    facts: list[Fact]
    omits_unsure: bool
    key: KeyRecipe | None
    """Null for a bank with no word index."""
    mixing: dict[str, Any]
    editable: bool
    """Whether this caller can edit the bank."""
    redacted: bool
    """Whether the bank's ids, captions and thumbnails are withheld."""


class BankFacts(Schema):
    facts: list[Fact]
    omits_unsure: bool
    """Whether a caption leaves out its unsure words, unless `unsure` says otherwise."""


class ImageFacts(Schema):
    image: str
    """The path as the table has it, with forward slashes."""
    facts: dict[str, str]
    """Under the bank's names. An empty cell, or one on which the image's rows differ, gives none."""


class FactTable(Schema):
    columns: list[str]
    """The bank's facts that the table has a column for."""
    images: list[ImageFacts]


class Health(Schema):
    status: Literal["ok", "degraded"]
    """`degraded`: a shard is lost and the server is set to answer without it, or only some banks can answer."""
    model: str
    bank_version: int | None
    """Of the bank that was asked about, or else of the default one if the caller can use it."""


class Problem(Schema):
    error: str
