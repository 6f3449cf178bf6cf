"""Engines whose shards are Ray actors."""

import os
import shutil
import signal

import pytest
import ray

from memcap_ray import Captioner
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.examples import serial
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import Datastore
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.editing import Editor
from memcap_ray.serving.engine import CaptionJob
from memcap_ray.serving.errors import Unavailable
from memcap_ray.serving.schemas import Answer, CaptionOptions, Example
from memcap_ray.serving.sharded import replica_engine
from memcap_ray.serving.supervisor import RemoteSupervisor, Supervisor

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def folder(bank, tmp_path_factory):
    return shutil.copytree(bank.path, tmp_path_factory.mktemp("engine") / "memory")


@pytest.fixture(scope="module")
def replica(ray_cluster, model, folder):
    """Makes engines that share a supervisor, as a deployment's replicas do."""
    supervisor = Supervisor.options(num_cpus=0).remote(1, 0)

    def make(**settings):
        config = ServeConfig(**{"model": model.source, "memory": str(folder), "shard_timeout": 120, **settings})
        return replica_engine(config, RemoteSupervisor(lambda: supervisor, 120))

    return make


@pytest.fixture(scope="module")
def engine(replica):
    return replica()


def shard_pid(engine, slot):
    [actor] = engine.memory().newest().datastore.slots[slot]
    return ray.get(actor.handle.__ray_call__.remote(lambda host: os.getpid()), timeout=120)


def jobs(photos, bank="default", **options):
    return [CaptionJob(photo.read_bytes(), photo.name, CaptionOptions(**options), bank) for photo in photos]


def test_a_batch_fans_out_once_a_step(engine, model, folder, photos, monkeypatch):
    expected = Captioner.load(model.location, folder).caption(photos[:5], max_tokens=3)
    rows, search = [], Datastore.search
    monkeypatch.setattr(
        Datastore, "search", lambda self, queries, k: rows.append(len(queries)) or search(self, queries, k)
    )
    answers = engine.caption(jobs(photos[:4], max_tokens=3) + jobs(photos[4:5], max_tokens=3, evidence=True))
    assert rows[:2] == [5, 5 * 3] and len(rows) == 3
    assert [answer["caption"] for answer in answers] == expected
    assert ["words" in answer for answer in answers] == [False] * 4 + [True]


def test_an_edit_just_after_the_version_was_chosen_starts_the_batch_again(engine, model, folder, photos, monkeypatch):
    local = Captioner.load(model.location, folder)
    local.correct(photos[0], "Secret words", id="secret")
    latest, receipts = engine.memory()._actors.latest, []

    def overtaken():
        search = latest()
        if not receipts:
            receipts.append(edits.remove(folder, ["secret"]))
        return search

    monkeypatch.setattr(engine.memory()._actors, "latest", overtaken)
    [answer] = engine.caption(jobs(photos[:1]))
    assert (answer["caption"], answer["bank_version"]) == (local.caption(photos[0]), receipts[0].version)


def test_replicas_share_their_shards_their_edits_and_their_metrics(engine, replica, model, folder, photos):
    def batches():
        lines = other.metrics.exposition().decode().splitlines()
        assert any(line.startswith('memcap_shard_seconds_count{shard="1"}') for line in lines)
        return dict(line.split() for line in lines if line.startswith("memcap_batch_size"))["memcap_batch_size_sum"]

    other = replica()
    assert shard_pid(other, 0) == shard_pid(engine, 0) != shard_pid(engine, 1)
    engine.caption(jobs(photos[:1]))
    engine.metrics.send()
    before = float(batches())
    stored = Editor(engine, "default").store(photos[1].read_bytes(), None, Example(caption="Taught once", pin=True))
    for server in engine, other:
        answer = server.caption(jobs(photos[1:3]))[0]
        assert (answer["caption"], answer["bank_version"]) == ("Taught once", stored.bank_version)
    Editor(other, "default").remove(stored.id, None)
    assert engine.caption(jobs(photos[1:2]))[0]["caption"] == stored.before
    engine.metrics.send()
    assert float(batches()) == before + 5


def test_a_lost_shard_is_a_refusal_or_a_marked_answer_and_is_waited_for_once(
    engine, replica, model, folder, photos, tmp_path
):
    rest = shutil.copytree(folder, tmp_path / "rest")
    edits.remove(rest, [image.id for image in Bank(rest).images() if serial(image.source, image.id) % 2 == 1])
    expected = Captioner.load(model.source, rest).explain(photos[0])
    strict, lenient = replica(shard_timeout=2), replica(shard_timeout=2, degraded=True)
    assert engine.ready(120).status == "ok"

    def failures():
        lenient.metrics.send()
        return [
            line for line in strict.metrics.exposition().splitlines() if line.startswith(b"memcap_shard_failures_t")
        ]

    os.kill(pid := shard_pid(engine, 1), signal.SIGSTOP)
    try:
        for _ in range(2):
            refused, alone = strict.caption(jobs(photos[:1]) + jobs(photos[:1], None))
            assert isinstance(refused, Unavailable) and "shard 1" in str(refused)
            assert alone["caption"] == Captioner.load(model.source).caption(photos[0]) and not alone["degraded"]
            answer = Answer(**lenient.caption(jobs(photos[:1], evidence=True))[0])
            assert answer.degraded and answer.caption == expected.caption
            for got, wanted in zip(answer.words, expected.words, strict=True):
                assert got.tokens[0].p_memory == pytest.approx(wanted.tokens[0].p_memory, abs=1e-4)
                assert {neighbour.image_id for neighbour in got.tokens[0].neighbours} <= {
                    image.id for image in Bank(rest).images()
                }
        assert failures() == [b'memcap_shard_failures_total{shard="1"} 2.0']  # one call of each engine
        assert lenient.ready(0.1).status == "degraded"
        with pytest.raises(Unavailable, match="no answer"):
            strict.ready(0.1)
    finally:
        os.kill(pid, signal.SIGCONT)
    for server in strict, lenient:
        assert server.ready(120).status == "ok"
        assert server.caption(jobs(photos[:2])) == engine.caption(jobs(photos[:2]))


def test_several_banks_share_the_actors(replica, model, make_bank, tmp_path):
    engine = replica(banks={"small": str(make_bank(model, tmp_path / "small", shards=1, limit=6))})
    first, second = (
        [slot[0].handle for slot in engine.memory(name).newest().datastore.slots] for name in engine.memories
    )
    assert len(first) == 2 and second == first[:1]
