"""Four writers on three nodes edit one bank in S3, while some are killed and the S3 server stops and starts.

Run as a program, it is one writer: `python -m benchmarks.cluster.writers BANK NAME`.
"""

import itertools
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil

from benchmarks.cluster.s3_server import BUCKET
from benchmarks.cluster.testbed import Testbed, report
from benchmarks.generated import provenance, word_keys
from memcap_ray.core.errors import MemcapError
from memcap_ray.core.storage import digest
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.examples import BankImage
from memcap_ray.memory.bank.segments import Entries
from memcap_ray.memory.bank.store import Bank

BANK, WIDTH, WRITERS = f"s3://{BUCKET}/contested", 8, 4


def write(bank: str, name: str) -> None:
    """Edit for ever, and print each edit before it is tried and once it is acknowledged."""
    generator, added = np.random.default_rng(), []
    for step in itertools.count(1):
        removing = step % 5 == 0 and bool(added)
        image_id = added.pop(0) if removing else f"{name}-{step}"
        print("trying", "remove" if removing else "add", image_id, flush=True)
        try:
            if removing:
                edits.remove(bank, [image_id])
            else:
                keys = generator.normal(size=(3, WIDTH)).astype(np.float16)
                image = BankImage(
                    "test", image_id, digest(image_id), ["a b c"], "", "", keys[0], pixels=image_id.encode()
                )
                edits.add(bank, Entries([image], word_keys(keys, np.arange(3), list("abc"), (1, 1, 3))))
                added.append(image_id)
            print("done", "remove" if removing else "add", image_id, flush=True)
            if step % 17 == 0:
                edits.compact(bank)
        except MemcapError as error:
            print("error", type(error).__name__, error, flush=True)
            time.sleep(1)
        time.sleep(generator.uniform(0, 0.3))


def contest(bed: Testbed, count: int, kills: int) -> None:
    Bank.create(BANK, provenance(WIDTH), b"-")
    said: list[list[str]] = []
    names = (f"w{number}" for number in itertools.count())

    def start(place: int) -> tuple[subprocess.Popen, threading.Thread]:
        command = sys.executable, "-m", "benchmarks.cluster.writers", BANK, next(names)
        writer = bed.nodes[place % len(bed.nodes)].start(*command, stdout=subprocess.PIPE)
        reader = threading.Thread(target=lambda: [said.append(line.split(maxsplit=2)) for line in writer.stdout])
        reader.start()
        return writer, reader

    def kill(writer: subprocess.Popen, reader: threading.Thread) -> None:
        assert writer.poll() is None, "a writer crashed"
        for process in psutil.Process(writer.pid).children():
            process.send_signal(signal.SIGKILL)
        writer.wait()
        reader.join()

    def ids(*kind: str) -> set[str]:
        return {line[2].strip() for line in said.copy() if tuple(line[:2]) == kind}

    def wait_for(edits_done: float) -> None:
        deadline = time.monotonic() + 300
        while len(ids("done", "add")) + len(ids("done", "remove")) < edits_done:
            assert time.monotonic() < deadline, said[-10:]
            time.sleep(0.05)
        time.sleep(chance.uniform(0, 0.3))

    writers, chance = [start(place) for place in range(WRITERS)], random.Random(0)
    for turn in range(kills):
        wait_for(count * (turn + 1) / (kills + 2))
        kill(*writers[turn % WRITERS])
        writers[turn % WRITERS] = start(turn % WRITERS)
    wait_for(count * (kills + 1) / (kills + 2))
    bed.s3.stop()
    while not ids("error", "StorageError"):
        time.sleep(0.1)
    bed.s3.start()
    wait_for(count)
    for writer in writers:
        kill(*writer)

    bank = Bank(BANK)
    held = {image.id for image in bank.images()}
    assert ids("done", "add") - ids("trying", "remove") <= held <= ids("trying", "add") - ids("done", "remove")
    assert not edits.verify(BANK).problems
    assert all(f"the S3 server at {bed.s3.url}" in error for error in ids("error", "StorageError"))
    assert {line[1] for line in said if line[0] == "error"} <= {"StorageError", "BankBusy"}, said
    done = sum(line[0] == "done" for line in said)
    trouble = f"With {kills} writers killed and the S3 server restarted"
    report("writers", f"{trouble}, all {done} acknowledged edits are in the bank, and it verifies")


if __name__ == "__main__":
    write(*sys.argv[1:])
