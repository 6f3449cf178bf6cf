"""What the encoders that read another tool's output share: they look a dataset's images up, and refuse bare pixels."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from pathlib import Path, PurePosixPath

from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Example
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.config import EncoderConfig

_COCO_NUMBER = re.compile(r"^(?:COCO_[a-z]+\d{4}_)?0*(?=\d+$)")


class ImportedEncoder(ABC):
    fingerprint: str
    """Covers the sort of features and not the file, so that a model fits any dataset with features of that sort.

    `sources.follow_source` is what keeps a store true to its file.
    """

    def __init__(self, config: EncoderConfig) -> None:
        self.config, self.source = config, Location(str(config.source)).path
        if not self.source.exists():
            raise InputError(f"the encoder's source {self.source} does not exist")
        self.sort = f"{config.kind} {config.max_regions} {config.source_tag!r}"

    @abstractmethod
    def encode_examples(self, examples: Sequence[Example]) -> list[Features | InputError]: ...

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        raise pixels_refused(self.config)

    def key_of(self, example: Example, keys: Container[str]) -> str:
        """What the source calls this image: its id, or else its file's name, stem or COCO number."""
        names = [example.id]
        for file in map(PurePosixPath, filter(None, [example.id, example.image])):
            names += [file.name, file.stem, _COCO_NUMBER.sub("", file.stem)]
        for name in names:
            if name in keys:
                return name
        tried = ", ".join(map(repr, dict.fromkeys(names)))
        raise InputError(f"{self.source} has nothing for image {example.id} (looked for {tried})")


def pixels_refused(config: EncoderConfig) -> InputError:
    return InputError(
        f"this model was trained on imported {config.kind} features, which memcap cannot compute from pixels: "
        "import the images' features into a dataset with `memcap extract`, and caption them by id"
    )


def source_files(source: Path) -> list[Path]:
    """The source itself, or the visible files directly inside it."""
    if not source.is_dir():
        return [source]
    return sorted(file for file in source.iterdir() if file.is_file() and not file.name.startswith("."))
