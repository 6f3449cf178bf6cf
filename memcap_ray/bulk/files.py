"""From image files to captions, with a fate of its own for each file."""

from collections.abc import Iterator, Sequence

from PIL import Image

from memcap_ray.bulk.folders import ImageFile
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.data.images import MAX_PIXELS, load_image
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.base import Features
from memcap_ray.memory.captioning import caption_features
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model

ENCODED_TOGETHER = 16


def caption_files(
    model: Model, memory: Memory | None, files: Sequence[ImageFile], config: DecodeConfig, evidence: bool
) -> list[Caption | str]:
    """For each file its caption, or the reason why it has none."""
    problems: dict[ImageFile, str] = {}
    features: dict[ImageFile, Features] = {}
    for lot in _decoded(files, problems):
        features |= _encoded(model, lot, problems)
    captions = caption_features(model, list(features.values()), config, memory, evidence)
    found = dict(zip(features, captions, strict=True))
    return [found.get(file) or problems[file] for file in files]


def _decoded(files: Sequence[ImageFile], problems: dict[ImageFile, str]) -> Iterator[dict[ImageFile, Image.Image]]:
    """In lots of bounded size: a few small files can hold gigabytes of pixels."""
    lot: dict[ImageFile, Image.Image] = {}
    for file in files:
        if file.problem:
            problems[file] = file.problem
            continue
        try:
            lot[file] = load_image(file.location)
        except Exception as error:  # Pillow's decoders raise nearly anything at a damaged file
            problems[file] = str(error) if isinstance(error, InputError) else f"cannot read {file.location}: {error!r}"
        if len(lot) == ENCODED_TOGETHER or sum(image.width * image.height for image in lot.values()) > MAX_PIXELS // 2:
            yield lot
            lot.clear()
    if lot:
        yield lot


def _encoded(
    model: Model, lot: dict[ImageFile, Image.Image], problems: dict[ImageFile, str]
) -> dict[ImageFile, Features]:
    try:
        return dict(zip(lot, model.encode(list(lot.values())), strict=True))
    except MemcapError:
        raise  # the model's fault, and so every image's
    except Exception as error:
        if len(lot) == 1:
            problems |= {file: f"cannot encode {file.location}: {error!r}" for file in lot}
            return {}
    return {file: one for alone in lot.items() for file, one in _encoded(model, dict([alone]), problems).items()}
