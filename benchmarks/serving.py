"""The server under load, on a copy of the bank. Each part prints one line of JSON.

    python -m benchmarks.serving MODEL BANK IMAGES [--part PART]... [--seconds 120] [--ray] [--degraded]

throughput  clients against in-process batched captioning of the same files, and the server's memory
shard       a shard's actor is killed
node        a two-node cluster on this machine loses its second node, and gets another
edits       images are added, corrected and removed; then every process of the server is killed, and it is restarted
merge       one client's slowest caption while an HTTP edit, `memory correct` and `memory compact` merge large segments
stalled     captions and an edit while 200 uploads have stopped halfway
banks       memory (PSS) and throughput with 20 copies of the bank, whose requests are mixed, against one
huge        the captioner's memory (RSS) after the largest allowed JPEG and PNG are captioned, stored and shown

The server is the embedded one, unless --ray is given or the part is shard or node.
merge, stalled and huge do not heed --seconds or --clients, and say whether they met their target.

Leave OMP_NUM_THREADS unset, or the in-process baseline does not get all the cores.
"""

import argparse
import io
import itertools
import json
import os
import re
import secrets
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx
import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks.serving_load import MEMCAP, TOKEN, Reply, client, free_port, load, recovery, server, summary
from memcap_ray import Captioner
from memcap_ray.data.images import MAX_PIXELS, load_image
from memcap_ray.memory.bank import adding
from memcap_ray.memory.bank import edits as bank_edits
from memcap_ray.memory.bank.examples import Kind, serial
from memcap_ray.memory.bank.inspection import verify
from memcap_ray.memory.bank.segments import Entries, WordKeys
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.bank.transaction import GROWTH
from memcap_ray.memory.entries import encode_entries, transform_of
from memcap_ray.models.store import Model

Options = argparse.Namespace
Result = dict[str, Any]

CHECKED_FILES = 48
"""The fault parts compare whole evidence, so they use fewer files."""
EXAMPLES = "/v1/memory/examples"
STALLED_UPLOADS = 200
BANKS = 20
EMBEDDED_MEGABYTES, EMBEDDED_SHARE = 1500, 0.9
"""The most memory under load, and the least share of in-process throughput, that the embedded server should have."""


def throughput(options: Options, bank: Path, files: list[Path]) -> Result:
    files = files[: options.files]
    captioner = Captioner.load(options.model, bank)
    captioner.caption(files[:16])
    started, used, passes = time.monotonic(), time.process_time(), 0
    while not passes or time.monotonic() - started < options.seconds / 2:
        expected, passes = captioner.caption(files), passes + 1
    baseline = passes * len(files) / (time.monotonic() - started)
    baseline_cpu = (time.process_time() - used) / passes / len(files)
    del captioner

    def same(row: int, answer: dict) -> bool:
        return bool(answer["caption"] == expected[row])

    with server(options.model, bank, *options.flags) as running, client(running.url) as http:
        with load(running.url, files, options.clients, same):
            time.sleep(min(5, options.seconds / 4))
        cpu, megabytes = running.total(cpu_seconds), []
        with load(running.url, files, options.clients, same) as replies:
            for _ in range(12):
                time.sleep(options.seconds / 12)
                megabytes.append(running.megabytes())
        cpu = running.total(cpu_seconds) - cpu
        metrics = dict(line.rsplit(maxsplit=1) for line in http.get("/metrics").text.splitlines())
        peak = peak_megabytes(running.captioner())
        lesson = {"caption": "A zeppelin above Cologne", "pin": True, "teach": True}
        http.post(EXAMPLES, files={"image": files[0].read_bytes()}, data=lesson).raise_for_status()
        after_teaching = running.megabytes()

    def mean(name: str) -> float:
        return round(float(metrics[f"memcap_{name}_sum"]) / max(1, float(metrics[f"memcap_{name}_count"])), 4)

    served = summary(replies)
    share = served["images_per_second"] / baseline
    targets = {"memory_met": max(megabytes) <= EMBEDDED_MEGABYTES, "share_met": share >= EMBEDDED_SHARE}
    return {
        **served,
        "in_process_images_per_second": round(baseline, 2),
        "in_process_threads": torch.get_num_threads(),
        "share_of_in_process": round(share, 3),
        "captions_unlike_in_process": sum(reply.fate == "full" and not reply.as_expected for reply in replies),
        "megabytes_over_time": megabytes,
        "captioner_peak_megabytes_with_loading": peak,
        "megabytes_after_teaching": after_teaching,
        "mean_batch_size": mean("batch_size"),
        "mean_fan_out_seconds": mean("fan_out_seconds"),
        "cpu_seconds_per_image": {"served": round(cpu.total() / len(replies), 4), "in_process": round(baseline_cpu, 4)},
        "cpu_seconds": {role: round(seconds, 1) for role, seconds in cpu.most_common(8)},
        **({} if options.flags else targets),
    }


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def peak_megabytes(process: psutil.Process) -> int:
    """The most that was ever resident, its shared libraries included. It needs Linux."""
    [kibibytes] = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(kibibytes) * 1024 // 10**6


def banks(options: Options, bank: Path, files: list[Path]) -> Result:
    copies = {f"copy-{n}": shutil.copytree(bank, bank.with_name(f"copy-{n}")) for n in range(1, BANKS)}
    measured = {}
    for label, others in (("one", {}), ("many", copies)):
        names, flags = ["default", *others], [f"--bank={name}={folder}" for name, folder in others.items()]
        with server(options.model, bank, *options.flags, *flags) as running:
            for seconds in (options.seconds / 4, options.seconds / 2):  # the first warms it up
                with load(running.url, files[: options.files], options.clients, lambda *_: True, names) as replies:
                    time.sleep(seconds)
            megabytes = running.megabytes()
        measured[label] = summary(replies) | {"megabytes": megabytes}
    ratios = {key: round(measured["many"][key] / measured["one"][key], 2) for key in ("megabytes", "images_per_second")}
    return measured | {"banks": BANKS, "many_over_one": ratios}


def whole_bank_check(model: str, bank: Path, files: list[Path]) -> Callable[[int, dict], bool]:
    """Whether an answer has the whole bank's neighbours at every word. A caption alone often survives a lost shard."""

    def neighbours(answer: dict) -> list[set[tuple]]:
        tokens = [token for word in answer["words"] for token in word["tokens"]]
        return [
            {(cited["image_id"], cited["caption"], cited["position"]) for cited in token["neighbours"]}
            for token in tokens
        ]

    expected = [neighbours(caption.to_dict()) for caption in Captioner.load(model, bank).explain(files)]
    assert all(map(any, expected)), "this bank gives some image no neighbours, so a partial answer would not show"

    def check(row: int, answer: dict) -> bool:
        served = neighbours(answer)
        # Rounding differs with a batch's size, and can swap the farthest few.
        return len(served) == len(expected[row]) and all(
            len(ours & theirs) >= 0.9 * len(theirs) for ours, theirs in zip(served, expected[row], strict=True)
        )

    return check


def shard(options: Options, bank: Path, files: list[Path]) -> Result:
    files = files[:CHECKED_FILES]
    check = whole_bank_check(options.model, bank, files)
    with (
        server(options.model, bank, *ray_flags(options)) as running,
        load(running.url, files, options.clients, check, evidence=True) as replies,
    ):
        time.sleep(options.seconds / 4)
        next(process for role, process in running.processes() if role == "ShardActor").kill()
        killed = time.monotonic()
        time.sleep(options.seconds * 3 / 4)
    return summary(replies) | recovery(replies, killed)


@contextmanager
def two_nodes(folder: Path) -> Iterator[tuple[Any, Callable[[], Any]]]:
    """A cluster's head, and a way to add its second node. Like memcap's own cluster, it makes no outside call."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    private = {
        "HOME": str(folder),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",
    }
    with patch.dict(os.environ, private):
        import ray
        from ray.cluster_utils import Cluster

        size = {"num_cpus": os.cpu_count(), "object_store_memory": 2**28}
        head = {**size, "resources": {"first": 1}, "include_dashboard": False, "temp_dir": str(folder)}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            ray.init(cluster.address, logging_level="ERROR", log_to_driver=False)
            yield cluster, lambda: cluster.add_node(**size, resources={"second": 1})
        finally:
            ray.shutdown()
            cluster.shutdown()


def node(options: Options, bank: Path, files: list[Path]) -> Result:
    files, port = files[:CHECKED_FILES], free_port()
    check = whole_bank_check(options.model, bank, files)
    with two_nodes(bank.parent) as (cluster, add_node):
        import ray
        from ray import serve

        from memcap_ray.serving import launch
        from memcap_ray.serving.address import url
        from memcap_ray.serving.app import application
        from memcap_ray.serving.config import ServeConfig

        second = add_node()
        config = ServeConfig(
            model=options.model, memory=str(bank), degraded=options.degraded, shard_replicas=options.shard_replicas
        )
        launch.start_serve("127.0.0.1", port)
        serve.run(application(config, resources={"second" if options.lose_model else "first": 0.01}))
        doomed = [
            actor["ActorClassName"].partition(":")[0]
            for actor in ray._private.state.actors().values()
            if actor["State"] == "ALIVE" and actor["Address"]["NodeID"] == second.node_id
        ]
        with load(url("127.0.0.1", port), files, options.clients, check, evidence=True) as replies:
            time.sleep(options.seconds / 8)
            lost = time.monotonic()
            cluster.remove_node(second, allow_graceful=False)
            add_node()
            replaced = time.monotonic()
            time.sleep(options.seconds * 7 / 8)
    story = {"lost_actors": sorted(doomed), "replacement_up_after_seconds": round(replaced - lost, 1)}
    return story | summary(replies) | recovery(replies, replaced)


class Teacher(threading.Thread):
    """Edits until the server dies, and notes what the bank must hold by the answers that it had."""

    def __init__(self, url: str, name: str, files: list[Path]) -> None:
        super().__init__(name=name)
        self.url, self.files = url, files
        self.promised: dict[str, tuple[str, Path]] = {}
        self.tally: Counter[str] = Counter()

    def run(self) -> None:
        with client(self.url) as http, suppress(httpx.TransportError):
            for number, file in enumerate(self.files):
                kind, image_id = ("add", "correct", "remove")[number % 3], f"{self.name}/{number}"
                form = {"caption": f"Edit {image_id}", "id": image_id, "pin": kind != "add"}
                response = http.post(EXAMPLES, files={"image": file.read_bytes()}, data=form)
                if kind == "remove" and response.is_success:
                    response = http.delete(f"{EXAMPLES}/{image_id}")
                self.tally[kind if response.is_success else f"status {response.status_code}"] += 1
                if response.is_success:
                    self.promised[image_id] = kind, file
                    kept = is_kept(http, image_id, kind, file, response.json()["bank_version"])
                    self.tally["unseen by the next request"] += kept is False


def is_kept(http: httpx.Client, image_id: str, kind: str, file: Path, version: int = 0) -> bool | None:
    """None when the server gave no answer to judge by."""
    response = http.post("/v1/caption", content=file.read_bytes())
    thumbnail = http.get(f"{EXAMPLES}/{image_id}/thumbnail")
    if not response.is_success or thumbnail.is_server_error:
        return None
    answer = response.json()
    is_corrected = answer["caption"] == f"Edit {image_id}" and answer.get("pinned", {}).get("kind") == "correction"
    return bool(
        answer["bank_version"] >= version
        and is_corrected == (kind == "correct")
        and thumbnail.is_success == (kind != "remove")
    )


def edits(options: Options, bank: Path, files: list[Path]) -> Result:
    asked, taught = files[:CHECKED_FILES], files[CHECKED_FILES:]
    with server(options.model, bank, *options.flags) as running:
        teachers = [Teacher(running.url, f"teacher{number}", taught[number::4]) for number in range(4)]
        with load(running.url, asked, options.clients, lambda *_: True) as replies:
            for teacher in teachers:
                teacher.start()
            time.sleep(options.seconds)
            before, editing = list(replies), sum(teacher.is_alive() for teacher in teachers)
            running.kill()
        for teacher in teachers:
            teacher.join()
    promised = {image_id: edit for teacher in teachers for image_id, edit in teacher.promised.items()}
    with server(options.model, bank, *options.flags) as running, client(running.url) as http:
        lost = [image_id for image_id, edit in promised.items() if not is_kept(http, image_id, *edit)]
    return {
        "captions": summary(before),
        "edits": {
            name: sum(counter.tally[name] for counter in teachers) for teacher in teachers for name in teacher.tally
        },
        "clients_editing_at_the_kill": editing,
        "lost_after_restart": lost,
        "problems_in_the_bank": verify(bank).problems,
    }


def ids_in(shard: int, source: str, prefix: str) -> Iterator[str]:
    """Ids that fall in this shard, of two."""
    return (f"{prefix}{n}" for n in itertools.count() if serial(source, f"{prefix}{n}") % 2 == shard)


def fill_to_the_brink(options: Options, bank: Path, files: list[Path]) -> None:
    """Pad two shards with noisy copies of real keys, so that the next image of either merges the whole shard."""
    model, random = Model.load(options.model), np.random.default_rng(0)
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
        pad(shard, options.merge_keys * GROWTH // (GROWTH + 1), "large")
        *smaller, largest = sorted(
            segment.stored.entries for segment in Bank(bank).manifest.segments if segment.shard == shard
        )
        pad(shard, (largest - 1) // GROWTH - sum(smaller), "small")


def merge(options: Options, bank: Path, files: list[Path]) -> Result:
    fill_to_the_brink(options, bank, files)
    taught, result = files[CHECKED_FILES], {}

    def memory(command: str, *arguments: object) -> None:
        subprocess.run([*MEMCAP, "memory", command, bank, *map(str, arguments)], check=True, stdout=sys.stderr)

    with server(options.model, bank, *options.flags) as running, client(running.url) as http:

        def captions_during(work: Callable[[], object], after: float = 4) -> list[Reply]:
            with load(running.url, files[:CHECKED_FILES], 1, lambda *_: True) as replies:
                work()
                time.sleep(after)  # in which the shards load what was written
            return replies

        form = {"caption": "A merge over HTTP", "id": next(ids_in(0, "examples", "merge"))}
        correction = ["--model", options.model, "--image", taught, "--caption", "A merge by another process"]
        writers = {
            "http": lambda: http.post(EXAMPLES, files={"image": taught.read_bytes()}, data=form),
            "memory correct": lambda: memory("correct", *correction, "--id", next(ids_in(1, "corrections", "merge"))),
            "memory compact": lambda: (bank_edits.remove(bank, [form["id"]]), memory("compact")),
        }
        captions_during(lambda: None, 2)
        idle = summary(captions_during(lambda: None, 8))
        for name, write in writers.items():
            before = {segment.name for segment in Bank(bank).manifest.segments}
            during = summary(captions_during(write))
            merged = sum(
                segment.stored.entries for segment in Bank(bank).manifest.segments if segment.name not in before
            )
            assert merged >= 0.9 * options.merge_keys, f"{name} merged only {merged} keys"
            ratio = round(during["max_seconds"] / idle["p50_seconds"], 1)
            met = bool(ratio <= 3) and set(during["replies"]) == {"full"}
            result[name] = {"merged_keys": merged, **during, "slowest_over_idle_median": ratio, "met": met}
    return {"clients": 1, "shards": 2, "idle": idle, **result}


def stalled(options: Options, bank: Path, files: list[Path]) -> Result:
    with server(options.model, bank, *options.flags) as running, client(running.url) as http, ExitStack() as uploads:
        with load(running.url, files[:CHECKED_FILES], 1, lambda *_: True) as idle:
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
        with load(running.url, files[:CHECKED_FILES], 1, lambda *_: True) as replies:
            time.sleep(8)
        edit = http.post(EXAMPLES, files={"image": files[-1].read_bytes()}, data={"caption": "An edit"})
        waiting = len(sockets) - len(select.select(sockets, [], [], 0)[0])
    during = summary(replies)
    met = set(during["replies"]) == {"full"} and edit.is_success and waiting == STALLED_UPLOADS
    facts = {"uploads_still_stalled": waiting, "edit_status": edit.status_code, "met": met}
    return {"clients": 1, "idle": summary(idle), "stalled": during, **facts}


def huge(options: Options, bank: Path, files: list[Path]) -> Result:
    photo, result = load_image(files[0]).resize((10_000, MAX_PIXELS // 10_000), Image.Resampling.NEAREST), {}
    # A band of noise brings the files near the largest upload too.
    photo.paste(Image.fromarray(np.random.default_rng(0).integers(256, size=(900, 10_000, 3), dtype=np.uint8)))
    with server(options.model, bank, *options.flags) as running, client(running.url) as http:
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

        before = megabytes_after("ordinary", files[1].read_bytes())
        for kind in "JPEG", "PNG":
            photo.save(file := io.BytesIO(), kind, quality=100, compress_level=1)
            grown = megabytes_after(kind, file.getvalue()) - before
            result[kind] = {
                "file_megabytes": round(file.tell() / 1e6, 1),
                "grown_megabytes": grown,
                "met": grown <= 300,
            }
        peak = peak_megabytes(replica)
    return {"clients": 3, "megabytes_before": before, "peak_megabytes": peak, **result}


def ray_flags(options: Options) -> list[str]:
    return ["--ray", f"--shard-replicas={options.shard_replicas}", *(["--degraded"] if options.degraded else [])]


PARTS = {part.__name__: part for part in (throughput, banks, shard, node, edits, merge, stalled, huge)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("bank")
    parser.add_argument("images", type=Path, help="a folder of JPEG or PNG files")
    parser.add_argument("--part", action="append", choices=PARTS, help="by default, all")
    parser.add_argument("--seconds", type=float, default=120, help="of load, in each part")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--files", type=int, default=256, help="how many of the images the throughput part uses")
    parser.add_argument("--merge-keys", type=int, default=150_000, help="in each merge of the merge part")
    parser.add_argument("--ray", action="store_true", help="serve on Ray, with shard actors")
    parser.add_argument("--degraded", action="store_true", help="answer without a lost shard, in place of a 503")
    parser.add_argument("--shard-replicas", type=int, default=1)
    parser.add_argument("--lose-model", action="store_true", help="the lost node holds the captioner too")
    options = parser.parse_args()
    options.flags = ray_flags(options) if options.ray else []
    files = sorted(file for file in options.images.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(files) <= CHECKED_FILES:
        parser.error(f"{options.images} must hold more than {CHECKED_FILES} images")
    for name in options.part or PARTS:
        with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:  # short, for Ray's sockets
            bank = Path(shutil.copytree(options.bank, Path(folder) / "memory"))
            about = {"part": name, "clients": options.clients, "shards": Bank(bank).manifest.shards}
            with redirect_stdout(sys.stderr):  # Ray prints its warnings there
                result = PARTS[name](options, bank, files)
            print(json.dumps(about | result), flush=True)


if __name__ == "__main__":
    main()
