"""Sizing a group of workers before launch, so that it never waits for resources that will not come."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ray

from memcap_ray.core.errors import InputError
from memcap_ray.core.precision import PRECISION_VARIABLE, chosen_precision

Node = dict[str, float]

TORCH_WORKER = {
    "env_vars": {
        # By default OpenMP's threads spin while they wait, on cores that another process may need: a shard, or the
        # thread that they are waiting for. A training step has taken ten times as long for it.
        "GOMP_SPINCOUNT": "5000",
        # Ray runs our code outside the main thread, where glibc returns tensors to the system at every layer, and
        # faults them in again.
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**30),
        "MALLOC_TOP_PAD_": str(2**27),
        # With those settings the heap never shrinks, and Pillow would put a large image there in blocks of 16 MB. As
        # one block it is mapped on its own, and goes back to the system when it is freed.
        "PILLOW_BLOCK_SIZE": "512m",
    }
}
"""The runtime environment of every worker that runs a model."""


def torch_worker() -> dict[str, dict[str, str]]:
    """Return `TORCH_WORKER` with this process's precision, which a running cluster's workers would not inherit."""
    return {"env_vars": TORCH_WORKER["env_vars"] | {PRECISION_VARIABLE: chosen_precision()}}


@dataclass(frozen=True)
class Plan:
    workers: int
    threads: int
    """How many each worker runs."""
    cpus: float
    """How many each worker reserves: fewer than its threads when other work holds some, and maybe none."""
    gpus: int

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def __str__(self) -> str:
        return f"{self.workers} x " + ("1 GPU" if self.gpus else f"{self.threads} CPU thread{'s' * (self.threads > 1)}")


def plan(workers: int | None = None, per_node: int = 1, at_most: int | None = None, gpu: bool | None = None) -> Plan:
    """Plan one worker for each GPU or, with no GPU, up to `per_node` on each node. `workers` overrides the count."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return plan_for(nodes, ray.available_resources().get("CPU", 0), workers, per_node, at_most, gpu)


def plan_for(
    nodes: Sequence[Node], free_cpus: float, workers: int | None, per_node: int, at_most: int | None, gpu: bool | None
) -> Plan:
    gpus = int(sum(node.get("GPU", 0) for node in nodes)) if gpu is not False else 0
    if (gpu and not gpus) or (gpus and workers and workers > gpus):
        raise InputError(f"this needs {workers or 1} GPUs, and the cluster has {gpus}")
    usable = [node for node in nodes if node.get("GPU" if gpus else "CPU", 0)] or list(nodes)
    cores = min(node.get("CPU", 0) for node in usable)
    if workers is None:
        workers = gpus or len(usable) * max(1, min(per_node, int(cores)))
        workers = max(1, min(workers, at_most or workers))
    if gpus:
        share = min(node.get("CPU", 0) / node["GPU"] for node in usable)
    else:
        share = cores / math.ceil(workers / len(usable))
    # Ray takes a fraction of one CPU, or whole CPUs. A quarter stays free for Ray's own helpers.
    reserved = min(share, free_cpus / workers) * 0.75
    cpus = math.floor(reserved) if reserved >= 1 else math.floor(reserved * 100) / 100
    return Plan(workers, max(1, int(share)), cpus, min(gpus, 1))
