"""Edits that come over HTTP. Each is on disk before it is answered, and none waits long for another writer."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from starlette.exceptions import HTTPException

from memcap_ray.captioner import Captioner
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.images import verify_image
from memcap_ray.memory import pins
from memcap_ray.memory.bank import commits
from memcap_ray.memory.bank.removing import NotInBank
from memcap_ray.memory.teaching import checked_caption, checked_text
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.errors import Unavailable
from memcap_ray.serving.memory import with_steady_bank
from memcap_ray.serving.schemas import Example, Removal, Removed, Stored

Result = TypeVar("Result")

SOURCE = "examples"
WRITER_SECONDS = 2
"""How long an edit waits for a writer in another process."""


class Editor:
    """Any number of threads may call it."""

    def __init__(self, engine: Engine) -> None:
        assert engine.memory and engine.config.memory
        self._engine, self._location = engine, Location(engine.config.memory)
        self._captioner = Captioner(engine.model, engine.memory.newest, engine.model_lock, engine.memory.add)
        self._redact = engine.config.redact
        self._writing = threading.Lock()

    def can_write(self) -> bool:
        return self._location.is_local and os.access(self._location.path, os.W_OK)

    def store(self, data: bytes, name: str | None, example: Example) -> Stored:
        # Once the request itself is known to be sound, what the bank refuses is a conflict with what it holds.
        caption, image_id = checked_caption(example.caption), checked_text("an id", example.id or "") or None
        if image_id and ("\n" in image_id or {".", ".."} & set(image_id.split("/"))):
            raise InputError(
                f"the id {image_id!r} cannot be part of a URL, so it could never be removed: choose another"
            )
        with self._writing:
            verify_image(data, name or "the image")
            known_id = image_id or digest(data)[:16]
            if not example.pin:
                return self._add(data, caption, known_id, example.replace)
            # Given no id, a correction takes that of the image's earlier one, and the answer would tell it.
            return self._correct(data, caption, known_id if self._redact else image_id)

    def remove(self, image_id: str, source: str | None) -> Removal:
        with self._writing:
            receipt = self._edit(lambda: self._captioner.remove([image_id], source=source))
        images = [
            Removed(source=one.source, id=one.id, trained_on=one.trained_on, twins=[] if self._redact else one.twins)
            for one in receipt.images
        ]
        return Removal(id=image_id, model=self._engine.model.fingerprint, bank_version=receipt.version, removed=images)

    def _add(self, data: bytes, caption: str, image_id: str, replace: bool) -> Stored:
        added = self._edit(lambda: self._captioner.add([data], [caption], [image_id], SOURCE, replace))
        if added.skipped:
            raise HTTPException(409, "this image or id was removed from the bank: send replace=true to put it back")
        return Stored(id=image_id, source=SOURCE, model=self._engine.model.fingerprint, bank_version=added.version)

    def _correct(self, data: bytes, caption: str, image_id: str | None) -> Stored:
        done = self._edit(lambda: self._captioner.correct(data, caption, image_id))
        return Stored(
            id=done.id,
            source=pins.SOURCE,
            model=self._engine.model.fingerprint,
            bank_version=done.bank_version,
            before=done.before,
            after=done.after,
            lookalikes=[] if self._redact else done.lookalikes,
        )

    def _edit(self, edit: Callable[[], Result]) -> Result:
        with self._explained(), commits.impatient(WRITER_SECONDS):
            return with_steady_bank(edit)  # making an edit twice changes nothing more

    @contextmanager
    def _explained(self) -> Iterator[None]:
        assert self._engine.memory
        self._engine.memory.newest()  # a missing or damaged bank is no conflict
        try:
            yield
        except NotInBank:
            raise HTTPException(404, "the bank has no image with that id; nothing was removed") from None
        except InputError as error:
            if self._redact:
                raise HTTPException(409, "this conflicts with a record in the bank, which is not shown") from None
            message = str(error).replace("--replace", "replace=true").replace("--source", "?source=")
            raise HTTPException(409, message) from None
        except MemcapError as error:
            raise Unavailable(str(error)) from None
