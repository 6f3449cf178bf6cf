"""One version of a bank, ready to decode with."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
import torch

from memcap_ray.core.storage import Where
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.sketches import could_be_copies
from memcap_ray.memory.bank.search import LocalSearch
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.device import DeviceKeys, DeviceSearch, Part
from memcap_ray.memory.keys import KeyTransform
from memcap_ray.memory.neighbours import NeighbourSearch, SimilarImage, Source
from memcap_ray.memory.settings import Mixing
from memcap_ray.models.store import Model

GPU_SHARE = 0.5
"""Of a GPU's free memory, the most that a bank's keys may take. A larger bank is searched on the CPU."""
PIN_CANDIDATES = 64
"""Among lookalikes, a poor copy's vector can be nearer to many other corrections than to its own."""


@dataclass(frozen=True)
class Memory:
    bank: Bank
    search: NeighbourSearch
    transform: KeyTransform
    mixing: Mixing
    on_device: DeviceSearch | None = None
    """The same keys, where they are on the model's GPU."""

    @classmethod
    def of(cls, model: Model, bank: Bank, search: NeighbourSearch | None = None) -> "Memory":
        """By default the shards are searched in this process."""
        bank.check_model(model.fingerprint, model.source)
        transform = KeyTransform.from_bytes(bank.transform_bytes())
        return cls(bank, search or LocalSearch(bank), transform, bank.manifest.mixing)

    def sources(self, entries: Iterable[int]) -> dict[int, Source]:
        """One call to the shards for any number of entries."""
        wanted = sorted(set(entries) - {-1})
        return dict(zip(wanted, self.search.describe(wanted), strict=True)) if wanted else {}

    def pins(self, features: Sequence[Features]) -> list[SimilarImage | None]:
        """For each image, the most similar correction that it is a copy of."""
        if not self.bank.manifest.counts.corrections:
            return [None] * len(features)
        found = self.search.similar_images(np.stack([one.image_G for one in features]), PIN_CANDIDATES, pinned=True)
        copied = (
            (pin for pin in similar if pin.similarity >= (pin.pin or 0) and could_be_copies(pin.sketch, image.sketch))
            for similar, image in zip(found, features, strict=True)
        )
        return [next(pins, None) for pins in copied]


class LocalMemory:
    """Gives a bank's newest version whenever it is called, loading only what has changed."""

    def __init__(self, model: Model, where: Where) -> None:
        bank = Bank(where)
        bank.check_model(model.fingerprint, model.source)  # before the shards are loaded for nothing
        self.model, self.search = model, LocalSearch(bank)
        self._uploaded: WeakKeyDictionary[object, DeviceKeys] = WeakKeyDictionary()
        self.memory = self._memory(self.search)

    def __call__(self) -> Memory:
        search = self.search.refreshed()
        if search is not self.search:
            self.memory, self.search = self._memory(search), search
        return self.memory

    def _memory(self, search: LocalSearch) -> Memory:
        memory, device = Memory.of(self.model, search.bank, search), self.model.device
        if device.type != "cuda":
            return memory
        wanted = sum(2 * block.keys.keys_ND.size for _, block in search.blocks() if block.keys not in self._uploaded)
        fits = wanted <= GPU_SHARE * torch.cuda.mem_get_info(device)[0]
        return replace(memory, on_device=self.on_device(search) if fits else None)

    def on_device(self, search: LocalSearch) -> DeviceSearch | None:
        """Only the keys that an earlier version did not have are uploaded."""
        parts = []
        for first_entry, block in search.blocks():
            if block.keys not in self._uploaded:
                self._uploaded[block.keys] = DeviceKeys(block.keys.keys_ND, self.model.device)
            stored_N = block.tokens(np.arange(len(block.image_N)))
            parts.append(Part(self._uploaded[block.keys], stored_N, block.live_I[block.image_N], first_entry))
        return DeviceSearch(parts, len(self.model.vocabulary), self.model.device) if parts else None
