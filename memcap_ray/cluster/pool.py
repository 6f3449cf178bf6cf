"""Running batches of rows through a worker on a Ray Data actor pool.

A worker is a callable class. It is constructed once in each process, with a device, and turns one Arrow table into
another. Ray Data's tasks import this file, so it must not import torch.
"""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import ray.data
from ray.exceptions import GetTimeoutError, ObjectLostError, OutOfMemoryError, RayActorError, WorkerCrashedError

from memcap_ray.cluster.ray_internals import map_without_restarts
from memcap_ray.cluster.resources import TORCH_WORKER, assigned_device, planned
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import log, show_progress

Worker = Callable[[pa.Table], pa.Table]
WorkerClass = Callable[[str | None], Worker]
"""Takes the device, or None for this process's default."""

ACTORS_PER_NODE = 8
"""On CPUs. More actors with fewer threads each is a little faster, but each holds a copy of the model."""
MAX_FAILURES = 2
"""How many times in a row a pool may be replaced without having finished a batch."""
START_SECONDS = 180


class WorkerLost(MemcapError):
    """A worker died, or its node did, or it never started."""


def run_on_pool(worker: WorkerClass, batches: Sequence[pa.Table], gpu: bool | None = None) -> Iterator[pa.Table]:
    """Yield the worker's rows for every batch. They come in any order."""
    left, failures = dict(enumerate(batches)), 0
    while left:
        try:
            for number, rows in _run_on_actors(worker, left, gpu):
                del left[number]
                failures = 0
                yield rows
        except WorkerLost:
            if (failures := failures + 1) > MAX_FAILURES:
                raise
            log.warning("Warning: a worker was lost, so a new pool takes the last %d batches", len(left))


def _run_on_actors(
    worker: WorkerClass, batches: dict[int, pa.Table], gpu: bool | None
) -> Iterator[tuple[int, pa.Table]]:
    """Plan a pool for what the cluster has now, and yield each batch's number and rows.

    Ray does not restart the actors. It would wait for ever for the room that a lost node had, and it reports an error
    for every restartable actor whose arguments are in the object store, as Ray Data's all are.
    """
    with planned(per_node=ACTORS_PER_NODE, at_most=len(batches), gpu=gpu) as resources:
        log.info("Ray Data: %s; batches of work: %d", resources, len(batches))
        dataset = as_dataset([_pack(*pair) for pair in batches.items()])
        if resources.gpus:  # another job may have taken them since the plan was made
            dataset.context.wait_for_min_actors_s = START_SECONDS
        mapped = map_without_restarts(
            dataset,
            _Actor,
            fn_constructor_args=(worker, resources.threads),
            batch_size=1,  # one packed batch. Ray Data refuses None for a GPU
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=resources.workers, max_tasks_in_flight_per_actor=1),
            num_cpus=resources.cpus,
            num_gpus=resources.gpus,
            runtime_env=TORCH_WORKER,
        )
        yield from map(_unpack, results(mapped))
        del dataset, mapped


def _pack(number: int, rows: pa.Table) -> pa.Table:
    """Make a batch one row, which Ray Data cannot split, so that the driver knows which batches are done."""
    return pa.table({"number": [number], "rows": pa.array([pickle.dumps(rows)], pa.large_binary())})


def _unpack(packed: pa.Table) -> tuple[int, pa.Table]:
    [row] = packed.to_pylist()
    return row["number"], pickle.loads(row["rows"])


def as_dataset(batches: Sequence[pa.Table], preserve_order: bool = False) -> ray.data.Dataset:
    """Make each batch one block, so that `map_batches(batch_size=None)` neither splits nor joins them."""
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False  # memcap counts images, not blocks
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    dataset = ray.data.from_blocks(list(batches))  # `from_arrow` would wait for a free CPU to measure them
    dataset.context.execution_options.preserve_order = preserve_order
    return dataset


def error_row(error: MemcapError) -> pa.Table:
    """Return our error as a row. If a worker raised it, Ray would bury its message under tracebacks."""
    return pa.table({"memcap_error": [str(error)], "bad_input": [isinstance(error, InputError)]})


def results(dataset: ray.data.Dataset, prefetch: int = 0) -> Iterator[pa.Table]:
    """Stream a dataset's blocks, and raise the error of any `error_row`. Each block waits for `prefetch` more."""
    try:
        for block in dataset.iter_batches(prefetch_batches=prefetch, batch_size=None, batch_format="pyarrow"):
            if "memcap_error" in block.column_names:
                [row] = block.to_pylist()
                raise (InputError if row["bad_input"] else MemcapError)(row["memcap_error"])
            yield block
    except (RayActorError, OutOfMemoryError, WorkerCrashedError, ObjectLostError, GetTimeoutError) as error:
        cause = str(error).splitlines()[0]
        raise WorkerLost(f"a worker died, perhaps for lack of memory; run the command again. {cause}") from None


class _Actor:
    """Constructs its worker at the first batch, so that a model which fails to load is reported like any error."""

    def __init__(self, worker_class: WorkerClass, threads: int) -> None:
        import torch

        show_progress()
        torch.set_num_threads(threads)
        self.worker_class, self.device = worker_class, assigned_device()
        self.worker: Worker | None = None

    def __call__(self, packed: pa.Table) -> pa.Table:
        number, batch = _unpack(packed)
        try:
            self.worker = self.worker or self.worker_class(self.device)
            return _pack(number, self.worker(batch))
        except MemcapError as error:
            return error_row(error)
