"""What the parts share: a `memcap serve` process, clients that keep it busy, and their summary."""

import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from memcap_ray.serving.tokens import token_variable

TOKEN = "benchmark"
KEY = {"Authorization": f"Bearer {TOKEN}"}
MEMCAP = [sys.executable, "-c", "from memcap_ray.cli.main import main; main()"]
HANG_SECONDS = 120
CHECKED_FILES = 48
"""The clients of most parts send only these first files. The others are free to be taught."""
EXAMPLES = "/v1/memory/examples"


@dataclass(frozen=True)
class Setup:
    model: str
    bank: Path
    files: list[Path]
    seconds: float
    clients: int
    flags: tuple[str, ...]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def client(url: str) -> httpx.Client:
    return httpx.Client(base_url=url, timeout=HANG_SECONDS, trust_env=False, headers=KEY)


@dataclass
class Server:
    url: str
    process: psutil.Process

    def processes(self) -> list[tuple[str, psutil.Process]]:
        """The command and all that it started, each with its role."""
        named = [("memcap serve", self.process)]
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                words = child.cmdline() or [child.name()]
                program = next((word for word in words if word.endswith(".py")), words[0])
                named.append((Path(program).name.removeprefix("ray::").replace(":", ".").partition(".")[0], child))
        return named

    def captioner(self) -> psutil.Process:
        """The process that holds the model."""
        return next((process for role, process in self.processes() if role == "ServeReplica"), self.process)

    def megabytes(self) -> int:
        """One process's resident memory. For several, the pages that they share are counted once (PSS)."""
        if len(self.processes()) == 1:
            return round(self.process.memory_info().rss / 1e6)
        return round(sum(process.memory_full_info().pss for _, process in self.processes()) / 1e6)

    def kill(self) -> None:
        """With no chance to finish anything."""
        for _, process in reversed(self.processes()):
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def server(setup: Setup, *more_flags: str) -> Iterator[Server]:
    port, bank, options = free_port(), setup.bank, [*setup.flags, *more_flags]
    command = [*MEMCAP, "serve", "--model", setup.model, "--memory", str(bank), "--port", str(port), *options]
    # A killed server leaves Ray's folder behind, so it goes beside the bank's copy.
    environment = {**os.environ, "MEMCAP_API_TOKEN": TOKEN, "TMPDIR": str(bank.parent)}
    names = [option.split("=")[1] for option in options if option.startswith("--bank=")]
    environment |= {token_variable(name): TOKEN for name in names}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout and process.stdout.readline().startswith("Serving at"), "the server did not start"
            yield Server(f"http://127.0.0.1:{port}", psutil.Process(process.pid))
        finally:
            process.terminate()


@dataclass(frozen=True)
class Reply:
    sent: float
    finished: float
    fate: str
    """`full`, `degraded`, an HTTP status, or the client's error."""
    as_expected: bool


@contextmanager
def load(
    url: str,
    files: Sequence[Path],
    clients: int,
    is_expected: Callable[[int, dict], bool] = lambda row, answer: True,
    banks: Sequence[str] = (),
    **options: Any,
) -> Iterator[list[Reply]]:
    """Each client sends the next file as soon as it has its answer, and heeds Retry-After. The last ones finish.

    With `banks`, the requests go to each in turn.
    """
    images, turns, stop = [file.read_bytes() for file in files], itertools.count(), threading.Event()
    replies: list[Reply] = []

    def ask(http: httpx.Client) -> None:
        while not stop.is_set():
            row, sent = (turn := next(turns)) % len(images), time.monotonic()
            query = options | ({"bank": banks[turn % len(banks)]} if banks else {})
            try:
                response = http.post("/v1/caption", params=query, files={"image": images[row]})
            except httpx.HTTPError as error:
                replies.append(Reply(sent, time.monotonic(), type(error).__name__, False))
                stop.wait(1)
                continue
            if response.status_code != 200:
                replies.append(Reply(sent, time.monotonic(), str(response.status_code), False))
                stop.wait(float(response.headers.get("retry-after", 1)))
                continue
            finished, answer = time.monotonic(), response.json()
            replies.append(
                Reply(sent, finished, "degraded" if answer["degraded"] else "full", is_expected(row, answer))
            )

    with client(url) as http:
        threads = [threading.Thread(target=ask, args=(http,)) for _ in range(clients)]
        for thread in threads:
            thread.start()
        try:
            yield replies
        finally:
            stop.set()
            for thread in threads:
                thread.join()


def waits(replies: Sequence[Reply]) -> list[float]:
    return [reply.finished - reply.sent for reply in replies]


def failures(replies: Sequence[Reply]) -> int:
    return sum(reply.fate != "full" for reply in replies)


def images_per_second(replies: Sequence[Reply]) -> float:
    seconds = max(reply.finished for reply in replies) - min(reply.sent for reply in replies)
    return (len(replies) - failures(replies)) / seconds
