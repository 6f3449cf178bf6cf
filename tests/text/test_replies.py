import pytest
from hypothesis import given
from hypothesis import strategies as st

from memcap_ray.text.replies import caption_in, is_refusal


@pytest.mark.parametrize(
    "reply",
    [
        "A dog's toy.",
        '"A dog\'s toy."',
        "“A dog's toy.”",
        "'A dog's toy.'",
        "\"A dog's toy.",
        "**Caption:** *A dog's toy.*",
        "Sure! Here's a short caption for the image:\n\n> **\"A dog's toy.\"**\n\nLet me know if you want another!",
        "Based on the examples, a fitting title would be: A dog's toy.",
        '"A dog\'s toy."\n\nIt follows the style of your examples.',
        "Here are some options:\n1. A dog's toy.\n2. A ball.",
        '<think>It is a ball: "Ball"?</think>\nA dog\'s toy.',
        "It is a ball.\n</think>\n\n<answer>A dog's toy.</answer>",
        '```json\n{"caption": "A dog\'s toy."}\n```',
        "A dog's\n  toy.\x1b\ud800",
    ],
)
def test_the_caption_is_found(reply):
    assert caption_in(reply) == "A dog's toy."


@pytest.mark.parametrize(
    "caption",
    [
        "Sure Deodorant 150 ml",
        'A sign says "Stop"',
        '"Stop" and "Go"',
        '27" monitor',
        "Findings: the lungs are clear.",
        "Here is a dog: it sleeps.",
        "1.5 litre jug",
        "2024",
    ],
)
def test_a_plain_caption_stays_as_it_is(caption):
    assert caption_in(caption) == caption and not is_refusal(caption)


def test_what_the_house_style_has_is_no_preamble():
    assert caption_in("Title: Red ring", ["Title: Blue ring"]) == "Title: Red ring"
    assert caption_in("“Red ring”", ["“Blue ring”"]) == "“Red ring”"
    assert caption_in("- red\n- round", ["- blue\n- square"]) == "- red\n- round"


def test_reasoning_that_was_cut_off_holds_no_caption():
    assert caption_in("<think>It may be a") == ""


@pytest.mark.parametrize("text", ["I'm sorry, but I can't help with that.", "I am unable to identify people."])
def test_a_refusal_is_known(text):
    assert is_refusal(text) and not is_refusal("I can't believe it's not butter, 500 g")


@given(st.lists(st.sampled_from(['"', "*", "_", "`", "'", "\n", " ", "a", "Caption:", "- ", "{", "\\", "<think>"])))
def test_any_reply_gives_no_more_than_it_had(parts):
    assert len(caption_in("".join(parts))) <= len("".join(parts))
