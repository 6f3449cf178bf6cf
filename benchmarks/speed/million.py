"""A caption by the nearest-image search in a million generated images (50 million keys), against a fiftieth of them.

The decoder is the `flickr8k` LSTM with random weights, and starts from features, so no encoder dilutes the ratio.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.speed import scale
from benchmarks.speed.device import SENTENCE
from benchmarks.speed.made import make
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.decoding.search import beam_search
from memcap_ray.memory.bank.segments import unit_vectors
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.keys import KeyTransform
from memcap_ray.memory.mixing import MemoryDecoder
from memcap_ray.memory.retrieval.datastore import LocalDatastore
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.memory.retrieval.retrievers import NearestImagesRetriever
from memcap_ray.memory.settings import KeyRecipe, Mixing

KEYS, WIDTH, NEAREST, ROUNDS = (1_000_000, 50_000_000), 32, 16, 30


def race_captions(datastores: list[LocalDatastore], images: int) -> list[float]:
    decoder, vocabulary, regions, _ = make("flickr8k", "cpu", images)
    width = decoder.eval().context_width
    transform = KeyTransform(KeyRecipe(), np.zeros(width), np.eye(width, WIDTH), WIDTH, WIDTH)
    # New images each time, so that their neighbours' keys have not been read before.
    unseen = iter(scale.keys(images * (ROUNDS + 1) * len(datastores), 10**6 + images, scale.IMAGE_WIDTH).split(images))

    def caption(datastore: LocalDatastore) -> None:
        batch = replace(regions, image_BG=next(unseen))
        search = NearestImagesRetriever(datastore, NEAREST).open(batch.image_BG, len(vocabulary))
        beam_search(MemoryDecoder(decoder, search, transform, Mixing()), batch, SENTENCE)

    return race(*(partial(caption, one) for one in datastores), rounds=ROUNDS)


def caption_seconds(folders: list[Path]) -> tuple[dict[int, list[float]], int, float]:
    """Return each batch size's seconds in each bank, this process's resident bytes, and the last bank's recall."""
    datastores = [LocalDatastore(Bank(folder)) for folder in folders]
    seconds = {images: race_captions(datastores, images) for images in (1, 16)}
    return seconds, psutil.Process().memory_info().rss, recall(datastores[-1])


def recall(datastore: LocalDatastore) -> float:
    queries = unit(scale.keys(64, 0, scale.IMAGE_WIDTH).numpy())
    vectors = (unit_vectors(one.images(["vector"])["vector"]) for one in datastore.bank.segments.values())
    true = torch.cat([torch.tensor(queries @ some.T).topk(NEAREST).values for some in vectors], 1).topk(NEAREST).values
    return float(
        (1 - datastore.nearest_images(queries, NEAREST).distances_QK / 2 >= true[:, -1:].numpy() - 1e-4).mean()
    )


def measure(setup: Setup) -> Iterator[Row]:
    folders = [setup.scratch / f"images-{count}" for count in KEYS]
    for folder, count in zip(folders, KEYS, strict=True):
        scale.in_a_process(scale.build, folder, count, WIDTH, NEAREST)
    (seconds, resident, found), private = scale.in_a_process(caption_seconds, folders)
    for images, (small, large) in seconds.items():
        what = f"Captioning {images} at once, in {KEYS[1]:,} keys / in {KEYS[0]:,}"
        yield Row(what, large / small, against(large, small), at_most=1.5)
    detail = f"both banks, torch and mapped files included; {private / 1e9:.1f} GB at the peak without mapped files"
    yield Row("Resident GB", resident / 1e9, detail, at_most=4)
    yield Row(f"Recall@{NEAREST} of the nearest images, in the larger", found)
