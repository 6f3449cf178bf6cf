import pytest

from memcap_ray import Captioner, InputError
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.constraints import Constraints
from memcap_ray.decoding.search import ranked_beams
from memcap_ray.text.lexicon import SPECIAL_TOKENS, Vocabulary
from memcap_ray.text.words import has_phrase, plain_words
from tests.decoding.test_search import Table, every_caption, images, next_words

LEXICON = Vocabulary(words=[*SPECIAL_TOKENS, "a", "b"], capitals=False, final_stop=False)


@pytest.mark.parametrize(
    "wanted", [{"prefix": "b"}, {"ban": "a"}, {"ban": "a b"}, {"require": "b a"}, {"require": ["a", "b"], "ban": "b b"}]
)
def test_a_wide_beam_equals_exhaustive_search_of_the_allowed_captions(wanted):
    # With required words, length must not thin out their cost, whatever the penalty.
    config = DecodeConfig(beam=64, max_tokens=7, max_sentences=None, length_penalty=int("require" in wanted), **wanted)
    constraints = Constraints(config, LEXICON, lambda piece: piece.token)

    def allowed(tokens):
        text = " ".join(LEXICON.words[token] for token in tokens)
        return (
            text.startswith(config.prefix or "")
            and all(f" {phrase} " in f" {text}" for phrase in config.require or ())
            and not any(f" {phrase} " in f" {text}" for phrase in config.ban or ())
        )

    def score(image, tokens):
        return sum(next_words(image, tokens[:at])[token] for at, token in enumerate(tokens))

    for image, hypotheses in enumerate(ranked_beams(Table(), images(*range(4)), config, constraints)):
        best = max(filter(allowed, every_caption(7)), key=lambda tokens: score(image, tokens))
        assert tuple(hypotheses[0].tokens) == best


@pytest.fixture(params=["lstm", "lstm and bank", "imap", "pretrained", "ngram"])
def captioner(request):
    model = request.getfixturevalue({"lstm": "model"}.get(kind := request.param.split()[0], f"{kind}_model"))
    bank = {"lstm and bank": "bank", "ngram": "ngram_bank"}.get(request.param)
    return Captioner.load(model.location, bank and request.getfixturevalue(bank))


@pytest.mark.parametrize("search", [{}, {"sample": True, "seed": 1}])
def test_every_model_keeps_a_prefix_and_required_words_that_it_never_saw(captioner, files, search):
    explained = captioner.explain(files[:3], prefix="McKay's Nº5:", require=["SKU-77", "red"], max_tokens=48, **search)
    for result in explained:
        assert result.caption.startswith("McKay's Nº5:")
        assert "SKU-77" in result.caption
        assert has_phrase(result.caption, "red")
        assert 0 <= result.confidence <= 1


def test_a_prefixs_capitals_stay_in_the_prefix(captioner, files):
    for file, usual in zip(files[:3], captioner.caption(files[:3]), strict=True):
        shouted = " ".join(word for word in plain_words(usual)[-2:] if word.isascii() and word.isalpha()).upper()
        rest = captioner.caption(file, prefix=f"Lot {shouted}").removeprefix(f"Lot {shouted}")
        assert not any(word in rest for word in shouted.split() if len(word) > 1)


def test_a_prefix_may_hold_a_joiner(captioner, files):
    assert captioner.caption(files[0], prefix="کفش\u200cها").startswith("کفش\u200cها")


def test_every_model_avoids_banned_words_in_any_case(captioner, files):
    usual = {word for text in captioner.caption(files[:3]) for word in plain_words(text) if word.isprintable()}
    banned = [word.upper() for word in sorted(usual)[:4]]
    assert banned
    assert not any(has_phrase(text, word) for text in captioner.caption(files[:3], ban=banned) for word in banned)


def test_a_caption_ends_where_the_ngram_model_has_only_banned_words_left(ngram_model, ngram_bank, scenes, files):
    banned = {word for example in scenes.examples("train") for text in example.captions for word in plain_words(text)}
    captioner = Captioner.load(ngram_model.location, ngram_bank)
    assert plain_words(captioner.caption(files[0], prefix="Acme", ban=sorted(banned))) == ["acme"]


def test_a_correction_answers_only_if_it_meets_the_constraints(model, own_bank, files):
    captioner = Captioner.load(model.location, own_bank)
    captioner.correct(files[0], "Acme part on sale.")
    assert captioner.caption(files[0], prefix="Acme") == "Acme part on sale."
    assert captioner.caption(files[0], prefix="ACME", require="Sale") == "Acme part on sale."
    assert "sale" not in captioner.caption(files[0], ban="sale")


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"prefix": "Red shoe", "ban": "red"}, "'red' is banned, but 'Red shoe' is asked for"),
        ({"require": "..."}, "must be printable words"),
        ({"require": list("abcdefghi")}, "at most 8"),
        ({"prefix": "one two three", "max_tokens": 3}, "take 3 tokens, and max_tokens is 3"),
    ],
)
def test_constraints_that_cannot_be_met_are_refused(model, files, wanted, message):
    with pytest.raises(InputError, match=message):
        Captioner.load(model.location).caption(files[0], **wanted)
