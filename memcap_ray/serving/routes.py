"""The HTTP routes, and how each error becomes a status with one message."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from memcap_ray.core.errors import InputError
from memcap_ray.data.images import MAX_PIXELS, check_image
from memcap_ray.serving.engine import Engine, Job, Outcome, Unavailable
from memcap_ray.serving.schemas import Answer, CaptionOptions, Health, Index, MemorySummary, Problem
from memcap_ray.serving.uploads import REQUEST_BODY, read_image

RETRY_AFTER_SECONDS = 2
HEALTH_SECONDS = 3

_PROBLEMS = {
    400: f"There is no image, it cannot be read, or it has more than {MAX_PIXELS:,} pixels.",
    404: "The server has no bank.",
    413: "The request is too large.",
    422: "An option is unknown or out of range.",
    503: "A shard is not answering, or the bank is missing, damaged or made for another model.",
}


def create_api(engine: Engine, submit: Callable[[Job], Awaitable[Outcome]]) -> FastAPI:
    """`submit` puts a job in the engine's next batch."""
    # FastAPI's own documentation pages would load scripts from other sites.
    api = FastAPI(title="memcap", version=version("memcap"), docs_url=None, redoc_url=None)
    for kind in (InputError, Unavailable, RequestValidationError, HTTPException, Exception):
        api.add_exception_handler(kind, _explain)

    @api.post(
        "/v1/caption",
        response_model=Answer,
        responses=_problems(400, 413, 422, 503),
        openapi_extra={"requestBody": REQUEST_BODY},
    )
    async def caption(request: Request, options: Annotated[CaptionOptions, Query()]) -> JSONResponse:
        """Caption one image."""
        data, name = await read_image(request)
        await asyncio.to_thread(check_image, data, name or "the image")  # so that a refusal waits for no batch
        outcome = await submit(Job(data, name, options))
        if isinstance(outcome, Exception):
            raise outcome
        return JSONResponse(outcome)

    @api.get("/v1/memory", responses=_problems(404, 503))
    def memory() -> MemorySummary:
        """What the bank's newest version holds."""
        if (bank := engine.bank()) is None:
            raise HTTPException(404, "this server has no memory: start it with --memory BANK")
        facts = bank.manifest.model_dump(include=set(MemorySummary.model_fields))
        return MemorySummary(**facts, **bank.manifest.counts.model_dump())

    @api.get("/healthz", responses=_problems(503))
    def health() -> Health:
        """Whether the model is loaded, and every shard answers for the bank's newest version."""
        return Health(status="ok", model=engine.model.fingerprint, bank_version=engine.ready(HEALTH_SECONDS))

    @api.get("/")
    async def index(request: Request) -> Index:
        """Where the description of these routes is."""
        return Index(name="memcap", openapi=f"{request.scope.get('root_path', '')}{api.openapi_url}")

    return api


def _problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    wait = {"headers": {"Retry-After": {"description": "Seconds.", "schema": {"type": "integer"}}}}
    return {one: {"model": Problem, "description": _PROBLEMS[one], **(wait if one == 503 else {})} for one in statuses}


async def _explain(request: Request, error: Exception) -> JSONResponse:
    match error:
        case InputError():
            return JSONResponse({"error": str(error)}, 400)
        case Unavailable():
            return JSONResponse({"error": str(error)}, 503, {"Retry-After": str(RETRY_AFTER_SECONDS)})
        case RequestValidationError():
            return JSONResponse({"error": _bad_option(error.errors()[0])}, 422)
        case HTTPException():
            return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": "the server failed on this request; its log says why"}, 500)


def _bad_option(problem: dict[str, Any]) -> str:
    name, reason = problem["loc"][-1], problem["msg"]
    if problem["type"] == "extra_forbidden":
        return f"unknown option {name!r}; the options are {', '.join(CaptionOptions.model_fields)}"
    return f"option {name!r} cannot be {problem['input']!r}: {reason[0].lower()}{reason[1:]}"
