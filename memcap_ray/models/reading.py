"""From many people's files to features, with a fate of its own for each file."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.data.images import MAX_PIXELS
from memcap_ray.encoders.base import Features
from memcap_ray.models.store import Model

K = TypeVar("K")
ENCODED_TOGETHER = 16


def encode_each(model: Model, keys: Iterable[K], load: Callable[[K], Image.Image]) -> dict[K, Features | Exception]:
    """Images are held in lots of bounded size: a few small files can hold gigabytes of pixels."""
    model.encoder  # noqa: B018  # a failure to load it is no image's fault
    found: dict[K, Features | Exception] = {}
    lot: dict[K, Image.Image] = {}

    def encode(some: dict[K, Image.Image]) -> None:
        try:
            found.update(zip(some, model.encode(list(some.values())), strict=True))
        except Exception as error:
            if len(some) == 1:
                found.update(dict.fromkeys(some, error))
            else:  # find whose fault it was
                for key, image in some.items():
                    encode({key: image})

    for key in keys:
        try:
            lot[key] = load(key)
        except Exception as error:  # Pillow's decoders raise nearly anything at a damaged file
            found[key] = error if isinstance(error, InputError) else InputError(f"cannot read the image: {error!r}")
        if len(lot) == ENCODED_TOGETHER or sum(image.width * image.height for image in lot.values()) > MAX_PIXELS // 2:
            encode(lot)
            lot.clear()
    encode(lot)
    return found
