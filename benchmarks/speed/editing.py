"""A bank that is edited 5,000 times, and one that holds 240 MB of uploads. Keys are generated, so no model is timed."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.generated import provenance, word_keys
from benchmarks.speed.timing import Row, Setup, against
from memcap_ray.core.storage import digest
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.examples import BankImage, Kind
from memcap_ray.memory.bank.segments import Entries
from memcap_ray.memory.bank.store import Bank

EDITS, WINDOW, WIDTH, TOKENS = 5000, 40, 384, 12
UPLOADS, UPLOAD_BYTES = 120, 2_000_000


def entries(names: list[str], pixels: bytes | None = None, kind: Kind = Kind.EXAMPLE) -> Entries:
    random, count = np.random.default_rng(int(digest(*names), 16)), len(names) * TOKENS
    vectors = random.normal(size=(len(names), WIDTH)).astype(np.float16)
    images = [
        BankImage("made", name, digest(pixels or name), ["word " * TOKENS], "", "", vector, kind, pixels)
        for name, vector in zip(names, vectors, strict=True)
    ]
    keys_ND, tokens_N = random.normal(size=(count, WIDTH)), random.integers(4, 999, count)
    return Entries(images, word_keys(keys_ND, tokens_N, ["word"] * count, (len(names), 1, TOKENS)))


def new_bank(folder: Path) -> Path:
    Bank.create(folder, provenance(WIDTH), b"-")
    return folder


def edit(folder: Path, number: int) -> None:
    """Of every four edits, two add an image, one corrects one, and one withdraws that correction."""
    if number % 4 < 2:
        edits.add(folder, entries([f"image {number}"]))
    elif number % 4 == 2:
        edits.add(folder, entries([f"fix {number}"], f"pixels {number}".encode(), Kind.CORRECTION))
    else:
        edits.remove(folder, [f"fix {number - 1}"])


def measure(setup: Setup) -> Iterator[Row]:
    young, old = new_bank(setup.scratch / "young"), new_bank(setup.scratch / "old")
    starts, most_files = {young: 50 - WINDOW // 2, old: EDITS - WINDOW // 2}, 0
    for folder, start in starts.items():
        edits.add(folder, entries([f"first {number}" for number in range(500)]))
        for number in range(start):
            edit(folder, number)
            if number % 50 == 0:
                most_files = max(most_files, sum(file.is_file() for file in folder.rglob("*")))
    seconds: dict[tuple[Path, bool], list[float]] = {}
    for step in range(WINDOW):  # the two banks take turns, so that a slow spell of the machine falls on both
        for folder, start in starts.items():
            started = time.perf_counter()
            edit(folder, start + step)
            seconds.setdefault((folder, (start + step) % 4 == 3), []).append(time.perf_counter() - started)
    for kind, removes in (("An add or a correction", False), ("A removal", True)):
        late, early = (statistics.median(seconds[folder, removes]) for folder in (old, young))
        yield Row(f"{kind}, near edit {EDITS:,} / near edit 50", late / early, against(late, early))
    yield Row("Files in that bank, at the most", most_files)

    folder, random = new_bank(setup.scratch / "uploads"), np.random.default_rng(0)
    for number in range(UPLOADS):
        edits.add(folder, entries([f"upload {number}"], random.bytes(UPLOAD_BYTES)))
    size, held = edits.info(folder)["bytes"], UPLOADS * (UPLOAD_BYTES + 2 * TOKENS * WIDTH)
    yield Row("A bank of uploads / those uploads and their keys", size / held, f"{size / 1e6:.0f} MB")
