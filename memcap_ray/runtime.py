"""Where the long jobs run, and at what precision. This one runs them in this process, and `RayRuntime` spreads them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeVar

import pyarrow as pa

from memcap_ray.core.devices import choose_device
from memcap_ray.core.precision import chosen_precision
from memcap_ray.core.storage import Location, Where
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.datastore import Datastore, LocalDatastore
from memcap_ray.models.store import Model
from memcap_ray.tracking import Tracker
from memcap_ray.training.job import TrainingJob
from memcap_ray.training.loop import train
from memcap_ray.training.state import Workers

T = TypeVar("T")

WorkerClass = Callable[[str | None], Callable[[pa.Table], pa.Table]]
"""Called once in each process, with its device or None for the default. It returns the function that does a batch."""


class Mapper(NamedTuple):
    map: Callable[[WorkerClass, Sequence[pa.Table]], Iterator[pa.Table]]
    """Yields the worker's rows for every batch, in any order."""
    is_remote: bool


class Work(NamedTuple):
    """What a runtime needs to know to choose where some work runs."""

    amount: int
    worth_workers: int
    """From this amount on, it pays to start workers on a running cluster."""
    worth_a_cluster: int
    """From this amount on, it pays to start a cluster too."""
    reads: Sequence[Where | None] = ()
    writes: Sequence[Where] = ()
    encodes_pixels: bool = False
    gpu: bool | None = None
    """False for work that has no use for a GPU, and True for work that needs one."""


def _map_here(worker: WorkerClass, batches: Sequence[pa.Table]) -> Iterator[pa.Table]:
    return map(worker(None), batches) if batches else iter(())


class Runtime:
    def __init__(self, precision: str | None = None) -> None:
        self.precision = chosen_precision(precision)

    def load(self, model: Where | Model) -> Model:
        """Load a model, on a GPU if there is one."""
        return model if isinstance(model, Model) else Model.load(model, None, self.precision)

    def joined(self, writes: Where, *reads: Where | None) -> AbstractContextManager[object]:
        """Join the user's running cluster, if there is one, and check that its nodes share this storage."""
        return nullcontext()

    def started(self) -> AbstractContextManager[object]:
        """Have a cluster running, if this runtime uses one, so that several stages share it."""
        return nullcontext()

    def has_gpu(self) -> bool:
        """Return whether training could have a GPU."""
        return choose_device() != "cpu"

    def mapper(self, work: Work) -> AbstractContextManager[Mapper]:
        return nullcontext(Mapper(_map_here, is_remote=False))

    def train(self, job: TrainingJob, tracker: Tracker) -> None:
        train(job, Workers("cpu" if job.settings.train.gpu is False else choose_device()), tracker.metrics)

    def shards(self, bank: Bank | None) -> AbstractContextManager[Callable[[Bank], Datastore]]:
        """Yield the function that opens this bank for searching. A job may give it to its workers."""
        return nullcontext(LocalDatastore)

    def decode(
        self, work: Callable[[Model, Memory | None], T], model: Model, memory: Memory | None, *reads: Location
    ) -> T:
        """Call `work`, which decodes images of the datasets in `reads`."""
        return work(model, memory)
