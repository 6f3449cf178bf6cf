"""The Ray Serve application: a replica holds the model, batches its requests, and fans out to the shard actors."""

import asyncio
import ctypes
import math
import platform
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
import torch
from fastapi import FastAPI
from ray import serve
from ray.serve.config import DeploymentActorConfig

from memcap_ray.cluster.ray_internals import running_serve
from memcap_ray.cluster.resources import TORCH_WORKER, assigned_device, live_nodes
from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.precision import chosen_precision
from memcap_ray.core.progress import log, show_progress
from memcap_ray.serving.batching import Batcher
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import Engine, Job, Outcome, check_servable
from memcap_ray.serving.errors import RETRY_AFTER_SECONDS, Unavailable
from memcap_ray.serving.routes import create_api
from memcap_ray.serving.supervisor import RemoteSupervisor, Supervisor
from memcap_ray.serving.tokens import BankTokens, check_address
from memcap_ray.serving.uploads import MAX_UPLOADS

LOAD_SECONDS = 600
"""How long a new replica waits for the shards before it takes requests anyway, treating those shards as lost."""
HEALTH_CHECK_SECONDS = 2
_SPARE_REQUESTS = 64
"""Room beyond `max_requests`, so that a full replica still gets to answer /healthz, edits, and the refusals."""


class Replica:
    _health_checks: asyncio.Task[None] | None = None

    async def __init__(self, config: ServeConfig, tokens: dict[str, BankTokens]) -> None:  # type: ignore[misc]
        show_progress()
        # Only here is Serve's address known, however the application was deployed.
        if running := await asyncio.to_thread(running_serve):
            check_address(running.host, tokens)
        torch.set_num_threads(config.threads or _share_of_cores(config.max_replicas))
        supervisor = RemoteSupervisor(lambda: serve.get_deployment_actor("supervisor"), config.shard_timeout)
        # One thread for all batches: each thread that calls torch gets its own OpenMP team and its own heap.
        self._worker, self._tokens = ThreadPoolExecutor(1), tokens
        self.engine = await asyncio.wrap_future(self._worker.submit(Engine, config, supervisor, assigned_device()))
        self._batcher = Batcher(self._caption, config.batch_size)
        if problem := await self.problem(LOAD_SECONDS):
            log.warning("The memory is not ready: %s", problem)
        self._health_checks = asyncio.create_task(self._check_health(supervisor))

    def __del__(self) -> None:
        """Stop the health checks. Serve calls this as it stops the replica, whose threads then take no more work."""
        if self._health_checks:
            self._health_checks.cancel()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_api(self.engine, self._batcher.submit, self._tokens)

    async def problem(self, timeout: float) -> str | None:
        """Return why the replica cannot caption with some bank, or None if all are ready."""
        found = await asyncio.to_thread(self.engine.probe, timeout, self.engine.memories.values())
        return next((str(one) for one in found.values() if isinstance(one, Unavailable)), None)

    async def _caption(self, jobs: list[Job]) -> list[Outcome]:
        return await asyncio.wrap_future(self._worker.submit(self.engine.caption, jobs))

    def _trim_heap(self) -> None:
        """Between batches, return to the system what a large upload left free. `TORCH_WORKER` has glibc keep it."""
        if platform.libc_ver()[0] == "glibc" and not self.engine.model_lock.locked():
            ctypes.CDLL(None).malloc_trim(0)

    async def _check_health(self, supervisor: RemoteSupervisor) -> None:
        checks = [self._trim_heap, self.engine.metrics.send]
        checks += [memory.check_health for memory in self.engine.memories.values()]
        checks += [supervisor.rebalance] if self.engine.config.shard_replicas > 1 else []
        while True:
            await asyncio.sleep(HEALTH_CHECK_SECONDS)
            for check in checks:
                try:
                    await asyncio.to_thread(check)
                except MemcapError:
                    pass  # requests and /healthz report what is wrong
                except Exception:  # nothing awaits this task, so it would end unnoticed
                    log.exception("Could not tend the shards or the metrics")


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
    """Keep replicas off a node that declares no CPU or GPU, as a head often does. Reserving none, they would fit."""
    nodes = [node for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else []
    idle = [node["NodeID"] for node in nodes if not (node["Resources"].get("CPU") or node["Resources"].get("GPU"))]
    return {"label_selector": {"ray.io/node-id": f"!in({','.join(idle)})"}} if 0 < len(idle) < len(nodes) else {}


def _spread(config: ServeConfig) -> dict[str, int]:
    """Keep the replicas that are there for safety off one node, if the cluster has another that could take them."""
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


def _share_of_cores(replicas: int) -> int:
    """Return the model's thread count: the CPUs that this replica reserved, or else its share of its node's.

    None are set aside for the shards: they work while the model waits for them.
    """
    context = ray.get_runtime_context()
    if reserved := int(context.get_assigned_resources().get("CPU", 0)):
        return reserved
    cores = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]}
    return max(1, cores[context.get_node_id()] // math.ceil(replicas / len(cores)))
