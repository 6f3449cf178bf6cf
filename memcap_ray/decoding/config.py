"""The settings of beam search and sampling."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from memcap_ray.core.config import Section
from memcap_ray.text.words import has_phrase, plain_words, starts_with

MAX_PREFIX, MAX_PHRASE, MAX_REQUIRED, MAX_BANNED = 500, 100, 8, 256
CONSTRAINTS = ("prefix", "require", "ban")

_JOINERS = dict.fromkeys((0x200C, 0x200D))
"""The zero-width joiner and non-joiner. They are invisible, but Persian, Indic scripts and emoji need them."""
_listed = BeforeValidator(lambda given: ([given] if isinstance(given, str) else given) or None)
Phrase = Annotated[str, Field(max_length=MAX_PHRASE)]


def phrases_in(cell: str) -> list[str]:
    """Split a table's cell of required or banned words at its commas and semicolons."""
    return [phrase.strip() for phrase in cell.replace(";", ",").split(",") if phrase.strip()]


class DecodeConfig(Section):
    beam: int = Field(3, ge=1, le=64)
    """1 is greedy."""
    length_penalty: float = Field(1.0, ge=0, le=4)
    """A finished beam's log-probability is divided by its length to this power."""
    sample: bool = False
    """Draw each word at random, in place of beam search."""
    temperature: float = Field(1.0, ge=0.001)
    seed: int | None = Field(None, ge=0, lt=2**63)
    """For sampling. None draws afresh each time."""
    max_tokens: int = Field(200, ge=1, le=1024)
    max_sentences: int | None = Field(None, ge=1)
    trigram_penalty: float = Field(0.0, ge=0)
    """Taken from a word's log-probability for each earlier use of the trigram that it would complete."""
    drop_repeats: bool = False
    """Leave out a sentence that says again what an earlier one said, in its words or in others."""
    prefix: Annotated[
        str | None, BeforeValidator(lambda text: text.strip() or None if isinstance(text, str) else text)
    ] = Field(None, max_length=MAX_PREFIX)
    """The caption begins with exactly this."""
    require: Annotated[tuple[Phrase, ...] | None, _listed] = Field(None, max_length=MAX_REQUIRED)
    """Words or phrases that the caption must have, in any case and order."""
    ban: Annotated[tuple[Phrase, ...] | None, _listed] = Field(None, max_length=MAX_BANNED)
    """Words or phrases that it must not have."""
    unsure: Literal["omit", "mark", "keep"] | None = None
    """What becomes of unsure words. By default a bank from `run auto` omits them, and any other keeps them."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        wanted = [*filter(None, [self.prefix]), *(self.require or ())]
        for text in (*wanted, *(self.ban or ())):
            if not plain_words(text) or not " ".join(text.translate(_JOINERS).split()).isprintable():
                raise ValueError(f"a prefix, or a required or banned word, must be printable words, not {text!r}")
        for banned in self.ban or ():
            if clash := next((text for text in wanted if has_phrase(text, banned)), None):
                raise ValueError(f"{banned!r} is banned, but {clash!r} is asked for")
        return self

    @property
    def has_rules(self) -> bool:
        return bool(self.prefix or self.require or self.ban)

    def without_rules(self) -> Self:
        return self.model_copy(update=dict.fromkeys(CONSTRAINTS))

    def allows(self, caption: str) -> bool:
        """Return whether a caption has the prefix and the required words, and no banned one, in any case."""
        return (
            starts_with(caption, self.prefix or "")
            and all(has_phrase(caption, phrase) for phrase in self.require or ())
            and not any(has_phrase(caption, phrase) for phrase in self.ban or ())
        )

    @property
    def depends_on_batch(self) -> bool:
        """Whether a caption depends on the other images in its batch, as it does when sampling with a seed.

        A job or a server then decodes each image alone, so that the result can be repeated.
        """
        return self.sample and self.seed is not None
