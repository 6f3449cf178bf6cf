"""Decoding through shard actors, against the same shards in this process."""

import time
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.speed.stored import open_run
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.cluster.runtime import cluster
from memcap_ray.cluster.shards import ShardActors
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.memory.captioning import caption_features
from memcap_ray.memory.reader import Memory
from memcap_ray.pipeline.splits import open_split

IMAGES, BATCHES, SETTLE_SECONDS = 16, 3, 5


def measure(setup: Setup) -> Iterator[Row]:
    model, bank, dataset = open_run(setup)
    batches = list(open_split(model, dataset, "val", IMAGES * BATCHES).features(IMAGES))
    config, mixing = DecodeConfig(**model.manifest.decode), bank.manifest.mixing
    local = replace(Memory.of(model, bank), mixing=mixing.model_copy(update={"weight": mixing.weight or 0.2}))

    def seconds(memory: Memory) -> float:
        return race(lambda: [caption_features(model, one, config, memory) for one in batches])[0] / len(batches)

    here = seconds(local)  # before Ray's daemons take their share
    with cluster():
        search = ShardActors(bank.location).latest()
        search.wait_until_loaded(600)
        time.sleep(SETTLE_SECONDS)
        there = seconds(replace(local, search=search))
    what = f"{IMAGES} images through {bank.manifest.shards} shard actors / in process"
    yield Row(what, there / here, against(there, here), at_most=1.5)
