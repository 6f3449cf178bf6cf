import shutil

import numpy as np
import pytest
import torch

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.search import beam_search
from memcap_ray.inference import caption_features
from memcap_ray.memory.bank.removing import remove
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.entries import transform_of
from memcap_ray.memory.keys import KeyTransform
from memcap_ray.memory.mixing import MemoryDecoder
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.retrievers import DeviceRetriever, ShardRetriever
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.methods.mixture import Mixing
from memcap_ray.text.lexicon import START
from tests.support import entries_of, make_bank, split_of

CONFIG = DecodeConfig(max_tokens=32)


def mixed(model, memory, features, **settings):
    search = ShardRetriever(memory.datastore).open(model.regions(features).image_BG, len(model.vocabulary))
    return MemoryDecoder(model.decoder, search, transform_of(memory.bank), Mixing(**settings))


@pytest.fixture(scope="module")
def memory(model, bank):
    return Memory.of(model, Bank(bank))


@pytest.fixture(scope="module")
def features(model, scenes):
    return next(split_of(model, scenes).features())


@torch.no_grad()
def test_a_step_equals_the_papers_formula_over_every_key(model, scenes, memory, features):
    regions, entries = model.regions(features), entries_of(model, memory.bank, scenes).word_keys
    first = torch.full((len(features),), START)
    alone = model.decoder.step(model.decoder.start(regions), first)
    keys = entries.keys_ND.astype(np.float32) + transform_of(memory.bank).mean_H
    distances = np.square(alone.context_RH.numpy()[:, None] - keys).sum(2) / transform_of(memory.bank).scale
    expected = 0.6 * alone.log_probs_RV.exp().numpy()
    for row in range(len(features)):
        nearest = distances[row].argsort()[:9]  # an image's three captions share their first key
        odds = np.exp(-distances[row, nearest] / 2)
        np.add.at(expected[row], entries.tokens_N[nearest], 0.4 * odds / odds.sum())

    decoder = mixed(model, memory, features, k=9, temperature=2, weight=0.4)
    np.testing.assert_allclose(decoder.step(decoder.start(regions), first).log_probs_RV.exp(), expected, atol=1e-4)


def test_weight_0_equals_no_memory(model, memory, features):
    regions = model.regions(features)
    ours, theirs = (
        beam_search(decoder, regions, CONFIG) for decoder in (mixed(model, memory, features, weight=0), model.decoder)
    )
    assert [hypothesis.tokens for hypothesis in ours] == [hypothesis.tokens for hypothesis in theirs]


@pytest.mark.parametrize("mixing", [Mixing(k=8, weight=0.5), Mixing(k=5, weight=1), Mixing(weight=0)])
@pytest.mark.parametrize("kind", ["model", "imap_model"])
def test_the_evidence_recomputes_the_probability_used(kind, mixing, request, tmp_path):
    model = request.getfixturevalue(kind)
    dataset = request.getfixturevalue("scenes" if kind == "model" else "paragraphs")
    memory = Memory.of(model, Bank(make_bank(model, tmp_path, mixing=mixing)))
    features, texts = (
        next(split_of(model, dataset).features(3)),
        {example.id: example.captions for example in dataset.examples()},
    )
    explained = caption_features(model, features, CONFIG, memory, evidence=True)
    assert [result.caption for result in explained] == [
        result.caption for result in caption_features(model, features, CONFIG, memory)
    ]
    for caption in explained:
        assert [word.word.lower() for word in caption.words] == caption.caption.lower().replace(".", "").split()
        for token in (token for word in caption.words + caption.ends for token in word.tokens):
            odds = [np.exp(-neighbour.distance / token.temperature) for neighbour in token.neighbours]
            recalled = sum(
                odd / sum(odds)
                for odd, neighbour in zip(odds, token.neighbours, strict=True)
                if neighbour.token == token.token
            )
            assert len(odds) == (mixing.k if mixing.weight else 0)
            assert token.p_memory == pytest.approx(recalled, abs=1e-5)
            assert token.p == pytest.approx(token.weight * recalled + (1 - token.weight) * token.p_model, abs=1e-5)
            for cited in token.neighbours:
                assert cited.caption in texts[cited.image_id]
                assert model.vocabulary.pieces(cited.caption)[cited.position].spelling.lower() == cited.token


@pytest.mark.parametrize(
    "recipe", [KeyRecipe(), KeyRecipe(context_dims=16), KeyRecipe(kind="image_aware", context_dims=16)]
)
@pytest.mark.parametrize("nearest_images", [None, 8])
def test_decoding_a_remembered_caption_makes_the_keys_that_were_stored(model, scenes, recipe, nearest_images, tmp_path):
    memory = Memory.of(model, Bank(make_bank(model, tmp_path, key=recipe)))
    features = next(split_of(model, scenes, "train").features(4))
    memory = memory.using(Mixing(k=1, weight=1, nearest_images=nearest_images))
    for caption, example in zip(
        caption_features(model, features, CONFIG, memory, True, own_captions=False),
        scenes.examples("train"),
        strict=False,
    ):
        assert caption.caption in example.captions
        assert max(word.tokens[0].neighbours[0].distance for word in caption.words) < 1e-3


def test_the_hash_of_the_last_words_is_the_one_that_stored_banks_have():
    transform = KeyTransform(KeyRecipe(kind="image_aware", words_weight=1), np.zeros(1, np.float32), None, 66, 1.0)
    key = transform.of_arrays(np.ones((1, 1)), np.ones((1, 1)), np.array([[7, -12345, 0]]))[0, 2:]
    state, total = 0, np.zeros(64)
    for token in (7, -12345, 0):
        state = (state + token + 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
        total += [1 if bit == "1" else -1 for byte in state.to_bytes(8, "little") for bit in f"{byte:08b}"]
    np.testing.assert_allclose(key, total / 192**0.5, atol=1e-6)


def test_keys_on_the_device_give_the_shards_captions_and_evidence(model, bank, features, scenes, tmp_path):
    folder = shutil.copytree(bank.path, tmp_path / "bank")
    remove(folder, [example.id for example in scenes.examples("train")][:40])
    whole = Mixing(k=9, weight=0.5)  # an image's three captions share their first key
    memory = Memory.of(model, Bank(folder)).using(whole)
    host = caption_features(model, features, CONFIG, memory, evidence=True)
    memory.datastore.retrievers[model.device] = DeviceRetriever.upload(memory.datastore.local_blocks(), model.device)
    device = caption_features(model, features, CONFIG, memory, evidence=True)
    assert [result.caption for result in device] == [result.caption for result in host]
    nearest = [[result.words[-1].tokens[0].neighbours[0] for result in captions] for captions in (host, device)]
    assert [(neighbour.image_id, neighbour.distance) for neighbour in nearest[1]] == [
        (neighbour.image_id, pytest.approx(neighbour.distance, abs=1e-3)) for neighbour in nearest[0]
    ]
