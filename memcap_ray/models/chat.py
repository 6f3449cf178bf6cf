"""What a model that follows a prompt is asked, and what it answers. It may run here or behind an endpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from PIL import Image

from memcap_ray.core.errors import NoCaption
from memcap_ray.data.images import ImageInput, load_image
from memcap_ray.data.pixels import PixelRule
from memcap_ray.encoders.base import Features
from memcap_ray.text.replies import caption_in, is_refusal

LONGEST_SIDE, LONGEST_TILED_SIDE = 1024, 2048
"""A larger image is scaled down to this, since many models' cost grows with every pixel."""


@dataclass(frozen=True)
class Prompt:
    """One turn of a user's: some texts and images, in order."""

    parts: Sequence[str | bytes | Features]
    """Bytes are an example's image file. The features are those of the image to caption."""
    examples: Sequence[str] = ()
    """The content hashes of the examples that it quotes. Erasing one of them also erases the stored answer."""

    @property
    def image(self) -> Features:
        return next(part for part in self.parts if isinstance(part, Features))


class Sampling(NamedTuple):
    max_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    seed: int | None = None

    @property
    def is_repeatable(self) -> bool:
        return not self.temperature or self.seed is not None


@dataclass(frozen=True)
class ChatAnswer:
    text: str = ""
    truncated: bool = False
    log_probs: Sequence[tuple[str, float]] = ()
    """The text in pieces, each with its log-probability, if the model gives those."""
    failure: str | None = None
    """Why there is no text."""


class Chat(Protocol):
    def answer(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[ChatAnswer]:
        """Answer each prompt. A failure that concerns one prompt is in its answer, and any other is raised."""
        ...


def checked(answer: ChatAnswer) -> ChatAnswer:
    """Return the answer, or a failure if it holds no caption or is a refusal."""
    if answer.failure:
        return answer
    if not (said := caption_in(answer.text)):
        return ChatAnswer(failure="the model's answer holds no caption")
    return ChatAnswer(failure=f"the model refused: {said[:200]!r}") if is_refusal(said) else answer


def source_of(image: bytes | Features) -> ImageInput:
    source = image if isinstance(image, bytes) else image.source
    if source is None:
        raise NoCaption("this model reads the image's own file, and only its features are stored")
    return source


def shown_image(source: ImageInput, rule: PixelRule, tiles: bool) -> Image.Image:
    """Return the pixels that a model is shown."""
    side = LONGEST_TILED_SIDE if tiles else LONGEST_SIDE
    image = load_image(source, min_side=side, rule=rule)
    image.thumbnail((side, side))
    return image
