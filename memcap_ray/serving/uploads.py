"""Reading an uploaded image from a request, and the limits on uploads and on requests in progress.

The image's bytes are in the request itself: nothing is fetched or opened by name.
"""

import asyncio
from collections.abc import AsyncGenerator, Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, get_origin

from fastapi import Request
from pydantic import ValidationError
from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from memcap_ray.core.errors import InputError
from memcap_ray.data.images import MAX_PIXELS
from memcap_ray.serving.errors import Unavailable
from memcap_ray.serving.schemas import MAX_BODY_BYTES, MAX_FACTS, MAX_IMAGES, Example, Fixes, Schema

Form = TypeVar("Form", bound=Schema)

UPLOAD_SECONDS = 60
MAX_UPLOADS, MAX_UPLOAD_BYTES = 512, 512 * 2**20
"""How many unfinished uploads a replica holds, and how many bytes of them."""

_HOW = "send one image as the file field `image` (curl -F image=@photo.jpg), or as the body"
_HOW_EXAMPLE = "send a form with one image and its caption (curl -F image=@photo.jpg --form-string caption='A dog')"
_BINARY = {"type": "string", "format": "binary"}
_SIZE = f"{MAX_BODY_BYTES // 2**20} MiB"

UPLOAD_PROBLEMS = {
    400: f"There is no image, it cannot be read, or it has more than {MAX_PIXELS:,} pixels.",
    408: f"The upload took more than {UPLOAD_SECONDS} s.",
    413: f"The request is larger than {_SIZE}.",
}


class Admission:
    """Limits the requests in progress, and refuses any more with a 503. Use it from one event loop only."""

    def __init__(self, limit: int, what: str) -> None:
        self.limit, self.what, self.held = limit, what, 0

    @contextmanager
    def place(self) -> Iterator[None]:
        if self.held >= self.limit:
            raise Unavailable(f"the server is busy with {self.limit} {self.what}: try again shortly")
        self.held += 1
        try:
            yield
        finally:
            self.held -= 1


def _body_with(fields: dict[str, Any], images: int = 1, **other_forms: Any) -> dict[str, Any]:
    """Describe a request body for OpenAPI. FastAPI would derive one only by reading the body first, with no limit."""
    form = {
        "type": "object",
        "properties": {
            "image": _BINARY if images == 1 else {"type": "array", "items": _BINARY, "maxItems": images},
            **fields.get("properties", {}),
        },
        "required": ["image", *fields.get("required", ())],
        "additionalProperties": False,
    }
    content = {"multipart/form-data": {"schema": form}, **other_forms}
    return {"required": True, "description": f"At most {_SIZE}.", "content": content}


IMAGE_BODY = _body_with({}, 1, **{kind: {"schema": _BINARY} for kind in ("application/octet-stream", "image/*")})
EXAMPLE_BODY = _body_with(Example.model_json_schema())
FIXES_BODY = _body_with(Fixes.model_json_schema(), MAX_IMAGES)
TABLE_BODY = {**IMAGE_BODY, "content": {"application/octet-stream": {"schema": _BINARY}}}


class Uploads:
    """Receives request bodies on one event loop, and bounds the number and the bytes of those that are unfinished.

    Past either bound, the one that has been silent for longest is dropped. Refusing the newest would let stalled
    uploads keep everyone else out.
    """

    def __init__(self) -> None:
        self._sizes: dict[asyncio.Timeout, int] = {}
        """The bytes received so far, by each upload's timer. The longest silent comes first."""

    async def receive(self, request: Request) -> bytes:
        """The request's whole body."""
        too_large = f"the request is larger than {_SIZE}"
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise HTTPException(413, too_large)
        body, timer = bytearray(), asyncio.timeout(UPLOAD_SECONDS)
        try:
            async with timer:
                self._record_progress(timer, 0)
                async for chunk in request.stream():
                    if len(body) + len(chunk) > MAX_BODY_BYTES:
                        raise HTTPException(413, too_large)
                    body += chunk
                    self._record_progress(timer, len(body))
            return bytes(body)
        except (TimeoutError, ClientDisconnect):
            if timer not in self._sizes:
                raise Unavailable("the server has too many unfinished uploads: send this one again") from None
            raise HTTPException(408, f"the upload did not finish in {UPLOAD_SECONDS} s") from None
        finally:
            self._sizes.pop(timer, None)
            body.clear()  # an error's traceback would keep it

    def _record_progress(self, timer: asyncio.Timeout, size: int) -> None:
        self._sizes.pop(timer, None)
        self._sizes[timer] = size
        while len(self._sizes) > MAX_UPLOADS or sum(self._sizes.values()) > MAX_UPLOAD_BYTES:
            del self._sizes[silent := next(iter(self._sizes))]
            if not silent.expired():
                silent.reschedule(0)


class Upload(NamedTuple):
    data: bytes
    name: str | None
    """The file's name, if it has one."""


async def read_image(request: Request, uploads: Uploads) -> Upload:
    body = await uploads.receive(request)
    if not _is_form(request):
        if not body:
            raise InputError(f"the request is empty: {_HOW}")
        return Upload(body, None)
    [image], fields = await _read_form(request, body, _HOW, 1)
    if fields:
        raise InputError(f"unknown form field {min(fields)!r}: options go in the URL, as in ?evidence=true")
    return image


async def read_edit(request: Request, uploads: Uploads, kind: type[Form], images: int = 1) -> tuple[list[Upload], Form]:
    """Read a form of at most this many images, and the fields beside them."""
    if misplaced := request.query_params.keys() - {"bank"}:  # or ?pin=true would add an example, not a correction
        raise InputError(f"{min(misplaced)!r} is in the URL, and this route takes form fields only")
    if not _is_form(request):
        raise InputError(f"the request is not a multipart form: {_HOW_EXAMPLE}")
    repeatable = [name for name, field in kind.model_fields.items() if get_origin(field.annotation) is list]
    files, fields = await _read_form(request, await uploads.receive(request), _HOW_EXAMPLE, images, repeatable)
    try:
        return files, kind(**fields)
    except ValidationError as error:
        problem = error.errors()[0]
    field, reason = problem["loc"][0], problem["msg"]
    if field == "bank":
        raise InputError("the bank goes in the URL, as in ?bank=NAME")
    if problem["type"] == "extra_forbidden":
        raise InputError(f"unknown form field {field!r}; the fields are image, {', '.join(kind.model_fields)}")
    raise InputError(f"form field {field!r}: {reason[0].lower()}{reason[1:]}")


def _is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def _read_form(
    request: Request, body: bytes, how: str, images: int, repeatable: Container[str] = ()
) -> tuple[list[Upload], dict[str, Any]]:
    """Return the files and the fields. A field that is `repeatable` is a list."""
    try:
        form = await MultiPartParser(
            request.headers, _in_one_piece(body), max_files=images, max_fields=2 * images + MAX_FACTS + 15
        ).parse()
    except (MultiPartException, FormParserError) as error:
        raise InputError(f"cannot read the form ({str(error).rstrip('.')}): {how}") from None
    try:
        files = [file for file in form.getlist("image") if isinstance(file, UploadFile)]
        if not files or len(files) < len(form.getlist("image")):
            raise InputError(f"the form has no file named `image`: {how}")
        fields: dict[str, Any] = {}
        for name in form.keys() - {"image"}:
            # A browser sends every line break as CR LF.
            values = [value.replace("\r\n", "\n") if isinstance(value, str) else value for value in form.getlist(name)]
            if len(values) > 1 and name not in repeatable:
                raise InputError(f"the form has the field {name!r} more than once")
            fields[name] = values if name in repeatable else values[0]
        return [Upload(await file.read(), file.filename or None) for file in files], fields
    finally:
        await form.close()


async def _in_one_piece(body: bytes) -> AsyncGenerator[bytes, None]:
    yield body
