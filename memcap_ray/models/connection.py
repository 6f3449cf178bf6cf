"""Sending chat requests to an OpenAI-compatible address: retrying them, and deciding whose fault a failure is.

The address and the key come from the environment alone, so that no stored model or bank can send images anywhere.
"""

import itertools
import math
import os
import random
import re
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from memcap_ray.core.errors import EndpointDown, EndpointRefused, InputError, NoCaption

if TYPE_CHECKING:
    import openai

ADDRESS_VARIABLE, KEY_VARIABLE = "OPENAI_BASE_URL", "OPENAI_API_KEY"
REQUESTS_VARIABLE, TIMEOUT_VARIABLE = "MEMCAP_OPENAI_REQUESTS", "MEMCAP_OPENAI_TIMEOUT"
DEFAULT_REQUESTS, MOST_REQUESTS, DEFAULT_TIMEOUT = 8, 256, 120

RETRIES, FIRST_PAUSE, LONGEST_PAUSE = 6, 0.5, 60.0
"""The pauses double, so an outage of about half a minute is waited out."""
_RETRIES_OF_A_CRASH = 2
"""Some servers answer 500 to an image that they cannot read, however often it is sent."""
_CONNECT_SECONDS = 10.0
_NO_KEY = "none"
"""The client insists on a key, which a server of the user's own may not have."""
_OPTIONAL_FIELDS = ("logprobs", "temperature", "seed", "max_tokens")


@dataclass(frozen=True)
class Access:
    address: str
    key: str = field(repr=False)
    timeout: float

    @classmethod
    def from_environment(cls) -> "Access":
        address, key = (os.environ.get(name, "").strip() for name in (ADDRESS_VARIABLE, KEY_VARIABLE))
        if not _is_http_address(address):
            problem = "is not an http:// or https:// address" if address else "is not set"
            raise InputError(
                f"an openai: model is sent your images at the address in {ADDRESS_VARIABLE}, which {problem}. "
                "Set it, as in http://localhost:8000/v1 or https://api.openai.com/v1"
            )
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has a character that no key has")
        return cls(address, key, _positive_number(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT, 86_400))

    @property
    def shown_address(self) -> str:
        """The address with no password or query, either of which may be a secret."""
        parts = urlsplit(self.address)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    def without_secrets(self, text: str) -> str:
        """Some servers repeat the key in their errors, whole or with its middle starred out."""
        for secret in filter(None, (self.key, urlsplit(self.address).password, urlsplit(self.address).query)):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[secret]", text)
        return re.sub(r"\S+\*{4,}\w*", "[secret]", text)


def _is_http_address(address: str) -> bool:
    try:
        parts = urlsplit(address)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and address.isprintable()
    except ValueError:
        return False


def requests_in_flight() -> int:
    return math.ceil(_positive_number(REQUESTS_VARIABLE, DEFAULT_REQUESTS, MOST_REQUESTS))


def _positive_number(variable: str, default: float, most: float) -> float:
    try:
        number = float(os.environ.get(variable) or default)
    except ValueError:
        number = math.nan
    if not 0 < number <= most:
        raise InputError(f"{variable} must be a number above 0 and up to {most:,}, not {os.environ[variable]!r}")
    return number


class Connection:
    """One model at one address. Any number of threads may use it."""

    def __init__(self, model: str, access: Access) -> None:
        import openai  # it takes most of a second

        self.model, self.access = model, access
        self._client = openai.OpenAI(
            base_url=access.address,
            api_key=access.key or _NO_KEY,
            timeout=openai.Timeout(access.timeout, connect=min(access.timeout, _CONNECT_SECONDS)),
            max_retries=0,  # it would retry a timeout too, and so pay for it again
            http_client=openai.DefaultHttpxClient(follow_redirects=False),  # images go only where the user said
        )
        self._rejected_fields: set[str] = set()

    def complete(self, fields: dict[str, Any], stop: threading.Event) -> Any:
        """Return the JSON of a chat completion.

        `NoCaption` means that this request failed. Any other error means that all of them would. Once `stop` is set, no
        further attempt is made.
        """
        import openai

        for attempt in itertools.count():
            sent = self._accepted(fields)
            try:
                return self._client.chat.completions.with_raw_response.create(
                    model=self.model, **sent
                ).http_response.json()
            except ValueError:
                raise EndpointRefused(
                    f"{self.access.shown_address} does not answer in JSON: check {ADDRESS_VARIABLE}"
                ) from None
            except openai.APIConnectionError as error:
                pause = self._pause_after_no_answer(error, attempt)
            except openai.APIStatusError as error:
                if rejected := _rejected_field(error, sent):
                    self._rejected_fields.add(rejected)
                    continue
                pause = self._pause_after_status(error, attempt)
            if stop.wait(pause):
                raise NoCaption("the request was given up")

    def _accepted(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Leave out what the server has rejected. Those that reject `max_tokens` know it by a newer name."""
        accepted = {name: value for name, value in fields.items() if name not in self._rejected_fields}
        return accepted if "max_tokens" in accepted else accepted | {"max_completion_tokens": fields["max_tokens"]}

    def _pause_after_no_answer(self, error: "openai.APIConnectionError", attempt: int) -> float:
        import openai

        cause = error.__cause__ or error
        if isinstance(error, openai.APITimeoutError) and type(cause).__name__ != "ConnectTimeout":
            raise NoCaption(f"the model gave no answer in {self.access.timeout:g} s ({TIMEOUT_VARIABLE})") from None
        if attempt >= RETRIES:
            reason = self.access.without_secrets(str(cause) or type(cause).__name__)
            raise EndpointDown(f"cannot reach {self.access.shown_address} in {attempt + 1} tries: {reason}") from None
        return _backoff(attempt)

    def _pause_after_status(self, error: "openai.APIStatusError", attempt: int) -> float:
        status, address = error.status_code, self.access.shown_address
        said = f"{status}: {self.access.without_secrets(_message(error))[:300]}"
        if status in (401, 403):
            raise EndpointRefused(f"{address} answered {said}. Check {KEY_VARIABLE}") from None
        if status in (404, 405) or status < 400:
            raise EndpointRefused(
                f"{address} answered {said}. Check the model's name, {self.model}, and {ADDRESS_VARIABLE}, "
                "which usually ends in /v1"
            ) from None
        if status == 402 or error.code == "insufficient_quota":
            raise EndpointRefused(f"{address} answered {said}") from None
        may_pass = status in (408, 409, 429) or status >= 500
        if not may_pass or (status == 500 and attempt >= _RETRIES_OF_A_CRASH):
            raise NoCaption(f"the endpoint answered {said}") from None
        if attempt >= RETRIES:
            raise EndpointDown(f"after {attempt + 1} tries, {address} still answered {said}") from None
        return max(_backoff(attempt), _retry_after(error))


def _backoff(attempt: int) -> float:
    return FIRST_PAUSE * 2**attempt * random.uniform(0.75, 1.25)  # jitter, so that requests do not all retry at once


def _retry_after(error: "openai.APIStatusError") -> float:
    seconds = error.response.headers.get("retry-after", "")
    return min(float(seconds), LONGEST_PAUSE) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", seconds) else 0.0


def _message(error: "openai.APIStatusError") -> str:
    body = error.body
    if isinstance(body, dict):
        body = body.get("message") or body.get("detail") or body
    printable = "".join(character if character.isprintable() else " " for character in str(body or ""))
    return " ".join(printable.split()).rstrip(".") or error.response.reason_phrase


def _rejected_field(error: "openai.APIStatusError", sent: dict[str, Any]) -> str | None:
    """Return the field that a server names in its refusal, if the request can do without it."""
    if error.status_code not in (400, 403, 422):
        return None
    said = f"{error.param} {_message(error)}".lower()
    named = (name for name in _OPTIONAL_FIELDS if name in sent and re.search(rf"\b{name}\b", said))
    return next((name for name in named if name != "max_tokens" or "max_completion_tokens" in said), None)
