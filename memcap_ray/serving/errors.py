"""How each error becomes a status with one message, and how the OpenAPI description lists them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.serving.schemas import CaptionOptions, Problem, Rollback, Schema, WhichRecords, WhichSource

RETRY_AFTER_SECONDS = 2
NO_BANK = "this server has no memory: start it with --memory BANK"
BAD_BANK = "bank is missing, damaged or made for another model."
_OPTIONS: dict[str, type[Schema]] = {"caption": CaptionOptions, "list_examples": WhichRecords, "roll_back": Rollback}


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


def problems(causes: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    """Build a route's error `responses`. Given a model, FastAPI would list them under the route's own media type."""
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{Problem.__name__}"}}}
    wait = {"headers": {"Retry-After": {"description": "Seconds.", "schema": {"type": "integer"}}}}
    return {
        status: {"content": content, "description": cause, **(wait if status == 503 else {})}
        for status, cause in sorted(causes.items())
    }


async def _explain(request: Request, error: Exception) -> JSONResponse:
    match error:
        case InputError():
            return JSONResponse({"error": str(error)}, 400)
        case Unavailable():
            return JSONResponse({"error": str(error)}, 503, {"Retry-After": str(RETRY_AFTER_SECONDS)})
        case RequestValidationError():
            return JSONResponse({"error": _bad_option(request, error.errors()[0])}, 422)
        case HTTPException():
            return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": "the server failed on this request; its log says why"}, 500)


def _bad_option(request: Request, problem: dict[str, Any]) -> str:
    name, reason = problem["loc"][-1], problem["msg"]
    if problem["type"] == "extra_forbidden":
        known = ", ".join(_OPTIONS.get(request.scope["route"].name, WhichSource).model_fields)
        return f"unknown option {name!r}; the options are {known}"
    if problem["type"] == "missing":
        return f"option {name!r} is missing"
    return f"option {name!r} cannot be {problem['input']!r:.100}: {reason[0].lower()}{reason[1:]}"
