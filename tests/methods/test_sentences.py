"""The sentence method: its score and search against plain loops, its rules, and its place in a bank and in the race."""

import math
import shutil
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memcap_ray import Captioner
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.paragraphs import ParagraphStatistics, sentences_of, stored_sentences
from memcap_ray.methods.mixture import Mixing
from memcap_ray.methods.sentences import ParagraphSearch, Quote, SentencePool, SentenceSettings, paragraph
from memcap_ray.pipeline.memory import all_entrants
from memcap_ray.text.splitting import split_captions
from memcap_ray.text.words import plain_words
from tests import support

ROOMS = [
    "The walls are white. A sofa stands by the window. The floor is bare.",
    "The walls are white. There is a sofa by the window. A rug covers the floor.",
    "The walls are green. A lamp hangs from the ceiling. The floor is bare.",
    "The walls are white. A piano fills one corner.",
]
WEIGHTS = np.array([0.4, 0.3, 0.2, 0.1])


def search_of(captions=ROOMS, weights=WEIGHTS, detail=0.0, background=ROOMS, **config):
    similar = [support.similar_image([text], name=str(number)) for number, text in enumerate(captions)]
    return ParagraphSearch(
        SentencePool(similar, np.array(weights), ParagraphStatistics(background)), detail, DecodeConfig(**config)
    )


def written(search):
    return paragraph(search.quotes(search.best(1)[0][0]))


def ngrams(text, order):
    sentences = [plain_words(sentence) for sentence in text.split(".")]
    return Counter(tuple(words[at : at + order]) for words in sentences for at in range(len(words) - order + 1))


def plain_score(sentences):
    """The module's formula with no news, by loops."""
    total, text = 0.0, " ".join(sentences)
    for order in range(1, 5):

        def vector(text, order=order):
            frequency = Counter(gram for room in ROOMS for gram in ngrams(room, order))
            return {gram: count * math.log(5 / frequency[gram]) for gram, count in ngrams(text, order).items()}

        for room, weight in zip(ROOMS, WEIGHTS, strict=True):
            product = 0.0
            for sentence in sentences:
                is_source = room == next(other for other in ROOMS if sentence in other)
                shared = sum(value * vector(room).get(gram, 0) for gram, value in vector(sentence).items())
                product += shared / 2 if is_source else shared
            cosine = product / (math.hypot(*vector(text).values()) * math.hypot(*vector(room).values()))
            total += weight * cosine * math.exp(-((len(text.split()) - len(room.split())) ** 2) / 72) / 4
    return total


def test_a_wide_beam_equals_an_exhaustive_search_by_the_plain_formula():
    search = search_of()
    rows = range(len(search.rows_S))
    allowed = [
        chosen
        for size in (1, 2, 3)
        for chosen in combinations(rows, size)
        if not any(search.conflicts_SS[pair] for pair in combinations(chosen, 2))
    ]
    expected = {chosen: plain_score([quote.sentence.text for quote in search.quotes(chosen)]) for chosen in allowed}
    assert dict(search.best(1000, beams=1000)) == pytest.approx(expected, rel=1e-4)
    assert search.best(1)[0][0] == max(expected, key=expected.get)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.lists(st.text("Ab3猫 .。,'\"-(!", max_size=24), min_size=1, max_size=2), min_size=1, max_size=3))
def test_the_stored_sentences_are_those_of_the_captions(examples):
    stored, caption_S = stored_sentences(list(map(split_captions, examples)))
    captions = [caption for example in examples for caption in example]
    expected = [(row, sentence) for row, caption in enumerate(captions) for sentence in sentences_of(caption)]
    assert caption_S.tolist() == [row for row, _ in expected]
    assert list(map(len, stored)) == [len(sentence.words) for _, sentence in expected]


def test_no_paragraph_says_a_thing_twice_or_gives_it_two_states():
    search = search_of(detail=5)
    for chosen, _ in search.best(1000, beams=1000):
        words = Counter(plain_words(paragraph(search.quotes(chosen))))
        assert max(words["walls"], words["sofa"], words["floor"]) <= 1


def test_phrases_that_the_bank_never_joins_conflict_though_they_share_no_word():
    usage = ParagraphStatistics(["Nobody is home. Rain falls."] * 100 + ["Guests crowd the hall. Rain falls."] * 100)
    conflicts_SS = usage.conflicts(sentences_of("Nobody is home. Guests crowd the hall. Rain falls."))
    assert conflicts_SS[0, 1] and not conflicts_SS[0, 2] and not conflicts_SS[1, 2]


def test_detail_adds_what_is_commoner_near_this_image_than_in_the_bank():
    usual, rare = "The walls are white. The floor is bare.", "The walls are white. A piano fills one corner."
    bank = {"captions": [usual] * 8 + [rare] * 2, "weights": [0.1] * 10, "background": [usual] * 98 + [rare] * 2}
    assert written(search_of(**bank)) == usual
    assert "piano" in written(search_of(**bank, detail=5))
    assert "piano" not in written(search_of(**bank | {"background": bank["captions"]}, detail=5))


def test_the_rules_choose_whole_sentences():
    assert "sofa" in written(search_of())
    text = written(search_of(ban=["sofa"], require=["piano"], max_sentences=2))
    assert "A piano fills one corner." in text and "sofa" not in text and text.count(".") == 2
    assert len(written(search_of(max_tokens=6)).split()) < 6


@pytest.mark.parametrize(
    ("captions", "joined"),
    [
        (["It rains. A dog waits", "The door is shut."], "A dog waits. The door is shut."),
        (["下雨。狗在等", "门关着。"], "狗在等。门关着。"),
    ],
)
def test_a_sentence_with_no_stop_gets_one(captions, joined):
    assert paragraph([Quote(sentences_of(text)[-1], None, text) for text in captions]) == joined


@pytest.fixture(scope="module")
def sentence_bank(imap_model, tmp_path_factory):
    return support.make_bank(imap_model, tmp_path_factory.mktemp("sentences") / "memory", mixing=SentenceSettings())


def test_each_sentence_is_an_examples_own_and_its_evidence_says_whose(sentence_bank, paragraphs):
    captioner, files = Captioner.load(memory=sentence_bank), [example.image for example in paragraphs.examples("test")]
    captions = {image.id: image.captions[0] for image in Bank(sentence_bank).images()}
    explained = captioner.explain(files)
    assert [answer.caption for answer in explained] == [captioner.caption(file) for file in files]
    for answer in explained:
        assert plain_words(" ".join(word.word for word in answer.words)) == plain_words(answer.caption)
        for word in answer.words:
            [source] = word.tokens[0].neighbours
            assert sentences_of(answer.caption)[word.sentence].text in captions[source.image_id]


def test_an_example_that_is_added_teaches_its_sentence_to_a_lookalike(sentence_bank, paragraphs, tmp_path):
    captioner = Captioner.load(memory=shutil.copytree(sentence_bank.path, tmp_path / "memory"))
    file = next(paragraphs.examples("test")).image
    captioner.add([file], [["A kite flies overhead. Nothing else moves."]])
    lookalike = captioner.explain(support.shifted(file))
    assert "A kite flies overhead." in lookalike.caption and not lookalike.pinned


def test_it_is_raced_on_paragraphs_and_not_on_sentences(imap_model, sentence_bank, model, bank):
    def raced(model, bank):
        return {entrant.settings.METHOD for entrant in all_entrants(model, Bank(bank), Mixing())}

    assert raced(imap_model, sentence_bank) - raced(model, bank) == {"sentences"}
