from dataclasses import replace

import numpy as np
import pytest

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.inference import caption_features
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.consensus import agreement, elect, vote_weights
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage, unit
from memcap_ray.memory.settings import Consensus, Mixing
from tests.support import make_bank, make_scenes, split_of

QUERY = unit(np.ones(3))


def voter(vector, *captions):
    vector = unit(np.array(vector))
    return SimilarImage("set", str(vector), list(captions), float(vector @ QUERY), vector=vector)


def test_copies_of_one_image_do_not_outvote_another():
    weights = vote_weights([*[voter([1, 0.5, 0])] * 9, voter([0, 0.5, 1])])
    assert weights.sum() == pytest.approx(1)
    assert weights[-1] == pytest.approx(0.5, abs=0.05)
    assert vote_weights([voter([1, 1, 1])] * 2) == pytest.approx([0.5, 0.5])


def test_agreement_is_the_mean_cosine_of_four_orders_of_ngrams():
    similar = [voter([1, 0, 0], "A dog runs home."), voter([0, 1, 0], "no word alike here", "a dog runs away")]
    shared = (3 / 4 + 2 / 3 + 1 / 2 + 0) / 4
    found = agreement(["a dog runs home", "cats"], similar, np.array([0.6, 0.4]))
    assert found == pytest.approx([0.6 + 0.2 * shared, 0])


def test_the_vote_weighs_agreement_against_likelihood_and_marks_a_quotation():
    similar = [voter([1, 0, 0], "a dog runs home"), voter([0, 1, 0], "a dog runs home", "a dog sits")]
    found = [("A cat sits.", -0.5), ("A dog runs.", -1.5)]
    assert elect(found, similar, Consensus(), [])[0] == "A dog runs."
    assert elect(found, similar, Consensus(likelihood=1), [])[0] == "A cat sits."
    text, vote = elect(found, similar, Consensus(), ["A dog runs home."])
    assert (text, vote.quoted, vote.first_choice) == ("A dog runs home.", True, "A cat sits.")
    assert not elect(found, similar, Consensus(), ["a dog runs"])[1].quoted


def test_a_quoted_caption_has_evidence_and_obeys_the_limits(model, tmp_path):
    stars = make_scenes(tmp_path / "stars", "stars", train=12, val=0, test=0, max_objects=1, required_shape="star")
    mixing = Mixing(k=4, weight=0.05, consensus=Consensus(images=1, beams=2, quotes=1))
    memory = Memory.of(model, Bank(make_bank(model, tmp_path / "bank", dataset=stars, mixing=mixing)))
    split, config = split_of(model, stars, "train"), DecodeConfig(max_tokens=32)
    features = [replace(image, hash=None, source=None) for image in next(split.features(3))]  # not known as its own
    explained = caption_features(model, features, config, memory, evidence=True)
    assert [one.caption for one in caption_features(model, features, config, memory)] == [c.caption for c in explained]
    for caption, example in zip(explained, split.examples, strict=False):
        assert caption.caption in example.captions
        assert caption.consensus.quoted and caption.consensus.voters[0].image_id == example.id
        [star] = next(word.tokens for word in caption.words if word.word == "star")
        assert (star.p_model, star.p) == (0, pytest.approx(0.05 * star.p_memory))

    assert len(caption_features(model, features, DecodeConfig(max_tokens=3), memory)[0].caption.split()) == 3
    off = replace(memory, mixing=mixing.model_copy(update={"weight": 0}))
    assert caption_features(model, features, config, off) == caption_features(model, features, config)
