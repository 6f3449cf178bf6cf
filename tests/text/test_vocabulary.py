import pytest

from memcap_ray.text.lexicon import BREAK, END, SPECIAL_TOKENS, UNKNOWN, Vocabulary


@pytest.mark.parametrize(
    "captions",
    [
        ["A dog runs. It is in Paris!", "NASA made part AB-1234.", "The Größe is 3.5 mm.", "A U.S. flag flies."],
        ["a dog runs", "a cat sits. it is black"],
        ["一只猫。它在睡觉。"],
        ["Собака бежит."],
    ],
)
def test_captions_come_back_as_written_after_a_save(captions):
    vocabulary = Vocabulary.model_validate_json(Vocabulary.build(captions).model_dump_json())
    assert [vocabulary.decode(vocabulary.encode(caption)) for caption in captions] == captions


def test_rare_words_are_unknown_but_keep_their_spelling():
    vocabulary = Vocabulary.build(["A dog.", "A cat."], min_count=2, phrases=["black cat"])
    assert vocabulary.words == [*SPECIAL_TOKENS, "a", "cat"]
    pieces = vocabulary.pieces("A Boeing. A CAT.")
    assert [piece.token for piece in pieces] == [4, UNKNOWN, BREAK, 4, 5, END]
    assert vocabulary.render(pieces) == "A Boeing. A CAT."


def test_limits_cut_sentences_and_words():
    vocabulary = Vocabulary.build([text := "A dog runs fast. A cat sits. A bird flies."])
    assert vocabulary.decode(vocabulary.encode(text, max_sentences=2, max_words=2)) == "A dog. A cat."
    assert vocabulary.encode("") == [END] and vocabulary.decode([END]) == ""


def test_extending_keeps_every_old_token():
    old = Vocabulary.build(["A dog."])
    new = old.extended(Vocabulary.build(["a DOG on a runway"]))
    assert new.words == [*old.words, "on", "runway"]
    assert new.decode(new.encode("A runway.")) == "a runway"
