"""Running the decoding of an evaluation or a tuning on one of a cluster's workers, which may have a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
import ray
from ray import cloudpickle

from memcap_ray.cluster.address import shared_address
from memcap_ray.cluster.pool import run_on_pool
from memcap_ray.cluster.resources import declared_gpus
from memcap_ray.cluster.runtime import cluster
from memcap_ray.cluster.shards.datastore import RemoteDatastore, job_datastore
from memcap_ray.cluster.sharing import require_shared
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model

T = TypeVar("T")


def decode_on_cluster(
    work: Callable[[Model, Memory | None], T], model: Model, memory: Memory | None, *reads: Location
) -> T:
    """Call `work` in a worker if the cluster has GPUs, or the driver's node declares no CPUs. Otherwise call it here.

    The worker loads its own model and memory. `reads` are the other folders that the work needs.
    """
    if not shared_address():
        return work(model, memory)
    with cluster():
        here = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        if here["Resources"].get("CPU") and not declared_gpus():
            return work(model, memory)
        require_shared(model.source, memory.bank.location if memory else None, *reads)
        load = partial(
            Model.load, precision=model.precision, encoder=model.manifest.encoder, decode=model.manifest.decode
        )
        worker = partial(_Decoder, work, model.source, model.fingerprint, load, _recipe_of(memory) if memory else None)
        [answer] = run_on_pool(worker, [pa.table({"task": [0]})])
        result: T = cloudpickle.loads(answer["result"][0].as_py())
        return result


def _recipe_of(memory: Memory) -> Callable[[Model], Memory]:
    """Return a function that opens the same memory in another process, through the same shard actors if it has any."""
    unopened = {name: value for name, value in vars(memory).items() if name != "datastore"}
    shards = memory.datastore.actors.pool if isinstance(memory.datastore, RemoteDatastore) else None

    def reopen(model: Model) -> Memory:
        return Memory(datastore=job_datastore(unopened["bank"], shards), **unopened)

    return reopen


class _Decoder:
    def __init__(
        self,
        work: Callable[[Model, Memory | None], Any],
        source: str,
        fingerprint: str,
        load: Callable[[str, str | None], Model],
        open_memory: Callable[[Model], Memory] | None,
        device: str | None,
    ) -> None:
        self.work, self.model = work, load(source, device)
        if self.model.fingerprint != fingerprint:
            raise InputError(f"the model at {source} was replaced while the job ran")
        self.memory = open_memory(self.model) if open_memory else None

    def __call__(self, task: pa.Table) -> pa.Table:
        return pa.table(
            {"result": pa.array([cloudpickle.dumps(self.work(self.model, self.memory))], pa.large_binary())}
        )
