"""The routes under /v1/memory/examples, and the edits behind them. An edit is on disk before it is answered."""

import asyncio
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException

from memcap_ray.captioner import Captioner
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.images import thumbnail, verify_image
from memcap_ray.data.readers.annotations import MAX_NAME
from memcap_ray.memory import corrections
from memcap_ray.memory.bank import commits
from memcap_ray.memory.bank.manifest import Damaged
from memcap_ray.memory.bank.removing import NotInBank
from memcap_ray.memory.corrections import checked_caption, checked_text
from memcap_ray.serving.config import TOKEN_VARIABLE
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.errors import Unavailable, problems, unavailable_on_error
from memcap_ray.serving.memory import retry_on_version_change
from memcap_ray.serving.schemas import Example, Removal, Removed, Stored, WhichSource
from memcap_ray.serving.uploads import EXAMPLE_BODY, UPLOAD_PROBLEMS, Admission, Uploads, read_example

Result = TypeVar("Result")

SOURCE = "examples"
WRITER_SECONDS = 2
"""How long an edit waits for a writer in another process."""
NO_BANK = "this server has no memory: start it with --memory BANK"
WAITING_EDITS = 16
LONGEST_SIDE = 256

_BEARER = HTTPBearer(auto_error=False, description=f"The server's {TOKEN_VARIABLE}.")
_EDIT_PROBLEMS = {
    401: "The token is missing or wrong.",
    403: "Edits are off: the server has no token, or cannot write to the bank.",
    404: "The server has no bank.",
    503: "Another writer has the bank, too many edits wait, or a shard is not answering. It is safe to send it again.",
}

Id = Annotated[str, Path(max_length=MAX_NAME, description="An image's id, which may hold slashes.")]


class Editor:
    """Applies the edits that arrive over HTTP, one at a time, and maps their errors to statuses. Thread-safe."""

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
            source=corrections.SOURCE,
            model=self._engine.model.fingerprint,
            bank_version=done.bank_version,
            before=done.before,
            after=done.after,
            lookalikes=[] if self._redact else done.lookalikes,
        )

    def _edit(self, edit: Callable[[], Result]) -> Result:
        with self._as_http_errors(), commits.lock_timeout(WRITER_SECONDS):
            return retry_on_version_change(edit)  # making an edit twice changes nothing more

    @contextmanager
    def _as_http_errors(self) -> Iterator[None]:
        assert self._engine.memory
        self._engine.memory.newest()  # a missing or damaged bank is no conflict
        try:
            yield
        except NotInBank:
            raise HTTPException(404, "the bank has no image with that id; nothing was removed") from None
        except Damaged as error:
            raise Unavailable(str(error)) from None
        except InputError as error:
            if self._redact:
                raise HTTPException(409, "this conflicts with a record in the bank, which is not shown") from None
            message = str(error).replace("--replace", "replace=true").replace("--source", "?source=")
            raise HTTPException(409, message) from None
        except MemcapError as error:
            raise Unavailable(str(error)) from None


def example_routes(engine: Engine, editor: Editor | None, token: str | None, uploads: Uploads) -> APIRouter:
    router = APIRouter(prefix="/v1/memory/examples")
    admission = Admission(WAITING_EDITS, "edits")
    # Both kinds of work hold a whole decoded image, and neither may use up the threads that captions need.
    one_edit, few_thumbnails = asyncio.Lock(), asyncio.Semaphore(2)

    async def authorised(given: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]) -> Editor:
        if editor is None:
            raise HTTPException(404, NO_BANK)
        if not token:
            raise HTTPException(403, f"edits are off: start the server with {TOKEN_VARIABLE} set")
        # Starlette reads a header as Latin-1.
        if not (given and secrets.compare_digest(given.credentials.encode("latin-1"), token.encode())):
            message = "edits need the server's token, in the header `Authorization: Bearer TOKEN`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        if not editor.can_write():
            raise HTTPException(403, "edits are off: the bank is read-only, or in object storage")
        return editor

    @router.post(
        "",
        response_model_exclude_unset=True,
        responses=problems(
            {
                **_EDIT_PROBLEMS,
                **UPLOAD_PROBLEMS,
                400: f"{UPLOAD_PROBLEMS[400]} Or a field is missing, unknown or too long.",
                409: "The id is another image's, or the image was removed earlier.",
            }
        ),
        openapi_extra={"requestBody": EXAMPLE_BODY},
    )
    async def add_example(request: Request, editor: Annotated[Editor, Depends(authorised)]) -> Stored:
        """Add an image with its caption or, with `pin`, correct its caption. The edit is on disk when this answers."""
        data, name, example = await read_example(request, uploads)
        with admission.place():
            async with one_edit:
                return await asyncio.to_thread(editor.store, data, name, example)

    @router.delete(
        "/{id:path}",
        responses=problems(
            {
                **_EDIT_PROBLEMS,
                404: "The server has no bank, or the bank has no such image.",
                409: "Several sources have this id.",
                422: "An option is unknown, or the id is too long.",
            }
        ),
    )
    async def remove_example(
        id: Id, which: Annotated[WhichSource, Query()], editor: Annotated[Editor, Depends(authorised)]
    ) -> Removal:
        """Hide an image in every version of the bank. `memcap memory compact` then erases it from the files."""
        with admission.place():
            async with one_edit:
                return await asyncio.to_thread(editor.remove, id, which.source)

    def picture(image_id: str, source: str | None) -> bytes | None:
        if engine.memory is None or engine.config.redact:
            return None
        bank = engine.memory.newest().bank
        with unavailable_on_error():
            sources = bank.sources_of(image_id) if source is None else [source]
            if len(sources) > 1:
                raise HTTPException(409, f"this id is used by {' and '.join(sources)}: choose one with ?source=")
            record = bank.image(sources[0], image_id) if sources else None
        # The only files opened are those that the bank itself recorded.
        return thumbnail(record.pixels or record.location, record.hash, LONGEST_SIDE) if record else None

    jpeg = {"image/jpeg": {"schema": {"type": "string", "format": "binary"}}}
    responses = problems(
        {
            404: "The image is absent or removed, its file has gone or changed, or the server redacts.",
            409: "Several sources have this id.",
            422: "An option is unknown, or the id is too long.",
            503: "The bank is missing, damaged or made for another model.",
        }
    )
    responses[200] = {"description": f"At most {LONGEST_SIDE} pixels on a side.", "content": jpeg}

    @router.get("/{id:path}/thumbnail", response_class=Response, responses=responses)
    async def show_thumbnail(id: Id, which: Annotated[WhichSource, Query()]) -> Response:
        """A small copy of an image in the bank."""
        async with few_thumbnails:
            data = await asyncio.to_thread(picture, id, which.source)
        if data is None:
            raise HTTPException(404, "there is no thumbnail for this id")
        return Response(data, media_type="image/jpeg", headers={"Cache-Control": "no-store"})  # it may be removed

    return router
