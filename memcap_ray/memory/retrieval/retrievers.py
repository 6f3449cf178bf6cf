"""Retrievers. One is opened once for a batch of images, and then asked for the neighbours at every word.

This file needs only torch. FAISS and Ray stay behind the `Datastore` that it is given.

Shapes: B images, R rows being decoded, S slots for one image's rows, T tokens, K neighbours, C candidates, N keys,
D key width, G whole-image width.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from memcap_ray.memory.retrieval.device import DeviceIndex
from memcap_ray.memory.retrieval.neighbours import ImageEntries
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


def nearest_images_search(datastore: "Datastore", nearest: list[list[int]], known: int, device: torch.device) -> Search:
    """Fetch the entries of each image's nearest bank images once, by their handles, and search only those.

    SK-MT and Subset kNN-MT do this for translation. A word then costs no call to the shards, whatever the bank's size.
    """
    handles = sorted({handle for row in nearest for handle in row})
    fetched = dict(zip(handles, datastore.image_entries(handles), strict=True))
    return _NearestImagesSearch(
        [[fetched[handle] for handle in row] for row in nearest], ExtendedVocabulary(known), device
    )


class _NearestImagesSearch:
    """Exact search, in which each image of the batch has its own keys: those of its nearest bank images."""

    waits_for_host = True

    def __init__(
        self, by_image: list[list[ImageEntries]], vocabulary: ExtendedVocabulary, device: torch.device
    ) -> None:
        sizes = [sum(len(entries.tokens_N) for entries in nearest) for nearest in by_image]
        shape = len(by_image), max(1, *sizes)
        width = next((entries.keys_ND.shape[1] for nearest in by_image for entries in nearest), 0)
        # numpy asks the system for huge pages and torch does not, which makes this several times quicker to fill.
        on_cpu, whole = device.type == "cpu", (*shape, width)
        self.keys_BND = torch.from_numpy(np.empty(whole, np.float32)) if on_cpu else torch.empty(whole, device=device)
        tokens_BN, entries_BN = np.zeros(shape, np.int64), np.full(shape, -1)
        for row, (neighbours, size) in enumerate(zip(by_image, sizes, strict=True)):
            self.keys_BND[row, size:] = 0
            if neighbours:
                self.keys_BND[row, :size] = torch.from_numpy(
                    np.concatenate([entries.keys_ND for entries in neighbours])
                )
                tokens_BN[row, :size] = np.concatenate([entries.tokens_N for entries in neighbours])
                entries_BN[row, :size] = np.concatenate(
                    [entries.first_entry + np.arange(len(entries.tokens_N)) for entries in neighbours]
                )
        self.vocabulary, self.entries_BN = vocabulary, torch.tensor(entries_BN, device=device)
        self.stored_BN = torch.tensor(tokens_BN, device=device)
        self.norms_BN = torch.linalg.vector_norm(self.keys_BND, dim=2).square().where(self.entries_BN >= 0, torch.inf)

    def nearest(self, queries: Queries, k: int) -> Neighbours:
        image_R, (images, count, width) = queries.image_R, self.keys_BND.shape
        keys_RD, device = queries.keys_RD[:, :width], image_R.device  # an empty bank's keys have no width
        counts_RB = (image_R[:, None] == torch.arange(images, device=device)).cumsum(0)
        slot_R = counts_RB.gather(1, image_R[:, None])[:, 0] - 1
        rows_B = counts_RB[-1].cpu().numpy()
        queries_BSD = keys_RD.new_zeros(images, rows_B.max(), width).index_put_((image_R, slot_R), keys_RD)
        products_BSN = keys_RD.new_empty(images, rows_B.max(), count)
        # One product for each run of unfinished images, since its cost is in reading their keys.
        for start, end in np.flatnonzero(np.diff(rows_B > 0, prepend=False, append=False)).reshape(-1, 2).tolist():
            torch.bmm(queries_BSD[start:end], self.keys_BND[start:end].mT, out=products_BSN[start:end])
        distances_RN = torch.add(self.norms_BN[image_R], products_BSN[image_R, slot_R], alpha=-2)
        distances_RN.add_(keys_RD.square().sum(1, keepdim=True)).clamp_(min=0)
        # Sorting by a distance's bits and then its column keeps the order of ties the same in every batch.
        order_RN = (
            distances_RN.view(torch.int32).long().bitwise_left_shift_(32).add_(torch.arange(count, device=device))
        )
        best_RK = order_RN.topk(min(k, count), largest=False).indices
        stored_RK = self.stored_BN[image_R[:, None], best_RK].cpu().numpy()
        tokens_RK = torch.tensor(self.vocabulary.numbers(stored_RK), device=device)
        return Neighbours(distances_RN.gather(1, best_RK), tokens_RK, self.entries_BN[image_R[:, None], best_RK])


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
