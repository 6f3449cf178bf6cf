"""Retrievers. One is opened once for a batch of images, and then asked for the neighbours at every word.

This file needs only torch. FAISS and Ray stay behind the `Datastore` that it is given.

Shapes: B images, R rows being decoded, T tokens, K neighbours, C candidates, N keys,
D key width, G whole-image width.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from memcap_ray.memory.retrieval.device import DeviceIndex
from memcap_ray.text.lexicon import UNKNOWN

if TYPE_CHECKING:
    from memcap_ray.memory.retrieval.block import Block
    from memcap_ray.memory.retrieval.datastore import Datastore

GPU_SHARE = 0.5
"""The largest share of a GPU's free memory that a bank's keys may take. A larger bank is searched on the CPU."""


class Queries(NamedTuple):
    keys_RD: Tensor
    image_R: Tensor
    """Each row's place in the batch."""
    said_RT: Tensor
    """Its stored tokens so far, the latest first."""


class Neighbours(NamedTuple):
    """Nearest first. A missing neighbour has an infinite distance, token 0 and entry -1."""

    distances_RK: Tensor
    """Squared Euclidean."""
    tokens_RK: Tensor
    """As the search's `ExtendedVocabulary` numbers them."""
    entries_RK: Tensor
    """Handles for `Datastore.describe`."""


class ExtendedVocabulary:
    """The model's tokens, then the bank's words that the model lacks, numbered as a batch meets them.

    The bank stores such a word as a negative hash, so no process needs a table of them all.
    """

    def __init__(self, known: int, new_words: Iterable[int] = ()) -> None:
        self.known = known
        self.new_words = {word: number for number, word in enumerate(new_words, known)}
        self._table = torch.zeros(0)

    def __len__(self) -> int:
        return self.known + len(self.new_words)

    def number(self, stored: int) -> int:
        return stored if stored >= 0 else self.new_words.setdefault(stored, len(self))

    def numbers(self, stored: np.ndarray) -> np.ndarray:
        numbers = stored.astype(np.int64)
        numbers[stored < 0] = [self.number(word) for word in stored[stored < 0].tolist()]
        return numbers

    def stored(self, tokens_R: Tensor) -> Tensor:
        """The inverse of `numbers`. It waits for the device only when there are words that it has not seen."""
        if len(self._table) <= len(self.new_words):
            self._table = torch.tensor([UNKNOWN, *self.new_words], device=tokens_R.device)
        new_R = tokens_R >= self.known
        return self._table[(tokens_R - self.known + 1) * new_R].where(new_R, tokens_R)


class Search(Protocol):
    """A retriever that has been opened for one batch."""

    vocabulary: ExtendedVocabulary
    waits_for_host: bool

    def nearest(self, queries: Queries, k: int) -> Neighbours: ...


class Retriever(Protocol):
    def open(self, images_BG: Tensor, known: int) -> Search:
        """Takes the batch's whole-image vectors, and the size of the model's vocabulary."""
        ...


def whole_bank_retriever(datastore: "Datastore", device: torch.device) -> Retriever:
    """Search every key: on the model's GPU if they fit there, or else in the shards."""
    if device not in datastore.retrievers:
        blocks = datastore.local_blocks() if device.type == "cuda" else []
        needed = sum(block.key_bytes for _, block in blocks if device not in block.on_device)
        fits = bool(blocks) and needed <= GPU_SHARE * torch.cuda.mem_get_info(device)[0]
        datastore.retrievers[device] = DeviceRetriever.upload(blocks, device) if fits else None
    return datastore.retrievers[device] or ShardRetriever(datastore)


class ShardRetriever(NamedTuple):
    """Asks every shard at every word, wherever the shards run."""

    datastore: "Datastore"

    def open(self, images_BG: Tensor, known: int) -> Search:
        return _ShardSearch(self.datastore, ExtendedVocabulary(known))


class _ShardSearch:
    waits_for_host = True

    def __init__(self, datastore: "Datastore", vocabulary: ExtendedVocabulary) -> None:
        self.datastore, self.vocabulary = datastore, vocabulary

    def nearest(self, queries: Queries, k: int) -> Neighbours:
        hits = self.datastore.search(queries.keys_RD.cpu().numpy(), k)
        arrays = hits.distances_QK, self.vocabulary.numbers(hits.tokens_QK), hits.entries_QK
        return Neighbours(*(torch.tensor(array, device=queries.keys_RD.device) for array in arrays))


class DevicePart(NamedTuple):
    keys: DeviceIndex
    stored_N: np.ndarray
    live_N: np.ndarray
    first_entry: int
    """The handle of its first key. The others have the numbers that follow."""


class DeviceRetriever:
    """Searches every key exactly on the model's own device, so that a word's neighbours never visit the host."""

    def __init__(self, parts: Sequence[DevicePart], device: torch.device) -> None:
        self.new_words = np.unique(np.concatenate([part.stored_N[part.stored_N < 0] for part in parts]))
        self.parts = []
        for keys, stored_N, live_N, first in parts:
            tokens_N = np.where(stored_N < 0, -1 - self.new_words.searchsorted(stored_N), stored_N)
            self.parts.append((keys, torch.tensor(tokens_N, device=device), keys.selector(live_N), first))

    @classmethod
    def upload(cls, blocks: Sequence[tuple[int, "Block"]], device: torch.device) -> "DeviceRetriever":
        """Only the keys that an earlier version of the bank did not have are copied."""
        parts = []
        for first_entry, block in blocks:
            if device not in block.on_device:
                block.on_device[device] = DeviceIndex(block.read_keys(), device)
            entries = block.entries()
            stored_N = entries.tokens(np.arange(len(entries.image_N)))
            live_N = block.searched_I[entries.image_N]
            parts.append(DevicePart(block.on_device[device], stored_N, live_N, first_entry))
        return cls(parts, device)

    def open(self, images_BG: Tensor, known: int) -> Search:
        vocabulary = ExtendedVocabulary(known, self.new_words.tolist())
        vocabulary.stored(images_BG.new_zeros(0, dtype=torch.int64))  # copies its table to the device before the loop
        return _DeviceSearch(self, vocabulary)


class _DeviceSearch:
    waits_for_host = False

    def __init__(self, retriever: DeviceRetriever, vocabulary: ExtendedVocabulary) -> None:
        self.parts, self.vocabulary = retriever.parts, vocabulary

    def nearest(self, queries: Queries, k: int) -> Neighbours:
        by_part = []
        for keys, tokens_N, live_N, first in self.parts:
            distances_RC, rows_RC = keys.candidates(queries.keys_RD, k, live_N)
            by_part.append((distances_RC, tokens_N[rows_RC], first + rows_RC))
        distances_RC, tokens_RC, entries_RC = (torch.cat(column, 1) for column in zip(*by_part, strict=True))
        distances_RK, best_RK = distances_RC.topk(min(k, distances_RC.shape[1]), largest=False)
        real_RK, tokens_RK = distances_RK.isfinite(), tokens_RC.gather(1, best_RK)
        tokens_RK = tokens_RK.where(tokens_RK >= 0, self.vocabulary.known - 1 - tokens_RK)
        return Neighbours(distances_RK, tokens_RK.where(real_RK, 0), entries_RC.gather(1, best_RK).where(real_RK, -1))
