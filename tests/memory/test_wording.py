"""The set expressions among some examples' words."""

import numpy as np

from memcap_ray.memory.bank.examples import Kind
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.memory.wording import Wording
from memcap_ray.text.splitting import split_captions, word_number


def example(caption):
    split = split_captions([caption], None, {})
    return SimilarImage("shop", caption, [caption], 1.0, Kind.EXAMPLE, np.ones(2), split, {}, caption)


def test_a_name_holds_together_across_a_common_word():
    captions = ["Gini and Jony Red Top", "Gini and Jony Blue Cap", "Red and Blue Top", "Tan and Red Cap", "Top and Cap"]
    pairs = Wording(list(map(example, captions))).fixed_pairs
    assert pairs == {tuple(map(word_number, pair)) for pair in [("Gini", "and"), ("and", "Jony")]}
