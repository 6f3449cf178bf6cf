"""Joining the cluster in RAY_ADDRESS, or starting a private one that makes no outside call."""

import logging
import os
import secrets
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import ray
from ray.exceptions import AuthenticationError

from memcap_ray.cluster.address import shared_address
from memcap_ray.cluster.ray_internals import private_cluster_constants
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import log

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps the node on loopback; otherwise Ray discovers an address
}
# These suit a cluster of one machine that lasts for one job. The user's own values win.
_DEFAULTS = {
    "RAY_worker_niceness": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


@contextmanager
def cluster() -> Iterator[None]:
    """Be connected to Ray inside the block. Blocks nest, and the outermost one ends the connection."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            with own_signal_handlers():
                if address := shared_address():
                    stack.callback(ray.shutdown)
                    _join(address)
                else:
                    _start(stack)
        yield


@contextmanager
def own_signal_handlers() -> Iterator[None]:
    """Put the program's signal handlers back after a block in which Ray replaces them.

    `ray.init` takes SIGTERM and Ray Train takes SIGINT. Both of Ray's handlers call `sys.exit`, which is turned back
    into the signal. If the program has no handler for SIGTERM, Ray's stays, since it lets the cluster be cleaned up.
    """
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except SystemExit as stop:
        number = signal.SIGTERM if stop.code == signal.SIGTERM else signal.SIGINT
        if callable(handler := handlers[number]):
            handler(number, None)
        raise
    finally:
        for number, handler in handlers.items():
            keeps_rays = number == signal.SIGTERM and handler == signal.SIG_DFL
            if handler is not None and not keeps_rays and signal.getsignal(number) != handler:
                signal.signal(number, handler)


def _join(address: str) -> None:
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, AuthenticationError, ValueError) as error:
        raise InputError(f"cannot join the Ray cluster at RAY_ADDRESS={address}: {error}") from None


def _start(stack: ExitStack) -> None:
    log.info("Starting a private Ray cluster")
    # Ray's socket paths must fit in about 100 bytes, which rules out a long TMPDIR.
    parent = "/tmp" if len(tempfile.gettempdir()) > 20 else None
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="mc-", dir=parent, ignore_cleanup_errors=True))
    # Ray probes cloud metadata addresses unless it finds this file in its home. Its daemons get a home that has
    # one; its workers get the user's back, for the model cache and storage credentials.
    (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}")
    workers = {
        "env_vars": {"HOME": str(Path.home())},
        "worker_process_setup_hook": "memcap_ray.cluster.ray_internals.quiet_worker",
    }
    stack.enter_context(environment({**_DEFAULTS, **os.environ, "RAY_AUTH_TOKEN": _token(), **_PRIVATE}))
    stack.enter_context(private_cluster_constants())
    stack.callback(ray.shutdown)
    children = set(psutil.Process().children(recursive=True))
    with environment({"HOME": folder, "RAY_TMPDIR": folder}):
        try:
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR, runtime_env=workers)
        except BaseException as error:
            # `ray.shutdown` does not know the daemons of a start that was cut short.
            for daemon in set(psutil.Process().children(recursive=True)) - children:
                with suppress(psutil.NoSuchProcess):
                    daemon.kill()
            if isinstance(error, Exception):  # Ray reports a start-up timeout as a bare Exception
                raise MemcapError(f"Ray did not start; if the machine is very busy, try again. {error}") from None
            raise


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Set variables inside the block. Afterwards the whole environment is as it was, since Ray sets some too."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@cache
def _token() -> str:
    """Return one token for the whole process, because Ray keeps the first token that it reads."""
    return os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
