"""Starting and stopping the Ray Serve application, on a private cluster or beside others on a shared one."""

import errno
import logging
import math
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray import serve
from ray.exceptions import RayError

from memcap_ray.cluster.address import shared_address
from memcap_ray.cluster.ray_internals import running_serve
from memcap_ray.cluster.resources import declared_gpus, free_gpu_shares
from memcap_ray.cluster.runtime import cluster
from memcap_ray.cluster.shards.pool import actor_count
from memcap_ray.cluster.sharing import require_shared
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import log
from memcap_ray.memory.bank.store import Bank
from memcap_ray.serving.address import cannot_listen, check_address, family_of, url
from memcap_ray.serving.app import application, check_servable
from memcap_ray.serving.config import ServeConfig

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
    """Check the address, the model and the banks before Ray is started."""
    check_address(host, config.tokens())
    if not shared_address() and not ray.is_initialized():
        check_port(host, port)  # on a shared cluster, the port may be held by the very proxy that we will use
    check_servable(config)


def check_port(host: str, port: int) -> None:
    family = family_of(host)
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # as Serve binds
            probe.bind((host, port))
    except OSError as error:
        raise cannot_listen(host, port, error) from None
    # That option also lets two Serve proxies bind one port, and each would get half of the requests.
    with socket.socket(family) as probe:
        probe.settimeout(1)
        if probe.connect_ex((host, port)) == 0:
            raise cannot_listen(host, port, OSError(errno.EADDRINUSE, "in use"))


@contextmanager
def serving(config: ServeConfig, host: str, port: int) -> Iterator[str]:
    """Run the application during the block, and yield its URL once it is ready to caption."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with cluster(), _proxy(host, port):
        require_shared(config.model, *config.all_banks.values())
        log.info("Loading the model%s", " and the memory's shards" if config.all_banks else "")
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


def fit_gpus(config: ServeConfig) -> tuple[ServeConfig, float]:
    """Return the share of a GPU that each captioner reserves, and the config with no more replicas than will fit.

    Beside shards with GPUs, a captioner takes the same share as they do, so that all fit in any order of starting.
    """
    most = config.max_replicas
    if config.shard_gpus:
        widest = max(Bank(bank).manifest.shards for bank in config.all_banks.values())
        shards, share = actor_count(widest, config.shard_replicas), config.shard_gpus
        if (free := free_gpu_shares(share, shards + most)) < shards:
            raise InputError(
                f"the {shards} shard actors need {share:g} of a GPU each, and the cluster has room for {free}: "
                "lower --shard-gpus, or free a GPU"
            )
        free -= shards
    else:
        share, free = _largest_gpu_share(most)
    if free < config.min_replicas:
        if declared_gpus():
            log.warning("Warning: the cluster's GPUs have no room for the captioner, so it runs on the CPU")
        return config, 0
    if free < most:
        log.warning("Warning: the GPUs have room for %d captioners, so no more will be started", free)
    return config.model_copy(update={"max_replicas": free}), share


def _largest_gpu_share(replicas: int) -> tuple[float, int]:
    """Return the largest share of a GPU at which the most of these replicas fit, and how many of them do.

    Smaller shares are tried too, because they fit between what other jobs hold.
    """
    best_share, most_fitting = 0.0, 0
    if not (gpus := declared_gpus()):
        return best_share, most_fitting
    fewest_parts = math.ceil(replicas / gpus)
    for parts in sorted({min(fewest_parts * factor, max(replicas, 4)) for factor in (1, 2, 4, 8)}):
        share = math.floor(1000 / parts) / 1000
        if (fitting := free_gpu_shares(share, replicas)) > most_fitting:
            best_share, most_fitting = share, fitting
        if most_fitting == replicas:
            break
    return best_share, most_fitting


def _deploy(config: ServeConfig) -> None:
    try:
        config, share = fit_gpus(config)
        handle = serve.run(application(config, num_gpus=share), name=APPLICATION, logging_config=_QUIET)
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
