"""What a bank stores of how captions are made from it: a method's settings, the key's recipe, and the calibration."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, JsonValue

from memcap_ray.core.config import Section


class KeyRecipe(Section):
    kind: Literal["context", "image_aware"] = "context"
    """`context` is Fei's key. `image_aware` adds the whole-image vector and the last three words to it."""
    context_dims: int | None = Field(None, ge=1)
    """Keep this many principal components of the context vector. None keeps it as it is, as the paper does."""
    image_weight: float = Field(0.5, ge=0)
    words_weight: float = Field(0.3, ge=0)
    """The lengths of the image-aware key's two extra parts; its context part has length 1."""


USUAL_KEYS = {"context": KeyRecipe(), "image_aware": KeyRecipe(kind="image_aware", context_dims=128)}
"""What `--key` names."""


class Consensus(Section):
    """The most similar images choose among a method's candidates, by agreement with their own captions."""

    images: int = Field(64, ge=1, le=256)
    """How many vote."""
    beams: int = Field(8, ge=1, le=64)
    """How many candidates a method is asked for."""
    likelihood: float = Field(0.0, ge=0)
    """The method's own score for a candidate, times this, is added to its agreement."""
    lead: float = Field(0.0, ge=-1, le=1)
    """A head start in the vote for the method's own candidates, over those of a pooled method."""


class MethodSettings(Section):
    """The base of each method's settings."""

    METHOD: ClassVar[str]
    """The method's name."""

    consensus: Consensus | None = None
    """None takes the method's first choice."""
    nearest_images: int | None = Field(None, ge=1, le=1024)
    """How many of the most similar images the method draws on."""
    pooled: dict[str, dict[str, JsonValue]] = {}  # noqa: RUF012
    """Other methods, with their settings, whose candidates join the vote."""

    def in_effect(self, leaves_one_out: bool) -> "MethodSettings":
        """Return the settings that are really used. `leaves_one_out` says that the bank holds the images themselves."""
        return self


class TuneConfig(Section):
    """The values that tuning tries, one setting at a time. Most are those of Fei's method."""

    enabled: bool = True
    images: int = Field(1000, ge=2)
    """Tune on at most this many images of each dataset."""
    weights: tuple[Annotated[float, Field(ge=0, le=1)], ...] = (0.1, 0.2, 0.4, 0.6, 0.8, 0.99)
    """0 is not among them, since examples that are added later would then change no caption."""
    temperatures: tuple[Annotated[float, Field(gt=0)], ...] = (0.03, 0.1, 0.3, 1.0)
    ks: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = (8, 32, 64)
    consensus: tuple[Consensus, ...] | None = None
    """The votes to try. By default the usual ones; [] tries none, since the paper has no vote."""
    nearest_images: tuple[Annotated[int, Field(ge=1, le=1024)] | None, ...] = ()
    """The searches to try; null is the whole bank. By default the bank's own or, for a huge bank, 16 and 64."""
    prompt_captions: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = (8, 24)
    """How many of the nearest captions to try in a model's prompt."""
    prompt_images: tuple[Annotated[int, Field(ge=0, le=16)], ...] = ()
    """How many of their images to try there too. By default none is shown."""


class Fact(Section):
    """A column of the examples' table that their captions use."""

    name: str
    share: float = Field(ge=0, le=1)
    """Of the examples with a value, the share whose captions say it."""
    weight: float = Field(0.0, ge=0)
    """How much nearer an example counts for sharing the value, in units of the images' cosine."""


class Calibration(Section):
    """What has been learnt about when to trust a caption, and each word of it."""

    coefficients: dict[str, float] | None = None
    """Of a logistic regression from the signals in `memory/confidence.py` to the share of words that are right.

    None if that has not been measured, or cannot be from so few examples. The confidence is then 0.
    """
    word_coefficients: dict[str, float] | None = None
    """The coefficients from the signals in `memory/ratings.py` to the chance that one word is right."""
    titles: bool = False
    """Whether the captions are titles or tags, from which single words can be left out, rather than sentences."""
    ceiling: float = 1.0
    """The highest confidence that is given. A few tuning examples cannot prove a higher one."""
    familiar_from: float | None = None
    """An image is unfamiliar if no image in the bank is this similar to it."""

    def for_another_method(self) -> "Calibration":
        """Return what still holds for another method or model: all but the confidence of whole captions.

        A word's rating comes from the examples, so it does not depend on which method proposed the word.
        """
        return self.model_copy(update={"coefficients": None})
