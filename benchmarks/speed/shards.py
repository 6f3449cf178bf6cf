"""Decoding through shard actors, as a served captioner does it, against the same shards in this process."""

import time
from collections.abc import Iterator

import ray
import torch

from benchmarks.speed.stored import open_run, searching
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.cluster.resources import TORCH_WORKER
from memcap_ray.cluster.runtime import cluster
from memcap_ray.cluster.shards.datastore import ShardActors
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.inference import caption_features
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.pipeline.splits import open_split

IMAGES, BATCHES, SETTLE_SECONDS = 16, 4, 5


def batch_seconds(setup: Setup, threads: int, actors: bool) -> float:
    torch.set_num_threads(threads)
    model, bank, dataset = open_run(setup)
    batches = list(open_split(model, dataset, "val", IMAGES * BATCHES).features(IMAGES))
    config, search = DecodeConfig(**model.manifest.decode), None
    if actors:
        search = ShardActors(bank.location).latest()
        search.wait_until_loaded(600)
        time.sleep(SETTLE_SECONDS)
    memory = Memory.of(model, bank, search).using(searching(bank))
    return race(lambda: [caption_features(model, batch, config, memory) for batch in batches], rounds=9)[0] / len(
        batches
    )


def measure(setup: Setup) -> Iterator[Row]:
    threads = torch.get_num_threads()
    before = batch_seconds(setup, threads, False)  # with no cluster up, whose daemons would take their share
    with cluster():
        replica = ray.remote(num_cpus=0, runtime_env=TORCH_WORKER)(batch_seconds)
        there = ray.get(replica.remote(setup, threads, True))
    here = (before + batch_seconds(setup, threads, False)) / 2  # a shared machine's speed drifts
    what = f"{IMAGES} images through {Bank(setup.run / 'memory').manifest.shards} shard actors / in process"
    yield Row(what, there / here, against(there, here))
