"""The record of what memcap wrote into a folder's sidecars, by which its text is told from a person's.

    FOLDER/.memcap-written/*.json    {sidecar's name: {field: {checksum of the field's text: [start, end, origin]}}}

It holds no caption. A job adds a file for each batch before it writes the batch's sidecars, and merges the files when
it ends. Text that the record does not know is a person's, so losing the record loses nothing else.
"""

import json
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, digest

FOLDER = ".memcap-written"


class Part(NamedTuple):
    """The stretch of a field's text that is memcap's."""

    start: int
    end: int
    origin: str
    """A digest of all that the caption depended on: the model, the bank, the settings and the image file."""

    def cut_from(self, text: str) -> str:
        return text[: self.start] + text[self.end :]


class WrittenText(NamedTuple):
    sidecar: str
    field: str
    text: str
    part: Part


_Parts = dict[str, dict[str, dict[str, Part]]]


class Written:
    def __init__(self, folder: Location) -> None:
        self._home = folder / FOLDER
        self._parts: _Parts = {}
        self._files = self._home.children()
        self._has_changed = False
        for file in self._files:
            with suppress(InputError, ValueError, TypeError, AttributeError):  # its sidecars then count as a person's
                self._merge(json.loads(file.read_bytes()))

    def part_of(self, sidecar: str, field: str, text: str) -> Part | None:
        """Return memcap's part of the text, unless it never wrote there or somebody has changed the text since."""
        return self._parts.get(sidecar, {}).get(field, {}).get(digest(text))

    def announce(self, entries: Iterable[WrittenText]) -> None:
        """Record texts that are about to be written. The texts that they replace stay recorded until `confirm`."""
        parts: _Parts = {}
        for sidecar, field, text, part in entries:
            parts.setdefault(sidecar, {})[field] = {digest(text): part}
        if parts:
            self._merge(parts)
            self._files.append(self._store(parts))

    def confirm(self, sidecar: str, field: str, text: str) -> None:
        """Forget a field's earlier texts, so that one counts as a person's if they type it there again."""
        fields = self._parts.setdefault(sidecar, {})
        part = self.part_of(sidecar, field, text)
        fields[field] = {digest(text): part} if part else {}
        self._has_changed = True

    def close(self) -> None:
        if not self._has_changed:
            return
        kept = {sidecar: fields for sidecar, fields in self._parts.items() if any(fields.values())}
        merged, self._files, self._has_changed = self._files, [self._store(kept)], False
        for file in merged:
            file.unlink()
        self._home.clear_drafts()

    def _merge(self, parts: _Parts) -> None:
        for sidecar, fields in parts.items():
            for field, by_checksum in fields.items():
                known = self._parts.setdefault(sidecar, {}).setdefault(field, {})
                known.update({checksum: Part(*part) for checksum, part in by_checksum.items()})

    def _store(self, parts: _Parts) -> Location:
        file = self._home / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        file.write_text(json.dumps(parts))
        return file
