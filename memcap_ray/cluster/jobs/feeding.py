"""Reading a training worker's features on Ray Data. Its tasks import this file, so it must not import torch."""

from collections.abc import Iterator, Sequence
from itertools import islice

import pyarrow as pa
import ray.data

from memcap_ray.cluster.pool import as_dataset, error_row, results
from memcap_ray.core.errors import MemcapError
from memcap_ray.core.storage import Location
from memcap_ray.encoders.store import SCHEMA, Address, from_row, read_features, to_row
from memcap_ray.training.feed import Batch, Window


def load_on_cluster(windows: Sequence[Window]) -> Iterator[list[Batch]]:
    """Yield each window's batches in order, reading ahead as far as the object store has room."""
    if not windows:
        return
    addresses = [pa.Table.from_pylist([address._asdict() for address in window.addresses]) for window in windows]
    # Tasks reuse a warm process at every epoch, where an actor would start a new one. They reserve no CPU: on a small
    # machine the training workers hold them all, and would wait for ever.
    loaded = as_dataset(addresses, preserve_order=True).map_batches(
        _read,
        fn_args=(windows[0].folder,),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=0,
        compute=ray.data.TaskPoolStrategy(size=1),
    )
    # Ray Data splits a large block, so a window is counted off in rows.
    features = (from_row(row) for block in results(loaded, prefetch=1) for row in block.to_pylist())
    for window in windows:
        yield window.batches(islice(features, len(window.addresses)))
    next(features, None)  # lets Ray Data finish


def _read(addresses: pa.Table, folder: Location) -> pa.Table:
    try:
        features = read_features(folder, [Address(**row) for row in addresses.to_pylist()])
    except MemcapError as error:
        return error_row(error)
    return pa.Table.from_pylist([to_row("", image) for image in features], SCHEMA)
