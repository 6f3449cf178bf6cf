"""`openai:NAME`: a model behind an OpenAI-compatible address. Requests overlap, and answers are cached and counted."""

import io
import json
import math
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from PIL import Image

from memcap_ray.core.errors import EndpointRefused, InputError, NoCaption
from memcap_ray.core.progress import counted, log
from memcap_ray.core.storage import digest
from memcap_ray.data.images import ImageInput, data_uri, read_image_file
from memcap_ray.data.pixels import PixelRule
from memcap_ray.models.answer_cache import store_answer, stored_answer
from memcap_ray.models.chat import ChatAnswer, Prompt, Sampling, checked, shown_image, source_of
from memcap_ray.models.connection import Access, Connection, requests_in_flight
from memcap_ray.models.overlap import send_all
from memcap_ray.text.replies import has_reasoning

PREAMBLE_TOKENS, REASONING_TOKENS = 24, 4096
"""The tokens that a model may use beyond the caption. It gets the second number once it is seen to reason."""

Usage = Counter[str]
"""Counts of `requests`, `cached` answers, `failed` ones, `prompt_tokens` and `completion_tokens`."""

announced: set[tuple[str, str]] = set()
"""The (model, address) pairs that the user has been told about. A run loads its model several times."""


class Endpoint:
    def __init__(self, name: str, rule: PixelRule, tiles: bool = False) -> None:
        self.name, self.rule, self.tiles = name, rule, tiles
        self.usage: Usage = Counter()
        self.last_failure: str | None = None
        self._lock, self._is_reasoning_model = threading.Lock(), False

    @cached_property
    def connection(self) -> Connection:
        return Connection(self.name, Access.from_environment())

    def announce(self) -> None:
        """Say where the images go, unless that has been said. Bad settings are refused here."""
        requests_in_flight()
        address = self.connection.access.shown_address
        if (self.name, address) not in announced:
            log.warning("Images, with their facts and similar examples, are sent to %s at %s", self.name, address)
            announced.add((self.name, address))

    def answer(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[ChatAnswer]:
        self.announce()
        return send_all(partial(self._answer_or_failure, sampling), prompts)

    def _answer_or_failure(self, sampling: Sampling, prompt: Prompt, stop: threading.Event) -> ChatAnswer:
        try:
            answer = self._answer(prompt, sampling, stop)
        except EndpointRefused:
            raise
        except InputError as error:
            answer = ChatAnswer(failure=str(error))
        if answer.failure:
            self.last_failure = answer.failure
            self._count(failed=1)
        return answer

    def _answer(self, prompt: Prompt, sampling: Sampling, stop: threading.Event) -> ChatAnswer:
        content = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": self._jpeg_uri(source_of(part))}}
            for part in prompt.parts
        ]
        key = digest(json.dumps([self.connection.access.shown_address, self.name, content, sampling]))
        if sampling.is_repeatable and (stored := stored_answer(key)):
            self._count(cached=1)
            return stored
        answer = self._ask(content, sampling, stop)
        if sampling.is_repeatable and not answer.failure:
            image_hash = prompt.image.hash or _content_hash(source_of(prompt.image))
            store_answer(key, answer, [image_hash, *prompt.examples])
        return answer

    def _jpeg_uri(self, source: ImageInput) -> str:
        image, file = shown_image(source, self.rule, self.tiles), io.BytesIO()
        image.info.clear()  # the pixels alone leave this machine
        image.save(file, "JPEG", quality=90)
        return data_uri(file.getvalue())

    def _ask(self, content: list[Any], sampling: Sampling, stop: threading.Event) -> ChatAnswer:
        may_reason = self._is_reasoning_model
        fields = {
            "messages": [{"role": "user", "content": content}],
            "max_tokens": sampling.max_tokens + (REASONING_TOKENS if may_reason else PREAMBLE_TOKENS),
            "temperature": min(sampling.temperature, 2.0),  # the most that the API allows
            "logprobs": True,
        }
        completion = self.connection.complete(fields | ({} if sampling.seed is None else {"seed": sampling.seed}), stop)
        try:
            tokens = completion.get("usage") or {}
            counts = {name: int(tokens.get(name) or 0) for name in ("prompt_tokens", "completion_tokens")}
            self._count(requests=1, **counts)
            answer, has_reasoned = _read(completion)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise NoCaption("the endpoint's answer is not a chat completion") from None
        if answer.truncated and has_reasoned and not may_reason:
            self._is_reasoning_model = True
            return self._ask(content, sampling, stop)
        return checked(answer)

    def _count(self, **counts: int) -> None:
        with self._lock:
            self.usage.update(counts)


def _content_hash(source: ImageInput) -> str:
    if isinstance(source, Image.Image):
        return ""
    return digest(source if isinstance(source, bytes) else read_image_file(source))


def _read(completion: dict[str, Any]) -> tuple[ChatAnswer, bool]:
    """Return a completion's answer, and whether the model spent tokens on reasoning."""
    choice = completion["choices"][0]
    message, ending = choice["message"], choice.get("finish_reason")
    if message.get("refusal") or ending == "content_filter":
        return ChatAnswer(
            failure=f"the model refused: {str(message.get('refusal') or 'content filter')[:200]!r}"
        ), False
    text = message.get("content") or ""
    if not isinstance(text, str):
        text = "".join(part["text"] for part in text if part["type"] == "text")
    tokens = (choice.get("logprobs") or {}).get("content") or ()
    log_probs = [(str(token["token"]), token["logprob"]) for token in tokens]
    if not all(isinstance(value, int | float) and math.isfinite(value) for _, value in log_probs):
        log_probs = []
    details = (completion.get("usage") or {}).get("completion_tokens_details") or {}
    reasoning = message.get("reasoning_content") or message.get("reasoning") or details.get("reasoning_tokens")
    return ChatAnswer(text, ending == "length", log_probs), bool(reasoning) or has_reasoning(text) or not text


@contextmanager
def metered(endpoint: Endpoint | None, work: str, most_requests: int) -> Iterator[Usage]:
    """Say how many requests some work will make, and afterwards what it used. The yielded counts are filled in then."""
    used: Usage = Counter()
    if endpoint is None or not most_requests:
        yield used
        return
    endpoint.announce()
    log.info("%s makes at most %s, and any retries", work, counted(most_requests, "request"))
    before = endpoint.usage.copy()
    try:
        yield used
    finally:
        used.update(endpoint.usage - before)
        log.info("%s %s", work, usage_text(used))
        if used["failed"] and endpoint.last_failure:
            log.info("The last failure: %s", endpoint.last_failure)


def usage_text(used: Usage) -> str:
    tokens = f"{used['prompt_tokens']:,} prompt and {used['completion_tokens']:,} completion tokens"
    cached = f"; {counted(used['cached'], 'answer')} came from the cache" if used["cached"] else ""
    failed = f"; {counted(used['failed'], 'request')} failed" if used["failed"] else ""
    return f"used {tokens} in {counted(used['requests'], 'request')}{cached}{failed}"
