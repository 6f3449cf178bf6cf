import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocoevalcap.cider.cider import Cider as CocoCider
from sacreeos.metric.cider_d import CiderD as SacreCiderD

from memcap_ray.metrics.cider import Cider, CiderD, _stable_order, cider


def images(vocabulary):
    sentence = st.lists(st.integers(0, vocabulary), max_size=14)
    return st.lists(st.tuples(sentence, st.lists(sentence, min_size=1, max_size=4)), min_size=1, max_size=6)


def text(tokens):
    return " ".join(map(str, tokens))


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(corpus=images(3), scored=images(5))
def test_reward_equals_sacreeos_even_for_words_outside_the_corpus(corpus, scored):
    corpus = [references for _, references in corpus]
    hypotheses, references = zip(*scored, strict=True)
    oracle = SacreCiderD(corpus_refss=[list(map(text, group)) for group in corpus])
    _, expected = oracle.compute(list(map(text, hypotheses)), [list(map(text, group)) for group in references])
    np.testing.assert_allclose(CiderD(iter(corpus)).score(hypotheses, references), expected, atol=1e-9)


def test_captions_score_as_in_pycocoevalcap():
    captions = ["A dog runs on the grass.", "Two men, riding bikes", "", "a a a a red bus"]
    references = [
        ["a dog runs on grass", "the brown dog runs on the grass"],
        ["two men riding bikes on a road"],
        ["a cat"],
        ["a red bus", "a bus on a road", "the red bus stops"],
    ]
    plain = ["a dog runs on the grass", "two men riding bikes", "", "a a a a red bus"]
    _, expected = CocoCider().compute_score(dict(enumerate(references)), {i: [text] for i, text in enumerate(plain)})
    assert expected[0] > 1
    np.testing.assert_allclose(cider(captions, references), 100 * expected)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(Cider(references))).score(captions), 100 * expected)


def test_shared_references_score_as_copies_do():
    rng = np.random.default_rng(0)
    corpus = [rng.integers(0, 6, (3, 9)).tolist() for _ in range(5)]
    hypotheses = rng.integers(0, 7, (8, 9)).tolist()
    shared = [corpus[image] for image in (0, 0, 0, 1, 1, 0, 4, 4)]
    metric = CiderD(corpus)
    alone = [metric.score([hypothesis], [group])[0] for hypothesis, group in zip(hypotheses, shared, strict=True)]
    np.testing.assert_allclose(metric.score(hypotheses, shared), alone)


def test_mismatched_input_is_refused():
    metric = CiderD([[["a"]], [["b"]]])
    assert metric.score([], []).shape == (0,)
    with pytest.raises(ValueError, match="2 hypotheses"):
        metric.score([["a"], ["b"]], [[["a"]]])
    with pytest.raises(ValueError, match="at least one reference"):
        metric.score([["a"]], [[]])


@pytest.mark.parametrize("scale", [1, 2**58])
def test_the_fast_sort_is_a_stable_one_however_large_the_keys(scale):
    values = np.random.default_rng(0).integers(0, 9, 200) * scale
    assert _stable_order(values).tolist() == sorted(range(200), key=values.__getitem__)
