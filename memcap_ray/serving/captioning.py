"""The route that captions an image, and the way from a request to its batch, which the chat route shares."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import JSONResponse

from memcap_ray.data.images import check_image, data_uri, preview
from memcap_ray.serving.access import Admitted, Caller, Right
from memcap_ray.serving.engine import CaptionJob, Engine, Outcome
from memcap_ray.serving.errors import BAD_BANK, BANK_PROBLEMS, problems
from memcap_ray.serving.schemas import Answer, CaptionOptions
from memcap_ray.serving.uploads import IMAGE_BODY, UPLOAD_PROBLEMS, Admission, Upload, Uploads, read_image

Submit = Callable[[CaptionJob], Awaitable[Outcome]]
"""Puts a job in the engine's next batch."""

NO_CAPTION_CAUSE = "The rules leave nothing to say of this image, or it needs a fallback model that is not there."
CAPTION_PROBLEMS = {
    **UPLOAD_PROBLEMS,
    **BANK_PROBLEMS,
    400: f"{UPLOAD_PROBLEMS[400]} Or the options cannot be met.",
    422: f"An option is unknown or out of range. Or: {NO_CAPTION_CAUSE}",
    503: f"The server is overloaded, a shard is not answering, or the {BAD_BANK}",
}


class CaptionQueue:
    """Admits requests for captions up to the server's limit, and waits for their batches."""

    def __init__(self, engine: Engine, submit: Submit) -> None:
        self._engine, self._submit = engine, submit
        self._admission = Admission(engine.config.max_requests, "images")

    async def answer(self, caller: Caller, image: Upload, options: CaptionOptions) -> dict[str, Any]:
        bank = self._bank_for(caller, options)
        # Evidence quotes the bank's records, so it would list them for a token that must not.
        redact = self._engine.config.redact or (bank is not None and not caller.may(Right.READ, bank))
        rule = self._engine.model.manifest.encoder.pixels
        with self._admission.place():
            # The header is checked here, so that a bad image is refused without waiting for a batch.
            await asyncio.to_thread(check_image, image.data, image.name or "the image", rule)
            outcome = await self._submit(CaptionJob(image.data, image.name, options, bank, redact))
            if isinstance(outcome, Exception):
                raise outcome
            if side := options.thumbnail:
                outcome["thumbnail"] = data_uri(await asyncio.to_thread(preview, image.data, side, rule))
        return outcome

    def _bank_for(self, caller: Caller, options: CaptionOptions) -> str | None:
        """Return the bank that a caption is to use, or None if the model is to answer alone."""
        if options.bank is None and not options.memory:
            return None
        bank = caller.bank(options.bank, Right.CAPTION)
        return bank if options.memory and self._engine.memories else None


def caption_routes(captions: CaptionQueue, uploads: Uploads) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post(
        "/caption",
        response_model=Answer,
        responses=problems(CAPTION_PROBLEMS),
        openapi_extra={"requestBody": IMAGE_BODY},
    )
    async def caption(request: Request, caller: Admitted, options: Annotated[CaptionOptions, Query()]) -> JSONResponse:
        """Caption one image."""
        return JSONResponse(await captions.answer(caller, await read_image(request, uploads), options))

    return router
