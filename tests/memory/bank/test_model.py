"""Random edits, against a dictionary of images searched by brute force."""

import shutil
import tempfile
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from memcap_ray.memory.bank import edits, manifest, transaction
from memcap_ray.memory.bank.examples import Kind
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import LocalDatastore
from tests.memory.bank.helpers import assert_brute_force, entries, image, new_bank

names = st.sampled_from("abcdefgh")
captions = st.lists(
    st.sampled_from(["a red dog", "a red cat runs", "dog", "a Größe"]), min_size=1, max_size=2, unique=True
)


class Edits(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        self.search = LocalDatastore(new_bank(self.folder, exact=True))
        self.versions = {1: {}}
        self.removed = set()

    def teardown(self):
        shutil.rmtree(self.folder)

    @property
    def now(self):
        return self.versions[max(self.versions)]

    def publish(self, images):
        self.versions[max(self.versions) + 1] = dict(images)

    def store(self, images, deliberate):
        def state(record):
            return record and (record.captions, record.kind)

        wanted = [record for record in images if deliberate or record.id in self.now or record.id not in self.removed]
        if any(state(record) != state(self.now.get(record.id)) for record in wanted):
            self.publish(self.now | {record.id: record for record in wanted})

    @initialize(texts=st.dictionaries(names, captions, min_size=4))
    def start(self, texts):
        self.add(texts, False)

    @rule(texts=st.dictionaries(names, captions, min_size=1), deliberate=st.booleans())
    def add(self, texts, deliberate):
        images = [image(name, *written) for name, written in texts.items()]
        edits.add(self.folder, entries(*images), replace=deliberate)
        self.store(images, deliberate)

    @rule(name=names, written=captions)
    def correct(self, name, written):
        correction = replace(image(name, written[0], kind=Kind.TEACHING_CORRECTION), pixels=name.encode())
        edits.add(self.folder, entries(correction), replace=True)
        self.store([correction], deliberate=True)

    @rule(name=names, by_hash=st.booleans())
    def remove(self, name, by_hash):
        what = {"hashes": [image(name).hash]} if by_hash else {"ids": [name]}
        if not any(name in images for images in self.versions.values()):
            with pytest.raises(edits.NotInBank):
                edits.remove(self.folder, **what)
            return
        edits.remove(self.folder, **what)
        self.removed.add(name)
        for images in self.versions.values():
            images.pop(name, None)
        self.publish(self.now)

    @rule()
    def compact(self):
        self.versions = {edits.compact(self.folder).version: self.now}
        stored = sum(record.stored.images for record in Bank(self.folder).manifest.segments)
        assert stored == len(self.now)

    @rule(back=st.integers(1, 5))
    def rollback(self, back):
        if (version := max(self.versions) - back) in self.versions:
            edits.rollback(self.folder, version)
            self.publish(self.versions[version])

    @rule(shards=st.integers(1, 3))
    def reshard(self, shards):
        if shards != Bank(self.folder).manifest.shards:
            self.publish(self.now)
        edits.reshard(self.folder, shards)

    @invariant()
    def matches(self):
        self.search = self.search.latest()
        bank = self.search.bank
        assert bank.version == max(self.versions)
        assert {record.id: (record.captions, record.kind, bank.pixels(record)) for record in bank.images()} == {
            record.id: (record.captions, record.kind, record.pixels) for record in self.now.values()
        }
        assert bank.manifest.counts.corrections == sum(record.kind.is_correction for record in self.now.values())
        assert self.search.holds([image(name).hash for name in "abcdefgh"]) == [name in self.now for name in "abcdefgh"]
        assert_brute_force(self.search, self.now.values(), 8)


def test_random_edits_match_a_brute_force_model(monkeypatch):
    monkeypatch.setattr(manifest, "INDEX_FROM", 8)
    monkeypatch.setattr(transaction, "MAX_KEYS", 24)
    limits = settings(max_examples=20, stateful_step_count=15, deadline=None, derandomize=True, database=None)
    run_state_machine_as_test(Edits, settings=limits)
