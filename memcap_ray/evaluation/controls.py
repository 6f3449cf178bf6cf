"""The controls that a score is compared with: copying, a constant caption, pasting the facts, and shuffling.

Shapes: I images.
"""

from collections.abc import Callable, Sequence

import numpy as np

from memcap_ray.evaluation.split import Split
from memcap_ray.memory.facts import known_facts
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.memory.settings import Fact
from memcap_ray.metrics.cider import CiderD, most_typical
from memcap_ray.text.words import plain_words

COPYING_IMAGES = (1, 3, 5, 10, 20, 40)
_CONSTANT_SAMPLE = 500


def nearest_images(split: Split, memory: Memory, count: int = max(COPYING_IMAGES)) -> list[list[SimilarImage]]:
    return [similar for features in split.features() for similar in memory.similar_images(features, count)]


def best_copying(
    similar: Sequence[Sequence[SimilarImage]], cider: Callable[[list[str]], np.ndarray]
) -> tuple[int, np.ndarray]:
    """Return the number of nearest images to copy from that scores best, and its score for each image."""
    tried = ((count, cider(consensus_captions([nearest[:count] for nearest in similar]))) for count in COPYING_IMAGES)
    return max(tried, key=lambda pair: pair[1].mean())


def consensus_captions(similar: Sequence[Sequence[SimilarImage]]) -> list[str]:
    """For each image, the caption of its nearest images that agrees best with all of their captions."""
    words = {text: plain_words(text) for images in similar for image in images for text in image.captions}
    corpus = {(image.source, image.image_id): image.captions for images in similar for image in images}
    if not corpus:
        return [""] * len(similar)
    cider = CiderD([words[text] for text in texts] for texts in corpus.values())
    chosen = []
    for images in similar:
        texts = [text for image in images for text in image.captions] or [""]
        pool = [words.get(text, []) for text in texts]
        chosen.append(texts[int(cider.score(pool, [pool] * len(pool)).argmax())])
    return chosen


def constant_captions(split: Split) -> list[str] | None:
    """Give every image the training caption that scores best for the other training images, but never its own."""
    if "train" not in split.dataset.manifest.splits:
        return None
    training = [example for example in split.dataset.sample("train", _CONSTANT_SAMPLE) if example.captions]
    best = [training[row] for row in most_typical([example.captions for example in training])[:2]]
    others = ([typical for typical in best if typical.hash != example.hash] for example in split.examples)
    return [typical[0].captions[0] if typical else "" for typical in others] if best else None


def pasted_facts(split: Split, facts: Sequence[Fact], tag_separator: str | None) -> list[str]:
    """Write each image's facts one after another, in the order in which the captions say them."""
    values = (known_facts(example.facts, facts) for example in split.examples)
    return [(tag_separator or " ").join(given[fact.name] for fact in facts if fact.name in given) for given in values]


def shuffled(captions: Sequence[str], seed: int = 0) -> list[str]:
    """Move every caption to another image, to measure what fluent text scores when it ignores its picture."""
    order = np.random.default_rng(seed).permutation(len(captions))
    source = dict(zip(order.tolist(), np.roll(order, 1).tolist(), strict=True))
    return [captions[source[row]] for row in range(len(captions))]
