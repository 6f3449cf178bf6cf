"""The time and memory of `memcap caption` at 10 times the photos, and at 10 and 1,000 times the examples.

The further examples are generated. Each has a real example's vector, moved about as far as two shop photos lie apart,
and another's caption. The largest bank takes 2 GB of disk.

Shapes: I examples, G whole-image width.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.speed.examples import EXAMPLES, Cost, bank_of, compared, memcap, new_photos, photos
from benchmarks.speed.timing import Row, Setup
from memcap_ray.core.batches import batched
from memcap_ray.core.storage import digest
from memcap_ray.memory.bank import adding, edits
from memcap_ray.memory.bank.examples import BankImage
from memcap_ray.memory.bank.segments import unit_vectors
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.entries import encode_entries
from memcap_ray.memory.reader import model_of
from memcap_ray.models.store import Model

NOISE, ADDED_TOGETHER = 0.4, 30_000


def grown_bank(setup: Setup, times: int) -> Path:
    folder = (setup.banks or setup.scratch) / f"products-{EXAMPLES}-times-{times}"
    if folder.exists():
        return folder
    small, random = Bank(bank_of(setup)), np.random.default_rng(0)
    model, draft = Model.load(model_of(small)), shutil.copytree(small.location.path, setup.scratch / "growing")
    real_IG = np.concatenate(
        [unit_vectors(segment.images(["vector"])["vector"]) for segment in small.segments.values()]
    )
    examples, width = photos(setup, "products", "train")[:EXAMPLES], real_IG.shape[1]

    def generated(name: str) -> BankImage:
        vector_G = random.choice(real_IG) + random.normal(0, NOISE / width**0.5, width)
        captions = examples[random.integers(EXAMPLES)].captions
        return BankImage("generated", name, digest(name), captions, "", "", vector_G.astype(np.float16))

    for names in batched(map(str, range(EXAMPLES * (times - 1))), ADDED_TOGETHER):
        adding.add(draft, encode_entries(model, small.manifest, None, list(map(generated, names)), [], small))
    edits.compact(draft)
    return Path(shutil.move(draft, folder))


def measure(setup: Setup) -> Iterator[Row]:
    def caption(count: int, bank: Path) -> Cost:
        out = setup.scratch / f"{bank.name}-{count}.csv"
        return memcap(setup, ["caption", new_photos(setup, count), "--memory", bank, "--out", out])

    def memory(ours: Cost, theirs: Cost) -> tuple[float, str]:
        return (
            ours.peak_bytes / theirs.peak_bytes,
            f"{ours.peak_bytes / 1e6:,.0f} MB against {theirs.peak_bytes / 1e6:,.0f}",
        )

    banks, few = {times: grown_bank(setup, times) for times in (10, 1000)}, max(1, setup.folder_photos // 5)
    caption(1, bank_of(setup))  # converts the tower, if that is still to do
    usual, many = caption(few, bank_of(setup)), caption(10 * few, bank_of(setup))
    yield Row(f"Time for {10 * few} photos / {few}", many.seconds / usual.seconds, compared(many, usual))
    yield Row(f"Peak memory for {10 * few} photos / {few}", *memory(many, usual))
    for times, bank in banks.items():
        large, sizes = caption(few, bank), f"{few} photos, {EXAMPLES * times:,} examples / {EXAMPLES}"
        yield Row(f"Time for {sizes}", large.seconds / usual.seconds, compared(large, usual))
        yield Row(f"Peak memory for {sizes}", *memory(large, usual))
