"""How many photos a second the server captions, and in how much memory."""

import shutil
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.serving.load import Setup, failures, images_per_second, load, server, waits
from benchmarks.speed.timing import Row
from memcap_ray import Captioner

FILES, BANKS = 128, 20


def in_process(setup: Setup) -> tuple[list[str], float]:
    """Return the files' captions from Python, and how many it writes in a second."""
    captioner, files = Captioner.load(setup.model, setup.bank), setup.files[:FILES]
    captioner.caption(files[:16])
    started, passes = time.monotonic(), 0
    while not passes or time.monotonic() - started < setup.seconds / 2:
        captions = captioner.caption(files)
        passes += 1
    return captions, passes * len(files) / (time.monotonic() - started)


def throughput(setup: Setup) -> Iterator[Row]:
    expected, baseline = in_process(setup)

    def is_expected(row: int, answer: dict) -> bool:
        return answer["caption"] == expected[row]

    with server(setup) as running:
        for seconds in (setup.seconds / 8, setup.seconds):  # the first warms it up
            with load(running.url, setup.files[:FILES], setup.clients, is_expected) as replies:
                time.sleep(seconds)
        megabytes = running.megabytes()
    served, (median, slow) = images_per_second(replies), np.percentile(waits(replies), [50, 99])
    unlike = sum(not reply.as_expected for reply in replies)
    yield Row(f"Photos a second, for {setup.clients} clients", served, f"Python with no server does {baseline:.1f}")
    yield Row("Median seconds for an answer", median, f"99% came within {slow:.1f}")
    yield Row("Failed requests", failures(replies), f"of {len(replies):,}; {unlike} answers differ from Python's")
    yield Row("GB of memory, for all the server's processes", megabytes / 1000)


def banks(setup: Setup) -> Iterator[Row]:
    names = [f"copy-{number}" for number in range(1, BANKS)]
    copies = {name: shutil.copytree(setup.bank, setup.bank.with_name(name)) for name in names}
    speeds, megabytes = [], []
    for others in ({}, copies):
        with server(setup, *(f"--bank={name}={folder}" for name, folder in others.items())) as running:
            for seconds in (setup.seconds / 4, setup.seconds / 2):  # the first warms it up
                with load(running.url, setup.files[:FILES], setup.clients, banks=["default", *others]) as replies:
                    time.sleep(seconds)
            speeds.append(images_per_second(replies))
            megabytes.append(running.megabytes())
    yield Row(
        f"Photos a second with {BANKS} banks / with one",
        speeds[1] / speeds[0],
        f"{speeds[1]:.1f} against {speeds[0]:.1f}",
    )
    yield Row(
        f"Memory with {BANKS} banks / with one",
        megabytes[1] / megabytes[0],
        f"{megabytes[1]:,} MB against {megabytes[0]:,}",
    )
