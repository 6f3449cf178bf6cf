"""Training on Ray Train: DDP over NCCL on GPUs and gloo on CPUs, fed by Ray Data."""

import uuid
from dataclasses import replace
from typing import Any

import ray
import ray.data
import ray.train
import ray.train.torch
import torch

from memcap_ray.cluster.estimates import announce_training
from memcap_ray.cluster.jobs.feeding import load_on_cluster
from memcap_ray.cluster.resources import plan, torch_worker
from memcap_ray.cluster.runtime import cluster, own_signal_handlers
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import log, show_progress
from memcap_ray.tracking import Tracker
from memcap_ray.training.job import Job
from memcap_ray.training.loop import TrainingStopped, train
from memcap_ray.training.state import Workers


def train_on_cluster(job: Job, tracker: Tracker) -> None:
    """Run the job on Ray Train. Ray restarts dead workers; they, like any later launch, resume from the checkpoint."""
    config = job.settings.train
    with cluster():
        resources = plan(config.workers, at_most=len(job.training), gpu=config.gpu)
        resources = replace(resources, threads=config.threads or resources.threads)
        job.training.steps(config.batch_images, resources.workers)  # refuses more workers than images
        announce_training(job, resources.workers)
        log.info("Ray Train: %s", resources)
        trainer = ray.train.torch.TorchTrainer(
            _work,
            train_loop_config={"job": ray.put(job), "tracker": tracker, "threads": resources.threads},
            torch_config=ray.train.torch.TorchConfig(backend="nccl" if resources.gpus else "gloo"),
            scaling_config=ray.train.ScalingConfig(
                num_workers=resources.workers,
                use_gpu=bool(resources.gpus),
                # Ray Train cannot place a worker that asks for nothing.
                resources_per_worker={"CPU": resources.cpus, "GPU": resources.gpus, "memory": 2**20},
            ),
            run_config=ray.train.RunConfig(
                name=f"ray-{uuid.uuid4().hex[:8]}",  # a name used before would resume Ray's record of that launch
                storage_path=str(job.checkpoints),
                failure_config=ray.train.FailureConfig(max_failures=config.max_failures),
                worker_runtime_env=torch_worker(),
                logging_config=ray.train.LoggingConfig(log_level="WARNING"),
            ),
        )
        try:
            with own_signal_handlers():
                stopped = trainer.fit().return_value
        except KeyboardInterrupt:
            log.info("Training was interrupted; run it again to resume from its checkpoint")
            raise
        except ray.train.TrainingFailedError as error:
            raise MemcapError(f"training failed; run it again to resume from its checkpoint. {error}") from None
    if stopped:
        raise stopped


def _work(config: dict[str, Any]) -> MemcapError | None:
    """Train in one worker. An error that a restart would not cure is returned, since Ray retries a raised one."""
    show_progress()
    torch.set_num_threads(config["threads"])
    with config["tracker"] as tracker:
        try:
            train(ray.get(config["job"]), Workers(ray.train.torch.get_device()), tracker.metrics, load_on_cluster)
        except (TrainingStopped, InputError) as stopped:
            return stopped
    return None
