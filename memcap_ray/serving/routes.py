"""The HTTP application: its routers, and the routes about the server itself."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse

from memcap_ray.data.images import SUFFIXES
from memcap_ray.data.readers.annotations import MAX_CAPTION
from memcap_ray.evaluation.viewer import render
from memcap_ray.memory.facts import MAX_VALUE
from memcap_ray.serving.access import CHALLENGE, Anyone, Right, admit
from memcap_ray.serving.browsing import browsing_routes
from memcap_ray.serving.captioning import CaptionQueue, Submit, caption_routes
from memcap_ray.serving.chat import chat_routes
from memcap_ray.serving.editing import editing_routes
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.errors import (
    ACCESS_PROBLEMS,
    BAD_BANK,
    BANK_PROBLEMS,
    handle_errors,
    problems,
    unavailable_on_error,
)
from memcap_ray.serving.facts import TABLE_SUFFIXES, fact_routes
from memcap_ray.serving.metrics import TimeRequests
from memcap_ray.serving.schemas import MAX_BODY_BYTES, MAX_IMAGES, BankName, Health, Problem
from memcap_ray.serving.tokens import TOKEN_VARIABLE, BankTokens
from memcap_ray.serving.uploads import Uploads

HEALTH_SECONDS = 3
_PAGE_FILES = (
    *("page.css", "notices.js", "webstore.js", "session.js", "server.js", "files.js", "edits.js", "facts.js"),
    *(f"review/{name}.js" for name in ("shelf", "journal", "gaps", "item", "captioning", "queue", "holdings")),
    *(f"review/{name}.js" for name in ("teaching", "tables", "card", "grid", "zoom", "export", "view")),
    *("history.js", "bank.js", "unsaved.js", "form.js", "single.js", "page.js"),
)
"""They are joined into one script in this order, so a file's top-level code may use only the files before it."""


def create_api(engine: Engine, submit: Submit, tokens: Mapping[str, BankTokens]) -> FastAPI:
    """Build the FastAPI app. `tokens` has an entry for every bank's name, even if that bank has no token."""
    # FastAPI's own documentation routes would need no token, and their pages load scripts from other sites.
    api = FastAPI(title="memcap", version=version("memcap"), openapi_url=None)
    api.state.tokens = tokens
    handle_errors(api)
    api.add_middleware(TimeRequests, metrics=engine.metrics)
    uploads, captions = Uploads(), CaptionQueue(engine, submit)
    for router in (
        caption_routes(captions, uploads),
        chat_routes(engine, captions, uploads),
        fact_routes(engine, uploads),
        browsing_routes(engine),
        editing_routes(engine, uploads),
        _server_routes(engine),
    ):
        api.include_router(router, dependencies=[Depends(admit)])
    api.include_router(_open_routes(engine))
    return api


def _server_routes(engine: Engine) -> APIRouter:
    router = APIRouter()
    no_metrics = {**ACCESS_PROBLEMS, 503: "The metrics are out of reach."}

    @router.get("/metrics", response_class=PlainTextResponse, responses=problems(no_metrics))
    def metrics() -> Response:
        """For Prometheus: the totals of all the replicas and banks. Any of the server's tokens reads them."""
        with unavailable_on_error():
            return Response(engine.metrics.exposition(), media_type="text/plain; version=0.0.4")

    @router.get("/openapi.json", include_in_schema=False)
    def description(request: Request) -> Response:
        prefix = request.scope.get("root_path", "").rstrip("/")
        return JSONResponse(request.app.openapi() | ({"servers": [{"url": prefix}]} if prefix else {}))

    return router


def _open_routes(engine: Engine) -> APIRouter:
    """The two routes that have something to say to a caller with no token."""
    router = APIRouter()
    unhealthy = {**BANK_PROBLEMS, 503: f"A shard is not answering, or the {BAD_BANK}"}

    @router.get("/healthz", responses=problems(unhealthy), openapi_extra={"security": [{}]})
    def health(caller: Anyone, bank: BankName = None) -> Health:
        """Whether the server can caption. That needs no token, but asking about one `bank` needs that bank's."""
        name = None if bank is None else caller.bank(bank, Right.CAPTION)
        return engine.ready(HEALTH_SECONDS, name, known=caller.rights)

    html = {"text/html": {"schema": {"type": "string"}}}
    responses = problems({403: ACCESS_PROBLEMS[403]})
    responses[401] = {"content": html, "description": "The same page, which then asks for a token."}
    # This also defines the schema that `problems` refers to.
    responses[500] = {"model": Problem, "description": "The server failed, as it may on any route. Its log says why."}
    responses[200] = {"content": html}

    @router.get("/", response_class=Response, responses=responses)
    def index(caller: Anyone) -> Response:
        """The page. It is the same for everyone, and holds nothing of any bank."""
        text, headers = page()
        # A browser cannot send a token when it opens an address, but it does show the body of a 401.
        return HTMLResponse(text, headers=headers) if caller.rights else HTMLResponse(text, 401, headers | CHALLENGE)

    return router


@cache
def page() -> tuple[str, dict[str, str]]:
    """Render the web page, and return it with its response headers."""
    limits: dict[str, Any] = {
        "suffixes": SUFFIXES,
        "bytes": MAX_BODY_BYTES,
        "images": MAX_IMAGES,
        "caption": MAX_CAPTION,
        "fact": MAX_VALUE,
        "tables": TABLE_SUFFIXES,
    }
    html, policy = render(
        "serving/page/page.html",
        [f"serving/page/{name}" for name in _PAGE_FILES],
        "img-src 'self' data: blob:; connect-src 'self'",
        limits=limits,
        token_variable=TOKEN_VARIABLE,
    )
    return html, {
        "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",  # under no-referrer, a browser may send our own edits with `Origin: null`
        "Cache-Control": "no-cache",
    }
