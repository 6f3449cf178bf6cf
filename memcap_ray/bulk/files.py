"""Captioning a batch of image files. A file that fails gets an error message, and does not fail the others."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

from memcap_ray.bulk.folders import ImageFile
from memcap_ray.core.batches import batched
from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.data.images import read_image_file
from memcap_ray.data.own_tables import image_checksum
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.constraints import TooLong
from memcap_ray.inference import caption_images
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.reader import Memory
from memcap_ray.models.overlap import overlapping
from memcap_ray.models.store import Model

_SENT_TOGETHER = 4
"""An endpoint gets its requests as soon as this many images are encoded."""


def caption_files(
    model: Model,
    files: Sequence[ImageFile],
    config: DecodeConfig,
    memory: Memory | None,
    evidence: bool,
    facts: Mapping[str, str] | None = None,
) -> list[Caption | str]:
    """Return each file's caption, or the reason why it has none. A file's own facts come before `facts`."""

    def caption_alike(alike: Sequence[ImageFile]) -> list[Caption | Exception]:
        constraints = alike[0].constraints
        file_config = validate(DecodeConfig, config.model_dump() | json.loads(constraints or "{}"))
        file_facts = [{**(facts or {}), **file.facts} for file in alike]
        try:
            return caption_images(model, [file.location for file in alike], file_config, memory, evidence, file_facts)
        except TooLong as error:
            if not constraints:
                raise
            return [InputError(f"cannot caption {file.location}: {error}") for file in alike]

    by_constraints: dict[str | None, list[ImageFile]] = defaultdict(list)
    for file in files:
        if not file.problem:
            by_constraints[file.constraints].append(file)
    size = _SENT_TOGETHER if model.endpoint else len(files)
    groups = [group for alike in by_constraints.values() for group in batched(alike, size)]
    captions = overlapping(caption_alike, groups) if model.endpoint else map(caption_alike, groups)

    results: dict[ImageFile, Caption | str] = {file: file.problem for file in files if file.problem}
    for file, caption in zip(chain(*groups), chain(*captions), strict=True):
        results[file] = _outcome(file, caption)
    return [results[file] for file in files]


def checksum_of(file: ImageFile) -> str | None:
    """Return the checksum of the file's bytes, or None if it cannot be read. Captioning then reports the problem."""
    try:
        return None if file.problem else image_checksum(read_image_file(file.location))
    except InputError:
        return None


def _outcome(file: ImageFile, result: Caption | Exception) -> Caption | str:
    if isinstance(result, Exception):
        return str(result) if isinstance(result, InputError) else f"cannot encode {file.location}: {result!r}"
    if not result.caption.strip() and not (result.unfamiliar or result.unsure):
        return f"cannot caption {file.location}: the caption came out empty. If words are banned, ban fewer"
    return result
