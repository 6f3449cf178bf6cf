"""How keys are made and how neighbours are mixed in. A bank stores both."""

from typing import Literal, get_args

from pydantic import Field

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


USUAL_KEYS = {"context": KeyRecipe(), "image_aware": KeyRecipe(kind="image_aware", context_dims=128)}
"""What `--key` names, and `memory tune --keys` compares."""
