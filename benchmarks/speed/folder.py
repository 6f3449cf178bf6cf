"""A folder of shop photos to a table of captions, as one command, against transformers' image tower alone.

The tower's time leaves out its start, reading the files and resizing them. It gets the batch size that suits it best.
"""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks.speed.examples import Cost, bank_of, compared, memcap, new_photos
from benchmarks.speed.timing import Row, Setup, race
from memcap_ray.core.cpu import has_bf16
from memcap_ray.encoders.hub import find_checkpoint
from memcap_ray.models.config import SIGLIP

BATCH_SIZES = (1, 4, 16)


@torch.inference_mode()
def tower_cost(folder: Path, dtype: torch.dtype) -> Cost:
    checkpoint, images = find_checkpoint(SIGLIP), [Image.open(file) for file in sorted(folder.iterdir())]
    tower = checkpoint.load(transformers.SiglipVisionModel, dtype=dtype)
    pixels = checkpoint.load(transformers.AutoImageProcessor)(images, return_tensors="pt").pixel_values.to(dtype)

    def encode(pixels: torch.Tensor, size: int) -> None:
        for batch in pixels.split(size):
            tower(pixel_values=batch)

    trials = race(*(lambda size=size: encode(pixels[: max(BATCH_SIZES)], size) for size in BATCH_SIZES), rounds=1)
    started, cpu_started = time.perf_counter(), time.process_time()
    encode(pixels, BATCH_SIZES[trials.index(min(trials))])
    return Cost(time.perf_counter() - started, time.process_time() - cpu_started, 0)


def measure(setup: Setup) -> Iterator[Row]:
    bank, folder = bank_of(setup), new_photos(setup, setup.folder_photos)
    memcap(setup, ["caption", new_photos(setup, 1), "--memory", bank])  # converts the tower, if that is still to do
    ours = memcap(setup, ["caption", folder, "--memory", bank, "--out", setup.scratch / "folder.csv"])
    towers = {"float32": tower_cost(folder, torch.float32)}
    towers |= {"bfloat16": tower_cost(folder, torch.bfloat16)} if has_bf16() else {}
    best = min(towers, key=lambda name: towers[name].seconds)
    for name in dict.fromkeys(["float32", best]):
        what = f"{setup.folder_photos} shop photos to captions: speed-up over transformers' image tower in {name}"
        yield Row(what, towers[name].seconds / ours.seconds, compared(ours, towers[name]))
