"""Captioning a batch of image files. A file that fails gets an error message, and does not fail the others."""

import json
from collections.abc import Mapping, Sequence

from memcap_ray.bulk.folders import ImageFile
from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.data.images import read_image_file
from memcap_ray.data.own_tables import image_checksum
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.constraints import TooLong
from memcap_ray.inference import caption_images
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model


def caption_files(
    model: Model,
    files: Sequence[ImageFile],
    config: DecodeConfig,
    memory: Memory | None,
    evidence: bool,
    facts: Mapping[str, str] | None = None,
) -> list[Caption | str]:
    """Return each file's caption, or the reason why it has none. A file's own facts come before `facts`."""
    results: dict[ImageFile, Caption | str] = {file: file.problem for file in files if file.problem}
    for constraints in dict.fromkeys(file.constraints for file in files):
        alike = [file for file in files if file.constraints == constraints and not file.problem]
        own = validate(DecodeConfig, config.model_dump() | json.loads(constraints or "{}"))
        try:
            given = [{**(facts or {}), **file.facts} for file in alike]
            found = caption_images(model, [file.location for file in alike], own, memory, evidence, given)
        except TooLong as error:
            if not constraints:
                raise
            found = [InputError(f"cannot caption {file.location}: {error}") for file in alike]
        results |= {file: _outcome(file, result) for file, result in zip(alike, found, strict=True)}
    return [results[file] for file in files]


def checksum_of(file: ImageFile) -> str | None:
    """Return None for a file that cannot be read, which captioning reports."""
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
