"""A caption by the nearest-image search in a million generated images (50 million keys), against a fiftieth of them.

The decoder is the `flickr8k` LSTM with random weights. From pixels the default encoder runs too, but the search is
still given a generated vector. The keys are in the system's cache, except where a row says otherwise. It needs Linux.
"""

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks.speed import scale
from benchmarks.speed.device import SENTENCE
from benchmarks.speed.made import make
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.decoding.search import beam_search
from memcap_ray.encoders.base import Encoder
from memcap_ray.encoders.config import EncoderConfig, load_encoder
from memcap_ray.memory.bank.segments import unit_vectors
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.keys import KeyTransform
from memcap_ray.memory.mixing import MemoryDecoder, Mix
from memcap_ray.memory.retrieval.datastore import LocalDatastore
from memcap_ray.memory.retrieval.nearest_images import NearestImagesSearch
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.memory.settings import KeyRecipe

KEYS, WIDTH, NEAREST, ROUNDS = (1_000_000, 50_000_000), 32, 16, 30
MIX = Mix(k=32, temperature=0.3, weight=0.3)
_seeds = itertools.count(10**6)


def race_captions(datastores: list[LocalDatastore], images: int, encoder: Encoder | None = None) -> list[float]:
    decoder, vocabulary, regions, _ = make("flickr8k", "cpu", images)
    width, photos = decoder.eval().context_width, [Image.effect_noise((224, 224), 64).convert("RGB")] * images
    transform = KeyTransform(KeyRecipe(), np.zeros(width), np.eye(width, WIDTH), WIDTH, WIDTH)

    def caption(datastore: LocalDatastore) -> None:
        if encoder:
            encoder.encode(photos)
        batch = replace(regions, image_BG=torch.stack([next(unseen) for _ in range(images)]))
        similar = datastore.similar_images(batch.image_BG.numpy(), NEAREST)
        handles = [[record.handle for record in records] for records in similar]
        search = NearestImagesSearch(datastore, handles, len(vocabulary), transform.image_part(batch.image_BG))
        beam_search(MemoryDecoder(decoder, search, transform, MIX), batch, SENTENCE)

    # New images each time, so that their neighbours' keys have not been read before.
    unseen = iter(scale.keys(images * (ROUNDS + 1) * len(datastores), next(_seeds), scale.IMAGE_WIDTH))
    return race(*(partial(caption, datastore) for datastore in datastores), rounds=ROUNDS)


def caption_seconds(folders: list[Path]) -> tuple[dict[str, list[float]], int, float]:
    """Return each case's seconds in each bank, this process's resident bytes, and the last bank's recall."""
    datastores, encoder = [LocalDatastore(Bank(folder)) for folder in folders], load_encoder(EncoderConfig())
    files = [file for folder in folders for file in folder.glob("segments/*.keys.safetensors")]
    for file in files:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    seconds = {"One caption from features, keys on disk": race_captions(datastores, 1)}
    for file in files:
        file.read_bytes()
    seconds |= {
        "One caption from features": race_captions(datastores, 1),
        "16 captions from features": race_captions(datastores, 16),
        "One caption from pixels": race_captions(datastores, 1, encoder),
    }
    return seconds, psutil.Process().memory_info().rss, recall(datastores[-1])


def recall(datastore: LocalDatastore) -> float:
    queries = unit(scale.keys(64, 0, scale.IMAGE_WIDTH).numpy())
    vectors = (unit_vectors(segment.images(["vector"])["vector"]) for segment in datastore.bank.segments.values())
    true = (
        torch.cat([torch.tensor(queries @ of_segment.T).topk(NEAREST).values for of_segment in vectors], 1)
        .topk(NEAREST)
        .values
    )
    return float(
        (1 - datastore.nearest_images(queries, NEAREST).distances_QK / 2 >= true[:, -1:].numpy() - 1e-4).mean()
    )


def measure(setup: Setup) -> Iterator[Row]:
    folders = [(setup.banks or setup.scratch) / f"images-{count}" for count in KEYS]
    for folder, count in zip(folders, KEYS, strict=True):
        if not folder.exists():
            scale.in_a_process(scale.build, folder, count, WIDTH, NEAREST)
    (seconds, resident, recalled), private = scale.in_a_process(caption_seconds, folders)
    for case, (small, large) in seconds.items():
        yield Row(f"{case}: {KEYS[1]:,} keys / {KEYS[0]:,}", large / small, against(large, small))
    detail = f"both banks and the models; {resident / 1e9:.1f} GB with the cached pages of mapped files"
    yield Row("Resident GB at the peak", private / 1e9, detail)
    yield Row(f"Recall@{NEAREST} of the nearest images, in the larger", recalled)
