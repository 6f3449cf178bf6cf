"""The config of each kind of model. It imports no torch, so that the data commands stay quick.

A pretrained model can also be named by one string, wherever a folder can: `hf:NAME[@REVISION]` or `openai:NAME`.
Its settings follow, as in `hf:NAME?tiles=true&prompt=TEXT`.
"""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from memcap_ray.core.config import Plugin, Section
from memcap_ray.core.errors import InputError

SCHEME, REMOTE_SCHEME = "hf:", "openai:"
_SETTINGS = re.compile(r"\?(?=\w+=)")
_PROMPT = re.compile(r"[?&]prompt=")
"""All that follows it is the prompt, as typed."""
DEFAULT_MODEL = f"{SCHEME}HuggingFaceTB/SmolVLM-256M-Instruct"
SIGLIP = "google/siglip2-base-patch16-224"
"""The n-gram model's usual backbone."""


def is_pretrained(source: object) -> bool:
    return str(source).startswith((SCHEME, REMOTE_SCHEME))


def with_prompt(source: str, prompt: str) -> str:
    if not is_pretrained(source):
        raise InputError(
            f"--prompt is for an hf: or openai: model, and {source} is a folder, whose settings are fixed. "
            f"`memcap memory rebuild BANK --model 'hf:NAME?prompt=TEXT'` moves a bank to another prompt"
        )
    named = _PROMPT.split(source, maxsplit=1)[0]
    return f"{named}{'&' if _SETTINGS.search(named) else '?'}prompt={prompt}"


DECODE = {"beam": 1, "max_tokens": 64}
"""The default decoding settings of a model that is given by name, and so has no config."""
USUAL_PROMPTS = ("Describe this image in one short sentence.", "Write a short caption for this photo.")
"""The default prompt, and that of `run auto`. A model with no chat template gets its own task in their place."""


class PretrainedConfig(Section):
    name: str = DEFAULT_MODEL.removeprefix(SCHEME)
    """A Hugging Face model's NAME or NAME@REVISION, a folder, or openai:NAME for one behind OPENAI_BASE_URL."""
    prompt: str = Field(USUAL_PROMPTS[0], max_length=2000)
    tiles: bool = False
    """Show the model up to 2,048 pixels a side, in tiles if its processor makes them, to read small print."""
    bits: int | None = None
    """4 or 8 quantises the weights as they load, with bitsandbytes. A model that was saved quantised needs neither."""

    @model_validator(mode="after")
    def _can_quantise(self) -> Self:
        if self.bits not in (None, 4, 8) or (self.bits and self.is_remote):
            raise ValueError("bits is 4 or 8, and only for a model that runs here")
        return self

    @field_validator("name")
    @classmethod
    def _without_scheme(cls, name: str) -> str:
        if name.strip() == REMOTE_SCHEME:
            raise ValueError("openai: needs the name by which the endpoint knows the model")
        return name.removeprefix(SCHEME)

    @classmethod
    def fields_of(cls, source: str) -> dict[str, str]:
        named, *prompt = _PROMPT.split(source, maxsplit=1)
        name, *query = _SETTINGS.split(named, maxsplit=1)
        settings = (setting.partition("=") for settings in query for setting in settings.split("&"))
        return {key: value for key, _, value in settings} | {"name": name} | ({"prompt": prompt[0]} if prompt else {})

    @property
    def is_remote(self) -> bool:
        return self.name.startswith(REMOTE_SCHEME)

    @property
    def source(self) -> str:
        changed = self.model_dump(exclude={"name", "prompt"}, exclude_defaults=True)
        query = "&".join(f"{key}={str(value).lower()}" for key, value in changed.items())
        source = ("" if self.is_remote else SCHEME) + self.name + (f"?{query}" if query else "")
        return source if self.prompt == PretrainedConfig().prompt else with_prompt(source, self.prompt)


class LstmConfig(Section):
    embedding: int = Field(512, ge=1)
    hidden: int = Field(512, ge=1)
    attention: int = Field(256, ge=1)
    dropout: float = Field(0.5, ge=0, lt=1)
    feature_dropout: float = Field(0.1, ge=0, lt=1)
    word_dropout: float = Field(0.05, ge=0, lt=1)
    """The share of input words replaced by the unknown word, which is also what follows a bank's new word."""
    whole_image: bool = True
    """Add the encoder's whole-image vector to the regions' mean in Eq. 1. False uses the mean alone, as printed."""


class TransformerConfig(Section):
    width: int = Field(512, ge=2)
    layers: int = Field(3, ge=1)
    heads: int = Field(8, ge=1)
    feed_forward: int = Field(2048, ge=1)
    dropout: float = Field(0.1, ge=0, lt=1)
    feature_dropout: float = Field(0.1, ge=0, lt=1)
    word_dropout: float = Field(0.05, ge=0, lt=1)

    @model_validator(mode="after")
    def _divides(self) -> Self:
        if self.width % self.heads or self.width % 2:
            raise ValueError(f"width ({self.width}) must be even, and a multiple of heads ({self.heads})")
        return self


class ImapConfig(Section):
    """The defaults are the paper's, where it gives one."""

    attention: Literal["key_value", "plain", "coverage"] = "key_value"
    """The paper's IMAP, its IAP ("w/o memory") and its ICAP."""
    language: bool = True
    """Whether to attend to the regions' phrases as well as to their vectors."""
    whole_image: bool = False
    """Add the encoder's whole-image vector, standardised over the training images, to Eq. 1. The paper has none."""
    embedding_width: int = Field(512, ge=1)
    """E: a word's embedding."""
    hidden_width: int = Field(512, ge=1)
    """H: the state of every LSTM."""
    topic_width: int = Field(512, ge=1)
    """u: the pooled image vector, and a sentence's topic."""
    slot_width: int = Field(512, ge=1)
    """d: a region's key, and its value."""
    attention_width: int = Field(512, ge=1)
    """The hidden layers of the networks that score regions and decide when to halt."""
    dropout: float = Field(0.5, ge=0, lt=1)
    max_attention_steps: int = Field(4, ge=1, le=64)
    epsilon: float = Field(1e-4, gt=0, lt=1)
    """A word stops attending once the probability of not having halted falls below this."""
    word_weight: float = Field(1.0, ge=0)
    sentence_weight: float = Field(5.0, ge=0)
    time_weight: float = Field(1e-4, ge=0)
    sentence_balance: float = Field(0.0, ge=0, le=1)
    """In XE, a sentence that the training text has n times counts n to the minus this. The paper has 0."""


class ModelConfig(Section):
    kind: Literal["lstm", "transformer", "imap", "pretrained", "ngram", "auto", "custom"] = "lstm"
    """`pretrained` and `ngram` are not trained. With `auto`, a run chooses the kind from the examples."""
    min_count: int = Field(3, ge=1)
    """Words seen less often in the training split are unknown to the model. A bank can still say them."""
    max_words: int = Field(30, ge=1)
    max_sentences: int = Field(6, ge=1)
    """Training captions are cut to this many sentences, each of at most `max_words`."""
    lstm: LstmConfig = LstmConfig()
    imap: ImapConfig = ImapConfig()
    transformer: TransformerConfig = TransformerConfig()
    pretrained: PretrainedConfig = PretrainedConfig()
    fallback: bool = Field(default_factory=lambda fields: fields.get("kind") not in ("ngram", "auto"))
    """Whether an unfamiliar image gets a caption without the memory. For an n-gram model, `pretrained` writes it.

    By default it does, except with kind=ngram and with the LSTM that kind=auto trains.
    """
    custom: Plugin | None = None

    @model_validator(mode="after")
    def _custom_fits_kind(self) -> Self:
        if (self.kind == "custom") != (self.custom is not None):
            raise ValueError("kind=custom and custom.path, the class to import, go together")
        return self

    @property
    def is_trained(self) -> bool:
        return self.kind not in ("pretrained", "ngram", "auto")

    @property
    def reads_phrases(self) -> bool:
        return self.kind == "imap" and self.imap.language
