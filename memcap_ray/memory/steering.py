"""Facts steer which examples an image draws on: one that shares its brand counts as nearer.

    similarity = (the images' cosine + the sum of each given fact's weight * agreement) / (1 + the sum of the weights)

Agreement is the cosine of two values' words, so "Box" half agrees with "Box with lid". It is computed from vectors, so
that the regression in `regression.py` can compare the examples with one another in the same way.

Shapes: I examples, F the width of a value's vector, G whole-image width.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from memcap_ray.memory.retrieval.neighbours import SimilarImage, unit
from memcap_ray.memory.settings import Fact
from memcap_ray.text.splitting import term_numbers

LOOKED_UP = 512
"""With facts, this many of the nearest images are looked up, and the facts choose among them."""
_WIDTH = 256


@lru_cache(4096)
def value_vector(value: str) -> np.ndarray:
    """Give each word a random direction of its own, and return the sum at length 1. An empty value gives zeros."""
    numbers = term_numbers([value], None)[:-1].tolist()
    directions = (np.random.default_rng(-number).standard_normal(_WIDTH) for number in numbers)
    return unit(sum(directions, np.zeros(_WIDTH)))


def fact_vectors(rows: Sequence[Mapping[str, str]], facts: Sequence[Fact]) -> np.ndarray:
    """Return a vector for each row of facts. The product of two is their weighted sum of agreements."""
    return np.hstack(
        [np.stack([value_vector(row.get(fact.name, "")) for row in rows]) * fact.weight**0.5 for fact in facts]
    )


def steered(
    images: Sequence[SimilarImage], values: Mapping[str, str], facts: Sequence[Fact], count: int
) -> list[SimilarImage]:
    """Return the `count` images that are most similar once the facts are counted in, the nearest first."""
    steering = [fact for fact in facts if fact.weight and fact.name in values]
    if not (steering and images):
        return list(images[:count])
    total = 1 + sum(fact.weight for fact in steering)
    facts_IF = fact_vectors([image.facts for image in images], steering)
    agreement_I = facts_IF @ fact_vectors([values], steering)[0]
    similarities_I = (np.array([image.similarity for image in images]) + agreement_I) / total
    return [
        images[row]._replace(
            similarity=float(similarities_I[row]),
            steered_vector=np.append(images[row].vector, facts_IF[row]) / total**0.5,
        )
        for row in np.argsort(-similarities_I, kind="stable")[:count].tolist()
    ]
