"""One version of a bank, ready to decode with."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from memcap_ray.core.storage import Where
from memcap_ray.memory.bank.search import LocalSearch
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.keys import KeyTransform
from memcap_ray.memory.neighbours import NeighbourSearch, SimilarImage
from memcap_ray.memory.settings import Mixing
from memcap_ray.models.store import Model


@dataclass(frozen=True)
class Memory:
    bank: Bank
    search: NeighbourSearch
    transform: KeyTransform
    mixing: Mixing

    @classmethod
    def of(cls, model: Model, bank: Bank, search: NeighbourSearch | None = None) -> "Memory":
        """By default the shards are searched in this process."""
        bank.check_model(model.fingerprint, model.source)
        transform = KeyTransform.from_bytes(bank.transform_bytes())
        return cls(bank, search or LocalSearch(bank), transform, bank.manifest.mixing)

    def pins(self, images: Sequence[np.ndarray]) -> list[SimilarImage | None]:
        """For each whole-image vector, the most similar correction that it is a copy of."""
        found = self.search.similar_images(np.stack(images), 8, pinned=True)
        return [next((one for one in similar if one.similarity >= (one.pin or 0)), None) for similar in found]


class LocalMemory:
    """Gives a bank's newest version whenever it is called, loading only what has changed."""

    def __init__(self, model: Model, where: Where) -> None:
        bank = Bank(where)
        bank.check_model(model.fingerprint, model.source)  # before the shards are loaded for nothing
        self.model, self.search = model, LocalSearch(bank)
        self.memory = Memory.of(model, bank, self.search)

    def __call__(self) -> Memory:
        search = self.search.refreshed()
        if search is not self.search:
            self.memory, self.search = Memory.of(self.model, search.bank, search), search
        return self.memory
