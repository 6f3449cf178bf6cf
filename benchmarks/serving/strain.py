"""One client's captions while the server merges segments or holds stalled uploads, and its memory for huge images."""

import io
import itertools
import re
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

from benchmarks.serving.load import (
    CHECKED_FILES,
    EXAMPLES,
    MEMCAP,
    TOKEN,
    Reply,
    Setup,
    client,
    failures,
    load,
    server,
    waits,
)
from benchmarks.speed.timing import Row, against
from memcap_ray.data.images import MAX_PIXELS, load_image
from memcap_ray.memory.bank import adding
from memcap_ray.memory.bank import edits as bank_edits
from memcap_ray.memory.bank.examples import Kind, serial
from memcap_ray.memory.bank.segments import Entries, WordKeys
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.bank.transaction import GROWTH
from memcap_ray.memory.entries import encode_entries, transform_of
from memcap_ray.models.store import Model

MERGED_KEYS, STALLED_UPLOADS = 150_000, 200


def ids_in(shard: int, source: str, prefix: str) -> Iterator[str]:
    """Ids that fall in this shard, of two."""
    return (f"{prefix}{n}" for n in itertools.count() if serial(source, f"{prefix}{n}") % 2 == shard)


def fill_to_the_brink(setup: Setup) -> None:
    """Pad two shards with noisy copies of real keys, so that the next image of either merges the whole shard."""
    bank, files = setup.bank, setup.files
    model, random = Model.load(setup.model), np.random.default_rng(0)
    resharded = bank_edits.reshard(bank, 2)
    records = list(itertools.islice(resharded.images(), 16))
    features = model.encode([load_image(file) for file in files[: len(records)]])
    real = encode_entries(model, resharded.manifest, transform_of(resharded), records, features, resharded).word_keys

    def pad(shard: int, keys: int, prefix: str) -> None:
        rows_N, (image_N, position_N) = random.integers(len(real.tokens_N), size=keys), np.divmod(np.arange(keys), 50)
        names = itertools.islice(ids_in(shard, "padding", prefix), image_N[-1] + 1)
        images = [
            replace(records[0], source="padding", id=name, hash=name, kind=Kind.EXAMPLE, pixels=None) for name in names
        ]
        noise_ND = random.standard_normal((keys, real.keys_ND.shape[1]), np.float32) * real.keys_ND.std(dtype="f4")
        keys_ND = (real.keys_ND[rows_N] + noise_ND).astype(np.float16)
        padding = WordKeys(keys_ND, real.tokens_N[rows_N], real.spellings[rows_N], image_N, 0 * image_N, position_N)
        adding.add(bank, Entries(images, padding))

    for shard in range(2):
        pad(shard, MERGED_KEYS * GROWTH // (GROWTH + 1), "large")
        *smaller, largest = sorted(
            segment.stored.entries for segment in Bank(bank).manifest.segments if segment.shard == shard
        )
        pad(shard, (largest - 1) // GROWTH - sum(smaller), "small")


def merge(setup: Setup) -> Iterator[Row]:
    fill_to_the_brink(setup)
    bank, taught = setup.bank, setup.files[CHECKED_FILES]

    def memory(command: str, *arguments: object) -> None:
        subprocess.run([*MEMCAP, "memory", command, bank, *map(str, arguments)], check=True, stdout=sys.stderr)

    with server(setup) as running, client(running.url) as http:

        def captions_during(work: Callable[[], object], after: float = 4) -> list[Reply]:
            with load(running.url, setup.files[:CHECKED_FILES], 1) as replies:
                work()
                time.sleep(after)  # in which the shards load what was written
            return replies

        form = {"caption": "A merge over HTTP", "id": next(ids_in(0, "examples", "merge"))}
        correction = ["--model", setup.model, "--image", taught, "--caption", "A merge by another process"]
        writers = {
            "an HTTP edit": lambda: http.post(EXAMPLES, files={"image": taught.read_bytes()}, data=form),
            "`memory correct`": lambda: memory("correct", *correction, "--id", next(ids_in(1, "corrections", "merge"))),
            "`memory compact`": lambda: (bank_edits.remove(bank, [form["id"]]), memory("compact")),
        }
        captions_during(lambda: None, 2)
        idle = median(waits(captions_during(lambda: None, 8)))
        for name, write in writers.items():
            before = {segment.name for segment in Bank(bank).manifest.segments}
            during = captions_during(write)
            merged = sum(
                segment.stored.entries for segment in Bank(bank).manifest.segments if segment.name not in before
            )
            assert merged >= 0.9 * MERGED_KEYS, f"{name} merged only {merged} keys"
            what = f"Slowest caption while {name} merges {merged:,} keys / the idle median"
            slowest = max(waits(during))
            yield Row(what, slowest / idle, f"{against(slowest, idle)}; {failures(during)} failed")


def stalled(setup: Setup) -> Iterator[Row]:
    with server(setup) as running, client(running.url) as http, ExitStack() as uploads:
        with load(running.url, setup.files[:CHECKED_FILES], 1) as idle:
            time.sleep(5)
        sockets = []
        for number in range(STALLED_UPLOADS):
            head = (
                f"POST {EXAMPLES if number % 4 == 0 else '/v1/caption'} HTTP/1.1\r\nHost: memcap\r\n"
                f"Authorization: Bearer {TOKEN}\r\nContent-Type: multipart/form-data; boundary=b\r\n"
                f"Content-Length: {2**19}\r\n\r\n"
            )
            upload = uploads.enter_context(socket.create_connection((http.base_url.host, http.base_url.port)))
            upload.sendall(head.encode() + b"--b\r\nContent-Disposition: form-data; name=image; filename=a\r\n\r\n")
            upload.sendall(bytes(2**18))
            sockets.append(upload)
            if number % 10 == 9:
                http.get("/openapi.json")  # so that they have reached the replica before the captions are timed
        with load(running.url, setup.files[:CHECKED_FILES], 1) as replies:
            time.sleep(8)
        edit = http.post(EXAMPLES, files={"image": setup.files[-1].read_bytes()}, data={"caption": "An edit"})
        waiting = len(sockets) - len(select.select(sockets, [], [], 0)[0])
    assert edit.is_success and waiting == STALLED_UPLOADS
    during, before = median(waits(replies)), median(waits(idle))
    what = f"Median caption beside {STALLED_UPLOADS} stalled uploads / idle"
    yield Row(what, during / before, f"{against(during, before)}; {failures(replies)} failed")


def peak_megabytes(process: psutil.Process) -> int:
    """The most that was ever resident, its shared libraries included. It needs Linux."""
    [kibibytes] = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(kibibytes) * 1024 // 10**6


def huge(setup: Setup) -> Iterator[Row]:
    photo = load_image(setup.files[0]).resize((10_000, MAX_PIXELS // 10_000), Image.Resampling.NEAREST)
    # A band of noise brings the files near the largest upload too.
    photo.paste(Image.fromarray(np.random.default_rng(0).integers(256, size=(900, 10_000, 3), dtype=np.uint8)))
    with server(setup) as running, client(running.url) as http:
        replica = running.captioner()

        def megabytes_after(name: str, data: bytes) -> int:
            with ThreadPoolExecutor(3) as pool:
                answers = list(pool.map(lambda _: http.post("/v1/caption", content=data), range(3)))
            form = {"caption": f"A {name} file", "id": name, "pin": True}
            answers += [http.post(EXAMPLES, files={"image": data}, data=form)]
            answers += [http.get(f"{EXAMPLES}/{name}/thumbnail"), http.delete(f"{EXAMPLES}/{name}")]
            assert all(response.is_success for response in answers), [
                response.text for response in answers if not response.is_success
            ]
            time.sleep(3)
            return round(replica.memory_info().rss / 1e6)

        before = megabytes_after("ordinary", setup.files[1].read_bytes())
        kept = []
        for kind in "JPEG", "PNG":
            photo.save(file := io.BytesIO(), kind, quality=100, compress_level=1)
            kept.append(f"{megabytes_after(kind, file.getvalue()) - before:+} MB after a {kind}")
        what = f"Peak GB for three images of {MAX_PIXELS / 1e6:.0f} megapixels at once"
        yield Row(what, peak_megabytes(replica) / 1000, ", and ".join(kept))
