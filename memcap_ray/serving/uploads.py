"""Taking an image out of a request. Its bytes are in the request itself: nothing is fetched or opened by name."""

from collections.abc import AsyncGenerator

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser

from memcap_ray.core.errors import InputError
from memcap_ray.serving.schemas import MAX_BODY_BYTES

_HOW = "send one image as the file field `image` (curl -F image=@photo.jpg), or as the body"
_BINARY = {"type": "string", "format": "binary"}

REQUEST_BODY = {
    "required": True,
    "description": f"One image, in at most {MAX_BODY_BYTES // 2**20} MiB.",
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "properties": {"image": _BINARY},
                "required": ["image"],
                "additionalProperties": False,
            }
        },
        "application/octet-stream": {"schema": _BINARY},
        "image/*": {"schema": _BINARY},
    },
}
"""For the OpenAPI description: FastAPI cannot derive a body that has two forms."""


async def read_image(request: Request) -> tuple[bytes, str | None]:
    """The file's bytes, and its name if it has one."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        data = b"".join([chunk async for chunk in _body(request)])
        if not data:
            raise InputError(f"the request is empty: {_HOW}")
        return data, None
    try:
        form = await MultiPartParser(request.headers, _body(request), max_files=1, max_fields=16).parse()
    except MultiPartException as error:
        raise InputError(f"cannot read the form ({error.message.rstrip('.')}): {_HOW}") from None
    try:
        file = form.get("image")
        if not isinstance(file, UploadFile):
            raise InputError(f"the form has no file named `image`: {_HOW}")
        if others := [name for name in form if name != "image"]:
            raise InputError(f"unknown form field {others[0]!r}: options go in the URL, as in ?evidence=true")
        return await file.read(), file.filename or None
    finally:
        await form.close()


async def _body(request: Request) -> AsyncGenerator[bytes, None]:
    too_large = HTTPException(413, f"the request is larger than {MAX_BODY_BYTES // 2**20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > MAX_BODY_BYTES:
            raise too_large
        yield chunk
