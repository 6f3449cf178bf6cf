"""What clients see when a shard's actor is killed, and what is lost when the whole server is."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import httpx

from benchmarks.serving.load import CHECKED_FILES, EXAMPLES, Setup, client, failures, load, server
from benchmarks.speed.timing import Row
from memcap_ray import Captioner
from memcap_ray.memory.bank.edits import reshard
from memcap_ray.memory.bank.inspection import verify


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


def shard(setup: Setup) -> Iterator[Row]:
    reshard(setup.bank, 2)
    files = setup.files[:CHECKED_FILES]
    check = whole_bank_check(setup.model, setup.bank, files)
    with server(setup) as running, load(running.url, files, setup.clients, check, evidence=True) as replies:
        time.sleep(setup.seconds / 4)
        next(process for role, process in running.processes() if role == "ShardActor").kill()
        killed = time.monotonic()
        time.sleep(setup.seconds * 3 / 4)
    full = [reply for reply in replies if reply.fate == "full"]
    last_trouble = max([killed, *(reply.finished for reply in replies if reply.fate != "full")])
    recovered = min(reply.finished for reply in full if reply.sent >= killed and reply.finished >= last_trouble)
    partial = sum(not reply.as_expected for reply in full)
    detail = (
        f"of {len(replies):,} requests, {failures(replies)} failed and {partial} got other neighbours than Python finds"
    )
    yield Row("Seconds until full answers, after one of two shards is killed", recovered - killed, detail)


class Teacher(threading.Thread):
    """Edits until the server dies, and notes what the bank must hold by the answers that it had."""

    def __init__(self, url: str, name: str, files: list[Path]) -> None:
        super().__init__(name=name)
        self.url, self.files = url, files
        self.promised: dict[str, tuple[str, Path]] = {}
        self.refused = self.unseen = 0

    def run(self) -> None:
        with client(self.url) as http, suppress(httpx.TransportError):
            for number, file in enumerate(self.files):
                kind, image_id = ("add", "correct", "remove")[number % 3], f"{self.name}/{number}"
                form = {"caption": f"Edit {image_id}", "id": image_id, "pin": kind != "add"}
                response = http.post(EXAMPLES, files={"image": file.read_bytes()}, data=form)
                if kind == "remove" and response.is_success:
                    response = http.delete(f"{EXAMPLES}/{image_id}")
                self.refused += not response.is_success
                if response.is_success:
                    self.promised[image_id] = kind, file
                    kept = is_kept(http, image_id, kind, file, response.json()["bank_version"])
                    self.unseen += kept is False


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


def edits(setup: Setup) -> Iterator[Row]:
    asked, taught = setup.files[:CHECKED_FILES], setup.files[CHECKED_FILES:]
    with server(setup) as running:
        teachers = [Teacher(running.url, f"teacher{number}", taught[number::4]) for number in range(4)]
        with load(running.url, asked, setup.clients):
            for teacher in teachers:
                teacher.start()
            time.sleep(setup.seconds)
            running.kill()
        for teacher in teachers:
            teacher.join()
    promised = {image_id: edit for teacher in teachers for image_id, edit in teacher.promised.items()}
    with server(setup) as running, client(running.url) as http:
        lost = [image_id for image_id, edit in promised.items() if not is_kept(http, image_id, *edit)]
    assert not verify(setup.bank).problems
    unseen, refused = sum(teacher.unseen for teacher in teachers), sum(teacher.refused for teacher in teachers)
    detail = f"of {len(promised)} made under load; {unseen} were not seen by the next request; {refused} were refused"
    yield Row("Acknowledged edits lost when the server is killed", len(lost), detail)
