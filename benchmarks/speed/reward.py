"""The SCST reward against sacreeos in pure-Python mode: agreement, and CPU time for 300 hypotheses.

Captions are drawn from a Zipf distribution. Both sides get the same strings, so ours pays for splitting them, and both
count their corpus beforehand.
"""

import time
from collections.abc import Callable, Iterator

import numpy as np
from sacreeos.metric.cider_d import CiderD as SacreCiderD

from benchmarks.speed.timing import Row, Setup, against
from memcap_ray.metrics.cider import CiderD

HYPOTHESES, REFERENCES, ROUNDS = 300, 5, 7


def corpus(rng: np.random.Generator) -> list[list[list[str]]]:
    return [
        [[f"w{rank % 8000}" for rank in rng.zipf(1.3, rng.integers(7, 16))] for _ in range(REFERENCES)]
        for _ in range(6000)
    ]


def timed(work: Callable[..., np.ndarray], *arguments: object) -> tuple[np.ndarray, float]:
    started = time.process_time()
    return work(*arguments), time.process_time() - started


def measure(setup: Setup) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    tokens = [[[*words, "<eos>"] for words in group] for group in corpus(rng)]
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

    for samples in (5, 1):  # for each image: SCST draws several; with one, no references are shared
        rounds = []
        for _ in range(ROUNDS):
            images = rng.choice(len(tokens), HYPOTHESES // samples, replace=False).repeat(samples).tolist()
            batch = list(map(hypothesis, images)), images
            (got, our_time), (expected, their_time) = timed(ours, *batch), timed(theirs, *batch)
            np.testing.assert_allclose(got, expected, atol=1e-9)
            rounds.append((our_time, their_time))
        our_time, their_time = np.median(rounds, axis=0)
        what = f"SCST's reward for {HYPOTHESES} captions, {samples} to an image: speed-up over sacreeos"
        yield Row(what, their_time / our_time, against(our_time, their_time))
