"""The SCST reward against sacreeos in pure-Python mode: agreement, and CPU time for 300 hypotheses.

    python benchmarks/reward.py [DATASET]

DATASET is an imported dataset; without one, captions are drawn from a Zipf distribution. Both sides get the same
strings, so ours pays for splitting them, and both count their corpus beforehand. Prints JSON.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from sacreeos.metric.cider_d import CiderD as SacreCiderD

from memcap_ray.data.dataset import Dataset
from memcap_ray.metrics.cider import CiderD
from memcap_ray.text.words import plain_words

HYPOTHESES, REFERENCES, ROUNDS = 300, 5, 7


def read_corpus(dataset: str | None, rng: np.random.Generator) -> list[list[list[str]]]:
    if dataset:
        groups = [example.captions[:REFERENCES] for example in Dataset(dataset).examples("train")]
        return [[plain_words(text) for text in group] for group in groups]
    return [
        [[f"w{rank % 8000}" for rank in rng.zipf(1.3, rng.integers(7, 16))] for _ in range(REFERENCES)]
        for _ in range(6000)
    ]


def timed(work: Callable[..., np.ndarray], *arguments: object) -> tuple[np.ndarray, float]:
    started = time.process_time()
    return work(*arguments), 1000 * (time.process_time() - started)


def main(dataset: str | None = None) -> None:
    rng = np.random.default_rng(0)
    tokens = [[[*words, "<eos>"] for words in group] for group in read_corpus(dataset, rng)]
    texts = [[" ".join(words) for words in group] for group in tokens]
    metric, oracle = CiderD(tokens), SacreCiderD(corpus_refss=texts)

    def ours(hypotheses: list[str], images: list[int]) -> np.ndarray:
        references = {image: [text.split() for text in texts[image]] for image in dict.fromkeys(images)}
        return metric.score([text.split() for text in hypotheses], [references[image] for image in images])

    def theirs(hypotheses: list[str], images: list[int]) -> np.ndarray:
        return oracle.compute(hypotheses, [texts[image] for image in images])[1]

    def hypothesis(image: int) -> str:
        """Half of one of the image's references, then half of another image's."""
        own, other = tokens[image][0], tokens[rng.integers(len(tokens))][0]
        return " ".join(own[: len(own) // 2] + other[len(other) // 2 :])

    results = {}
    for samples in (5, 1):  # for each image: SCST draws several; with one, no references are shared
        rounds = []
        for _ in range(ROUNDS):
            images = rng.choice(len(tokens), HYPOTHESES // samples, replace=False).repeat(samples).tolist()
            batch = list(map(hypothesis, images)), images
            (got, our_ms), (expected, their_ms) = timed(ours, *batch), timed(theirs, *batch)
            rounds.append((our_ms, their_ms, float(np.abs(got - expected).max())))
        our_times, their_times, errors = zip(*rounds, strict=True)
        our_ms, their_ms = statistics.median(our_times), statistics.median(their_times)
        results[f"{samples}_per_image"] = {
            "memcap_ms": round(our_ms, 2),
            "sacreeos_ms": round(their_ms, 2),
            "speedup": round(their_ms / our_ms, 1),
            "largest_difference": max(errors),
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:2])
