"""Captioning, explaining and tuning with the nearest-image search."""

import json

import pytest

from memcap_ray import Captioner, inference
from memcap_ray.evaluation.tuning import Tuner
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import KeyRecipe, TuneConfig
from memcap_ray.methods import mixture
from memcap_ray.methods.mixture import Mixing, Mixture
from tests.support import make_bank, split_of


def tokens(caption):
    return [token for word in caption.words for token in word.tokens]


@pytest.mark.parametrize("key", [KeyRecipe(), KeyRecipe(kind="image_aware", context_dims=16)])
def test_over_all_the_images_it_gives_the_whole_banks_captions_and_evidence(model, key, tmp_path, files, cli):
    own_bank = make_bank(model, tmp_path / "bank", key=key)
    captioner = Captioner.load(model.source, own_bank)
    assert cli("memory", "set", own_bank, "--k", 1024, "--temperature", 0.1).code == 0  # no tie at the k-th matters
    whole = captioner.explain(files[:4])
    assert "among the 96 nearest images" in cli("memory", "set", own_bank, "--nearest-images", 96).out
    for ours, theirs in zip(captioner.explain(files[:4]), whole, strict=True):
        assert ours.caption == theirs.caption
        for token, other in zip(tokens(ours), tokens(theirs), strict=True):
            assert (token.p, token.p_memory) == pytest.approx((other.p, other.p_memory), abs=2e-3)
            assert token.neighbours[0].distance == pytest.approx(other.neighbours[0].distance, abs=1e-3)
    assert json.loads(cli("memory", "set", own_bank, "--nearest-images", 0, "--json").out)["nearest_images"] is None


def test_words_come_only_from_an_images_nearest_whatever_its_batch(model, own_bank, files, cli):
    cli("memory", "set", own_bank, "--nearest-images", 3)
    captioner, memory = Captioner.load(model.source, own_bank), Memory.of(model, Bank(own_bank))
    nearest = memory.similar_images(model.encode([model.load_image(file) for file in files]), 3)
    for file, together, similar in zip(files, captioner.explain(files), nearest, strict=True):
        used = {neighbour.image_id for token in tokens(together) for neighbour in token.neighbours}
        assert used and used <= {record.image_id for record in similar}
        assert captioner.caption(file) == together.caption


@pytest.mark.parametrize(
    ("settings", "huge", "tried"),
    [
        ({}, False, {None}),
        ({}, True, {16, 64}),
        ({"nearest_images": [2]}, False, {2}),
    ],
)
def test_tuning_compares_the_searches_by_their_real_captions(model, bank, scenes, monkeypatch, settings, huge, tried):
    monkeypatch.setattr("memcap_ray.memory.bank.manifest.HUGE_FROM", 1 if huge else 10**9)
    memory, split = Memory.of(model, Bank(bank)), split_of(model, scenes, "val", 6)
    tuner, config = (
        Tuner(model, memory, [split]),
        TuneConfig(weights=[0.8], temperatures=[], ks=[], consensus=[], **settings),
    )
    tuner.tune(Mixing(), Mixture.steps(memory, config))
    assert {trial.settings.nearest_images for trial in tuner.trials.values()} == tried
    for trial in tuner.trials.values():
        explained = inference.caption_features(
            model, next(split.features()), tuner.decode, memory.using(trial.settings)
        )
        assert tuner.scorers[0].score([result.caption for result in explained]).mean() == pytest.approx(trial.cider)


def test_tuning_keeps_the_search_that_was_chosen(own_bank, scenes, cli):
    cli("memory", "set", own_bank, "--nearest-images", 2)
    tuned = cli("memory", "tune", own_bank, "--data", scenes.location, "--limit", 2, "--no-vote", "--json")
    assert json.loads(tuned.out)["nearest_images"] == 2


def test_a_batch_is_as_large_as_free_memory_allows(model, bank, pretrained_model, monkeypatch):
    def fitting(model, memory, mixing, spare):
        monkeypatch.setattr(mixture, "_spare_bytes", lambda device: spare)
        return mixture.Mixture.batch_size(model, memory, mixing, inference.decode_config(model), 100)

    memory, cache = Memory.of(model, Bank(bank)), pretrained_model.decoder.cache_bytes(1, 24)
    all_keys = 4 * memory.bank.manifest.word_index.key_width * memory.bank.manifest.counts.entries
    assert fitting(model, memory, Mixing(), 1) == 100
    assert fitting(model, memory, Mixing(nearest_images=1000), 5 * all_keys) == 5
    assert [fitting(pretrained_model, None, Mixing(), spare) for spare in (0, 7 * cache, 10**12)] == [1, 7, 100]
