"""Boxes and phrases from DenseCap results or Visual Genome regions, with vectors pooled from the backbone."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.dataset import Example
from memcap_ray.encoders.backbone import Backbone, pool_boxes, region_features
from memcap_ray.encoders.base import Features, load_for
from memcap_ray.encoders.imported import ImportedEncoder, source_files

DENSECAP_SIDE = 720
"""DenseCap's default `image_size`, for results that do not record their options."""


class DenseCaptions(NamedTuple):
    """One image's boxes and their phrases."""

    key: str
    boxes_M4: np.ndarray
    """(x, y, width, height) in pixels, counted from 0."""
    phrases: list[str]
    longest_side: float | None = None
    """The longest side of the resized image in which the boxes were measured. None if it was not resized."""


class DenseCaptionEncoder(ImportedEncoder):
    def __init__(self, kind: str, source: str, tag: str, max_regions: int, backbone: Backbone) -> None:
        super().__init__(kind, source, tag, max_regions)
        self.backbone = backbone
        self.fingerprint = digest(self.feature_type, self.backbone.fingerprint)

    @cached_property
    def _regions(self) -> dict[str, list[DenseCaptions]]:
        read = read_densecap if self.kind == "densecap" else read_visual_genome
        by_key: dict[str, list[DenseCaptions]] = {}
        for file in source_files(self.source):
            if file == self.source or file.suffix == ".json":
                for regions in read(file, self.max_regions):
                    by_key.setdefault(regions.key, []).append(regions)
        return by_key

    def encode_examples(self, examples: Sequence[Example]) -> list[Features | InputError]:
        results: dict[int, Features | InputError] = {}
        ready = {}
        known = self._regions  # a file that cannot be read is one error, not one for each image
        for index, example in enumerate(examples):
            try:
                ready[index] = self._prepare(example, known[self.key_of(example, known)])
            except InputError as error:
                results[index] = error
        if ready:
            maps_BHWD, whole_BD = self.backbone([image for image, _, _ in ready.values()])
            for row, (index, (_, boxes_M4, phrases)) in enumerate(ready.items()):
                results[index] = region_features(whole_BD[row], pool_boxes(maps_BHWD[row], boxes_M4), boxes_M4, phrases)
        return [results[index] for index in range(len(examples))]

    def _prepare(self, example: Example, entries: list[DenseCaptions]) -> tuple[Image.Image, np.ndarray, list[str]]:
        regions, *others = entries
        if others:
            raise InputError(f"{self.source} has {len(others) + 1} entries for {regions.key}, and can have only one")
        if not example.image:
            raise InputError(f"image {example.id} has no file, and {self.kind} regions need its pixels")
        image = load_for(self, example.image, full_size=True)  # its boxes are in pixels
        scale = regions.longest_side / max(image.size) if regions.longest_side else 1
        corner_M2, size_M2 = np.hsplit(regions.boxes_M4 / np.tile(image.size, 2) / scale, 2)
        # A few boxes stray outside in both sources. Many do only when they were drawn on another image.
        if (corner_M2 + size_M2 / 2 > 1).any(1).sum() > max(1, len(size_M2) / 4):
            raise InputError(
                f"the boxes of {regions.key} in {self.source} lie outside {example.image} "
                f"({image.width}x{image.height}): use the image that they were made for, at its own size"
            )
        return image, np.hstack([corner_M2, corner_M2 + size_M2]).clip(0, 1), regions.phrases


def read_densecap(file: Path, limit: int) -> list[DenseCaptions]:
    """Read the results.json of DenseCap's run_model.lua, keeping each image's `limit` best regions."""

    def compact(fields: dict[str, Any]) -> object:
        if "img_name" not in fields:
            return fields
        rows = sorted(zip(fields["scores"], fields["boxes"], fields["captions"], strict=True), key=lambda row: -row[0])
        boxes = [(x - 1, y - 1, width, height) for _, (x, y, width, height), _ in rows[:limit]]  # Lua counts from 1
        return _regions(fields["img_name"], boxes, [phrase for _, _, phrase in rows[:limit]])

    with _reading(file, "DenseCap results (`results`, each with img_name, scores, boxes and captions)"):
        fields = json.loads(Location(file).read_bytes(), object_hook=compact)
        side = float(fields["opt"].get("image_size", DENSECAP_SIDE) if "opt" in fields else DENSECAP_SIDE)
        return [regions._replace(longest_side=side) for regions in fields["results"]]


def read_visual_genome(file: Path, limit: int) -> list[DenseCaptions]:
    """Read region_descriptions.json, or one image's entry of it, keeping each image's first `limit` regions."""

    # Each image shrinks as soon as it is parsed. The full file's 5 million regions would take gigabytes as dicts.
    def compact(fields: dict[str, Any]) -> object:
        if "regions" not in fields:
            return fields
        rows = fields["regions"][:limit]
        boxes = [(row["x"], row["y"], row["width"], row["height"]) for row in rows]
        return _regions(fields["id" if "id" in fields else "image_id"], boxes, [row["phrase"] for row in rows])

    with _reading(file, "Visual Genome regions (an `id` and `regions`, each with x, y, width, height and phrase)"):
        parsed = json.loads(Location(file).read_bytes(), object_hook=compact)
        images = parsed if isinstance(parsed, list) else [parsed]
        if not all(isinstance(image, DenseCaptions) for image in images):
            raise KeyError("regions")
        return images


def _regions(key: object, boxes: Sequence[tuple[float, ...]], phrases: list[str]) -> DenseCaptions:
    boxes_M4 = np.array(boxes, np.float32).reshape(-1, 4)
    if not np.isfinite(boxes_M4).all():
        raise ValueError(f"a box of {key} holds something other than numbers")
    return DenseCaptions(str(key), boxes_M4, [" ".join(phrase.split()) for phrase in phrases])


@contextmanager
def _reading(file: Path, expected: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{file} does not hold {expected}: {reason}") from None
