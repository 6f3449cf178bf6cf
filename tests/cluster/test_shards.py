import os
import shutil
import signal

import pytest
import ray

from memcap_ray.cluster import shards
from memcap_ray.cluster.shards import NAMESPACE, ShardActors, ShardUnavailable, VersionGone, actor_name
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.search import LocalSearch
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


def inside(actors, slot, function):
    actor = ray.get_actor(actor_name(actors.location, slot), NAMESPACE)
    return ray.get(actor.__ray_call__.remote(function), timeout=120)


@pytest.mark.parametrize("count", [1, 3])
def test_exact_shards_match_brute_force(actors, count):
    search = fresh(actors, count)
    for k in (1, 7, 500):
        assert_brute_force(search, IMAGES, k)
    local = LocalSearch(search.bank)
    vectors = IMAGES[3].vector[None]
    assert search.similar_images(vectors, 5) == local.similar_images(vectors, 5)
    assert search.holds([IMAGES[0].hash, "other"]) == [True, False]


def test_each_shard_has_a_process_of_its_own_without_torch(actors):
    fresh(actors).wait_until_loaded(120)

    def look(host):
        import sys

        return os.getpid(), {number for one in host.versions.values() for number in one.shards}, "torch" in sys.modules

    pids, held, torch = zip(*(inside(actors, slot, look) for slot in range(3)), strict=True)
    assert len(set(pids)) == 3 and held == ({0}, {1}, {2}) and not any(torch)


def test_a_search_keeps_its_version_while_the_next_sees_the_edits(actors):
    first = fresh(actors)
    before = answers(first, 9)
    assert actors.latest() is first

    edits.add(actors.location, entries(image("new.jpg", "a red x")))
    edits.remove(actors.location, ["0.jpg", "3.jpg"])
    edits.compact(actors.location)
    live = [one for one in [*IMAGES, image("new.jpg", "a red x")] if one.id not in ("0.jpg", "3.jpg")]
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


def test_more_shards_than_room_share_actors(actors, monkeypatch):
    monkeypatch.setattr(shards, "_room", lambda: 3)
    fresh(actors)
    edits.reshard(actors.location, 40)
    search = actors.latest()
    assert len(search.actors) == 3
    assert_brute_force(search, IMAGES, 30)


def test_a_stuck_shard_gives_an_error_and_no_partial_answer(actors):
    fresh(actors).wait_until_loaded(120)
    hasty, pid = ShardActors(actors.location, timeout=1).latest(), inside(actors, 1, lambda host: os.getpid())
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(ShardUnavailable, match="no answer in 1 s"):
            hasty.search(QUERIES, 5)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert_brute_force(actors.latest(), IMAGES, 5)


def test_killed_shards_come_back_with_the_same_entries(actors):
    search = fresh(actors)
    found = search.search(QUERIES, 20).entries_QK.ravel().tolist()
    sources = search.describe(found)
    pids = [inside(actors, slot, lambda host: os.getpid()) for slot in (0, 1)]

    os.kill(pids[0], signal.SIGKILL)  # a crash, which Ray restarts
    ray.kill(ray.get_actor(actor_name(actors.location, 1), NAMESPACE))  # for good, as when its owner ends
    while inside_or_none(actors, 1) == pids[1]:
        pass
    assert search.describe(found) == sources
    assert_brute_force(search, IMAGES, 20)
    assert not {inside(actors, slot, lambda host: os.getpid()) for slot in (0, 1)} & set(pids)


def inside_or_none(actors, slot):
    """`ray.kill` returns before the actor is dead."""
    try:
        return inside(actors, slot, lambda host: os.getpid())
    except (ValueError, ray.exceptions.RayActorError):
        return None
