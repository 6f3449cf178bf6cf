"""A loopback proxy in front of the S3 server, for the faults and habits that SeaweedFS does not have."""

import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from email.message import Message
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: bytes

    @property
    def is_conditional(self):
        return self.method == "PUT" and ("If-Match" in self.headers or "If-None-Match" in self.headers)


@dataclass
class Response:
    status: int
    body: bytes
    headers: dict = field(default_factory=dict)


def s3_error(status, code):
    body = f"<Error><Code>{code}</Code><Message>The proxy says so.</Message></Error>".encode()
    return Response(status, body, {"Content-Length": str(len(body))})


class S3Proxy(ThreadingHTTPServer):
    """Set `intercept` to a function of the request. It returns a response, or None to let the server answer."""

    def __init__(self, server_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.upstream = f"http://127.0.0.1:{self.server_port}", urlsplit(server_url).netloc
        self.requests = []
        self.intercept = lambda request: None

    def forward(self, request):
        """The Host header is signed, so it goes on as it came."""
        with closing(HTTPConnection(self.upstream)) as connection:
            connection.request(request.method, request.path, request.body, dict(request.headers))
            response = connection.getresponse()
            headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            return Response(response.status, response.read(), headers)

    @contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        with self:
            try:
                yield self
            finally:
                self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        response = self.server.intercept(request) or self.server.forward(request)
        self.send_response_only(response.status)
        for name, value in (response.headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        if request.method != "HEAD":
            self.wfile.write(response.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer
