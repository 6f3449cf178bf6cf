"""The JSON file through which a dataset, feature store, model or bank describes itself."""

import json
from datetime import UTC, datetime
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location

MANIFEST = "manifest.json"


class Manifest(BaseModel):
    """The base of every manifest. Subclasses set `KIND`, and raise `FORMAT` when an older memcap could not read it."""

    KIND: ClassVar[str]
    FORMAT: ClassVar[int] = 1
    IN_A_RUN: ClassVar[str | None] = None
    """The name of its folder within a run's."""

    @classmethod
    def read(cls, folder: Location, name: str = MANIFEST) -> Self:
        file = folder / name
        if not folder.exists():
            raise InputError(f"there is no {cls.KIND} at {folder}: it does not exist")
        if not file.exists():
            if cls.IN_A_RUN and (folder / cls.IN_A_RUN / name).exists():
                raise InputError(f"{folder} is a run's folder; its {cls.KIND} is {folder / cls.IN_A_RUN}")
            raise InputError(f"{folder} is not a memcap {cls.KIND}: it has no {name}")
        return cls.parse(file.read_bytes(), file)

    @classmethod
    def parse(cls, data: bytes, file: Location) -> Self:
        """Validate the contents of `file`."""
        folder = file.parent
        try:
            fields = json.loads(data)
            kind, version = fields["kind"], int(fields["format_version"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{file} is damaged, or is not a memcap manifest") from None
        if kind != cls.KIND:
            raise InputError(f"{folder} is a {kind}, not a {cls.KIND}")
        if version > cls.FORMAT:
            raise InputError(
                f"the {kind} at {folder} has format {version}, and this memcap reads up to {cls.FORMAT}: upgrade memcap"
            )
        try:
            return cls.model_validate(cls.upgraded(fields, file))
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{file} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{file} is damaged: {error!r}") from None

    @classmethod
    def upgraded(cls, fields: dict[str, Any], file: Location) -> dict[str, Any]:
        """Return the stored fields as today's format has them."""
        return fields

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.KIND, "format_version": self.FORMAT, **self.model_dump(mode="json")}

    def to_bytes(self) -> bytes:
        return (json.dumps(self.to_dict(), indent=2, ensure_ascii=False) + "\n").encode()

    def write(self, folder: Location, name: str = MANIFEST) -> None:
        (folder / name).write_bytes(self.to_bytes())


def now() -> str:
    """Return the time as it is stored: in UTC, to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")
