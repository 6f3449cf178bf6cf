"""IMAP's sizes, loss weights and variants. The defaults are the paper's, where it gives one."""

from typing import Literal

from pydantic import Field

from memcap_ray.core.config import Section


class ImapConfig(Section):
    attention: Literal["key_value", "plain", "coverage"] = "key_value"
    """The paper's IMAP, its IAP ("w/o memory") and its ICAP."""
    language: bool = True
    """Whether to attend to the regions' phrases as well as to their vectors."""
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
