import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memcap_ray.text.words import join, plain_words, sentences, words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Part AB-1234, 3.5 mm", "Part|AB-1234|,|3.5|mm"),
        ("The dog 's ball is n't red .", "The|dog's|ball|isn't|red|."),
        ("1,000 km/h at 10:30", "1,000|km/h|at|10:30"),
        ("Gro\u0308ße", "Größe"),
        ("一只猫。", "一|只|猫|。"),
        ("एक बिल्ली", "एक|बिल्ली"),
        ("A U.S. flag", "A|U.S.|flag"),
    ],
)
def test_words(text, expected):
    assert words(text) == expected.split("|")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog. It runs! Why?", ["A dog", "It runs !", "Why ?"]),
        ("It is 3.5 mm.Next one ...", ["It is 3.5 mm", "Next one"]),
        ("It is in the U.S. A flag flies.", ["It is in the U.S", "A flag flies"]),
        ('It says "stop." "Go" is gone (I think.)', ['It says " stop "', '" Go " is gone ( I think )']),
        (" . ! ", []),
    ],
)
def test_sentences(text, expected):
    assert [" ".join(sentence) for sentence in sentences(text)] == expected


def test_plain_words():
    assert plain_words('A "Red" dog, 3.5 kg.') == ["a", "red", "dog", "3.5", "kg"]


@pytest.mark.parametrize(
    "text", ['A sign (red) says "stop", twice.', "It is $5, or 10% off!", "The dogs' bowls", "一只猫，在AB-12上。"]
)
def test_join_restores_well_spaced_text(text):
    assert join(words(text)) == text


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.text("aBé3猫 .,'\"-(!\n", max_size=30))
def test_only_spaces_are_lost(text):
    assert "".join(join(words(text)).split()) == "".join(text.split())
