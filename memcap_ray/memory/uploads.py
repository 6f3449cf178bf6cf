"""Putting a bank that is searched in this process on the model's GPU, once for each segment."""

from weakref import WeakKeyDictionary

import numpy as np
import torch

from memcap_ray.memory.bank.search import LocalSearch
from memcap_ray.memory.device import DeviceKeys, DeviceSearch, Part
from memcap_ray.memory.neighbours import NeighbourSearch
from memcap_ray.models.store import Model

GPU_SHARE = 0.5
"""Of a GPU's free memory, the most that a bank's keys may take. A larger bank is searched on the CPU."""

# What is on the GPU lasts as long as what it was made from. Each of those serves one model.
_keys: WeakKeyDictionary[object, DeviceKeys] = WeakKeyDictionary()
_searches: WeakKeyDictionary[LocalSearch, DeviceSearch | None] = WeakKeyDictionary()


def nearest_to_model(search: NeighbourSearch, model: Model) -> NeighbourSearch | DeviceSearch:
    """What the word loop should search."""
    if model.device.type != "cuda" or not isinstance(search, LocalSearch):
        return search
    if search not in _searches:
        wanted = sum(2 * block.keys.keys_ND.size for _, block in search.blocks() if block.keys not in _keys)
        fits = wanted <= GPU_SHARE * torch.cuda.mem_get_info(model.device)[0]
        _searches[search] = upload(search, model) if fits else None
    return _searches[search] or search


def upload(search: LocalSearch, model: Model) -> DeviceSearch | None:
    """Only the keys that an earlier version did not have are copied. None for an empty bank."""
    parts = []
    for first_entry, block in search.blocks():
        if block.keys not in _keys:
            _keys[block.keys] = DeviceKeys(block.keys.keys_ND, model.device)
        stored_N = block.tokens(np.arange(len(block.image_N)))
        parts.append(Part(_keys[block.keys], stored_N, block.live_I[block.image_N], first_entry))
    return DeviceSearch(parts, len(model.vocabulary), model.device) if parts else None
