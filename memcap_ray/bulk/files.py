"""From image files to captions, with a fate of its own for each file."""

from collections.abc import Sequence

from PIL import Image

from memcap_ray.bulk.folders import ImageFile
from memcap_ray.core.errors import InputError
from memcap_ray.data.images import load_image
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.base import Features
from memcap_ray.memory.captioning import caption_features
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.reader import Memory
from memcap_ray.models.reading import encode_each
from memcap_ray.models.store import Model


def caption_files(
    model: Model, memory: Memory | None, files: Sequence[ImageFile], config: DecodeConfig, evidence: bool
) -> list[Caption | str]:
    """For each file its caption, or the reason why it has none."""
    encoded = encode_each(model, files, _load)
    features = {file: one for file, one in encoded.items() if isinstance(one, Features)}
    found = dict(zip(features, caption_features(model, list(features.values()), config, memory, evidence), strict=True))
    return [found.get(file) or _reason(file, encoded[file]) for file in files]


def _load(file: ImageFile) -> Image.Image:
    if file.problem:
        raise InputError(file.problem)
    return load_image(file.location)


def _reason(file: ImageFile, error: object) -> str:
    return str(error) if isinstance(error, InputError) else f"cannot encode {file.location}: {error!r}"
