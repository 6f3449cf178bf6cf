"""Encoding a dataset's examples, with one result or one error for each."""

from collections.abc import Sequence

from memcap_ray.core.errors import InputError
from memcap_ray.data.dataset import Example
from memcap_ray.data.images import load_image
from memcap_ray.encoders.base import Encoder, Features, encode_images
from memcap_ray.encoders.imported import ImportedEncoder


def encode_examples(encoder: Encoder, examples: Sequence[Example]) -> list[Features | InputError]:
    """Return each example's features or its error, for any kind of encoder. A bad image fails alone."""
    if isinstance(encoder, ImportedEncoder):
        return encoder.encode_examples(examples)
    results: dict[int, Features | InputError] = {}
    images = {}
    for index, example in enumerate(examples):
        try:
            if not example.image:
                raise InputError(f"image {example.id} has no file, so only encoder.kind=bottom_up can serve it")
            images[index] = load_image(example.image)
        except InputError as error:
            results[index] = error
    if images:
        results.update(zip(images, encode_images(encoder, list(images.values())), strict=True))
    return [results[index] for index in range(len(examples))]
