"""Captioning a batch of image files. A file that fails gets an error message, and does not fail the others."""

from collections.abc import Sequence
from functools import partial

from PIL import Image

from memcap_ray.bulk.folders import ImageFile
from memcap_ray.core.errors import InputError
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.inference import caption_images
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model


def caption_files(
    model: Model, files: Sequence[ImageFile], config: DecodeConfig, memory: Memory | None, evidence: bool
) -> list[Caption | str]:
    """Return each file's caption, or the reason why it has none."""
    found = zip(files, caption_images(model, files, partial(_load, model), config, memory, evidence), strict=True)
    return [one if isinstance(one, Caption) else _reason(file, one) for file, one in found]


def _load(model: Model, file: ImageFile) -> Image.Image:
    if file.problem:
        raise InputError(file.problem)
    return model.load_image(file.location)


def _reason(file: ImageFile, error: object) -> str:
    return str(error) if isinstance(error, InputError) else f"cannot encode {file.location}: {error!r}"
