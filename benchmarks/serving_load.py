"""What benchmarks/serving.py is made of: a `memcap serve` process, clients that keep it busy, and their summary."""

import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil

from memcap_ray.serving.tokens import token_variable

TOKEN = "benchmark"
KEY = {"Authorization": f"Bearer {TOKEN}"}
MEMCAP = [sys.executable, "-c", "from memcap_ray.cli.main import main; main()"]
HANG_SECONDS = 120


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

    def total(self, measure: Callable[[psutil.Process], float]) -> Counter[str]:
        by_role: Counter[str] = Counter()
        for role, process in self.processes():
            with suppress(psutil.Error):
                by_role[role] += measure(process)
        return by_role

    def captioner(self) -> psutil.Process:
        """The process that holds the model."""
        return next((process for role, process in self.processes() if role == "ServeReplica"), self.process)

    def megabytes(self) -> int:
        """One process's resident memory. For several, the pages that they share are counted once (PSS)."""
        if len(self.processes()) == 1:
            return round(self.process.memory_info().rss / 1e6)
        return round(self.total(lambda process: process.memory_full_info().pss).total() / 1e6)

    def kill(self) -> None:
        """With no chance to finish anything."""
        for _, process in reversed(self.processes()):
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def server(model: str, bank: Path, *options: str) -> Iterator[Server]:
    port = free_port()
    command = [*MEMCAP, "serve", "--model", model, "--memory", str(bank), "--port", str(port), *options]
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
    is_expected: Callable[[int, dict], bool],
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


def summary(replies: Sequence[Reply]) -> dict[str, Any]:
    waits = [reply.finished - reply.sent for reply in replies]
    seconds = max(reply.finished for reply in replies) - min(reply.sent for reply in replies)
    fates = Counter(reply.fate for reply in replies)
    return {
        "seconds": round(seconds, 1),
        "replies": dict(fates),
        "images_per_second": round(fates["full"] / seconds, 2),
        **{
            f"{name}_seconds": round(np.percentile(waits, q), 3) for name, q in (("p50", 50), ("p99", 99), ("max", 100))
        },
    }


def recovery(replies: Sequence[Reply], since: float) -> dict[str, Any]:
    """When a request sent after `since` had a full answer, with none but full ones after it."""
    trouble = max([since, *(reply.finished for reply in replies if reply.fate != "full")])
    full = [reply for reply in replies if reply.fate == "full"]
    again = min((reply.finished for reply in full if reply.sent >= since and reply.finished >= trouble), default=None)
    return {
        "full_again_after_seconds": again and round(again - since, 1),
        "longest_gap_between_full_answers_seconds": round(np.diff(sorted(reply.finished for reply in full)).max(), 1),
        "unmarked_partial_answers": sum(not reply.as_expected for reply in full),
        # The control: it shows that the comparison does notice a missing shard.
        "degraded_answers_seen_as_partial": sum(
            reply.fate == "degraded" and not reply.as_expected for reply in replies
        ),
    }
