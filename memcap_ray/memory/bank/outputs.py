"""A bank's notes of where memcap has written its captions elsewhere, so that erasing an image can follow them."""

import json
from contextlib import suppress
from typing import Literal, NamedTuple

from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.storage import Location, digest

OUTPUTS = "outputs"


class OutputNote(NamedTuple):
    kind: Literal["scores", "captions", "tracker", "copy"]
    """A folder of predictions, a bulk job's output, an MLflow store, or a copy of the bank."""
    place: str


def note_output(bank: Location, output: OutputNote) -> bool:
    """Store the note, and return whether that worked. It fails for a user who may only read the bank."""
    file = bank / OUTPUTS / f"{digest(*output)}.json"
    with suppress(OSError, MemcapError):
        if not file.exists():
            file.write_text(json.dumps(output._asdict()))
        return True
    return False


def noted_outputs(bank: Location) -> list[OutputNote]:
    outputs = []
    for file in (bank / OUTPUTS).children():
        try:
            outputs.append(OutputNote(**json.loads(file.read_bytes())))
        except (ValueError, TypeError):
            raise InputError(f"{file} is damaged: it noted where captions were written, and can be deleted") from None
    return sorted(outputs)
