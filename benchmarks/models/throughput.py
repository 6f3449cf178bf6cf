"""Time a folder's captioning through an endpoint whose every answer takes 200 ms, with 1 and 16 requests in flight:

    python -m benchmarks.models.throughput

The stand-in runs in this process. Each run is the whole job, from the files to the table, with no answer cached.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.models.stand_in import StandIn
from memcap_ray.bulk.job import caption_to_file
from memcap_ray.bulk.writers import table_writer
from memcap_ray.core.cache import CACHE_VARIABLE
from memcap_ray.models.connection import ADDRESS_VARIABLE, KEY_VARIABLE, REQUESTS_VARIABLE

ANSWER_SECONDS, ROUNDS = 0.2, 3
IMAGES = {1: 24, 16: 192}
"""By the number of requests in flight."""


def images_a_second(in_flight: int, server: StandIn) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        (photos := Path(scratch, "photos")).mkdir()
        for number in range(IMAGES[in_flight]):
            colours = np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)
            Image.fromarray(colours).resize((256, 256)).save(photos / f"{number}.jpg")
        os.environ.update({REQUESTS_VARIABLE: str(in_flight), CACHE_VARIABLE: scratch})
        server.requests.clear()
        paths, out, started = [str(photos)], f"{scratch}/captions.csv", time.perf_counter()
        done = caption_to_file(paths, out, table_writer(paths, out, False), "openai:stand-in", None, {})
        assert done.captioned == len(server.requests) == IMAGES[in_flight]
        return done.captioned / (time.perf_counter() - started)


def slow_answer(request: object) -> str:
    time.sleep(ANSWER_SECONDS)
    return "A red square."


def main() -> None:
    with StandIn().running() as server:
        os.environ.update({ADDRESS_VARIABLE: server.address, KEY_VARIABLE: ""})
        server.reply = slow_answer
        images_a_second(16, server)  # the first run imports the client
        rounds = [{in_flight: images_a_second(in_flight, server) for in_flight in IMAGES} for _ in range(ROUNDS)]
    for rates in rounds:
        print(f"1 in flight: {rates[1]:.1f} images a second; 16: {rates[16]:.1f}; {rates[16] / rates[1]:.1f} times")
    print(f"Median: {statistics.median(rates[16] / rates[1] for rates in rounds):.1f} times")


if __name__ == "__main__":
    main()
