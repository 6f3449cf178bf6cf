import pytest
from hypothesis import given
from hypothesis import strategies as st

from memcap_ray.text.lexicon import BREAK, END, SPECIAL_TOKENS, UNKNOWN, OpenVocabulary, Vocabulary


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


@pytest.mark.parametrize(
    "caption",
    [
        "A 12 oz. bottle at 5×3 cm, ~2 kg (±0.5).",
        "It reads: @memcap, a@b.org and www.example.org/x?y=1!",
        "C# and A+ cost 50€, or € 5 each.",
        "Un panneau « ouvert » à gauche !",
        "T恤和 USB 线，在 3 号桌上。",
    ],
)
def test_spacing_and_symbols_come_back_as_typed(caption):
    for vocabulary in Vocabulary.build([caption]), OpenVocabulary():
        assert vocabulary.render(vocabulary.pieces(caption)) == caption


@given(st.text("Aé3猫 '\"-(+/%€", min_size=1, max_size=20))
def test_any_text_is_spaced_as_typed(text):
    assert OpenVocabulary().render(OpenVocabulary().pieces(text)) == " ".join(text.split())


def test_a_tokenised_corpus_is_still_tidied():
    vocabulary = Vocabulary.build([text := 'A sign , which says " stop " .'])
    assert vocabulary.render(vocabulary.pieces(text)) == 'A sign, which says "stop".'


def test_only_turkish_has_a_dotless_i():
    english = Vocabulary.build(["It is in İzmir.", "I sit.", "It rains.", "In a park."])
    assert english.decode(english.encode("it is i")) == "It is i."
    turkish = Vocabulary.build(["KIRMIZI bir kır evi.", "Bir kırmızı kir.", "Işık var."])
    assert turkish.decode(turkish.encode("ışık KIRMIZI kır kir")) == "Işık kırmızı kır kir."
