"""`memory list` on a million generated images, each with a caption of ten words."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.generated import provenance
from benchmarks.speed.timing import Row, Setup, race
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.examples import BankImage
from memcap_ray.memory.bank.listing import list_records
from memcap_ray.memory.bank.segments import Entries
from memcap_ray.memory.bank.store import Bank

IMAGES, PARTS, IMAGE_WIDTH = 1_000_000, 2, 384


def build(folder: Path) -> Bank:
    """It has no word index, since a listing reads no key."""
    Bank.create(folder, provenance(key_width=None), shards=8, exact=True)
    random, count = np.random.default_rng(0), IMAGES // PARTS
    for part in range(PARTS):
        vectors_IG = random.standard_normal((count, IMAGE_WIDTH), np.float32).astype(np.float16)
        captions = (" ".join(f"word{n}" for n in row) for row in random.integers(9999, size=(count, 10)).tolist())
        images = [
            BankImage(
                "made", f"{part}/{row}.jpg", f"{part}-{row}", [text], "", "", vectors_IG[row], added=f"day {part}"
            )
            for row, text in enumerate(captions)
        ]
        edits.add(folder, Entries(images))
    return Bank(folder)


def measure(setup: Setup) -> Iterator[Row]:
    bank = build(folder := setup.scratch / "listed")
    command = [Path(sys.executable).with_name("memcap"), "memory", "list", folder]
    cases = {
        "The first page": partial(list_records, bank),
        "The last page": partial(list_records, bank, offset=IMAGES - 50),
        "A search": partial(list_records, bank, "Word1234 "),
        "`memcap memory list`": partial(subprocess.run, command, check=True, capture_output=True),
    }
    for case, seconds in zip(cases, race(*cases.values(), rounds=3), strict=True):
        yield Row(f"{case}, of {IMAGES:,} images: seconds", seconds)
