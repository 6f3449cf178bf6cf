"""What the benchmarks need to fill a bank with generated entries, for which no model is run.

Shapes: N entries, D key width.
"""

from collections.abc import Sequence

import numpy as np

from memcap_ray.memory.bank.manifest import Provenance, WordIndex
from memcap_ray.memory.bank.segments import WordKeys


def provenance(key_width: int | None) -> Provenance:
    """With no `key_width`, the bank has no word index."""
    word_index = WordIndex(key_width=key_width, scale=1) if key_width else None
    return Provenance(model="", model_fingerprint="", encoder_fingerprint="", word_index=word_index)


def word_keys(
    keys_ND: np.ndarray, tokens_N: np.ndarray, spellings: Sequence[str], shape: tuple[int, int, int]
) -> WordKeys:
    """`shape` is the number of images, of captions to an image, and of tokens to a caption."""
    places = np.unravel_index(np.arange(len(keys_ND)), shape)
    return WordKeys(keys_ND.astype(np.float16), tokens_N, np.array(spellings, object), *places)
