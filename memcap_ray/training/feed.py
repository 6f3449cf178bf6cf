"""The order in which images reach the workers, read from disk a window at a time.

The order follows from the seed and the epoch alone, so a resumed job sees what the interrupted one would have. Every
image comes once in an epoch and every worker has the same number of batches, so no worker waits for one that has ended.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Example
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.store import GROUP_ROWS, Address, FeatureStore, read_features

LANES = 8
"""A batch draws from this many streams of row groups.

The workers divide the streams among them, so 1, 2, 4 or 8 workers see the same batches.
"""
WINDOW_IMAGES = 512


@dataclass
class Batch:
    features: list[Features]
    captions: list[list[str]]


@dataclass
class Window:
    """Some consecutive batches of one worker, not yet read."""

    folder: Location
    addresses: list[Address]
    captions: list[list[str]]
    sizes: list[int]

    def load(self) -> list[Batch]:
        return self.batches(iter(read_features(self.folder, self.addresses)))

    def batches(self, features: Iterator[Features]) -> list[Batch]:
        """Cut the window's features, in the order of its addresses, into batches with their captions."""
        captions = iter(self.captions)
        return [Batch(list(islice(features, size)), list(islice(captions, size))) for size in self.sizes]


Loader = Callable[[Sequence[Window]], Iterable[list[Batch]]]
"""Loads windows in order, here or on a cluster."""


def load_here(windows: Sequence[Window]) -> Iterable[list[Batch]]:
    return map(Window.load, windows)


class Feed:
    def __init__(self, store: FeatureStore, examples: Sequence[Example]) -> None:
        addresses = store.locate([example.hash for example in examples])
        files, file_N = np.unique([address.file for address in addresses], return_inverse=True)
        self.folder, self.files, self.file_N = store.location, files.tolist(), file_N
        self.row_N = np.array([address.row for address in addresses])
        self.captions = pa.array([example.captions for example in examples], pa.large_list(pa.large_string()))
        self.hashes = pa.array([example.hash for example in examples], pa.large_string())

    def __len__(self) -> int:
        return len(self.row_N)

    def _lanes(self, batch_images: int, workers: int) -> int:
        if len(self) < workers:
            raise InputError(f"{workers} workers cannot share {len(self)} training images: lower train.workers")
        lanes = math.gcd(LANES, batch_images)
        return lanes if lanes % workers == 0 and lanes <= len(self) else workers

    def steps(self, batch_images: int, workers: int) -> int:
        """Return the number of steps in one epoch."""
        return min(math.ceil(len(self) / batch_images), len(self) // self._lanes(batch_images, workers))

    def epoch(self, seed: Sequence[int], batch_images: int, rank: int, workers: int, skip: int = 0) -> list[Window]:
        """Return one worker's share of an epoch, without its first `skip` batches."""
        random, steps = np.random.default_rng(seed), self.steps(batch_images, workers)
        groups, group_N = np.unique(self.file_N * 2**32 + self.row_N // GROUP_ROWS, return_inverse=True)
        # The row groups come in random order, and so do the images within each group.
        order_N = np.argsort(random.permutation(len(groups))[group_N] + random.random(len(self)) / 2)
        lanes = [np.array_split(lane, steps) for lane in np.array_split(order_N, self._lanes(batch_images, workers))]
        windows, length = [], max(1, WINDOW_IMAGES // batch_images)
        for start in range(0, steps, length):
            shuffled = [_reshuffled(lane[start : start + length], random) for lane in lanes]
            batches = [np.concatenate(parts) for parts in zip(*shuffled[rank::workers], strict=True)]
            if batches := batches[max(0, skip - start) :]:
                windows.append(self._window(batches))
        return windows

    def in_order(self, batch_images: int, rank: int = 0, workers: int = 1) -> Iterable[tuple[np.ndarray, Batch]]:
        """One worker's share for evaluation, with the images' rows. The workers' shares make up the whole."""
        mine = np.array_split(np.lexsort((self.row_N, self.file_N)), workers)[rank]
        for start in range(0, len(mine), batch_images):
            rows = mine[start : start + batch_images]
            yield rows, self._window([rows]).load()[0]

    def image_vectors(self, limit: int) -> np.ndarray:
        """Return the whole-image vectors of the first images, reading a few at a time."""
        parts = np.array_split(np.arange(min(limit, len(self))), math.ceil(min(limit, len(self)) / GROUP_ROWS))
        batches = (self._window([rows]).load()[0] for rows in parts)
        return np.array([image.image_G for batch in batches for image in batch.features], np.float32)

    def _window(self, batches: list[np.ndarray]) -> Window:
        rows = np.concatenate(batches)
        addresses = [Address(self.files[self.file_N[row]], int(self.row_N[row])) for row in rows]
        return Window(self.folder, addresses, self.captions.take(rows).to_pylist(), [len(batch) for batch in batches])


def _reshuffled(parts: list[np.ndarray], random: np.random.Generator) -> list[np.ndarray]:
    return np.split(random.permutation(np.concatenate(parts)), np.cumsum([len(part) for part in parts[:-1]], dtype=int))
