"""Taking an image out of a request. Its bytes are in the request itself: nothing is fetched or opened by name."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import Request
from pydantic import ValidationError
from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from memcap_ray.core.errors import InputError
from memcap_ray.data.images import MAX_PIXELS
from memcap_ray.serving.schemas import MAX_BODY_BYTES, Example

UPLOAD_SECONDS = 60

_HOW = "send one image as the file field `image` (curl -F image=@photo.jpg), or as the body"
_HOW_EXAMPLE = "send a form with one image and its caption (curl -F image=@photo.jpg --form-string caption='A dog')"
_BINARY = {"type": "string", "format": "binary"}
_SIZE = f"{MAX_BODY_BYTES // 2**20} MiB"

UPLOAD_PROBLEMS = {
    400: f"There is no image, it cannot be read, or it has more than {MAX_PIXELS:,} pixels.",
    408: f"The upload took more than {UPLOAD_SECONDS} s.",
    413: f"The request is larger than {_SIZE}.",
}


def _body_with(fields: dict[str, Any], **other_forms: Any) -> dict[str, Any]:
    """For the OpenAPI description. FastAPI would derive one only by reading the body first, with no limit."""
    form = {
        "type": "object",
        "properties": {"image": _BINARY, **fields.get("properties", {})},
        "required": ["image", *fields.get("required", ())],
        "additionalProperties": False,
    }
    content = {"multipart/form-data": {"schema": form}, **other_forms}
    return {"required": True, "description": f"One image, in at most {_SIZE}.", "content": content}


IMAGE_BODY = _body_with({}, **{kind: {"schema": _BINARY} for kind in ("application/octet-stream", "image/*")})
EXAMPLE_BODY = _body_with(Example.model_json_schema())


async def read_image(request: Request) -> tuple[bytes, str | None]:
    """The file's bytes, and its name if it has one."""
    if not _is_form(request):
        data = b"".join([chunk async for chunk in _body(request)])
        if not data:
            raise InputError(f"the request is empty: {_HOW}")
        return data, None
    data, name, fields = await _read_form(request, _HOW)
    if fields:
        raise InputError(f"unknown form field {min(fields)!r}: options go in the URL, as in ?evidence=true")
    return data, name


async def read_example(request: Request) -> tuple[bytes, str | None, Example]:
    if request.query_params:  # or ?pin=true would add an example in place of a correction
        raise InputError(f"{min(request.query_params)!r} is in the URL, and this route takes form fields only")
    if not _is_form(request):
        raise InputError(f"the request is not a multipart form: {_HOW_EXAMPLE}")
    data, name, fields = await _read_form(request, _HOW_EXAMPLE)
    try:
        return data, name, Example(**fields)
    except ValidationError as error:
        problem = error.errors()[0]
    field, reason = problem["loc"][0], problem["msg"]
    if problem["type"] == "extra_forbidden":
        raise InputError(f"unknown form field {field!r}; the fields are image, {', '.join(Example.model_fields)}")
    raise InputError(f"form field {field!r}: {reason[0].lower()}{reason[1:]}")


def _is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def _read_form(request: Request, how: str) -> tuple[bytes, str | None, dict[str, Any]]:
    try:
        form = await MultiPartParser(request.headers, _body(request), max_files=1, max_fields=16).parse()
    except (MultiPartException, FormParserError) as error:
        raise InputError(f"cannot read the form ({str(error).rstrip('.')}): {how}") from None
    try:
        file = form.get("image")
        if not isinstance(file, UploadFile):
            raise InputError(f"the form has no file named `image`: {how}")
        if repeated := [name for name in form if len(form.getlist(name)) > 1]:
            raise InputError(f"the form has the field {repeated[0]!r} more than once")
        return await file.read(), file.filename or None, {name: form[name] for name in form if name != "image"}
    finally:
        await form.close()


async def _body(request: Request) -> AsyncGenerator[bytes, None]:
    too_large = HTTPException(413, f"the request is larger than {_SIZE}")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    size, chunks, deadline = 0, request.stream(), asyncio.get_running_loop().time() + UPLOAD_SECONDS
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(chunks, None)
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"the upload did not finish in {UPLOAD_SECONDS} s") from None
        if chunk is None:
            return
        size += len(chunk)
        if size > MAX_BODY_BYTES:
            raise too_large
        yield chunk
