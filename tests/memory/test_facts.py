import numpy as np
import pytest

from memcap_ray import InputError
from memcap_ray.memory.consensus import Electorate
from memcap_ray.memory.facts import GivenFacts, checked_facts, known_facts
from memcap_ray.memory.settings import Fact
from memcap_ray.memory.steering import steered
from memcap_ray.text.splitting import term_numbers
from tests.support import similar_image

FACTS = [Fact(name="brand", share=1, weight=0.15), Fact(name="gender", share=1), Fact(name="colour", share=1)]
TITLES = [
    ("Red Tape Men's Terra Navy Blue Shoes", "Red Tape", "Men", "Navy Blue"),
    ("ACME Women's Black Heels", "Acme", "Women", "Black"),
    ("ACME Men's Blue Shoes", "Acme", "Men", "Blue"),
]
SHOP = [
    similar_image(
        [title], similarity=0.9 - row / 100, facts=dict(zip(("brand", "gender", "colour"), values, strict=True))
    )
    for row, (title, *values) in enumerate(TITLES)
]
LISTINGS = [
    similar_image([f"{kind}, {colour.lower()}. Fits any shelf."], facts={"type": kind, "colour": colour})
    for kind, colour in (("Box with lid", "Dark grey"), ("Shelf", "White"), ("Rug", "Red"))
]


def shop(**values):
    return GivenFacts(values, FACTS, SHOP)


def listings(**values):
    return GivenFacts(values, [Fact(name="type", share=1), Fact(name="colour", share=1)], LISTINGS)


def test_a_value_is_written_as_the_examples_write_it_or_their_other_values():
    assert shop(brand="acme", gender="Men", colour="olive green").spellings == {
        "brand": "ACME",
        "gender": "Men's",
        "colour": "Olive Green",
    }
    assert shop(gender="Children").spellings == {"gender": "Children's"}
    assert listings(type="LED lamp", colour="Light blue").spellings == {"type": "LED lamp", "colour": "light blue"}


def test_the_given_values_take_the_place_of_others():
    facts = shop(brand="Zeta & Co", gender="Women", colour="Pink")
    assert facts.put_in_place(TITLES[0][0]) == "Zeta & Co Women's Terra Pink Shoes"
    assert listings(type="Vase").put_in_place("Box with lid, white.") == "Vase, white."


def test_another_value_contradicts_only_if_its_words_are_used_for_little_else():
    assert shop(colour="Pink").contradictions("ACME Pink Black Heels") == [range(2, 3)]
    assert shop(colour="Navy Blue").contradictions("ACME Navy Blue Shoes Blue") == []
    assert listings(type="Rug").contradictions("Rug, red. Fits any shelf.") == []


def test_a_word_that_only_another_brand_has_is_that_brands():
    assert shop(brand="Acme").belongs_to_another(SHOP[:1])
    assert not shop(brand="Acme").belongs_to_another([SHOP[0], SHOP[2]])
    assert not shop(brand="Red Tape").belongs_to_another(SHOP[:1])


def test_a_missing_fact_is_offered_after_the_mark_that_the_examples_use():
    assert "Rug, green. Fits any shelf." in listings(type="Rug", colour="Green").with_inserted(
        "Rug. Fits any shelf.", "colour"
    )


@pytest.mark.parametrize(
    "values", [{"brand": "Zeta and Co"}, {"brand": "Zeta", "gender": "Women", "colour": "Dark Red"}]
)
def test_the_voters_read_as_their_captions_would_with_the_given_values(values):
    facts = shop(**values)
    rewritten = []
    for title, *own in TITLES:
        for name, value in zip(("brand", "gender", "colour"), own, strict=True):
            said = {"Acme": "ACME", "Men": "Men's", "Women": "Women's"}.get(value, value)
            title = title.replace(said, facts.spellings[name], 1) if name in values else title
        rewritten.append(title)
    np.testing.assert_array_equal(Electorate(SHOP, np.ones(3), None, facts).terms_M, term_numbers(rewritten, None))


def test_an_example_that_shares_a_steering_fact_comes_first():
    nearest = steered(SHOP, {"brand": "acme", "colour": "Blue"}, FACTS, 2)
    assert [image.captions[0] for image in nearest] == [TITLES[1][0], TITLES[2][0]]
    assert nearest[0].similarity == pytest.approx((0.89 + 0.15) / 1.15)
    assert nearest[0].point @ nearest[1].point == pytest.approx(1)


def test_a_tables_columns_are_matched_by_name_and_empty_cells_say_nothing():
    row = {"Brand ": "Acme", "COLOUR": "N/A", "gender": "-", "cost": "3.20"}
    assert known_facts(row, FACTS) == {"brand": "Acme"}
    assert checked_facts({"brand": 7, "colour": None, "gender": float("nan")}, FACTS) == {"brand": "7"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"color": "Red"}, "no fact 'color': its facts are"),
        ({"brand": ["Acme"]}, "text or a number"),
        ({"brand": "x" * 501}, "more than 500"),
        ({"brand": "a\0b"}, "control character"),
    ],
)
def test_a_fact_that_cannot_be_used_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        checked_facts(given, FACTS)
