"""`memcap serve`: the captioner over HTTP."""

import shlex
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from memcap_ray.cli.options import (
    DeviceOption,
    MemoryFolder,
    ModelOrDefault,
    PrecisionOption,
    Prompt,
    chosen_model,
    given,
)
from memcap_ray.core.errors import InputError

if TYPE_CHECKING:
    from memcap_ray.serving.config import ServeConfig

_STOPS = (signal.SIGINT, signal.SIGTERM)


def serve(
    model: ModelOrDefault = None,
    memory: MemoryFolder = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    host: Annotated[
        str, typer.Option(help="The address to listen on; 0.0.0.0 lets other machines in, given a token.")
    ] = "127.0.0.1",
    prompt: Prompt = None,
    redact: Annotated[bool, typer.Option("--redact", help="Show no ids, captions or images of the bank.")] = False,
    degraded: Annotated[
        bool, typer.Option("--degraded", help="Answer without a lost shard, and say so, in place of a 503.")
    ] = False,
    max_replicas: Annotated[int, typer.Option(min=1, help="Under load, run up to this many copies of the model.")] = 1,
    shard_replicas: Annotated[
        int | None,
        typer.Option(min=0, max=16, help="Actors for each shard; 0 searches in the model's own process. On Ray, 1."),
    ] = None,
    shard_gpus: Annotated[float, typer.Option(min=0, max=1, help="The share of a GPU for each shard actor.")] = 0,
    precision: PrecisionOption = None,
    device: DeviceOption = None,
    min_replicas: Annotated[
        int, typer.Option(min=1, help="Always run this many copies of the model, on several nodes if there are any.")
    ] = 1,
    bank: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=BANK", help="A bank that requests choose by name. It may be repeated."),
    ] = None,
    ray: Annotated[
        bool, typer.Option("--ray", help="Run on Ray Serve, as replicas, shard actors and a huge bank do anyway.")
    ] = False,
) -> None:
    """Serve captions over HTTP until Ctrl-C. With MEMCAP_API_TOKEN set, requests need that token, and can edit."""
    banks = _banks_by_name(bank or [])
    from memcap_ray.core.config import validate
    from memcap_ray.core.progress import log
    from memcap_ray.serving import embedded, heap
    from memcap_ray.serving.config import ServeConfig

    settings = {
        "model": chosen_model(model, memory or next(iter(banks.values()), None), prompt),
        "memory": memory,
        "banks": banks,
        "redact": redact,
        "degraded": degraded,
        "min_replicas": min_replicas,
        "max_replicas": min_replicas if max_replicas == 1 else max_replicas,
        "shard_gpus": shard_gpus,
        **given(shard_replicas=shard_replicas, precision=precision),
    }
    config = validate(ServeConfig, settings)
    if reason := embedded.why_ray_is_needed(config):
        log.info("Serving on Ray, since %s", reason)
    results = sys.stdout
    with suppress(KeyboardInterrupt), ExitStack() as running:
        if ray or reason:
            url = running.enter_context(_on_ray(config, host, port))
        else:
            heap.keep_freed_memory()
            running.enter_context(_one_interrupt())
            url = running.enter_context(embedded.serving(config, host, port))
        typer.echo(f"Serving at {url}\n  {_example_request(config, url)}", results)
        try:
            while True:
                time.sleep(1)
        finally:
            log.info("Stopping")


@contextmanager
def _on_ray(config: "ServeConfig", host: str, port: int) -> Iterator[str]:
    from memcap_ray.cluster.runtime import cluster
    from memcap_ray.serving import launch

    launch.check(config, host, port)
    with (
        redirect_stdout(sys.stderr),  # Ray prints some of its warnings there
        cluster(),  # before our handlers, since Ray takes over SIGTERM as it starts
        _one_interrupt(),
        launch.serving(config, host, port) as url,
    ):
        yield url


def _example_request(config: "ServeConfig", url: str) -> str:
    """Return a command that captions with the first bank. It names the token's variable, and never shows the token."""
    from memcap_ray.serving.tokens import CAPTION_TOKEN_VARIABLE, DEFAULT_BANK, TOKEN_VARIABLE, token_variable

    bank, tokens = next(iter(config.tokens().items()))
    route = f"{url}/v1/caption" + ("" if bank == DEFAULT_BANK else f"?bank={bank}")
    variable = token_variable(bank, TOKEN_VARIABLE if tokens.full else CAPTION_TOKEN_VARIABLE)
    header = "" if tokens.is_open else f' -H "Authorization: Bearer ${variable}"'
    return f"curl -F image=@photo.jpg {shlex.quote(route)}{header}"


def _banks_by_name(pairs: list[str]) -> dict[str, str]:
    banks: dict[str, str] = {}
    for pair in pairs:
        name, _, folder = pair.partition("=")
        if not folder:
            raise InputError(f"--bank takes NAME=BANK, as in --bank shop=runs/shop/memory, not {pair}")
        if name in banks:
            raise InputError(f"two banks are called {name}: give each its own name")
        banks[name] = folder
    return banks


@contextmanager
def _one_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt on the first SIGINT or SIGTERM, and ignore later ones so that clean-up can finish."""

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
