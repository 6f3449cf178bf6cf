"""The HTTP routes."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cache
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from starlette.exceptions import HTTPException

from memcap_ray.data.images import SUFFIXES, check_image, data_uri, preview
from memcap_ray.data.readers.annotations import MAX_CAPTION
from memcap_ray.evaluation.viewer import render
from memcap_ray.serving.browsing import browsing_routes
from memcap_ray.serving.config import TOKEN_VARIABLE
from memcap_ray.serving.editing import Editor, editing_routes
from memcap_ray.serving.engine import Engine, Job, Outcome
from memcap_ray.serving.errors import BAD_BANK, NO_BANK, handle_errors, problems, unavailable_on_error
from memcap_ray.serving.metrics import TimeRequests
from memcap_ray.serving.schemas import (
    MAX_BODY_BYTES,
    MAX_IMAGES,
    Answer,
    CaptionOptions,
    Health,
    Index,
    MemorySummary,
    Problem,
)
from memcap_ray.serving.uploads import IMAGE_BODY, UPLOAD_PROBLEMS, Admission, Uploads, read_image

HEALTH_SECONDS = 3
_PAGE_FILES = ("page.css", "server.js", "edits.js", "queue.js", "review.js", "bank.js", "single.js", "page.js")


def create_api(engine: Engine, submit: Callable[[Job], Awaitable[Outcome]], token: str | None = None) -> FastAPI:
    """Build the FastAPI app. `submit` puts a job in the engine's next batch. Edits are off without a `token`."""
    # FastAPI's own documentation pages would load scripts from other sites.
    api = FastAPI(title="memcap", version=version("memcap"), docs_url=None, redoc_url=None)
    handle_errors(api)
    api.add_middleware(TimeRequests, metrics=engine.metrics)
    uploads, admission = Uploads(), Admission(engine.config.max_requests, "images")
    editor = Editor(engine) if engine.memory else None

    @api.post(
        "/v1/caption",
        response_model=Answer,
        responses=problems(
            {
                **UPLOAD_PROBLEMS,
                422: "An option is unknown or out of range.",
                503: f"The server is overloaded, a shard is not answering, or the {BAD_BANK}",
            }
        ),
        openapi_extra={"requestBody": IMAGE_BODY},
    )
    async def caption(request: Request, options: Annotated[CaptionOptions, Query()]) -> JSONResponse:
        """Caption one image."""
        data, name = await read_image(request, uploads)
        with admission.place():
            rule = engine.model.manifest.encoder.pixels
            await asyncio.to_thread(check_image, data, name or "the image", rule)  # a refusal waits for no batch
            outcome = await submit(Job(data, name, options))
            if isinstance(outcome, Exception):
                raise outcome
            if options.thumbnail:
                outcome["thumbnail"] = data_uri(await asyncio.to_thread(preview, data, options.thumbnail, rule))
        return JSONResponse(outcome)

    @api.get("/v1/memory", responses=problems({404: "The server has no bank.", 503: f"The {BAD_BANK}"}))
    def memory() -> MemorySummary:
        """What the bank's newest version holds, and what this server lets a client do with it."""
        if not (engine.memory and editor):
            raise HTTPException(404, NO_BANK)
        manifest = engine.memory.newest().bank.manifest
        facts = manifest.model_dump(include=set(MemorySummary.model_fields)) | manifest.counts.model_dump()
        return MemorySummary(**facts, editable=bool(token) and editor.can_write(), redacted=engine.config.redact)

    api.include_router(browsing_routes(engine))
    api.include_router(editing_routes(editor, token, uploads))

    @api.get("/healthz", responses=problems({503: f"A shard is not answering, or the {BAD_BANK}"}))
    def health() -> Health:
        """Whether the model is loaded, and every shard answers for the bank's newest version."""
        return engine.ready(HEALTH_SECONDS)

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
