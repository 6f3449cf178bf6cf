"""The OpenAI-compatible routes, through which that API's clients get captions. A request's `model` names the bank."""

import base64
import json
import re
import time
import uuid
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from memcap_ray.core.errors import InputError
from memcap_ray.inference import decode_config
from memcap_ray.models.store import Model
from memcap_ray.serving.access import Admitted, Caller, Right
from memcap_ray.serving.captioning import CAPTION_PROBLEMS, NO_CAPTION_CAUSE, CaptionQueue
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.errors import ACCESS_PROBLEMS, BANK_PROBLEMS, OPENAI_TAG, problems
from memcap_ray.serving.schemas import Answer, CaptionOptions, Schema
from memcap_ray.serving.uploads import Upload, Uploads
from memcap_ray.text.words import words

UNREAD_TEXT = "the text of the messages is not read: the answer is the image's caption, whatever is asked"
NO_CAPTION = "the bank holds nothing like this image, so it has no caption"
_MOST_TOKENS = 256
_FIXED_NAME = re.compile(r"(.*/)?(gpt-|chatgpt|llava|koboldcpp|local[-_ ]?model).*|.*[/:].*|local|model", re.IGNORECASE)
"""The names that clients send when they have no setting for a model: placeholders, or another service's org/model."""
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class _Part(BaseModel):
    type: str
    text: str | None = None
    image_url: str | dict[str, Any] | None = None


class _Message(BaseModel):
    role: str
    content: str | list[_Part] | None = None

    @property
    def parts(self) -> list[_Part]:
        return [_Part(type="text", text=self.content)] if isinstance(self.content, str) else self.content or []

    @property
    def text(self) -> str:
        return "".join(part.text or "" for part in self.parts).strip()


class ChatRequest(BaseModel):
    """The API's other keys are accepted, and named in the answer's warnings."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    messages: list[_Message] = Field(min_length=1)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    max_tokens: int | None = None
    """Below 1 it means no limit, as it does to llama.cpp."""
    max_completion_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    """Below 0 it means a random one."""
    n: int | None = None
    response_format: dict[str, Any] | None = None
    memcap: CaptionOptions = CaptionOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """Clients send null for what they leave unset."""
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None}

    def image(self) -> bytes:
        last = next((message for message in reversed(self.messages) if message.role == "user"), _Message(role="user"))
        urls = [part.image_url for part in last.parts if part.type == "image_url"]
        if len(urls) != 1:
            raise InputError(f"the last user message has {len(urls)} images, and must have one, as an image_url part")
        url = urls[0].get("url") if isinstance(urls[0], dict) else urls[0]
        if not (isinstance(url, str) and (start := _DATA_URL.match(url))):
            raise InputError("memcap fetches no URL: send the image as a data URL, such as data:image/jpeg;base64,...")
        try:
            return base64.b64decode("".join(url[start.end() :].split()), validate=True)
        except ValueError:
            raise InputError("the image's data URL is not valid base64") from None

    def options(self, bank: str, own_limit: int) -> CaptionOptions:
        """Return the caption's options. The request may lower the model's `own_limit` of tokens, but not raise it."""
        if (self.response_format or {}).get("type", "text") != "text":
            raise InputError("a caption is plain text, so response_format can only be text")
        if self.n not in (None, 1):
            raise InputError("an answer has one caption, so n can only be 1")
        if self.memcap.bank not in (None, bank):
            raise InputError("`model` names the bank, so leave memcap.bank out")
        changes: dict[str, Any] = {"bank": bank}
        if 0 < (limit := self.max_completion_tokens or self.max_tokens or 0) < own_limit:
            changes["max_tokens"] = min(limit, _MOST_TOKENS)
        if self.messages[-1].role == "assistant":
            changes["prefix"] = self.messages[-1].text
        if self.memcap.sample:
            changes |= self._sampling()
        options = changes | self.memcap.model_dump(exclude_none=True)
        if self.temperature == 0 and self.memcap.sample and self.memcap.temperature is None:
            options |= {"sample": False, "seed": None}  # to this API, temperature 0 is no sampling at all
        return CaptionOptions(**options)

    def warnings(self) -> list[str]:
        read = self.messages[:-1] if self.messages[-1].role == "assistant" else self.messages
        warnings = [UNREAD_TEXT] if any(message.text for message in read) else []
        if not self.memcap.sample:
            warnings += [f'{key} has no effect without "memcap": {{"sample": true}}' for key in self._sampling()]
        return warnings + [f"{key:.60} has no effect" for key in list(self.model_extra or ())[:32]]

    def _sampling(self) -> dict[str, float]:
        """Return the request's settings that only have an effect when sampling."""
        settings: dict[str, float] = {}
        if self.temperature:
            settings["temperature"] = self.temperature
        if self.seed is not None and self.seed >= 0:
            settings["seed"] = self.seed
        return settings


def _bank_for(model: str | None, caller: Caller) -> str:
    """Return the bank that a client means by `model`. A placeholder means the caller's bank, if it has only one."""
    if model and model not in caller.rights and len(caller.rights) == 1 and _FIXED_NAME.fullmatch(model):
        return next(iter(caller.rights))
    return caller.bank(model or None, Right.CAPTION)


class Said(Schema):
    role: Literal["assistant"]
    content: str


class Choice(Schema):
    index: int
    message: Said
    finish_reason: Literal["stop", "length"]


class Usage(Schema):
    prompt_tokens: int
    """Always 0, since no text is read."""
    completion_tokens: int
    total_tokens: int


class Completion(Schema):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[Choice]
    usage: Usage
    memcap: Answer
    """What /v1/caption would answer, with the confidence. In a stream, the chunk with `finish_reason` has it."""


class ServedModel(Schema):
    id: str
    """A bank's name."""
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "memcap"


class ServedModels(Schema):
    object: Literal["list"] = "list"
    data: list[ServedModel]


class ChatError(Schema):
    message: str
    type: str
    param: None
    code: str | None


class ChatProblem(Schema):
    error: ChatError


_BODY = {
    "type": "object",
    "required": ["messages"],
    "properties": {
        "model": {"type": "string", "description": "The bank's name; by default, as for /v1/caption."},
        "messages": {"type": "array", "description": "The last user message holds one image, as a data URL."},
        "stream": {"type": "boolean"},
        "max_tokens": {"type": "integer", "description": "-1 sets no limit."},
        "max_completion_tokens": {"type": "integer"},
        "memcap": {"type": "object", "description": "The options of /v1/caption."},
    },
}


def chat_routes(engine: Engine, captions: CaptionQueue, uploads: Uploads) -> APIRouter:
    router, started = APIRouter(prefix="/v1", tags=[OPENAI_TAG]), int(time.time())

    @router.get("/models", responses=problems(ACCESS_PROBLEMS, ChatProblem))
    def list_models(caller: Admitted) -> ServedModels:
        """The banks that the caller can use. A server with no bank lists `default`, which is its model alone."""
        return ServedModels(data=[ServedModel(id=name, created=started) for name in caller.rights])

    @router.get("/models/{model:path}", responses=problems(BANK_PROBLEMS, ChatProblem))
    def show_model(model: str, caller: Admitted) -> ServedModel:
        """The bank that a request with this `model` would use."""
        return ServedModel(id=_bank_for(model, caller), created=started)

    bad_request = "The request is not valid, or has no readable image in a data URL."
    causes = CAPTION_PROBLEMS | {400: bad_request, 422: NO_CAPTION_CAUSE}
    responses: dict[int | str, dict[str, Any]] = problems(causes, ChatProblem) | {
        200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}},
        500: {"model": ChatProblem, "description": "The server failed. Its log says why."},
    }
    body = {"required": True, "content": {"application/json": {"schema": _BODY}}}

    @router.post(
        "/chat/completions",
        response_model=Completion,
        responses=responses,
        openapi_extra={"requestBody": body},
    )
    async def complete_chat(request: Request, caller: Admitted) -> Response:
        """Caption the last user message's image, as OpenAI's API answers. The messages' text is not read."""
        try:
            chat = ChatRequest.model_validate_json(await uploads.receive(request))
            bank = _bank_for(chat.model, caller)
            options = chat.options(bank, own_limit := decode_config(engine.model).max_tokens)
        except ValidationError as error:
            problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
            raise InputError(f"{'.'.join(map(str, problem['loc'])):.200} {problem['msg']}".strip()) from None
        answer = await captions.answer(caller, Upload(chat.image(), None), options)
        is_empty = answer["unfamiliar"] and not answer["caption"]
        if warnings := ([NO_CAPTION] if is_empty else []) + chat.warnings() + answer.get("warnings", []):
            answer["warnings"] = warnings
        if answer["truncated"]:
            tokens = options.max_tokens or own_limit  # the end of its sentence was never decoded
        else:
            tokens = _token_count(answer["caption"], engine.model)
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": bank}
        usage = {"prompt_tokens": 0, "completion_tokens": tokens, "total_tokens": tokens}
        end = {"index": 0, "finish_reason": "length" if answer["truncated"] else "stop"}
        if chat.stream:
            chunks = _chunks(answer, end, usage if (chat.stream_options or {}).get("include_usage") else None)
            events = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
            return Response(
                "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]), media_type="text/event-stream"
            )
        choice = {**end, "message": {"role": "assistant", "content": answer["caption"]}}
        return JSONResponse(
            {**head, "object": "chat.completion", "choices": [choice], "usage": usage, "memcap": answer}
        )

    return router


def _token_count(caption: str, model: Model) -> int:
    """Count a caption in its decoder's tokens, or in words and marks if the model has no decoder."""
    return len(model.vocabulary.pieces(caption) if caption and model.has_decoder else words(caption))


def _chunks(answer: dict[str, Any], end: dict[str, Any], usage: dict[str, int] | None) -> Iterator[dict[str, Any]]:
    """Yield a finished caption word by word. No word can be sent earlier, since the search may still replace it."""
    deltas = ({"content": word} for word in re.findall(r"\s*\S+\s*", answer["caption"]))
    for delta in ({"role": "assistant", "content": ""}, *deltas):
        yield {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {"choices": [{**end, "delta": {}}], "memcap": answer}
    if usage:
        yield {"choices": [], "usage": usage}
