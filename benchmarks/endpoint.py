"""Time a folder's captioning through an endpoint whose every answer takes 200 ms, with 1 and 16 requests in flight:

    python -m benchmarks endpoint

The stand-in runs in this process. No answer is cached, and the two limits take turns.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.models.stand_in import StandIn
from memcap_ray.bulk.job import caption_to_file
from memcap_ray.bulk.writers import table_writer
from memcap_ray.core.cache import CACHE_VARIABLE
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.evaluation.summary import text_table
from memcap_ray.inference import all_encoded, caption_features, encode_images
from memcap_ray.memory.reader import load_model
from memcap_ray.models.connection import ADDRESS_VARIABLE, KEY_VARIABLE, REQUESTS_VARIABLE

MODEL = "openai:stand-in"
ANSWER_SECONDS, ROUNDS = 0.2, 3
IMAGES = {1: 10, 16: 128}
"""By the number of requests in flight."""


def whole_job(photos: Path) -> Callable[[], object]:
    paths, out = [str(photos)], f"{photos}.csv"
    return partial(caption_to_file, paths, out, table_writer(paths, out, False), MODEL, None, {})


def requests_alone(photos: Path) -> Callable[[], object]:
    model = load_model(MODEL, None)
    features = all_encoded(encode_images(model, sorted(photos.iterdir())))
    return partial(caption_features, model, features, DecodeConfig(beam=1))


def images_a_second(prepare: Callable[[Path], Callable[[], object]], in_flight: int, server: StandIn) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        (photos := Path(scratch, "photos")).mkdir()
        for number in range(IMAGES[in_flight]):
            colours = np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)
            Image.fromarray(colours).resize((256, 256)).save(photos / f"{number}.jpg")
        os.environ.update({REQUESTS_VARIABLE: str(in_flight), CACHE_VARIABLE: scratch})
        server.requests.clear()
        work = prepare(photos)
        started = time.perf_counter()
        work()
        seconds = time.perf_counter() - started
        assert len(server.requests) == IMAGES[in_flight]
        return IMAGES[in_flight] / seconds


def slow_answer(request: object) -> str:
    time.sleep(ANSWER_SECONDS)
    return "A red square."


def main() -> None:
    with StandIn().running() as server:
        os.environ.update({ADDRESS_VARIABLE: server.address, KEY_VARIABLE: ""})
        server.reply = slow_answer
        images_a_second(whole_job, 1, server)  # the first run imports the client
        table = [["Images a second", *(f"{in_flight} in flight" for in_flight in IMAGES), "The gain, in each round"]]
        for name, prepare in {"From encoded images": requests_alone, "From files to a table": whole_job}.items():
            rounds = [[images_a_second(prepare, in_flight, server) for in_flight in IMAGES] for _ in range(ROUNDS)]
            serial, overlapped = map(statistics.median, zip(*rounds, strict=True))
            gains = ", ".join(f"{many / single:.1f}" for single, many in rounds)
            table.append([name, f"{serial:.1f}", f"{overlapped:.1f}", gains])
    print(text_table(table))


if __name__ == "__main__":
    main()
