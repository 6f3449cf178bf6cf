"""Writing into a folder that may hold a user's own files, without ever replacing one of those."""

import json
from collections.abc import Iterable

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.storage import Location, digest

RECORD = ".memcap-made.json"
"""Lists what memcap made: each file's latest checksums, and an empty list for each folder."""


class OwnFolder:
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def check(self, names: Iterable[str]) -> None:
        """Refuse the folder if any of these names is taken by something that memcap did not make."""
        for name in names:
            if not self.is_ours(name):
                raise InputError(
                    f"{self.folder / name} was not made by memcap, or has been changed since, and would be replaced: "
                    "move it, or write to another folder"
                )

    def claim(self, folders: Iterable[str]) -> None:
        """Record that these subfolders are memcap's, so that what an interrupted job leaves in them is too."""
        names = list(folders)
        self.check(names)
        made = self._made()
        if any(name not in made for name in names):
            self._record({name: [] for name in names} | made)

    def write(self, name: str, data: bytes) -> None:
        self.check([name])
        file = self.folder / name
        # The old checksum stays, for a job that is killed between the two writes.
        old = [digest(file.read_bytes())] if file.exists() else []
        self._record(self._made() | {name: [*old, digest(data)]})
        file.write_bytes(data)

    def delete(self, name: str) -> bool:
        """Delete a file if it is memcap's. Return whether there was one."""
        if not ((self.folder / name).exists() and self.is_ours(name)):
            return False
        # An older release's files are recognised by its report, so record them before that report is deleted.
        self._record(self._made())
        (self.folder / name).delete()
        return True

    def is_ours(self, name: str) -> bool:
        place, made = self.folder / name, self._made()
        if not place.exists():
            return True
        if place.is_folder():
            return made.get(name) == [] or not place.names() or _has_our_manifest(place)
        return digest(place.read_bytes()) in made.get(name, ())

    def _made(self) -> dict[str, list[str]]:
        if not (self.folder / RECORD).exists():
            return self._made_by_older_release()
        try:
            return dict(json.loads((self.folder / RECORD).read_bytes()))
        except (ValueError, TypeError):
            return {}

    def _made_by_older_release(self) -> dict[str, list[str]]:
        """Return the record for a folder that an older release wrote, and that therefore has none.

        A run's folder is recognised by its dataset or its model, and an evaluation's by being in evaluations/.
        """
        is_run = any(_has_our_manifest(self.folder / name) for name in ("dataset", "model"))
        if not (is_run or self.folder.parent.name == "evaluations"):
            return {}
        made: dict[str, list[str]] = {name: [] for name in ("checkpoints", "ablation")}
        names = ["ablation.json", "ablation.md"]
        report = self.folder / "report.json"
        has_our_report = report.exists() and b'"subject"' in report.read_bytes()
        if has_our_report or not is_run:
            names += ["predictions.json", "predictions-no-memory.json"]
        if has_our_report:
            names += ["report.json", "report.html", "memory-scale.png"]
        return made | {
            name: [digest((self.folder / name).read_bytes())] for name in names if (self.folder / name).exists()
        }

    def _record(self, made: dict[str, list[str]]) -> None:
        (self.folder / RECORD).write_text(json.dumps(made, indent=1))


def _has_our_manifest(folder: Location) -> bool:
    try:
        return {"kind", "format_version"} <= json.loads((folder / MANIFEST).read_bytes()).keys()
    except (InputError, ValueError, AttributeError):
        return False
