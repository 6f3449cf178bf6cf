"""The server as one process, which searches its banks itself. It imports nothing of Ray."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import uvicorn
from starlette.types import ASGIApp

from memcap_ray.cluster.address import shared_address
from memcap_ray.core.errors import MemcapError
from memcap_ray.core.progress import log
from memcap_ray.memory.bank.store import Bank
from memcap_ray.serving import heap
from memcap_ray.serving.address import cannot_listen, check_address, family_of, url
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.service import Service

STOP_SECONDS = 30
"""How long the requests under way have to finish when the server stops."""


def why_ray_is_needed(config: ServeConfig) -> str | None:
    """Return what this config, or the environment, asks for that one process cannot give."""
    if shared_address():
        return "RAY_ADDRESS is set"
    if config.max_replicas > 1:
        return "there may be several replicas"
    if not config.shard_replicas:
        return None
    if config.degraded or config.shard_gpus or "shard_replicas" in config.model_fields_set:
        return "the shards are to be actors"
    huge = [name for name, folder in config.all_banks.items() if Bank(folder).manifest.is_huge]
    return f"the bank {huge[0]} is too large for one process" if huge else None


@contextmanager
def serving(config: ServeConfig, host: str, port: int) -> Iterator[str]:
    """Run the server during the block, and yield its URL once it is ready to caption. Port 0 takes a free one."""
    check_address(host, tokens := config.tokens())
    for warning in config.without_effect():
        log.warning("Warning: %s", warning)
    with listener(host, port) as listening:
        if config.threads:
            torch.set_num_threads(config.threads)
        service = Service(Engine(config), tokens)
        try:
            if problem := service.problem(config.shard_timeout):
                raise MemcapError(problem)
            heap.release_loaded_files()
            service.start_upkeep()
            with answering(service.api, listening):
                yield url(host, listening.getsockname()[1])
        finally:
            service.stop()


def listener(host: str, port: int) -> socket.socket:
    try:
        listening = socket.create_server((host, port), family=family_of(host))
    except OSError as error:
        raise cannot_listen(host, port, error) from None
    # Connections inherit this. Without it, the body of each answer would wait for the client to acknowledge its head.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


@contextmanager
def answering(api: ASGIApp, listening: socket.socket) -> Iterator[None]:
    """Answer the socket's requests in another thread. Those that come before it has started wait in the socket."""
    settings = uvicorn.Config(
        api, ws="none", lifespan="off", log_config=None, access_log=False, timeout_graceful_shutdown=STOP_SECONDS
    )
    server = uvicorn.Server(settings)
    thread = threading.Thread(target=server.run, args=([listening],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
