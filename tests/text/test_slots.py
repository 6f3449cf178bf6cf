import pytest
from hypothesis import given
from hypothesis import strategies as st

from memcap_ray.text.slots import find_slots
from memcap_ray.text.typed import TypedCaption


def said(caption, **facts):
    typed = TypedCaption(caption)
    return {name: typed.text_of(span) for name, span in find_slots(typed.words, facts).items()}


@pytest.mark.parametrize(
    ("caption", "value", "form"),
    [
        ("Acme Men's Black Shoes", "Men", "Men's"),
        ("Acme Boy's Top", "Boys", "Boy's"),
        ("Acme Red T-shirt", "Tshirts", "T-shirt"),
        ("Vase/bowl, set of 3, clear glass.", "Vase/bowl, set of 3", "Vase/bowl, set of 3"),
        ("Ein schwarzer Schuh", "Schwarz", "schwarzer"),
        ("Falda ROJA", "rojo", "ROJA"),
        ("一双红色的鞋", "红色", "红色"),
        ("Acme Tank Top Tan", "Tan", "Tan"),
        ("Acme Women Shoes", "Men", None),
        ("Tablets 2000 mg", "200", None),
        ("Model A12", "A1", None),
    ],
)
def test_a_value_is_found_in_its_forms_and_not_inside_other_words(caption, value, form):
    assert said(caption, fact=value).get("fact") == form


def test_the_longer_value_has_the_first_claim():
    assert said("Red Tape Men Red Shoes", brand="Red Tape", colour="Red") == {"brand": "Red Tape", "colour": "Red"}
    slots = find_slots(["Red", "Tape", "Men", "Red", "Shoes"], {"colour": "Red", "brand": "Red Tape"})
    assert slots["colour"] == range(3, 4)


@given(st.text("ab.,-() 红\n", max_size=30))
def test_a_caption_that_is_not_edited_stays_as_it_was_typed(text):
    assert TypedCaption(text).edited({})[0] == text.strip()


@pytest.mark.parametrize(
    ("changes", "edited"),
    [
        ({range(1): ""}, ", low pile, grey."),
        ({range(1, 4): ""}, "Rug, grey."),
        ({range(5, 6): "dark blue"}, "Rug, low pile, dark blue."),
        ({range(0): "Acme"}, "Acme Rug, low pile, grey."),
        ({range(6, 6): ", round"}, "Rug, low pile, grey, round."),
    ],
)
def test_an_edit_keeps_the_other_words_spacing_and_says_where_it_is(changes, edited):
    text, places = TypedCaption("Rug, low pile, grey.").edited(changes)
    assert text == edited
    assert {span: text[place.start : place.stop] for span, place in places.items()} == changes
