"""The Ray Serve application: a replica holds the model, batches its requests, and fans out to the shard actors."""

import asyncio
import os
from typing import Any

import ray
import torch
from fastapi import FastAPI
from ray import serve

from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log, show_progress
from memcap_ray.serving.config import TOKEN_VARIABLE, ServeConfig
from memcap_ray.serving.engine import Engine, Job, Outcome, check_servable
from memcap_ray.serving.errors import Unavailable
from memcap_ray.serving.routes import create_api

LOAD_SECONDS = 600
"""How long a new replica waits for the shards before it takes requests anyway, and answers them with 503."""


class Replica:
    async def __init__(self, config: ServeConfig, token: str | None) -> None:  # type: ignore[misc]
        self.token = token
        show_progress()
        torch.set_num_threads(config.threads or _half_the_cores())
        self.engine = await asyncio.to_thread(Engine, config)
        self._batch.set_max_batch_size(config.batch_size)
        if problem := await self.problem(LOAD_SECONDS):
            log.warning("The memory is not ready: %s", problem)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_api(self.engine, self._batch, self.token)

    async def problem(self, timeout: float) -> str | None:
        """Why captions cannot be had, if they cannot."""
        try:
            await asyncio.to_thread(self.engine.ready, timeout)
        except Unavailable as error:
            return str(error)
        return None

    # The wait is short because batches mostly form by themselves, from the requests that came during the last one.
    @serve.batch(batch_wait_timeout_s=0.005)
    async def _batch(self, jobs: list[Job]) -> list[Outcome]:
        return await asyncio.to_thread(self.engine.caption, jobs)


def application(config: ServeConfig, gpus: int = 0) -> Any:
    """It reserves no CPU, so it starts on a full cluster too. A Serve config file can override any of this."""
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="captioner",
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
        max_ongoing_requests=2 * config.batch_size + 8,
        max_constructor_retry_count=2,
        graceful_shutdown_wait_loop_s=0.2,
    )
    return deployment.bind(config, os.environ.get(TOKEN_VARIABLE, "").strip() or None)


def build(args: dict[str, Any]) -> Any:
    """The application builder for `serve run` and `serve deploy`. `args` are the fields of `ServeConfig`."""
    if "model" not in args:
        raise InputError("say what to serve: model=MODEL, and perhaps memory=BANK")
    config = validate(ServeConfig, args)
    check_servable(config.model, config.memory)
    return application(config)


def _half_the_cores() -> int:
    here = ray.get_runtime_context().get_node_id()
    return max(1, next(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["NodeID"] == here) // 2)
