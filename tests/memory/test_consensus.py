import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memcap_ray.choosing import Ballot, choose
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.memory.consensus import Electorate, vote_weights
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.memory.settings import Consensus, MethodSettings
from memcap_ray.methods.base import Candidate, Proposal, Query
from memcap_ray.methods.copying import Copying
from memcap_ray.text.words import plain_words
from tests.support import similar_image

QUERY = unit(np.ones(3))


def voter(vector, *captions):
    vector = unit(np.array(vector))
    return similar_image(captions, vector, float(vector @ QUERY), str(vector))


def test_copies_of_one_image_do_not_outvote_another():
    weights = vote_weights([*[voter([1, 0.5, 0])] * 9, voter([0, 0.5, 1])])
    assert weights.sum() == pytest.approx(1)
    assert weights[-1] == pytest.approx(0.5, abs=0.05)
    assert vote_weights([voter([1, 1, 1])] * 2) == pytest.approx([0.5, 0.5])


def plain_agreement(candidate, reference):
    ours, theirs, total = plain_words(candidate), plain_words(reference), 0
    for order in (1, 2, 3, 4):
        first, second = (
            Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))
            for words in (ours, theirs)
        )
        if first and second:
            total += sum(first[gram] * second[gram] for gram in first) / (
                math.hypot(*first.values()) * math.hypot(*second.values())
            )
    return total / 4 * math.exp(-((len(ours) - len(theirs)) ** 2) / 72)


TEXTS = st.lists(
    st.lists(st.sampled_from(["a", "Dog", "dog", "runs", ","]), max_size=9).map(" ".join), min_size=1, max_size=3
)


@given(TEXTS, TEXTS, TEXTS)
def test_agreement_equals_a_plain_loop_over_ngrams(candidates, first, second):
    electorate = Electorate([voter([1, 0, 0], *first), voter([0, 1, 0], *second)], np.array([1.2, -0.2]))
    expected = [
        sum(
            weight * np.mean([plain_agreement(text, other) for other in others])
            for weight, others in ((1.2, first), (-0.2, second))
        )
        for text in candidates
    ]
    assert electorate.agreement(candidates) == pytest.approx(expected)


def test_the_vote_weighs_agreement_against_likelihood():
    similar = [voter([1, 0, 0], "a dog runs home"), voter([0, 1, 0], "a dog runs home", "a dog sits")]
    method = Copying(None, None, [Query(None, similar)])
    proposal = Proposal([Candidate("A cat sits.", -0.5), Candidate("A dog runs.", -1.5)])

    def chosen(vote):
        return choose(Ballot(method, method.queries[0], proposal), MethodSettings(consensus=vote), DecodeConfig())

    assert [chosen(vote).winner.text for vote in (None, Consensus(), Consensus(likelihood=1))] == [
        "A cat sits.",
        "A dog runs.",
        "A cat sits.",
    ]
    choice = chosen(Consensus())
    assert choice.vote(choice.winner).first_choice == "A cat sits."
