"""How keys are made and how neighbours are mixed in. A bank stores both."""

from typing import Literal, Self, get_args

from pydantic import Field, model_validator

from memcap_ray.core.config import Section

Signal = Literal["bias", "nearest", "farthest", "agreement", "variety", "model_support"]
SIGNALS: tuple[Signal, ...] = get_args(Signal)
"""The gate's inputs, which `mixing.signals` computes."""


class KeyRecipe(Section):
    kind: Literal["context", "image_aware"] = "context"
    """`context` is Fei's key. `image_aware` adds the whole-image vector and the last three words to it."""
    context_dims: int | None = Field(None, ge=1)
    """Keep this many principal components of the context vector. None keeps it as it is, as the paper does."""
    image_weight: float = Field(0.5, ge=0)
    words_weight: float = Field(0.3, ge=0)
    """The lengths of the image-aware key's two extra parts; its context part has length 1."""


class Consensus(Section):
    """The most similar images choose among the search's captions, by agreement with their own."""

    images: int = Field(64, ge=1, le=256)
    """How many vote."""
    beams: int = Field(8, ge=1, le=64)
    """The search is at least this wide."""
    quotes: int = Field(0, ge=0)
    """The captions of this many of the nearest images are candidates too."""
    likelihood: float = Field(0.0, ge=0)
    """A candidate's score in the search, times this, is added to its agreement."""


class Ngram(Section):
    """The neighbours are the words that followed a like word in similar images' captions, whatever the keys."""

    context: float = Field(0.3, ge=0, le=10)
    """How much more an entry counts, in nats, when the two words before that agree as well."""
    synonyms: float = Field(2.0, ge=0, le=10)
    """One word stands for another as far as this times their vectors' cosine. 0 asks for the same word."""
    image_match: float = Field(15.0, ge=0, le=100)
    """A word's log-probability gains this times its vector's cosine with the image."""


class Mixing(Section):
    k: int = Field(32, ge=1, le=1024)
    temperature: float = Field(0.3, gt=0)
    """In units of the bank's distance scale."""
    weight: float = Field(0.3, ge=0, le=1)
    """The memory's share of the probability; with a gate, its greatest share."""
    gate: dict[Signal, float] | None = None
    """Coefficients, by signal, that make the weight depend on the neighbours. None is the paper's fixed weight."""
    consensus: Consensus | None = None
    """None takes the search's likeliest caption, as the paper does."""
    nearest_images: int | None = Field(None, ge=1, le=1024)
    """Search only the words of this many most similar images. None searches the whole bank, as the paper does."""
    ngram: Ngram | None = None
    """The n-gram model's settings. It takes its neighbours from the `nearest_images`."""

    @model_validator(mode="after")
    def _ngram_has_images(self) -> Self:
        if self.ngram and not self.nearest_images:
            raise ValueError("the n-gram model reads the nearest images' captions, so nearest_images cannot be 0")
        return self


NGRAM_MIXING = Mixing(
    k=24, temperature=1, weight=1, nearest_images=128, ngram=Ngram(), consensus=Consensus(beams=24, likelihood=0.4)
)
"""What an n-gram model's bank starts with."""


def mixing_for(mixing: Mixing, is_ngram: bool) -> Mixing:
    """Fit a mixing to its model. An n-gram model has no words to mix in, so any weight above 0 counts as 1."""
    if not is_ngram:
        return Mixing() if mixing.ngram else mixing
    if not mixing.ngram:
        mixing = NGRAM_MIXING.model_copy(
            update={"nearest_images": mixing.nearest_images or NGRAM_MIXING.nearest_images}
        )
    return mixing.model_copy(update={"weight": float(mixing.weight > 0), "gate": None})


class Calibration(Section):
    """What tuning learnt about when to trust a caption."""

    coefficients: dict[str, float]
    """Of a logistic regression from the signals in `memory/confidence.py` to the share of words that are right."""
    familiar_from: float | None = None
    """An image is unfamiliar if no image in the bank is this similar to it."""


USUAL_KEYS = {"context": KeyRecipe(), "image_aware": KeyRecipe(kind="image_aware", context_dims=128)}
"""What `--key` names, and `memory tune --keys` compares."""
