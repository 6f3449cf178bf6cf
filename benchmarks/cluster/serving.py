"""Serving the bank in S3 from the testbed: its answers, an edit, and the loss of each worker node under load."""

import json
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import httpx

from benchmarks.cluster.pipeline import S3
from benchmarks.cluster.testbed import Node, Testbed, report
from memcap_ray.core.storage import Location

CLIENTS, WATCHED_SECONDS, SLOW_SECONDS = 4, 40, 3
QUICK_DETECTION = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "4",
}
"""For the head, as the serving guide advises. By default Ray takes a minute to give up a node that has gone silent."""
REPLICA = "ServeReplica:memcap:captioner"


def serve(bed: Testbed, local: Location, long: bool) -> None:
    """Call it after `compare` or `upload_a_run`, whose bulk captions it must repeat."""
    rows = map(json.loads, (local / "captions.jsonl").read_bytes().splitlines())
    expected = {Path(row["image"]).read_bytes(): row["caption"] for row in rows}
    options = ["--min-replicas", 2, "--shard-replicas", 2] if long else []
    job = bed.submit("memcap", "serve", "--memory", S3 / "run/memory", "--host", bed.head.address, *options)
    assert job.stdout
    log = []
    while not log or "Serving at" not in log[-1]:
        log.append(job.stdout.readline())
        assert log[-1], "".join(log)
    threading.Thread(target=lambda: sys.stderr.writelines(job.stdout), daemon=True).start()
    assert not bed.head.runs(REPLICA), "a replica is on the head, which declares no CPU"
    token = {"Authorization": "Bearer secret"}
    with httpx.Client(base_url=f"http://{bed.head.address}:8000", timeout=60, trust_env=False, headers=token) as http:
        assert {image: http.post("/v1/caption", content=image).json()["caption"] for image in expected} == expected
        image = next(iter(expected))
        fields = {"caption": "Corrected over HTTP.", "pin": "true", "exact": "true"}
        http.post("/v1/memory/examples", data=fields, files={"image": image}).raise_for_status()
        expected[image] = fields["caption"]
        assert {image: http.post("/v1/caption", content=image).json()["caption"] for image in expected} == expected
        report("serving", "The server gives the single machine's captions, and stores a correction in S3")
        for node in bed.workers if long else ():
            lose(bed, node, http, expected)


def lose(bed: Testbed, node: Node, http: httpx.Client, expected: dict[bytes, str]) -> None:
    deadline = time.monotonic() + 120
    while not all(worker.runs(REPLICA) for worker in bed.workers):
        assert time.monotonic() < deadline, "there is not a replica on each node"
        time.sleep(1)
    time.sleep(30)  # a replica that has just begun is still loading
    answers: list[tuple[float, float, str]] = []
    killed = time.monotonic() + 3

    def ask() -> None:
        while time.monotonic() < killed + WATCHED_SECONDS:
            for image, caption in expected.items():
                sent = time.monotonic()
                try:
                    answer = http.post("/v1/caption", content=image)
                except httpx.HTTPError as error:
                    answers.append((sent, time.monotonic(), type(error).__name__))
                    continue
                right = answer.is_success and (answer.json()["caption"], answer.json()["degraded"]) == (caption, False)
                outcome = "right" if right else "wrong" if answer.is_success else str(answer.status_code)
                answers.append((sent, time.monotonic(), outcome))
                time.sleep(0.2)

    clients = [threading.Thread(target=ask) for _ in range(CLIENTS)]
    for client in clients:
        client.start()
    time.sleep(killed - time.monotonic())
    node.kill()
    for client in clients:
        client.join()
    outcomes = Counter(outcome for *_, outcome in answers)
    troubled = [end for sent, end, outcome in answers if outcome != "right" or end - sent > SLOW_SECONDS]
    seconds, failed = max(troubled, default=killed) - killed, len(answers) - outcomes["right"]
    result = f"With {node.name} lost, full service returned in {seconds:.1f} s"
    report("serving", f"{result}, and {failed} of {len(answers)} requests failed")
    assert "wrong" not in outcomes and answers[-1][2] == "right"
    bed.replace(node)
