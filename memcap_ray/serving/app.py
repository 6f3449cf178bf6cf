"""The Ray Serve application: a replica holds the model, batches its requests, and fans out to the shard actors."""

import asyncio
import math
from typing import Any

import ray
import torch
from fastapi import FastAPI
from ray import serve
from ray.exceptions import TaskCancelledError
from ray.serve.config import DeploymentActorConfig
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from memcap_ray.cluster.ray_internals import running_serve
from memcap_ray.cluster.resources import TORCH_WORKER, assigned_device, live_nodes
from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.core.precision import chosen_precision
from memcap_ray.core.progress import log, show_progress
from memcap_ray.serving.address import check_address
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import load_servable
from memcap_ray.serving.errors import RETRY_AFTER_SECONDS
from memcap_ray.serving.service import Service
from memcap_ray.serving.sharded import replica_engine
from memcap_ray.serving.supervisor import RemoteSupervisor, Supervisor
from memcap_ray.serving.tokens import BankTokens
from memcap_ray.serving.uploads import MAX_UPLOADS

LOAD_SECONDS = 600
"""How long a new replica waits for the shards before it takes requests anyway, treating those shards as lost."""
HEALTH_CHECK_SECONDS = 2
_SPARE_REQUESTS = 64
"""Room beyond `max_requests`, so that a full replica still gets to answer /healthz, edits, and the refusals."""


class Replica:
    _service: Service

    async def __init__(self, config: ServeConfig, tokens: dict[str, BankTokens]) -> None:  # type: ignore[misc]
        show_progress()
        # Only here is Serve's address known, however the application was deployed.
        if running := await asyncio.to_thread(running_serve):
            check_address(running.host, tokens)
        torch.set_num_threads(config.threads or _share_of_cores(config.max_replicas))
        supervisor = RemoteSupervisor(lambda: serve.get_deployment_actor("supervisor"), config.shard_timeout)
        self._service = Service(await asyncio.to_thread(replica_engine, config, supervisor, assigned_device()), tokens)
        if problem := await self.problem(LOAD_SECONDS):
            log.warning("The memory is not ready: %s", problem)
        self._service.start_upkeep(*([supervisor.rebalance] if config.shard_replicas > 1 else []))

    def __del__(self) -> None:
        """Serve calls this as it stops the replica, even one that failed to start."""
        if hasattr(self, "_service"):
            self._service.stop()

    def __serve_build_asgi_app__(self) -> FastAPI:
        self._service.api.add_middleware(_ReportDisconnects)
        return self._service.api

    async def problem(self, timeout: float) -> str | None:
        return await asyncio.to_thread(self._service.problem, timeout)


class _ReportDisconnects:
    """ASGI middleware. Through Serve's proxy, a client that hangs up may arrive as an error, and not as a message."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def next_message() -> Message:
            try:
                return await receive()
            except TaskCancelledError:
                return {"type": "http.disconnect"}

        await self.app(scope, next_message, send)


def application(config: ServeConfig, **actor_options: Any) -> Any:
    """Bind the deployment. It reserves no CPU, so it starts on a full cluster. A Serve config file can override it."""
    supervisor = DeploymentActorConfig(
        name="supervisor",
        actor_class=Supervisor,
        init_args=(config.shard_replicas, config.shard_gpus),
        # The shards end with it, so it stays on the node whose loss ends the cluster anyway.
        actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
    )
    scaling = {
        "min_replicas": config.min_replicas,
        "max_replicas": config.max_replicas,
        "target_ongoing_requests": config.batch_size,
        "upscale_delay_s": 10,
    }
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="captioner",
        ray_actor_options={"num_cpus": 0, "runtime_env": TORCH_WORKER, **_off_idle_nodes(), **actor_options},
        deployment_actors=[supervisor],
        autoscaling_config=scaling if config.max_replicas > 1 else None,
        max_ongoing_requests=config.max_requests + MAX_UPLOADS + _SPARE_REQUESTS,  # Serve counts unfinished uploads
        max_queued_requests=config.max_requests + _SPARE_REQUESTS,
        backpressure_config={"retry_after_s": RETRY_AFTER_SECONDS},
        max_constructor_retry_count=2,
        health_check_period_s=HEALTH_CHECK_SECONDS,
        **_spread(config),
        graceful_shutdown_wait_loop_s=0.2,
    )
    config = config.model_copy(update={"precision": chosen_precision(config.precision)})
    return deployment.bind(config, config.tokens())


def _off_idle_nodes() -> dict[str, dict[str, str]]:
    """Keep replicas off nodes that declare no CPU or GPU, such as a head. They reserve none, so they would fit."""
    nodes = [node for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else []
    idle = [node["NodeID"] for node in nodes if not (node["Resources"].get("CPU") or node["Resources"].get("GPU"))]
    return {"label_selector": {"ray.io/node-id": f"!in({','.join(idle)})"}} if 0 < len(idle) < len(nodes) else {}


def _spread(config: ServeConfig) -> dict[str, int]:
    """Keep the `min_replicas` from all landing on one node, if the cluster has another that could take some."""
    nodes = [node for node in live_nodes() if node.get("CPU")] if ray.is_initialized() else []
    if config.min_replicas > 1 and len(nodes) > 1:
        return {"max_replicas_per_node": max(config.min_replicas - 1, math.ceil(config.max_replicas / len(nodes)))}
    return {}


def build(args: dict[str, Any]) -> Any:
    """The application builder for `serve run` and `serve deploy`. `args` are the fields of `ServeConfig`."""
    if "model" not in args:
        raise InputError("say what to serve: model=MODEL, and perhaps memory=BANK")
    config = validate(ServeConfig, args)
    check_servable(config)
    return application(config)


def check_servable(config: ServeConfig) -> None:
    """Check the model and the banks here, where an error is one message and not a replica's traceback."""
    for warning in config.without_effect():
        log.warning("Warning: %s", warning)
    load_servable(config, "cpu")


def _share_of_cores(replicas: int) -> int:
    """Return the model's thread count: the CPUs that this replica reserved, or else its share of its node's.

    None are set aside for the shards: they work while the model waits for them.
    """
    context = ray.get_runtime_context()
    if reserved := int(context.get_assigned_resources().get("CPU", 0)):
        return reserved
    cores = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]}
    return max(1, cores[context.get_node_id()] // math.ceil(replicas / len(cores)))
