"""Training on Ray Train: DDP over NCCL on GPUs and gloo on CPUs, fed by Ray Data."""

import itertools
import os
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import ray
import ray.data
import ray.train
import ray.train.torch
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memcap_ray.cluster.jobs.feeding import load_on_cluster
from memcap_ray.cluster.pool import START_SECONDS
from memcap_ray.cluster.resources import TORCH_WORKER, Plan, assigned_device, planned
from memcap_ray.cluster.runtime import cluster, environment, own_signal_handlers
from memcap_ray.cluster.sharing import other_nodes, require_shared
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import log, show_progress
from memcap_ray.core.storage import Location
from memcap_ray.tracking import TIMEOUT_SECONDS, Tracker
from memcap_ray.training.job import TrainingJob
from memcap_ray.training.loop import TrainingStopped, train
from memcap_ray.training.state import Workers

# Ray Train's watcher asks for checkpoints that we do not write through it, and logs an error as it starts.
_DEFAULTS = {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}


def train_on_cluster(job: TrainingJob, tracker: Tracker) -> None:
    """Run the job on Ray Train. Ray restarts dead workers; they, like any later launch, resume from the checkpoint.

    When the workers no longer fit, as after a node's loss, they are planned again for what is left. On CPUs they keep
    their number and their threads, and so give the same weights.
    """
    config = job.settings.train
    workers, threads, gpu = config.workers, config.threads, config.gpu
    with cluster():
        require_shared(job.folder, writes=True)
        require_shared(job.init, job.training.folder)
        for failures in itertools.count():
            with planned(workers, at_most=len(job.training), gpu=gpu) as plan:
                plan = replace(plan, threads=threads or plan.threads)
                job.training.steps(config.batch_images, plan.workers)  # refuses more workers than images
                try:
                    return _launch(job, plan, reachable(tracker))
                except KeyboardInterrupt:
                    log.info("Training was interrupted; run it again to resume from its checkpoint")
                    raise
                except ray.train.TrainingFailedError as error:
                    if failures >= config.max_failures or not isinstance(error, ray.train.ControllerError):
                        advice = "training failed; run it again to resume from its checkpoint"
                        raise MemcapError(f"{advice}. {error}") from None
            log.warning("Warning: the training workers could not be started, so they are planned again")
            threads, gpu = plan.threads, bool(plan.gpus)
            if not gpu:
                workers = plan.workers


def _launch(job: TrainingJob, plan: Plan, tracker: "Tracker | _Relay") -> None:
    log.info("Ray Train: %s", plan)
    nccl = plan.gpus and ray.get(ray.remote(num_cpus=0, num_gpus=1)(_has_cuda).remote(), timeout=START_SECONDS)
    trainer = ray.train.torch.TorchTrainer(
        _work,
        train_loop_config={"job": ray.put(job), "tracker": tracker, "threads": plan.threads},
        torch_config=ray.train.torch.TorchConfig(backend="nccl" if nccl else "gloo"),
        scaling_config=ray.train.ScalingConfig(
            num_workers=plan.workers,
            use_gpu=bool(plan.gpus),
            # Ray Train cannot place a worker that asks for nothing.
            resources_per_worker={"CPU": plan.cpus, "GPU": plan.gpus, "memory": 2**20},
        ),
        run_config=run_config(job.checkpoints, job.settings.train.max_failures),
    )
    with own_signal_handlers(), environment(_DEFAULTS | os.environ):
        stopped = trainer.fit().return_value
    if stopped:
        raise stopped


def run_config(checkpoints: Location, max_failures: int) -> ray.train.RunConfig:
    """Ray Train keeps its records beside our checkpoints. Given their URI, it would make an S3 client of its own."""
    file_system, path = checkpoints.resolve()
    return ray.train.RunConfig(
        name=f"ray-{uuid.uuid4().hex[:8]}",  # a name used before would resume Ray's record of that launch
        storage_path=path,
        storage_filesystem=file_system,
        failure_config=ray.train.FailureConfig(max_failures, controller_failure_limit=0),
        worker_runtime_env=TORCH_WORKER,
        logging_config=ray.train.LoggingConfig(log_level="WARNING"),
    )


def _has_cuda() -> bool:
    return assigned_device() == "cuda"


def _work(config: dict[str, Any]) -> MemcapError | None:
    """Train in one worker. An error that a restart would not cure is returned, since Ray retries a raised one."""
    show_progress()
    torch.set_num_threads(config["threads"])
    device = ray.train.torch.get_device() if _has_cuda() else "cpu"
    with config["tracker"] as tracker:
        try:
            train(ray.get(config["job"]), Workers(device), tracker.metrics, load_on_cluster)
        except (TrainingStopped, InputError) as stopped:
            return stopped
    return None


def reachable(tracker: Tracker) -> "Tracker | _Relay":
    """Return what a worker on any node can log metrics through. An SQLite store is on the driver's disk alone."""
    return _Relay(tracker) if other_nodes() and tracker.is_local else tracker


class _Relay:
    """Sends a worker's metrics to a copy of the tracker on the driver's node."""

    def __init__(self, tracker: Tracker) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._tracker = ray.remote(num_cpus=0, scheduling_strategy=here)(Tracker).remote(tracker.uri, tracker.run_id)

    def metrics(self, values: Mapping[str, float], step: int | None = None) -> None:
        self._tracker.metrics.remote(values, step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        ray.wait([self._tracker.flush.remote()], timeout=TIMEOUT_SECONDS)
