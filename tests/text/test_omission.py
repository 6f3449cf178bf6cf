from itertools import compress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memcap_ray.text.omission import FALSE, WeighedWord, are_titles, kept_of_sentence, kept_of_title


def weighed(marked):
    """A word ends in ? if it is unsure, ! if false, * if given and | if a sentence may end on it. + joins it."""
    words = []
    for word in marked.split():
        text = word.strip("?!*|+")
        margin = FALSE if "!" in word else -0.3 if "?" in word else 0.2 * text[0].isalnum()
        words.append(WeighedWord(text, margin, given="*" in word, may_end="|" in word, joined=word.startswith("+")))
    return words


def remains(keep, marked):
    words = weighed(marked)
    return " ".join(word.text for word in compress(words, keep(words)))


@pytest.mark.parametrize(
    ("title", "left"),
    [
        ("Rocia? Men Black Sandals", "Men Black Sandals"),
        ("Puma* Men* Flip? +Flops", "Puma Men"),
        ("Men Black & White? Shoes", "Men Black Shoes"),
        ("Men Black and? White Shoes", "Men Black and White Shoes"),
        ("Boys Pack? of 2! T-shirts", "Boys T-shirts"),
        ("Acme? - Steel Kettle , Red?", "Steel Kettle"),
        ("Kettle (Pack of 2)! Red", "Kettle Red"),
        ("Acme? , Kettle?", ""),
    ],
)
def test_a_title_loses_its_unsure_words_and_keeps_no_loose_ends(title, left):
    assert remains(kept_of_title, title) == left


@pytest.mark.parametrize(
    ("sentence", "left"),
    [
        ("A dog runs| through? the snow?| .", "A dog runs ."),
        ("A dog runs through? the snow?| .", "A dog runs through the snow ."),
        ("There is no? fracture| .", "There is no fracture ."),
        ("Cotton? , feels? soft?| .", ""),
        ("It has a 25! year guarantee| .", ""),
        ("Rug* , low? pile? , grey* .", "Rug , grey ."),
        ("Rug* , grey* , handmade? .", "Rug , grey ."),
        ("Carpet? , grey* .", "grey ."),
        ("A big mug (in red| or? blue)? .", "A big mug (in red or blue) ."),
    ],
)
def test_a_sentence_is_only_cut_where_sentences_end_or_dropped_whole(sentence, left):
    assert remains(kept_of_sentence, sentence) == left


WORDS = st.builds(
    WeighedWord,
    st.sampled_from(["Red", "shoe", "of", ",", "(big", "one)"]),
    st.sampled_from([FALSE, -0.2, 0.3]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)


@given(st.lists(WORDS, min_size=1, max_size=8), st.sampled_from([kept_of_title, kept_of_sentence]))
def test_a_given_word_always_stays_and_a_false_one_never(words, keep):
    for word in words:
        word.margin, word.given = (0.0, False) if word.text == "," else (word.margin, word.given)
    for word, stays in zip(words, keep(words), strict=True):
        assert stays if word.given else not (stays and word.margin == FALSE)


@pytest.mark.parametrize(
    ("caption", "is_title"),
    [
        ("Acme Stainless Steel Electric Kettle with Auto Shut-off and Lid", True),
        ("red cotton shirt", True),
        ("a dog runs through the deep snow", False),
        ("Ein Hund läuft durch den tiefen Schnee", False),
        ("一只狗在雪地里奔跑", False),
        ("Rug, grey.", False),
    ],
)
def test_titles_are_told_from_sentences(caption, is_title):
    assert are_titles([caption] * 3) == is_title
