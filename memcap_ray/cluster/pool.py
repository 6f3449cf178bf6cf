"""Running jobs on a Ray Data actor pool, in which each actor loads its model once."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa
import ray.data
from ray import cloudpickle
from ray.exceptions import OutOfMemoryError, RayActorError, WorkerCrashedError

from memcap_ray.cluster.resources import TORCH_WORKER, Plan, plan
from memcap_ray.core.errors import MemcapError
from memcap_ray.core.progress import log, show_progress

Job = TypeVar("Job")
Result = TypeVar("Result")

ACTORS_PER_NODE = 8
"""On CPUs. More actors with fewer threads each is a little faster, but each holds a copy of the model."""


def quiet_ray_data() -> None:
    """memcap reports its own progress, in images rather than blocks."""
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def as_dataset(jobs: Sequence[object]) -> ray.data.Dataset:
    """One block for each job, pickled for the journey. (`from_arrow` would wait for a free CPU to measure them.)"""
    return ray.data.from_blocks([pack(job) for job in jobs])


def pack(value: object) -> pa.Table:
    return pa.table({"value": pa.array([cloudpickle.dumps(value)], pa.large_binary())})


def unpack(block: pa.Table) -> Any:
    return cloudpickle.loads(block["value"][0].as_py())


def results(dataset: ray.data.Dataset, prefetch: int = 0) -> Iterator[Any]:
    """Stream a dataset of packed values, raising any that is one of our errors. Each waits for `prefetch` more."""
    try:
        for block in dataset.iter_batches(prefetch_batches=prefetch, batch_size=1, batch_format="pyarrow"):
            result = unpack(block)
            if isinstance(result, MemcapError):
                raise result
            yield result
    except (RayActorError, OutOfMemoryError, WorkerCrashedError) as error:
        cause = str(error).splitlines()[0]
        raise MemcapError(f"a worker died, perhaps for lack of memory; run the command again. {cause}") from None


def run_on_pool(
    worker: Callable[[str], Callable[[Job], Result]], jobs: Sequence[Job], gpu: bool | None = None
) -> Iterator[Result]:
    """`worker(device)` runs once in each actor, and returns what does one job. Results come in any order."""
    if not jobs:
        return
    quiet_ray_data()
    resources = plan(per_node=ACTORS_PER_NODE, at_most=len(jobs), gpu=gpu)
    log.info("Ray Data: %s; batches of work: %d", resources, len(jobs))
    yield from results(
        as_dataset(jobs).map_batches(
            _Actor,
            fn_constructor_args=(worker, resources),
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=resources.workers, max_tasks_in_flight_per_actor=1),
            num_cpus=resources.cpus,
            num_gpus=resources.gpus,
            runtime_env=TORCH_WORKER,
        )
    )


class _Actor:
    def __init__(self, worker: Callable[[str], Callable[[Any], Any]], resources: Plan) -> None:
        import torch

        show_progress()
        torch.set_num_threads(resources.threads)
        self.worker, self.device = worker, resources.device
        self.work: Callable[[Any], Any] | None = None

    def __call__(self, block: pa.Table) -> pa.Table:
        # Our errors travel as values: raised here, Ray would bury the message under its tracebacks.
        try:
            self.work = self.work or self.worker(self.device)
            return pack(self.work(unpack(block)))
        except MemcapError as error:
            return pack(error)
