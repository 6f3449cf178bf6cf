"""Tuning decodes the same images again and again, mostly down the same paths. This searches each path once."""

from typing import Any

import numpy as np
import torch

from memcap_ray.memory.device import DeviceSearch
from memcap_ray.memory.mixing import MemoryDecoder, MemoryState
from memcap_ray.memory.neighbours import Neighbours
from memcap_ray.models.batch import Regions
from memcap_ray.models.decoder import Decoder

Found = dict[bytes, tuple[np.ndarray, ...]]
"""For one batch of images: the neighbours of each image and words so far."""


class Started:
    """A decoder for one batch of images, which it reads once: most of a pretrained model's work."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.step, self.reorder = decoder, decoder.step, decoder.reorder
        self.waits_for_host = getattr(decoder, "waits_for_host", False)
        self.first: Any = None

    def start(self, regions: Regions) -> Any:
        if self.first is None:
            self.first = self.decoder.start(regions)
        return self.first


class RememberingDecoder(MemoryDecoder):
    def remember(self, found: Found, most: int) -> None:
        """`most` is the largest k that any user of `found` will ask for."""
        self.found, self.most = found, most

    def ask(self, queries_RD: np.ndarray, state: MemoryState) -> Neighbours:
        paths = [row.tobytes() for row in torch.column_stack([state.image_R, state.said_RT]).cpu().numpy()]
        if missing := [row for row, path in enumerate(paths) if path not in self.found]:
            assert not isinstance(self.search, DeviceSearch)
            new = self.search.search(queries_RD[missing], self.most)
            rows = zip(new.distances_QK, new.tokens_QK, new.entries_QK, strict=True)
            self.found.update(zip((paths[row] for row in missing), rows, strict=True))
        columns = zip(*(self.found[path] for path in paths), strict=True)
        return Neighbours(*(np.stack(column)[:, : self.mixing.k] for column in columns))
