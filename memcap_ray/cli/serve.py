"""`memcap serve`: the captioner over HTTP."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Annotated

import typer

from memcap_ray.cli.options import MemoryFolder, ModelFolder

_STOPS = (signal.SIGINT, signal.SIGTERM)


def serve(
    model: ModelFolder,
    memory: MemoryFolder = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 lets other machines in.")] = "127.0.0.1",
) -> None:
    """Serve captions over HTTP until Ctrl-C. Edits to the bank are seen without a restart."""
    from memcap_ray.cluster.runtime import cluster
    from memcap_ray.core.progress import log
    from memcap_ray.serving import launch

    config = launch.check(model, memory, host, port)
    results = sys.stdout
    with (
        suppress(KeyboardInterrupt),
        redirect_stdout(sys.stderr),  # Ray prints some of its warnings there
        cluster(),  # before our handlers, since Ray takes over SIGTERM as it starts
        _one_interrupt(),
        launch.serving(config, host, port) as url,
    ):
        typer.echo(f"Serving at {url}\n  curl -F image=@photo.jpg {url}/v1/caption", results)
        try:
            while True:
                time.sleep(1)
        finally:
            log.info("Stopping")


@contextmanager
def _one_interrupt() -> Iterator[None]:
    """SIGTERM acts as Ctrl-C does, and a second one does not cut the clean-up short."""

    def stop(*_: object) -> None:
        for number in _STOPS:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, stop) for number in _STOPS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
