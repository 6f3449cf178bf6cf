"""The HTTP routes."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse

from memcap_ray.data.images import SUFFIXES, check_image, data_uri, preview
from memcap_ray.data.readers.annotations import MAX_CAPTION
from memcap_ray.evaluation.viewer import render
from memcap_ray.memory.bank.commits import can_write
from memcap_ray.serving.browsing import browsing_routes
from memcap_ray.serving.chat import chat_routes
from memcap_ray.serving.config import DEFAULT_BANK, TOKEN_VARIABLE
from memcap_ray.serving.editing import editing_routes
from memcap_ray.serving.engine import Engine, Job, Outcome
from memcap_ray.serving.errors import BAD_BANK, BANK_PROBLEMS, handle_errors, problems, unavailable_on_error
from memcap_ray.serving.metrics import TimeRequests
from memcap_ray.serving.schemas import (
    MAX_BODY_BYTES,
    MAX_IMAGES,
    Answer,
    BankName,
    CaptionOptions,
    Health,
    Index,
    MemorySummary,
    Problem,
)
from memcap_ray.serving.uploads import IMAGE_BODY, UPLOAD_PROBLEMS, Admission, Uploads, read_image

HEALTH_SECONDS = 3
_PAGE_FILES = ("page.css", "server.js", "edits.js", "queue.js", "review.js", "bank.js", "single.js", "page.js")


def create_api(
    engine: Engine, submit: Callable[[Job], Awaitable[Outcome]], token: str | Mapping[str, str] | None = None
) -> FastAPI:
    """Build the FastAPI app. `submit` puts a job in the engine's next batch.

    `token` has each bank's token by its name, or is the default bank's. A bank that has none cannot be edited.
    """
    tokens = {DEFAULT_BANK: token} if isinstance(token, str) else token or {}
    # FastAPI's own documentation pages would load scripts from other sites.
    api = FastAPI(title="memcap", version=version("memcap"), docs_url=None, redoc_url=None)
    handle_errors(api)
    api.add_middleware(TimeRequests, metrics=engine.metrics)
    uploads, admission = Uploads(), Admission(engine.config.max_requests, "images")

    async def answer(job: Job) -> dict[str, Any]:
        engine.memory_for(job.options)
        with admission.place():
            rule = engine.model.manifest.encoder.pixels
            # Here, so that a refusal waits for no batch.
            await asyncio.to_thread(check_image, job.data, job.name or "the image", rule)
            outcome = await submit(job)
            if isinstance(outcome, Exception):
                raise outcome
            if side := job.options.thumbnail:
                outcome["thumbnail"] = data_uri(await asyncio.to_thread(preview, job.data, side, rule))
        return outcome

    @api.post(
        "/v1/caption",
        response_model=Answer,
        responses=problems(
            {
                **UPLOAD_PROBLEMS,
                **BANK_PROBLEMS,
                422: "An option is unknown or out of range.",
                503: f"The server is overloaded, a shard is not answering, or the {BAD_BANK}",
            }
        ),
        openapi_extra={"requestBody": IMAGE_BODY},
    )
    async def caption(request: Request, options: Annotated[CaptionOptions, Query()]) -> JSONResponse:
        """Caption one image."""
        return JSONResponse(await answer(Job(*await read_image(request, uploads), options)))

    @api.get("/v1/memory", responses=problems({**BANK_PROBLEMS, 503: f"The {BAD_BANK}"}))
    def memory(bank: BankName = None) -> MemorySummary:
        """What the bank's newest version holds, and what this server lets a client do with it."""
        served = engine.memory(bank)
        manifest, editable = served.newest().bank.manifest, bool(tokens.get(served.name)) and can_write(served.location)
        facts = manifest.model_dump(include=set(MemorySummary.model_fields)) | manifest.counts.model_dump()
        return MemorySummary(**facts, editable=editable, redacted=engine.config.redact)

    api.include_router(browsing_routes(engine))
    api.include_router(editing_routes(engine, tokens, uploads))
    api.include_router(chat_routes(engine, answer, uploads))
    unhealthy = {
        **BANK_PROBLEMS,
        404: "The server has no such bank.",
        503: f"A shard is not answering, or the {BAD_BANK}",
    }

    @api.get("/healthz", responses=problems(unhealthy))
    def health(bank: BankName = None) -> Health:
        """Whether the model is loaded, and every shard answers for the newest version of `bank`, or of each."""
        return engine.ready(HEALTH_SECONDS, bank)

    @api.get("/metrics", response_class=PlainTextResponse, responses=problems({503: "The metrics are out of reach."}))
    def metrics() -> Response:
        """For Prometheus: the totals of all the replicas."""
        with unavailable_on_error():
            return Response(engine.metrics.exposition(), media_type="text/plain; version=0.0.4")

    page_or_index: dict[int | str, dict[str, Any]] = {
        200: {"content": {"text/html": {"schema": {"type": "string"}}}},
        # This also defines the schema that `problems` refers to.
        500: {"model": Problem, "description": "The server failed, as it may on any route. Its log says why."},
    }

    @api.get("/", response_model=Index, responses=page_or_index)
    def index(request: Request) -> Response:
        """The page. A client that accepts application/json, and not text/html, is told where this description is."""
        accept = request.headers.get("accept", "").lower()
        if "application/json" in accept and "text/html" not in accept:
            found = Index(name="memcap", openapi=f"{request.scope.get('root_path', '')}{api.openapi_url}")
            return JSONResponse(found.model_dump(), headers={"Vary": "Accept"})

        html, headers = page()
        return HTMLResponse(html, headers={**headers, "Vary": "Accept"})

    return api


@cache
def page() -> tuple[str, dict[str, str]]:
    """Render the web page, and return it with its response headers."""
    html, policy = render(
        "serving/page/page.html",
        [f"serving/page/{name}" for name in _PAGE_FILES],
        "img-src 'self' data:; connect-src 'self'",
        limits={"suffixes": SUFFIXES, "bytes": MAX_BODY_BYTES, "images": MAX_IMAGES, "caption": MAX_CAPTION},
        token_variable=TOKEN_VARIABLE,
    )
    return html, {
        "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
