import shutil

import pytest

from memcap_ray import Captioner
from memcap_ray.core.errors import InputError
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.search import ShardedSearch
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import Engine, Job
from memcap_ray.serving.schemas import CaptionOptions


@pytest.fixture(scope="module")
def folder(bank, tmp_path_factory):
    return shutil.copytree(bank.path, tmp_path_factory.mktemp("engine") / "memory")


@pytest.fixture(scope="module")
def engine(ray_cluster, model, folder):
    return Engine(ServeConfig(model=str(model.location), memory=str(folder), shard_timeout=120))


def jobs(photos, **options):
    return [Job(photo.read_bytes(), photo.name, CaptionOptions(**options)) for photo in photos]


def test_a_batch_fans_out_once_a_step(engine, model, folder, photos, monkeypatch):
    expected = Captioner.load(model.location, folder).caption(photos[:5], max_tokens=3)
    rows, search = [], ShardedSearch.search
    monkeypatch.setattr(
        ShardedSearch, "search", lambda self, queries, k: rows.append(len(queries)) or search(self, queries, k)
    )
    answers = engine.caption(jobs(photos[:4], max_tokens=3) + jobs(photos[4:5], max_tokens=3, evidence=True))
    assert rows[:2] == [5, 5 * 3] and len(rows) == 3
    assert [one["caption"] for one in answers] == expected
    assert ["words" in one for one in answers] == [False] * 4 + [True]


def test_an_edit_just_after_the_version_was_chosen_starts_the_batch_again(engine, model, folder, photos, monkeypatch):
    local = Captioner.load(model.location, folder)
    local.correct(photos[0], "Secret words", id="secret")
    latest, receipts = engine._actors.latest, []

    def overtaken():
        search = latest()
        if not receipts:
            receipts.append(edits.remove(folder, ["secret"]))
        return search

    monkeypatch.setattr(engine._actors, "latest", overtaken)
    [answer] = engine.caption(jobs(photos[:1]))
    assert (answer["caption"], answer["bank_version"]) == (local.caption(photos[0]), receipts[0].version)


def test_without_a_bank_one_bad_image_fails_no_other(model, photos, monkeypatch):
    engine = Engine(ServeConfig(model=str(model.location)))
    encode = engine._encoder.encode

    def fussy(images):
        if any(image.size == (1, 1) for image in images):
            raise RuntimeError("too small")
        return encode(images)

    monkeypatch.setattr(engine._encoder, "encode", fussy)
    bad = [Job(data, None, CaptionOptions()) for data in (b"text", b"P6 1 1 255 rgb")]
    first, text, tiny, last = engine.caption([*jobs(photos[:1]), *bad, *jobs(photos[1:2])])
    assert isinstance(text, InputError) and isinstance(tiny, RuntimeError)
    assert [first["caption"], last["caption"]] == Captioner.load(model.location).caption(photos[:2])
    assert first["bank_version"] is None and engine.ready(1) is None
