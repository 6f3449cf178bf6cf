"""A stand-in for an OpenAI-compatible server, on loopback. Its user decides what it says, and how it misbehaves."""

import base64
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

PROMPT_TOKENS, COMPLETION_TOKENS = 100, 10


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    authorization: str | None

    @property
    def text(self) -> str:
        return "".join(part.get("text", "") for part in self.body["messages"][0]["content"])

    @property
    def images(self) -> list[bytes]:
        uris = (part["image_url"]["url"] for part in self.body["messages"][0]["content"] if "image_url" in part)
        return [base64.b64decode(uri.partition(",")[2]) for uri in uris]


@dataclass(frozen=True)
class Response:
    body: Any
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


def completion(content: str | None, finish_reason: str = "stop", logprobs: Any = None, **message: Any) -> Response:
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": COMPLETION_TOKENS}
    return Response({"choices": [choice | {"index": 0, "logprobs": logprobs}], "usage": usage})


def failure(status: int, message: str, headers: Mapping[str, str] | None = None, **fields: Any) -> Response:
    return Response({"error": {"message": message, **fields}}, status, headers or {})


class StandIn(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply: Callable[[Request], str | Response | None] = lambda request: "A red ring."
        """Gives a request's answer. With None the connection is dropped."""
        self.requests: list[Request] = []
        self.stopped = threading.Event()
        """A reply that hangs waits for this."""

    @contextmanager
    def running(self) -> Iterator[Self]:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield self
        finally:
            self.stopped.set()
            self.shutdown()
            self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: StandIn
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request := Request(body, self.headers["Authorization"]))
        reply = self.server.reply(request) if self.path == "/v1/chat/completions" else failure(404, "Not Found")
        if reply is None:
            self.close_connection = True
            return
        response = completion(reply) if isinstance(reply, str) else reply
        data = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        with suppress(ConnectionError):  # the client has stopped waiting
            self.send_response(response.status)
            for name, value in {"Content-Type": "application/json", **response.headers}.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, format: str, *args: Any) -> None:
        pass
