"""Reading a training worker's features on Ray Data. Its tasks import this file, so it must not import torch."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
import ray.data

from memcap_ray.cluster.pool import as_dataset, pack, quiet_ray_data, results, unpack
from memcap_ray.training.feed import Batch, Window


def load_on_cluster(windows: Sequence[Window]) -> Iterable[list[Batch]]:
    """Read ahead of the worker, as far as the object store has room."""
    quiet_ray_data()
    ray.data.DataContext.get_current().execution_options.preserve_order = True
    # The readers reserve no CPU: on a small machine the workers hold them all, and would wait for ever.
    loaded = as_dataset(windows).map_batches(
        _load, batch_size=1, batch_format="pyarrow", num_cpus=0, compute=ray.data.TaskPoolStrategy(size=1)
    )
    return results(loaded, prefetch=1)


def _load(block: pa.Table) -> pa.Table:
    return pack(unpack(block).load())
