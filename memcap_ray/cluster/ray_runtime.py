"""The runtime of the command line: Ray where the user has a cluster, or where the work outgrows one process.

Ray takes seconds to import, so that happens only once it is needed.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TypeVar

from memcap_ray.cluster.address import shared_address
from memcap_ray.core.devices import named_device
from memcap_ray.core.storage import Location, Where
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.datastore import Datastore
from memcap_ray.models.store import Model
from memcap_ray.runtime import Mapper, Runtime, Work
from memcap_ray.tracking import Tracker
from memcap_ray.training.job import TrainingJob

T = TypeVar("T")


def _has_cluster() -> bool:
    return bool(shared_address()) or ("ray" in sys.modules and sys.modules["ray"].is_initialized())


class RayRuntime(Runtime):
    @contextmanager
    def joined(self, writes: Where, *reads: Where | None) -> Iterator[None]:
        with self.started() if _has_cluster() else nullcontext():
            if _has_cluster():
                from memcap_ray.cluster.sharing import require_shared

                require_shared(writes, writes=True)
                require_shared(*reads)
            yield

    def started(self) -> AbstractContextManager[object]:
        from memcap_ray.cluster.runtime import cluster

        return cluster()

    def has_gpu(self) -> bool:
        if not _has_cluster():
            return super().has_gpu()
        from memcap_ray.cluster.resources import declared_gpus

        with self.started():
            return declared_gpus() > 0

    @contextmanager
    def mapper(self, work: Work) -> Iterator[Mapper]:
        if work.encodes_pixels and shared_address():
            enough = 1  # that cluster may have the only GPUs
        else:
            enough = work.worth_workers if _has_cluster() else work.worth_a_cluster
        names_one_gpu = (named_device() or "").startswith("cuda:")  # a private cluster would take them all
        if work.amount < enough or (names_one_gpu and not shared_address()):
            with super().mapper(work) as here:
                yield here
            return
        from memcap_ray.cluster.pool import run_on_pool
        from memcap_ray.cluster.sharing import require_shared

        with self.started():
            require_shared(*work.writes, writes=True)
            require_shared(*work.reads)
            yield Mapper(partial(run_on_pool, gpu=work.gpu), is_remote=True)

    def train(self, job: TrainingJob, tracker: Tracker) -> None:
        if not _has_cluster() and (job.settings.train.workers or 1) == 1:
            return super().train(job, tracker)
        from memcap_ray.cluster.jobs.training import train_on_cluster

        train_on_cluster(job, tracker)

    @contextmanager
    def shards(self, bank: Bank | None) -> Iterator[Callable[[Bank], Datastore]]:
        """Search a huge bank through shard actors, and any other in the process that opens it."""
        if not (bank and bank.manifest.is_huge):
            with super().shards(bank) as opener:
                yield opener
            return
        from memcap_ray.cluster.shards.datastore import job_datastore, shards_for_job

        with shards_for_job(bank) as pool:
            yield partial(job_datastore, pool=pool)

    def decode(
        self, work: Callable[[Model, Memory | None], T], model: Model, memory: Memory | None, *reads: Location
    ) -> T:
        if not shared_address():
            return work(model, memory)
        from memcap_ray.cluster.jobs.decoding import decode_on_cluster

        return decode_on_cluster(work, model, memory, *reads)
