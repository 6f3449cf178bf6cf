"""A bank of ten million generated 512-d keys against one of a tenth of that: search time, recall, memory and disk.

Keys lie in clusters of very unequal sizes, and their variance falls off by a power law, as a decoder's do.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.generated import provenance, word_keys
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.memory.bank import commits
from memcap_ray.memory.bank.adding import add_segments
from memcap_ray.memory.bank.examples import BankImage
from memcap_ray.memory.bank.inspection import info
from memcap_ray.memory.bank.segments import BufferedSegment, Entries, Segment, Slice
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import LocalDatastore
from memcap_ray.methods.mixture import Mixing

WIDTH, LATENT, CLUSTERS, K, QUERIES, BATCH = 512, 160, 4000, 16, 144, 48
CAPTIONS, TOKENS, PART_IMAGES = 5, 10, 1000
PART_KEYS = PART_IMAGES * CAPTIONS * TOKENS
IMAGE_WIDTH, WORDS = 384, np.array([f"w{token:04}" for token in range(2500)], object)


def keys(count: int, seed: int, width: int = WIDTH) -> torch.Tensor:
    fixed, fresh = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + seed)
    latent = min(LATENT, width)
    basis = torch.randn(latent, width, generator=fixed) * torch.arange(1, latent + 1)[:, None] ** -0.7
    centres = torch.randn(CLUSTERS, latent, generator=fixed)
    cluster = torch.multinomial(1 / torch.arange(10.0, CLUSTERS + 10), count, replacement=True, generator=fresh)
    return (centres[cluster] + 0.7 * torch.randn(count, latent, generator=fresh)) @ basis


def entries(part: int, width: int) -> Entries:
    random = np.random.default_rng(part)
    tokens = random.zipf(1.3, PART_KEYS) % len(WORDS)
    spellings = WORDS[tokens].tolist()
    texts = [" ".join(spellings[start : start + TOKENS]) for start in range(0, PART_KEYS, TOKENS)]
    images = [
        BankImage(
            "made", name := f"{part}-{row}.jpg", f"{name:0>32}", texts[CAPTIONS * row :][:CAPTIONS], "", "", vector
        )
        for row, vector in enumerate(keys(PART_IMAGES, 1 + part, IMAGE_WIDTH).half().numpy())
    ]
    keys_ND = keys(PART_KEYS, 1 + part, width).numpy()
    return Entries(images, word_keys(keys_ND, tokens, spellings, (PART_IMAGES, CAPTIONS, TOKENS)))


def build(folder: Path, count: int, width: int = WIDTH, nearest_images: int | None = None) -> float:
    """As a job does: entries are staged, then merged and indexed. Gives the seconds that the second half took."""
    bank = Bank.create(folder, provenance(width), b"-", settings=Mixing(nearest_images=nearest_images))
    with commits.staging(bank.location) as staged:
        parts = [Segment(staged, str(part)) for part in range(count // PART_KEYS)]
        for number, part in enumerate(parts):
            part.write([Slice.of(BufferedSegment(entries(number, width)))], bank.manifest)
        started = time.perf_counter()
        add_segments(bank, parts)
        return time.perf_counter() - started


def private_bytes(process: psutil.Process) -> int:
    """Resident, less the pages of mapped files, which the system takes back when it needs them."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def loaded_bytes(folder: Path) -> int:
    before = private_bytes(psutil.Process())
    search = LocalDatastore(Bank(folder))
    search.search(np.zeros((1, WIDTH), np.float32), K)
    return private_bytes(psutil.Process()) - before


def in_a_process(work: Callable[..., Any], *arguments: object) -> tuple[Any, int]:
    """Its result, and its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process, peak = psutil.Process(pool.submit(_pid).result()), 0
        future = pool.submit(work, *arguments)
        while not future.done():
            peak = max(peak, private_bytes(process))
            time.sleep(0.05)
        return future.result(), peak


def _pid() -> int:
    return psutil.Process().pid


def recall(search: LocalDatastore, queries: torch.Tensor) -> float:
    nearest = torch.full((len(queries), K), torch.inf)
    for segment in search.bank.segments.values():
        for chunk in np.array_split(segment.keys(), 1 + len(segment.keys()) // 8192):
            rows = torch.tensor(chunk).float()
            distances = torch.addmm(torch.linalg.vector_norm(rows, dim=1).square(), queries, rows.T, alpha=-2)
            nearest = torch.cat([nearest, distances], 1).topk(K, largest=False).values
    limits = (nearest[:, -1:] + queries.square().sum(1, keepdim=True)).numpy()
    return float((search.search(queries.numpy(), K).distances_QK <= limits * 1.0001).mean())


def measure(setup: Setup) -> Iterator[Row]:
    counts, queries = (setup.keys // 10, setup.keys), keys(QUERIES, 0)
    folders = [setup.scratch / f"bank-{count}" for count in counts]
    _, (seconds, peak) = (in_a_process(build, *pair) for pair in zip(folders, counts, strict=True))
    disk = f"{info(folders[1])['bytes'] / 1e9:.1f} GB on disk; merged and indexed in {seconds:.0f} s"
    yield Row(f"Building {setup.keys:,} keys: peak GB", peak / 1e9, disk)
    resident = in_a_process(loaded_bytes, folders[1])[0]
    yield Row("Resident bytes for each key", resident / setup.keys, "captions included; raw keys take 2,048")

    searches = [LocalDatastore(Bank(folder)) for folder in folders]
    for count, search in zip(counts, searches, strict=True):
        yield Row(f"Recall@{K} in {count:,} keys", recall(search, queries))
    batches = keys(20 * BATCH, -1).numpy().reshape(-1, BATCH, WIDTH)
    small, large = race(*(lambda search=search: [search.search(batch, K) for batch in batches] for search in searches))
    detail = f"{against(large / len(batches), small / len(batches))} for {BATCH} queries"
    yield Row("Search in the larger / in the smaller", large / small, detail)
