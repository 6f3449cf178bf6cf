"""Starting and stopping the application for `memcap serve`, on a private cluster or beside others on a shared one."""

import logging
import math
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray import serve
from ray.exceptions import RayError

from memcap_ray.cluster.ray_internals import running_serve
from memcap_ray.cluster.runtime import cluster, shared_address
from memcap_ray.cluster.shards.pool import gpus_needed
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import log
from memcap_ray.memory.bank.store import Bank
from memcap_ray.serving.app import application
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import check_servable

APPLICATION = "memcap"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_CONTROLLER = {
    "runtime_env": {
        "env_vars": {
            # By default Serve kills a proxy that takes 15 s to start, as it does on a machine that is also training.
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
            "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",  # at Serve's 0.1, the idle controller takes 4% of a core
            "PYTHONWARNINGS": "ignore::DeprecationWarning",  # about Ray's use of its own API
        }
    }
}


def check(config: ServeConfig, host: str, port: int) -> None:
    """Check the port, the model and the bank before Ray is started."""
    if not shared_address() and not ray.is_initialized():
        check_port(host, port)  # on a shared cluster, the port may be held by the very proxy that we will use
    check_servable(config.model, config.memory)


def check_port(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # as Serve binds
            probe.bind((host, port))
    except OSError as error:
        raise InputError(f"cannot listen on {url(host, port)}: {error.strerror}; change --port or --host") from None
    # That option also lets two Serve proxies bind one port, and each would get half of the requests.
    with socket.socket(family) as probe:
        probe.settimeout(1)
        if probe.connect_ex((host, port)) == 0:
            raise InputError(f"cannot listen on {url(host, port)}: Address already in use; change --port or --host")


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def serving(config: ServeConfig, host: str, port: int) -> Iterator[str]:
    """Run the application during the block, and yield its URL once it is ready to caption."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with cluster(), _proxy(host, port):
        log.info("Loading the model%s", " and the memory's shards" if config.memory else "")
        try:
            _deploy(config)
            yield url(host, port)
        finally:
            serve.delete(APPLICATION)


def start_serve(host: str, port: int) -> None:
    try:
        serve.start("HeadOnly", {"host": host, "port": port}, logging_config=_QUIET, controller_options=_CONTROLLER)
    except (TimeoutError, RayError) as error:
        raise MemcapError(f"Serve's HTTP proxy did not start: {_last_line(error)}") from None


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]


def _deploy(config: ServeConfig) -> None:
    gpus: float = math.floor(ray.available_resources().get("GPU", 0))
    if config.shard_gpus:  # the model gets what the shards leave, which may be a share of one of theirs
        assert config.memory
        gpus -= gpus_needed(Bank(config.memory).manifest.shards, config.shard_replicas, config.shard_gpus)
    try:
        handle = serve.run(
            application(config, num_gpus=round(min(1, max(0, gpus)), 3)), name=APPLICATION, logging_config=_QUIET
        )
    except RuntimeError as error:
        raise MemcapError(f"the captioner did not start: {_last_line(error)}") from None
    if problem := handle.problem.remote(config.shard_timeout).result():
        raise MemcapError(problem)


@contextmanager
def _proxy(host: str, port: int) -> Iterator[None]:
    """Use the cluster's Serve if it runs. Otherwise start it, and stop it again unless others have come to use it."""
    if running := running_serve():
        if (running.host, running.port) != (host, port):
            raise InputError(
                f"Serve already runs on this cluster, and has one address for all its applications: "
                f"to use it, give --host {running.host} --port {running.port}"
            )
        for name, route in running.routes.items():
            if name == APPLICATION or route == "/":
                raise InputError(
                    f"this cluster already serves an application {name!r} at {route}: "
                    "stop it, or deploy with another name and route_prefix from a Serve config file"
                )
        yield
        return
    check_port(host, port)
    try:
        start_serve(host, port)
        yield
    finally:
        if shared_address() and not serve.status().applications:  # a private cluster takes Serve with it
            serve.shutdown()
