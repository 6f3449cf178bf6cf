import itertools
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
import ray

from memcap_ray.cluster.shards import pool
from memcap_ray.cluster.shards.actor import VersionGone, VersionId
from memcap_ray.cluster.shards.datastore import ShardActors, ShardUnavailable
from memcap_ray.cluster.shards.pool import Place, ShardPool, best_node, misplaced
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.examples import serial
from memcap_ray.memory.retrieval.datastore import LocalDatastore
from tests.memory.bank.helpers import QUERIES, answers, assert_brute_force, entries, image, new_bank, scenery

IMAGES = scenery(20)


@pytest.fixture(scope="module")
def actors(ray_cluster, tmp_path_factory):
    """One set for all the tests, each of which builds its bank afresh in the same folder."""
    return ShardActors(tmp_path_factory.mktemp("shards") / "bank", timeout=120)


def fresh(actors, count=3):
    shutil.rmtree(actors.location.path, ignore_errors=True)
    edits.add(new_bank(actors.location, shards=count, exact=True), entries(*IMAGES))
    return actors.latest()


def inside(search, slot, function):
    return ray.get(search.slots[slot][0].handle.__ray_call__.remote(function), timeout=120)


def pid_of(search, slot):
    return inside(search, slot, lambda host: os.getpid())


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("count", [1, 3])
def test_exact_shards_match_brute_force(actors, count):
    search = fresh(actors, count)
    for k in (1, 7, 500):
        assert_brute_force(search, IMAGES, k)
    local = LocalDatastore(search.bank)
    vectors = IMAGES[3].vector[None]
    np.testing.assert_equal(search.similar_images(vectors, 5), local.similar_images(vectors, 5))
    assert search.holds([IMAGES[0].hash, "other"]) == [True, False]


def test_each_shard_has_a_process_of_its_own_without_torch(actors):
    fresh(actors).wait_until_loaded(120)

    def look(host):
        import sys

        return (
            os.getpid(),
            {number for version in host.versions.values() for number in version.shards},
            "torch" in sys.modules,
        )

    pids, held, torch = zip(*(inside(actors.latest(), slot, look) for slot in range(3)), strict=True)
    assert len(set(pids)) == 3 and held == ({0}, {1}, {2}) and not any(torch)


def test_a_search_keeps_its_version_while_the_next_sees_the_edits(actors):
    first = fresh(actors)
    before = answers(first, 9)
    assert actors.latest() is first

    edits.add(actors.location, entries(image("new.jpg", "a red x")))
    edits.remove(actors.location, ["0.jpg", "3.jpg"])
    edits.compact(actors.location)
    live = [record for record in [*IMAGES, image("new.jpg", "a red x")] if record.id not in ("0.jpg", "3.jpg")]
    assert_brute_force(actors.latest(), live, 9)
    assert answers(first, 9) == before


def test_an_old_version_is_loaded_late_only_if_it_is_still_the_same(actors):
    fresh(actors)
    edits.add(actors.location, entries(image("a.jpg")))
    overtaken = actors.latest()
    edits.add(actors.location, entries(image("b.jpg")))
    renumbered = actors.latest()
    assert_brute_force(overtaken, [*IMAGES, image("a.jpg")], 500)

    edits.remove(actors.location, ["0.jpg"])
    with pytest.raises(VersionGone):
        renumbered.search(QUERIES, 5)


def test_a_search_is_answered_while_the_next_version_is_preloaded(actors):
    first = fresh(actors)
    before = answers(first, 9)
    edits.add(actors.location, entries(image("new.jpg")))
    second, bank = actors.latest(), actors.location.uri
    inside(first, 0, lambda host: host._loading[bank].acquire())  # as a load that takes long holds it
    with ThreadPoolExecutor(1) as pool:
        try:
            preloading = pool.submit(second.preload)
            wait([preloading], 0.2)
            assert answers(first, 9) == before and not preloading.done()
        finally:
            inside(first, 0, lambda host: host._loading[bank].release())
    stamp = VersionId.of(second.bank)
    assert all(inside(second, slot, lambda host: stamp in host.versions) for slot in range(3))
    assert_brute_force(second, [*IMAGES, image("new.jpg")], 500)


def test_more_shards_than_room_share_actors(actors, monkeypatch):
    monkeypatch.setattr(pool, "_room", lambda: 3)
    fresh(actors)
    edits.reshard(actors.location, 40)
    search = actors.latest()
    assert len(search.slots) == 3
    assert_brute_force(search, IMAGES, 30)


def test_a_stuck_shard_gives_an_error_and_no_partial_answer(actors):
    fresh(actors).wait_until_loaded(120)
    hasty = ShardActors(actors.location, 1, actors.pool).latest()
    with stopped(pid_of(hasty, 1)):
        with pytest.raises(ShardUnavailable, match="no answer in 1 s") as raised:
            hasty.search(QUERIES, 5)
        assert 1 in raised.value.shards and 1 in hasty.lost()
        # Asked to leave it out, a search is that of the other shards' images.
        rest = ShardActors(actors.location, 120, actors.pool).latest().without(frozenset([1]))
        assert_brute_force(rest, [record for record in IMAGES if serial(record.source, record.id) % 3 != 1], 9)
    hasty.wait_until_loaded(120)
    assert not hasty.lost()
    assert_brute_force(actors.latest(), IMAGES, 5)


def test_a_killed_shard_comes_back_with_the_same_entries_as_one_actor_for_all_callers(actors):
    search = fresh(actors)
    other = ShardActors(actors.location, 120, actors.pool).latest()
    entries = search.search(QUERIES, 20).entries_QK.ravel().tolist()
    sources, pid = search.describe(entries), pid_of(search, 0)

    os.kill(pid, signal.SIGKILL)
    assert search.describe(entries) == sources
    assert_brute_force(other, IMAGES, 20)
    assert pid_of(search, 0) == pid_of(other, 0) != pid


def test_a_replica_takes_over_and_a_hung_actor_is_replaced_unasked(actors, monkeypatch):
    fresh(actors, 1)
    failures = []
    replicated = ShardPool(replicas=2)
    search = ShardActors(actors.location, 2, replicated, lambda name, *_: failures.append(name)).latest()
    [[first, second]] = search.slots
    while min(first.report[0], second.report[0]) < 0:
        search.wait_until_loaded(120)
    pid, hung = pid_of(search, 0), first.handle
    with stopped(pid):
        for _ in range(3):
            assert_brute_force(search, IMAGES, 5)
        assert failures.count("shard_failures") == 1  # only the first call waited for it

        monkeypatch.setattr(pool, "HUNG_SECONDS", 0)
        deadline = time.monotonic() + 120
        while (first.handle == hung or first.lost_since or psutil.pid_exists(pid)) and time.monotonic() < deadline:
            search.check_health()
            time.sleep(0.1)
        assert pid_of(search, 0) != pid and not psutil.pid_exists(pid)


@pytest.mark.parametrize(("nodes", "slots", "replicas"), [(2, 2, 1), (2, 3, 2), (3, 5, 2), (4, 2, 3), (2, 2, 3)])
def test_actors_are_spread_evenly_with_a_shards_replicas_apart(nodes, slots, replicas):
    names, taken = list("abcd"[:nodes]), {}
    for slot, replica in itertools.product(range(slots), range(replicas)):
        taken[Place(slot, replica)] = best_node(names, taken, slot)
    counts = [list(taken.values()).count(name) for name in names]
    assert max(counts) - min(counts) <= 1
    assert all(
        len({taken[slot, replica] for replica in range(replicas)}) == min(nodes, replicas) for slot in range(slots)
    )


def test_twins_on_one_node_are_parted_once_another_can_take_one():
    together = {Place(0, 0): "a", Place(1, 1): "a", Place(1, 0): "b", Place(0, 1): "a"}
    assert misplaced(["a", "b"], together) == Place(0, 1)
    assert misplaced(["a", "b"], together | {Place(0, 1): "b"}) is None
    assert misplaced(["a", "c"], together) is None  # an actor is lost, so none is taken away
    assert misplaced(["a"], dict.fromkeys(together, "a")) is None
