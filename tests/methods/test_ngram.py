import json
import shutil
from itertools import pairwise

import numpy as np
import pytest

from memcap_ray import Captioner, InputError
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.memory.settings import Calibration
from memcap_ray.memory.word_vectors import WordVectors
from memcap_ray.methods.ngram_model import Neighbourhood, Ngram, argmax_by_run
from memcap_ray.pipeline.memory import stored_settings
from memcap_ray.text.lexicon import END, START
from memcap_ray.text.splitting import word_number
from memcap_ray.text.words import plain_words, sentences, words
from tests.methods.ngram_reference import next_word_probabilities
from tests.support import change_settings, copy_of, similar_image, split_of

MEANINGS = {
    "Puma": {"brand": 1, "puma": 1},
    "Nike": {"brand": 1, "nike": 1},
    "Black": {"colour": 1, "black": 1},
    "Red": {"colour": 1, "red": 1},
    "Shoes": {"type": 1, "shoe": 1},
    "Cap": {"type": 1, "cap": 1},
}
AXES = sorted({axis for meaning in MEANINGS.values() for axis in meaning})


def vector(text):
    return np.array([sum(MEANINGS[word].get(axis, 0) for word in text.split()) for axis in AXES], np.float32)


def next_words(model, said):
    """The probability of each word that may follow, by its number."""
    numbers = [model.numbers[token] for token in [*map(word_number, reversed(said)), START, START, START]]
    words, probabilities, _ = model.next_words(np.array([numbers]), k=100, temperature=1)
    return {int(model.stored_U[word]): p for word, p in zip(words[0], probabilities[0], strict=True) if p}


def greedy(shown, titles, settings):
    """Caption an image whose vector is that of the words `shown`, from examples that show just what they say."""
    image_G, spellings = unit(vector(shown)), {word_number(word): word for title in titles for word in title.split()}
    similar = [similar_image([title], unit(vector(title)), float(unit(vector(title)) @ image_G)) for title in titles]
    vectors = {number: vector(word) for number, word in spellings.items()}
    model, said = Neighbourhood(image_G, similar, WordVectors(vectors, len(AXES)), [], settings), []
    while (token := next(iter(next_words(model, said)))) != END:
        said.append(spellings[token])
    return " ".join(said)


def test_a_title_is_put_together_from_words_that_no_example_has_together():
    titles = ["Puma Black Shoes", "Puma Black Cap", "Nike Red Cap", "Nike Black Shoes"]
    assert greedy("Puma Red Shoes", titles, Ngram(synonyms=3)) == "Puma Red Shoes"
    assert greedy("Puma Red Shoes", titles, Ngram(synonyms=0)) == "Puma Black Shoes"


@pytest.mark.parametrize("settings", [Ngram(), Ngram(synonyms=0, context=1.5, image_match=3, tilt=1, ridge=0.3)])
def test_each_next_words_probability_is_that_of_a_plain_loop_over_the_formulas(settings):
    random = np.random.default_rng(0)
    text_vectors = {word: random.normal(size=6) for word in "abcdefg"}
    image_G, *images = unit(random.normal(size=(10, 6)))
    examples = [
        (image, [random.choice(list(text_vectors), random.integers(2, 7)).tolist() for _ in range(1 + row % 2)])
        for row, image in enumerate(images)
    ]
    similar = [similar_image(map(" ".join, captions), image, float(image @ image_G)) for image, captions in examples]
    model = Neighbourhood(
        image_G, similar, WordVectors({word_number(word): text_vectors[word] for word in text_vectors}, 6), [], settings
    )
    for said in ([], ["a"], ["b", "c"], ["d", "a", "d", "e"]):
        expected = next_word_probabilities(said, image_G, examples, text_vectors, settings)
        numbered = {END if word == "<end>" else word_number(word): p for word, p in expected.items()}
        assert next_words(model, said) == pytest.approx(numbered, rel=1e-3)


def test_argmax_by_run_finds_each_runs_largest_value():
    values_RN = np.array([[0.5, 2.0, 1.0, 0.0, 3.0], [4.0, 0.0, 0.0, 1e-9, 0.0]], np.float32)
    assert argmax_by_run(values_RN, np.array([0, 2, 4])).tolist() == [[1, 2, 4], [0, 3, 4]]


@pytest.fixture
def own(ngram_bank, tmp_path):
    return shutil.copytree(ngram_bank.path, tmp_path / "memory")


def test_every_beam_follows_the_examples_word_by_word_however_few_there_are(ngram_model, own, scenes, files):
    captioner, (*others, last) = Captioner.load(ngram_model.location, own), Bank(own).images()
    change_settings(own, {"ngram": {"synonyms": 0}, "consensus": {"beams": 64}})
    captioner.remove([example.id for example in others])
    pairs = {pair for text in last.captions for pair in pairwise(["", *words(text.lower()), ""])}
    for caption in captioner.caption(files):
        assert set(pairwise(["", *words(caption.lower()), ""])) <= pairs


def test_a_batch_and_any_number_of_shards_give_the_captions_of_one_image_at_a_time(ngram_model, own, files):
    captioner = Captioner.load(ngram_model.location, own)
    alone = [captioner.caption(file) for file in files]
    edits.reshard(own, 3)
    assert captioner.caption(files) == alone
    assert len(set(alone)) > 3


def test_evidence_names_a_caption_that_has_each_word(ngram_model, ngram_bank, files):
    captioner = Captioner.load(ngram_model.location, ngram_bank)
    explained = captioner.explain(files[0])
    assert explained.caption == captioner.caption(files[0])
    for word in explained.words:
        [token] = word.tokens
        [source] = [neighbour for neighbour in token.neighbours if neighbour.token == token.token]
        assert words(source.caption, as_typed=True)[source.position].lower() == word.word.lower()
        assert token.p == pytest.approx(source.share, abs=1e-4)
    json.dumps(explained.to_dict(), allow_nan=False)


def test_leaving_an_image_out_equals_removing_it(ngram_model, own, scenes):
    split = split_of(ngram_model, scenes, "train", 3)
    left_out = caption_split(ngram_model, split, Memory.of(ngram_model, Bank(own)).leaving_one_out())
    captioner = Captioner.load(ngram_model.location, own)
    captioner.remove(split.examples[0].id)
    assert captioner.caption(split.examples[0].image) == left_out[0]


def test_a_correction_is_pinned_and_explained(ngram_model, own, files):
    captioner = Captioner.load(ngram_model.location, own)
    assert captioner.correct(files[0], "Part AB-12, boxed").after == "Part AB-12, boxed"
    explained = captioner.explain(files[0])
    assert (explained.confidence, [word.word for word in explained.words]) == (1, ["Part", "AB-12", ",", "boxed"])
    json.dumps(explained.to_dict(), allow_nan=False)


def test_an_unfamiliar_image_can_be_corrected(ngram_model, pretrained_model, own, files):
    edits.set_method(own, stored_settings(Bank(own)), {}, Calibration(coefficients={}, familiar_from=2))
    correction = Captioner.load(ngram_model.location, own).correct(files[0], "Acme Fridge")
    assert correction.before == Captioner.load(pretrained_model.location).caption(files[0])
    assert correction.after == "Acme Fridge"


def test_with_no_memory_the_pretrained_captioner_speaks(ngram_model, pretrained_model, files):
    expected = Captioner.load(pretrained_model.location).caption(files[:2])
    assert Captioner.load(ngram_model.location).caption(files[:2]) == expected


def test_captions_with_no_image_start_a_bank_and_survive_its_edits(ngram_model, cli, files, tmp_path, monkeypatch):
    monkeypatch.setattr("memcap_ray.memory.confidence.FAMILIAR_TEXT", -1)  # the tiny towers were never aligned
    bank, lines = tmp_path / "memory", tmp_path / "titles.txt"
    lines.write_bytes("\ufeffÉclair Rouge\r\n\r\nÉclair Noir\r\nÉclair Rouge\r\n".encode())
    add = "memory", "add", bank, "--text", lines, "--model", ngram_model.location, "--json"
    assert (json.loads(cli(*add).out)["added"], json.loads(cli(*add).out)["unchanged"]) == (2, 2)
    captioner = Captioner.load(ngram_model.location, bank)
    explained = captioner.explain(files[0])
    assert explained.caption in ("Éclair Rouge", "Éclair Noir")
    assert all(source.text_only for source in [*explained.consensus.voters, *explained.words[0].tokens[0].neighbours])
    assert "(text with no image)" in cli("caption", files[0], "--memory", bank, "--evidence").out
    with monkeypatch.context() as strict:
        strict.setattr("memcap_ray.memory.confidence.FAMILIAR_TEXT", 1)
        assert captioner.explain(files[0], evidence=False).unfamiliar

    assert captioner.add(files[1:2], ["Tarte Noir"]).added == captioner.add_text("Flan").added == 1
    before = captioner.caption(files)
    assert cli("memory", "rebuild", bank).code == cli("memory", "compact", bank).code == 0
    assert (captioner.caption(files), edits.verify(bank).problems) == (before, [])
    assert Bank(bank).manifest.counts.texts == 3


def test_a_model_with_no_text_tower_refuses_captions_with_no_image(model, own_bank):
    with pytest.raises(InputError, match="SigLIP's text tower"):
        Captioner.load(model.location, own_bank).add_text("A glossary entry")


def test_a_caption_ends_only_on_a_word_that_ends_an_example(ngram_model, own, files):
    change_settings(own, {"ngram": {"synonyms": 10}, "consensus": None})
    endings = {
        said[-1].lower() for example in Bank(own).images() for text in example.captions for said in sentences(text)
    }
    sampled = Captioner.load(ngram_model.location, own).caption(
        files, sample=True, temperature=3, seed=0, max_tokens=400
    )
    ended = [plain_words(caption) for caption in sampled if len(words(caption)) < 400]
    assert len(ended) > len(sampled) / 2 and {said[-1] for said in ended} <= endings


@pytest.mark.parametrize("kind", ["ngram", "trained"])
def test_a_taught_caption_is_spelt_and_spaced_as_it_was_typed(
    kind, ngram_model, ngram_bank, model, bank, files, tmp_path
):
    source, held = (ngram_model.source, ngram_bank) if kind == "ngram" else (model.source, bank)
    folder, typed = shutil.copytree(held.path, tmp_path / "memory"), "C++ at -5°C, 5×3 'open' 桌上 iPhone 手机."
    captioner = Captioner.load(source, folder)
    captioner.remove([record.id for record in Bank(folder).images()])
    captioner.add(files[:1], [typed])
    change_settings(
        folder, {"k": 1, "consensus": None, **({"ngram": {"synonyms": 0}} if kind == "ngram" else {"weight": 1})}
    )
    assert captioner.caption([copy_of(files[0], 1, 100)], max_tokens=40) == [typed]
