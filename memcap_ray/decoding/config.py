"""The settings of beam search and sampling."""

from pydantic import Field

from memcap_ray.core.config import Section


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

    @property
    def depends_on_batch(self) -> bool:
        """What a seed draws depends on the rest of the batch, so a job or a server decodes such an image alone."""
        return self.sample and self.seed is not None
