"""The routes under /v1/memory/examples: add, correct, remove, and look at one image of the bank."""

import asyncio
import secrets
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException

from memcap_ray.data.annotations import MAX_NAME
from memcap_ray.data.thumbnails import thumbnail
from memcap_ray.serving.admission import Admission
from memcap_ray.serving.config import TOKEN_VARIABLE
from memcap_ray.serving.editing import Editor
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.errors import problems, unavailable_on_error
from memcap_ray.serving.schemas import Removal, Stored, WhichSource
from memcap_ray.serving.uploads import EXAMPLE_BODY, UPLOAD_PROBLEMS, Uploads, read_example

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
