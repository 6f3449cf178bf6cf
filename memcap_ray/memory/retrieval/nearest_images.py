"""Searching only the words of each image's nearest bank images, as SK-MT and Subset kNN-MT do for translation.

Their entries are fetched once for a batch. A word then costs no call to the shards, whatever the bank's size.

Shapes: B images, R rows being decoded, S slots for one image's rows, K neighbours, N one image's keys, D key width,
G the width of a key's image part, W the width of the rest, which changes from word to word.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from memcap_ray.memory.retrieval.datastore import Datastore
from memcap_ray.memory.retrieval.neighbours import ImageEntries
from memcap_ray.memory.retrieval.retrievers import ExtendedVocabulary, Neighbours, Queries


class ImagePart(NamedTuple):
    """The columns of a key that depend on its image alone, with their values for each image of a batch.

    They are most of an image-aware key, so their share of each distance is computed once, and not at every word.
    """

    columns: slice
    values_BG: Tensor


class NearestImagesSearch:
    """Exact search, in which each image of the batch has its own keys: those of its nearest bank images."""

    waits_for_host = True

    def __init__(self, datastore: Datastore, nearest: list[list[int]], known: int, image_part: ImagePart) -> None:
        """`nearest` has the handles of each image's nearest bank images, and `known` is the vocabulary's size."""
        self.vocabulary, self.image_columns = ExtendedVocabulary(known), image_part.columns
        handles = sorted({handle for row in nearest for handle in row})
        fetched = dict(zip(handles, datastore.image_entries(handles), strict=True))
        word_keys = {handle: self._word_part(entries.keys_ND) for handle, entries in fetched.items()}
        count = max(1, *(sum(len(word_keys[handle]) for handle in row) for row in nearest))
        width = next((keys_NW.shape[1] for keys_NW in word_keys.values()), 0)

        device, shape = image_part.values_BG.device, (len(nearest), count)
        self.keys_BNW = _empty((*shape, width), device)
        tokens_BN, entries_BN = np.zeros(shape, np.int64), np.full(shape, -1)
        image_distances_BN = np.full(shape, np.inf, np.float32)  # padding is infinitely far
        for row, (own, image_G) in enumerate(zip(nearest, image_part.values_BG.cpu().numpy(), strict=True)):
            neighbours = [fetched[handle] for handle in own if len(word_keys[handle])]
            sizes = [len(entries.tokens_N) for entries in neighbours]
            size = sum(sizes)
            self.keys_BNW[row, size:] = 0
            if neighbours:
                self.keys_BNW[row, :size] = torch.from_numpy(np.concatenate([word_keys[handle] for handle in own]))
                tokens_BN[row, :size] = np.concatenate([entries.tokens_N for entries in neighbours])
                firsts = np.array([entries.first_entry for entries in neighbours]) - (np.cumsum(sizes) - sizes)
                entries_BN[row, :size] = np.repeat(firsts, sizes) + np.arange(size)
                image_distances_BN[row, :size] = np.repeat(self._image_distances(image_G, neighbours), sizes)
        self.entries_BN = torch.tensor(entries_BN, device=device)
        self.stored_BN = torch.tensor(tokens_BN, device=device)
        self.constants_BN = torch.linalg.vector_norm(self.keys_BNW, dim=2).square()
        """The terms of each squared distance that no word changes."""
        self.constants_BN += torch.tensor(image_distances_BN, device=device)

    def _word_part(self, keys_ND: np.ndarray) -> np.ndarray:
        return np.concatenate([keys_ND[:, : self.image_columns.start], keys_ND[:, self.image_columns.stop :]], axis=1)

    def _image_distances(self, image_G: np.ndarray, neighbours: list[ImageEntries]) -> np.ndarray:
        gaps = np.array([entries.keys_ND[0, self.image_columns] for entries in neighbours]).astype(np.float32) - image_G
        return np.square(gaps).sum(1)

    def nearest(self, queries: Queries, k: int) -> Neighbours:
        image_R, (_, count, width) = queries.image_R, self.keys_BNW.shape
        parts = queries.keys_RD[:, : self.image_columns.start], queries.keys_RD[:, self.image_columns.stop :]
        keys_RW, device = torch.hstack(parts)[:, :width], image_R.device  # an empty bank's keys have no width
        distances_RN = torch.add(self.constants_BN[image_R], self._products(keys_RW, image_R), alpha=-2)
        distances_RN.add_(keys_RW.square().sum(1, keepdim=True)).clamp_(min=0)
        # Sorting by a distance's bits and then its column keeps the order of ties the same in every batch.
        order_RN = distances_RN.view(torch.int32).long().bitwise_left_shift_(32)
        order_RN += torch.arange(count, device=device)
        best_RK = order_RN.topk(min(k, count), largest=False).indices
        stored_RK = self.stored_BN[image_R[:, None], best_RK].cpu().numpy()
        tokens_RK = torch.tensor(self.vocabulary.numbers(stored_RK), device=device)
        return Neighbours(distances_RN.gather(1, best_RK), tokens_RK, self.entries_BN[image_R[:, None], best_RK])

    def _products(self, keys_RW: Tensor, image_R: Tensor) -> Tensor:
        """Return `products_RN`: each row's dot product with every key of its own image."""
        images, count, width = self.keys_BNW.shape
        counts_RB = (image_R[:, None] == torch.arange(images, device=image_R.device)).cumsum(0)
        slot_R = counts_RB.gather(1, image_R[:, None])[:, 0] - 1
        rows_B = counts_RB[-1].cpu().numpy()
        queries_BSW = keys_RW.new_zeros(images, rows_B.max(), width).index_put_((image_R, slot_R), keys_RW)
        products_BNS = keys_RW.new_empty(images, count, rows_B.max())
        # One product for each run of unfinished images, since its cost is in reading their keys.
        for start, end in np.flatnonzero(np.diff(rows_B > 0, prepend=False, append=False)).reshape(-1, 2).tolist():
            torch.bmm(self.keys_BNW[start:end], queries_BSW[start:end].mT, out=products_BNS[start:end])
        return products_BNS.mT[image_R, slot_R]


def _empty(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """numpy asks the system for huge pages and torch does not, which makes its memory several times quicker to fill."""
    return torch.from_numpy(np.empty(shape, np.float32)) if device.type == "cpu" else torch.empty(shape, device=device)
