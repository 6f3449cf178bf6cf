"""Finding the examples that are one item: near-duplicate photos, and a product's variants, such as its colours.

A score on images whose variants are among the examples promises far more than new items get. So each such set is made a
group, which stays on one side of a split and is hidden whole when one of its images is scored.

Shapes: I examples, B those compared together, G whole-image width.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from memcap_ray.data.dataset import Example
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.text.words import plain_words

MOST_COMPARED = 200_000
"""A larger table's variants are known only from the column that `data.group_column` names."""
DUPLICATE_WITHIN = 0.05
"""Two photos are near-duplicates within this share of the usual distance between two of the examples."""
_NEAREST = 16
_SHARED_PAIRS, _RARE_PAIRS = 0.6, 4
"""Variants' captions begin alike, and share this much of their pairs of words, of which this many are rare."""
_RARE_SHARE = 0.02
_COMPARED_TOGETHER = 4000


def grouped(examples: Sequence[Example], images_IG: np.ndarray) -> list[Example]:
    """Give the examples that are one item one group, named for the first of them."""
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    first_of_group: dict[str, int] = {}
    links = [(row, first_of_group.setdefault(example.group or example.id, row)) for row, example in enumerate(examples)]
    # A group column is trusted with the variants. Several captions of one image are descriptions, not a listing.
    by_text = not any(example.group or len(example.captions) > 1 for example in examples)
    texts = _Texts(examples) if by_text else None
    for first, second, is_duplicate in _near_pairs(unit(images_IG)):
        if is_duplicate or (texts and texts.are_variants(first, second)):
            links.append((first, second))
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(len(examples), len(examples)))
    item_I = connected_components(graph, directed=False)[1].tolist()

    sizes, names = Counter(item_I), dict[int, str]()
    for item, example in zip(item_I, examples, strict=True):
        names.setdefault(item, example.group or example.id)
    pairs = zip(item_I, examples, strict=True)
    return [replace(example, group=names[item]) if sizes[item] > 1 else example for item, example in pairs]


def _near_pairs(images_IG: np.ndarray) -> Iterator[tuple[int, int, bool]]:
    """Yield each image with each of its nearest, and whether the two are near-duplicates.

    A large set is first parted by the nearest of a few of its images, so that the work grows only linearly.
    """
    if len(images_IG) < 3:
        return
    sample_BG = images_IG[:: 1 + len(images_IG) // 500]
    usual = float(np.median(1 - (sample_BG @ sample_BG.T)[np.triu_indices(len(sample_BG), 1)]))
    part_I = (images_IG @ images_IG[::_COMPARED_TOGETHER].T).argmax(1)
    for part in np.unique(part_I):
        members = np.flatnonzero(part_I == part)
        count = min(_NEAREST + 1, len(members))
        for rows_B in np.array_split(members, 1 + len(members) // 1000):
            distances = 1 - images_IG[rows_B] @ images_IG[members].T
            nearest = np.argpartition(distances, count - 1)[:, :count]
            are_duplicates = np.take_along_axis(distances, nearest, 1) < DUPLICATE_WITHIN * usual
            for row, others, flags in zip(
                rows_B.tolist(), members[nearest].tolist(), are_duplicates.tolist(), strict=True
            ):
                yield from ((row, other, flag) for other, flag in zip(others, flags, strict=True) if other != row)


class _Texts:
    def __init__(self, examples: Sequence[Example]) -> None:
        self.words = [plain_words(" ".join(example.captions)) for example in examples]
        self.uses = Counter(pair for words in self.words for pair in set(pairwise(words)))
        self.rare_up_to = max(4, min(_RARE_SHARE * len(examples), 20))

    def are_variants(self, first: int, second: int) -> bool:
        if self.words[first][:1] != self.words[second][:1]:
            return False
        ours, theirs = set(pairwise(self.words[first])), set(pairwise(self.words[second]))
        rare = sum(self.uses[pair] <= self.rare_up_to for pair in ours & theirs)
        return rare >= _RARE_PAIRS and len(ours & theirs) >= _SHARED_PAIRS * min(len(ours), len(theirs))
