"""Everything that memcap needs of Ray and that has no public API.

`pyproject.toml` caps Ray's version for this file's sake. `tests/cluster/test_ray_internals.py` checks each name.
"""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ray._private import ray_constants

CONSTANTS = {
    "ENABLE_RAY_CLUSTER": False,  # keeps the node on loopback; otherwise Ray opens a socket to discover an address
    "RAY_DISABLE_WORKER_LOG_PREFIX": True,
}
CLEANER_LOGGER = "ray.train.v2._internal.execution.controller.placement_group_cleaner"
CALLBACK_LOGGER = "ray.train.v2._internal.callbacks.placement_group_callback"
CLEANER_THREAD = "PlacementGroupCleanerMonitor"
STOP_FAILURE = "Failed to stop PlacementGroupCleaner"


@contextmanager
def private_cluster_constants() -> Iterator[None]:
    """Override two settings that Ray reads from the environment only once, when it is imported."""
    before = {name: getattr(ray_constants, name) for name in CONSTANTS}
    vars(ray_constants).update(CONSTANTS)
    try:
        yield
    finally:
        vars(ray_constants).update(before)


def map_without_restarts(dataset: Any, actor: type, **options: Any) -> Any:
    """Call `map_batches` with `max_restarts=0`, which Ray Data honours, but has deprecated and not yet replaced."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        return dataset.map_batches(actor, max_restarts=0, **options)


def quiet_worker() -> None:
    """Silence Ray Train's complaints that there is no dashboard. Each worker runs this as it starts.

    Ray Train asks the dashboard about its controller every second, in order to free resources on a cluster that
    outlives the job, which the private one does not. It warns when there is no answer, and prints a traceback when the
    question times out.
    """
    logging.getLogger(CLEANER_LOGGER).addFilter(lambda record: record.levelno > logging.WARNING)
    logging.getLogger(CALLBACK_LOGGER).addFilter(lambda record: STOP_FAILURE not in record.getMessage())
    report = threading.excepthook
    threading.excepthook = lambda failure: (
        None if failure.thread and failure.thread.name == CLEANER_THREAD else report(failure)
    )


class RunningServe(NamedTuple):
    host: str
    port: int
    routes: dict[str, str]
    """Each application's route prefix, by name."""


def running_serve() -> RunningServe | None:
    """Describe the cluster's Serve, if it runs. The public `serve.status` gives neither its address nor its routes."""
    from ray.serve.context import _get_global_client  # every worker imports this file, and Serve is slow to import

    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return None
    routes = {
        name: application["route_prefix"] for name, application in client.get_serve_details()["applications"].items()
    }
    return RunningServe(client.http_config.host, client.http_config.port, routes)
