"""A block's part of the word index: its entries, packed to be held in memory, and its keys.

Shapes: N entries, I images, D key width.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from memcap_ray.memory.bank.segments import Slice

_PLACE_BITS = 20


class BlockEntries:
    """A block's entries without their keys. They stay in memory, so each column has the narrowest type that fits."""

    def __init__(self, slices: Sequence[Slice]) -> None:
        entries = pa.concat_tables(part.entries() for part in slices)
        tokens, spellings = (entries[name].combine_chunks().dictionary_encode() for name in ("token", "spelling"))
        self.known_tokens, self.spellings = tokens.dictionary.to_numpy(), spellings.dictionary
        columns = tokens.indices, spellings.indices, entries["caption"], entries["position"]
        self.token_N, self.spelling_N, self.caption_N, self.position_N = (
            _narrow(column.to_numpy()) for column in columns
        )

        sizes_I = np.concatenate([part.sizes_I for part in slices])
        self.image_N = np.repeat(_narrow(np.arange(len(sizes_I))), sizes_I)
        self.starts_I = np.append(0, np.cumsum(sizes_I))
        serials_I = np.concatenate([part.serials_I for part in slices])
        self._rank_shifts_I = (serials_I >> _PLACE_BITS << _PLACE_BITS) - self.starts_I[:-1]

    def tokens(self, rows: np.ndarray) -> np.ndarray:
        return self.known_tokens[self.token_N[rows]]

    def ranks(self, rows: np.ndarray) -> np.ndarray:
        """An entry's rank is its image's serial, with the low bits replaced by its place among that image's entries."""
        return self._rank_shifts_I[self.image_N[rows]] + rows


def read_keys(slices: Sequence[Slice]) -> np.ndarray:
    return np.concatenate([chunk for part in slices for chunk in part.key_chunks()])


class StoredKeys:
    """A block's fp16 keys. A whole segment's stay mapped, and each is verified when it is first read."""

    def __init__(self, slices: Sequence[Slice]) -> None:
        self.segment = slices[0].segment
        is_whole_segment = len(slices) == 1 and slices[0].size == len(keys_ND := self.segment.keys())
        self.keys_ND = keys_ND if is_whole_segment else read_keys(slices)  # `read_keys` verifies them all
        self.checked_N = np.zeros(len(self.keys_ND) + 1, bool)
        if not is_whole_segment:
            self.checked_N[:] = True
        self.checked_N[-1] = True  # row -1 is no key

    def check(self, rows: np.ndarray) -> None:
        """Verify those of these rows' keys that have not been verified yet."""
        if len(new := np.sort(rows[~self.checked_N[rows]])):
            new = new[np.append(True, new[1:] > new[:-1])]  # np.unique takes longer than checking a few keys does
            self.segment.check_keys(self.keys_ND[new], new)
            self.checked_N[new] = True


def _narrow(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(values.max(initial=0)))
