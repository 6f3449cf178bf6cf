"""Sizing a group of workers before launch, so that it never waits for resources that will not come."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group

from memcap_ray.core.devices import gpu_problem, named_device
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import counted, log

Node = dict[str, float]

PLACING_SECONDS = 3.0
"""Workers that fit are placed in far less time than this. Those that are not placed by then are taken not to fit."""
_RELEASE_SECONDS = 10.0

TORCH_WORKER = {
    "env_vars": {
        # By default OpenMP's threads spin while they wait, on cores that another process may need: a shard, or the
        # thread that they are waiting for. That can make a training step ten times as slow.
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


@dataclass(frozen=True)
class Plan:
    workers: int
    threads: int
    """How many each worker runs."""
    cpus: float
    """How many each worker reserves: fewer than its threads when other work holds some, and maybe none."""
    gpus: int

    def __str__(self) -> str:
        return f"{self.workers} x " + ("1 GPU" if self.gpus else counted(self.threads, "CPU thread"))


def assigned_device() -> str:
    """Return the device of this Ray worker. Ray leaves every GPU visible to one that reserved none."""
    if not ray.get_gpu_ids():
        return "cpu"
    if problem := gpu_problem("cuda"):
        log.warning("Warning: this node declares a GPU, but %s, so its CPU works. See `memcap doctor`", problem)
        return "cpu"
    return "cuda"


def live_nodes() -> list[Node]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def declared_gpus() -> int:
    """Return how many GPUs the cluster has or, if the user asked for the CPU, none."""
    return 0 if named_device() == "cpu" else int(sum(node.get("GPU", 0) for node in live_nodes()))


def room(bundle: Node, wanted: int) -> int:
    """Return how many such workers, up to `wanted`, Ray can place now, by reserving them and letting go.

    Ray reports only the sum of what is free, and a worker cannot use half of each of two GPUs, or two nodes' CPUs.
    """
    placed = _reserve_briefly([bundle] * wanted)
    if placed < wanted:
        # When a node refuses a group, Ray goes on counting it as placed there until that node next reports a change.
        # A tiny reservation on every node makes each one report.
        _reserve_briefly([{name: 0.001} for node in live_nodes() for name in node if name.startswith("node:")])
    return placed


def _reserve_briefly(bundles: Sequence[Node]) -> int:
    """Reserve each bundle, and release them all. Return how many were placed."""
    groups, deadline = [placement_group([bundle]) for bundle in bundles], time.monotonic() + PLACING_SECONDS
    try:
        while True:
            placed = sum(placement_group_table(group)["state"] == "CREATED" for group in groups)
            if placed == len(groups) or time.monotonic() > deadline:
                return placed
            time.sleep(0.05)
    finally:
        for group in reversed(groups):
            remove_placement_group(group)


def free_gpu_shares(share: float, wanted: int) -> int:
    """Return how many workers that each reserve this share of one GPU can start now, up to `wanted`."""
    total = declared_gpus()
    most = min(wanted, total * int(1 / share + 1e-6))
    all_are_free = ray.available_resources().get("GPU", 0) == total
    return most if most == 0 or all_are_free else room({"GPU": share}, most)


@contextmanager
def planned(
    workers: int | None = None, per_node: int = 1, at_most: int | None = None, gpu: bool | None = None
) -> Iterator[Plan]:
    """Plan one worker for each free GPU or, with none, up to `per_node` on each node. `workers` overrides the count.

    The block ends once its workers have given their GPUs back, so that the next stage finds them free.
    """
    nodes, free = live_nodes(), ray.available_resources()
    gpus = 0 if gpu is False else free_gpu_shares(1, workers or at_most or declared_gpus())
    plan = plan_for(nodes, free.get("CPU", 0), workers, per_node, at_most, gpu, gpus)
    if gpu is None and not gpus and declared_gpus():
        log.warning("Warning: every GPU of the cluster is taken, so this work runs on its CPUs")
    has_other_work = len(nodes) > 1 and free.get("CPU", 0) < sum(node.get("CPU", 0) for node in nodes)
    if has_other_work and plan.cpus and room({"CPU": plan.cpus, "GPU": plan.gpus}, plan.workers) < plan.workers:
        plan = replace(plan, cpus=0)
    yield plan
    deadline = time.monotonic() + _RELEASE_SECONDS * plan.gpus
    while time.monotonic() < deadline and ray.available_resources().get("GPU", 0) < free.get("GPU", 0):
        time.sleep(0.1)


def plan_for(
    nodes: Sequence[Node],
    free_cpus: float,
    workers: int | None,
    per_node: int,
    at_most: int | None,
    gpu: bool | None,
    free_gpus: int | None = None,
) -> Plan:
    """Plan the workers for these nodes. `free_gpus` counts whole devices, and by default all are free."""
    total = int(sum(node.get("GPU", 0) for node in nodes))
    gpus = total if free_gpus is None else free_gpus
    if gpu is False:
        gpus = 0
    has_no_gpu = gpu and not gpus
    has_too_few_gpus = workers and 0 < gpus < workers
    if has_no_gpu or has_too_few_gpus:
        message = f"this needs {workers or 1} GPUs, and the cluster has {total}"
        if gpus < total:
            message += f", of which {gpus} can be had now: wait for the others, or ask for fewer workers"
        raise InputError(message)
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
