"""How each error becomes a status with one message, and how the OpenAPI description lists them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from memcap_ray.core.errors import InputError, MemcapError, NoCaption
from memcap_ray.serving.schemas import CaptionOptions, Problem, Rollback, Schema, WhichRecords, WhichSource

RETRY_AFTER_SECONDS = 2
NO_BANK = "this server has no memory: start it with --memory BANK"
ACCESS_PROBLEMS = {
    401: "The token is missing or wrong.",
    403: "The token does not allow this, or there is none and the request is from another machine or site.",
}
BANK_PROBLEMS = {
    **ACCESS_PROBLEMS,
    404: "The caller can use no such bank, or the request names none and there is no default.",
    422: "The bank's name is too long.",
}
OPENAI_TAG = "OpenAI"
"""Marks the routes whose errors have that API's form."""
BAD_BANK = "bank is missing, damaged or made for another model."
_OPTIONS: dict[str, type[Schema]] = {"caption": CaptionOptions, "list_examples": WhichRecords, "roll_back": Rollback}


class NoSuchBank(InputError):
    """It becomes a 404."""


class Unavailable(MemcapError):
    """The request is valid, but cannot be answered now. It becomes a 503."""


@contextmanager
def unavailable_on_error() -> Iterator[None]:
    """Turn any `MemcapError` into `Unavailable`, for work whose failures are never the client's fault."""
    try:
        yield
    except MemcapError as error:
        raise Unavailable(str(error)) from None


def handle_errors(api: FastAPI) -> None:
    for kind in (InputError, Unavailable, RequestValidationError, HTTPException, Exception):
        api.add_exception_handler(kind, _explain)


def problems(causes: dict[int, str], body: type[Schema] = Problem) -> dict[int | str, dict[str, Any]]:
    """Build a route's error `responses`. Given a model, FastAPI would list them under the route's own media type."""
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{body.__name__}"}}}
    wait = {"headers": {"Retry-After": {"description": "Seconds.", "schema": {"type": "integer"}}}}
    return {
        status: {"content": content, "description": cause, **(wait if status == 503 else {})}
        for status, cause in sorted(causes.items())
    }


async def _explain(request: Request, error: Exception) -> JSONResponse:
    status, message, headers = _status(request, error)
    if OPENAI_TAG not in getattr(request.scope.get("route"), "tags", ()):
        return JSONResponse({"error": message}, status, headers)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = "model_not_found" if isinstance(error, NoSuchBank) else None
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": code}}, status, headers)


def _status(request: Request, error: Exception) -> tuple[int, str, Mapping[str, str] | None]:
    match error:
        case NoSuchBank():
            return 404, str(error), None
        case NoCaption():  # the image is sound, and trying again would not help
            return 422, str(error), None
        case InputError():
            return 400, str(error), None
        case Unavailable():
            return 503, str(error), {"Retry-After": str(RETRY_AFTER_SECONDS)}
        case RequestValidationError():
            return 422, _bad_option(request, error.errors()[0]), None
        case HTTPException():
            return error.status_code, error.detail, error.headers
    return 500, "the server failed on this request; its log says why", None


def _bad_option(request: Request, problem: dict[str, Any]) -> str:
    name, reason = problem["loc"][-1], problem["msg"]
    if problem["type"] == "extra_forbidden":
        known = ", ".join(_OPTIONS.get(request.scope["route"].name, WhichSource).model_fields)
        return f"unknown option {name!r}; the options are {known}"
    if problem["type"] == "missing":
        return f"option {name!r} is missing"
    return f"option {name!r} cannot be {problem['input']!r:.100}: {reason[0].lower()}{reason[1:]}"
