"""A shop whose titles have a brand and a model's name that no photo shows, and a colour and shape that it does."""

import csv
import json
import shutil
from itertools import cycle
from pathlib import Path

import pytest

from memcap_ray import Captioner, InputError
from memcap_ray.memory.bank.store import Bank
from memcap_ray.text.words import plain_words
from tests.project import BANK, draw
from tests.shop import MODELS, write_table
from tests.support import change_settings

NAMES = {word for pair in MODELS.items() for name in pair for word in plain_words(name)} - {"red"}


def test_the_run_says_which_columns_are_facts_and_the_bank_keeps_no_other(shop):
    assert "Fact Brand: 100% of the captions say it, mostly first" in shop.done.err
    assert "do not use 'cost'" in shop.done.err
    bank = Bank(shop.bank)
    brand, colour = bank.manifest.facts
    assert (brand.name, colour.name) == ("Brand", "colour") and brand.weight > 0
    assert {name for image in bank.images() for name in image.facts} == {"Brand", "colour"}


@pytest.mark.parametrize("method", ["ngram", "copying", "constant"])
@pytest.mark.parametrize("unsure", ["omit", "keep"])
def test_every_method_says_the_facts_and_never_another_brand_or_its_model(shop, cli, files, tmp_path, method, unsure):
    bank = shutil.copytree(shop.bank.parent, tmp_path / "run") / "memory"
    assert cli("memory", "set", bank, "--method", method).code == 0
    if method == "ngram":  # the tiny text tower knows no meanings
        change_settings(bank, {"ngram": {"synonyms": 0, "image_match": 0}})
    captioner = Captioner.load(memory=bank)
    for caption in captioner.caption(files, facts={"brand": "New & Co", "colour": "dark teal"}, unsure=unsure):
        assert caption.startswith("New & Co Dark Teal") and caption.endswith("Sticker")
        assert NAMES.isdisjoint(plain_words(caption))
    for caption in captioner.caption(files, facts={"brand": "Bolt"}, unsure=unsure):
        assert caption.startswith("Bolt ") and NAMES.intersection(plain_words(caption)) <= {"bolt", "vega"}


def test_a_known_brand_brings_its_own_models_name(shop, files):
    captions = shop.captioner.caption(files, facts={"brand": "Kite"})
    assert sum(caption.startswith("Kite Lyra ") for caption in captions) > len(files) * 3 / 4


def test_what_no_photo_shows_is_left_out_marked_or_kept(shop, files):
    omitted, marked, kept = (shop.captioner.explain(files, unsure=mode) for mode in (None, "mark", "keep"))
    assert all(NAMES.intersection(plain_words(caption.caption)) for caption in kept)
    assert sum(bool(NAMES.intersection(plain_words(caption.caption))) for caption in omitted) <= 1
    for short, with_gaps, whole in zip(omitted, marked, kept, strict=True):
        assert with_gaps.caption.replace("[?]", "").split() == short.caption.split()
        assert all(with_gaps.caption[gap.start : gap.end] == "[?]" for gap in with_gaps.unsure or ())
        assert all(whole.caption[gap.start : gap.end] == gap.text for gap in whole.unsure or ())
        assert all(word.confidence >= 0.5 and word.reason for word in short.words)
    gap = next(caption.unsure[0] for caption in marked if caption.caption.startswith("[?]"))
    assert gap.confidence < 0.6 and 1 < len(gap.fillers) == len(set(gap.fillers)) <= 5


def test_a_filler_is_the_unsure_text_or_words_that_an_example_has_in_a_row(shop, files):
    gaps = [gap for caption in shop.captioner.explain(files, unsure="mark") for gap in caption.unsure]
    others = {filler for gap in gaps for filler in gap.fillers if filler != gap.text}
    assert others and all(any(filler in row["caption"] for row in shop.rows) for filler in others)


@pytest.mark.parametrize("unsure", ["omit", "mark", "keep"])
@pytest.mark.parametrize("prefix", ["New:", "NEW - Men's, 2026:", "Sale!", "(New)", "Acme:"])
def test_a_prefix_keeps_its_marks_whatever_is_left_out_after_it(shop, files, prefix, unsure):
    captions = shop.captioner.caption(files, prefix=prefix, unsure=unsure)
    assert [caption[: len(prefix)] for caption in captions] == [prefix] * len(files)


def test_a_correction_that_lacks_the_prefixs_mark_does_not_answer(shop, files, tmp_path):
    captioner = Captioner.load(memory=shutil.copytree(shop.bank.parent, tmp_path / "run") / "memory")
    captioner.correct(files[0], "New Balance Sticker")
    assert captioner.caption(files[0], prefix="New") == "New Balance Sticker"
    assert captioner.caption(files[0], prefix="New:").startswith("New:")


def test_a_small_run_says_how_to_evaluate_it(shop, cli, tmp_path):
    command = "evaluate", "--memory", shop.bank, "--data", shop.bank.parent / "dataset", "--out", tmp_path
    assert "it has train. Choose one with --split" in cli(*command).err
    assert json.loads(cli(*command, "--split", "train", "--no-meteor", "--json").out)["leaves_one_out"]


def test_a_table_of_corrections_says_where_its_images_are_looked_for(shop, cli, files, tmp_path):
    write_table(tmp_path / "fixes.csv", [{"image": "elsewhere.png", "caption": "Acme Red Sticker"}])
    refused = cli("memory", "correct", shop.bank, "--table", tmp_path / "fixes.csv")
    assert refused.code == 2 and "give their folder as --images" in refused.err


def test_a_caption_with_a_gap_cannot_be_taught(shop, files):
    with pytest.raises(InputError, match="still has a gap"):
        shop.captioner.correct(files[0], "[?] Red Sticker")


def test_the_command_a_table_and_python_agree_and_a_changed_fact_is_captioned_again(shop, cli, files, tmp_path):
    rows = [
        {"image": file, "BRAND": brand, "cost": "9"} for file, brand in zip(files, ["Acme", "", "Ünique"], strict=False)
    ]
    command = "caption", "--memory", shop.bank, "--fact", "colour=Pink", "--table", tmp_path / "new.csv"

    def captions():
        write_table(tmp_path / "new.csv", rows)
        done = cli(*command, "--out", tmp_path / "out.csv")
        assert done.code == 0, done.err
        return [row["caption"] for row in csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig"))], done.out

    facts = [{"brand": row["BRAND"], "colour": "Pink"} for row in rows]
    written, _ = captions()
    assert written == shop.captioner.caption(files[:3], facts=facts) and written[2].startswith("Ünique Pink")
    assert [line.split("\t")[1] for line in cli(*command).out.splitlines()] == written
    rows[0]["BRAND"] = "Zenith"
    written, summary = captions()
    assert written[0].startswith("Zenith") and "1 captioned, 2 kept" in summary


def test_evidence_begins_with_a_plain_sentence_for_each_word(shop, cli, files):
    lines = cli("caption", files[0], "--memory", shop.bank, "--fact", "brand=Acme", "--evidence").out.splitlines()
    assert lines[1].startswith("Acme: a fact that you gave (Brand)")
    assert not any(line.startswith("| Acme") for line in lines)  # the examples had other brands in its place
    assert any(line.startswith("Sticker: in 8 of the 8 most similar photos") for line in lines)


def test_an_examples_own_caption_does_not_answer_for_another_brand(shop):
    row = shop.rows[0]
    assert shop.captioner.caption(row["image"], facts={"brand": row["Brand"]}) == row["caption"]
    assert shop.captioner.caption(row["image"], facts={"brand": "Other"}).startswith("Other ")


def test_examples_that_are_taught_with_facts_steer_at_once(shop, scenes, files, tmp_path):
    captioner = Captioner.load(memory=shutil.copytree(shop.bank.parent, tmp_path / "run") / "memory")
    images = [example.image for example in scenes.examples("val")]
    captioner.add(images, ["Fresh Comet Red Circle Sticker"] * len(images), facts={"brand": "Fresh", "colour": "Red"})
    captions = captioner.caption(files, facts={"brand": "Fresh", "colour": "Blue"}, unsure="keep")
    assert sum(caption.startswith("Fresh Comet Blue") for caption in captions) > len(files) * 3 / 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fact", "size=9"], "no fact 'size': its facts are 'Brand'"),
        (["--fact", "Acme"], "NAME=VALUE"),
        (["--fact", "brand=A", "--fact", "Brand=B"], "twice"),
        (["--unsure", "maybe"], "'unsure' cannot be 'maybe'"),
    ],
)
def test_bad_flags_get_one_message(shop, cli, files, flags, message):
    refused = cli("caption", files[0], "--memory", shop.bank, *flags)
    assert (refused.code, refused.out) == (2, "") and message in refused.err


def test_an_untuned_bank_says_every_word_and_cannot_be_asked_not_to(model, bank, files):
    captioner = Captioner.load(model.source, bank)
    assert captioner.caption(files) == captioner.caption(files, unsure="keep")
    with pytest.raises(InputError, match="memcap memory tune"):
        captioner.caption(files, unsure="omit")


def test_the_report_opens_with_a_verdict_against_the_controls(shop):
    report = json.loads((shop.bank.parent / "report.json").read_text())
    assert shop.done.out.startswith("Of 60 new images, given their Brand and colour, ")
    assert "Against pasting the facts together (100% with no false word" in shop.done.out
    truth = {name: row["no_false_word"]["mean"] for name, row in report["truth"].items()}
    assert truth["photo_alone"] > truth["photo_alone_all_words"] + 0.3 and truth["default"] > truth["nearest_images"]
    assert all(0 <= row["no_false_word_at_least"] < row["no_false_word"] for row in report["review"]["accepted"])
    methods = [entrant["settings"].split()[0] for entrant in report["race"]]
    assert {"n-grams", "copying", "the"} <= set(methods)
    [winner] = [entrant for entrant in report["race"] if entrant["won"]]
    assert winner["score"] == max(entrant["score"] for entrant in report["race"])


def test_sure_small_words_do_not_carry_a_thing_that_no_photo_shows(project):
    things = [first + second for first in ("ba", "ko", "mi", "tu", "ze") for second in ("lop", "rin", "vek", "dum")]
    for name, thing in zip(project.titles, cycle(things), strict=False):
        project.titles[name] = f"There is a {thing} in the middle of the picture."
    project.run()
    image = draw("new.png", "red", "circle", seed=99)
    assert set(things) & set(plain_words(project.captioner.caption(image, unsure="keep")))
    assert not set(things) & set(plain_words(project.captioner.caption(image)))


def test_a_sentence_is_not_cut_down_to_its_subject(project):
    verbs = [first + second for first in ("ba", "ko", "mi", "tu") for second in ("lops", "rins", "veks")]
    for name, verb in zip(project.titles, cycle(verbs), strict=False):
        project.titles[name] = f"Here is the main shape. The main shape {verb} today."
    project.run(method="copying")
    assert project.captioner.caption(draw("new.png", "red", "circle", seed=99)) == "Here is the main shape. [?]"


@pytest.mark.parametrize("method", ["copying", "sentences"])
def test_a_report_that_loses_its_finding_does_not_read_as_normal(project, method):
    findings = [first + second for first in ("ba", "ko", "mi", "tu") for second in ("lop", "rin", "vek")]
    for name, finding in zip(project.titles, cycle(findings), strict=False):
        project.titles[name] = f"The edge is smooth. A {finding} {finding}ic lies {finding}ward."
    assert "Too little was sure to finish 12 of them" in project.run(method=method).out
    image = draw("new/photo.png", "red", "circle", seed=99)
    assert set(findings) & set(plain_words(project.captioner.caption(image, unsure="keep")))
    assert project.captioner.caption(image) == "The edge is smooth. [?]"

    for output in ([], ["--out", "captions.csv"], ["--format", "txt"]):
        assert "too little is sure" in project.command("caption", "new", "--memory", BANK, *output).err
    assert not Path("new/photo.txt").exists()
    done = project.command("caption", "new", "--memory", BANK, "--format", "txt", "--unsure", "mark")
    assert done.out.endswith("1 captioned, 0 skipped, 0 failed\n") and "no sidecar" not in done.err
    assert Path("new/photo.txt").read_text().strip() == "The edge is smooth. [?]"


def test_a_guarantee_goes_with_its_unsure_figure(project):
    other = "It comes with a small bag and a card."
    for number, name in enumerate(project.titles):
        promise = f"{number + 2} year guarantee. Read about the guarantee online."
        project.titles[name] = f"Here is the main shape. {promise if number % 4 else other}"
    project.run(method="copying")
    images = [draw(f"new-{seed}.png", "red", "circle", seed=seed) for seed in range(90, 96)]
    assert "guarantee" in " ".join(project.captioner.caption(images, unsure="keep"))
    assert not any("guarantee" in caption for caption in project.captioner.caption(images))


def test_a_sentence_does_not_end_where_its_figure_was(project):
    for number, name in enumerate(project.titles):
        ending = f" {number + 10} on it" if number % 4 else ""
        project.titles[name] = f"Here is a plain shape, which has the number{ending}."
    project.run(method="copying")
    images = [draw(f"new-{seed}.png", "red", "circle", seed=seed) for seed in range(90, 96)]
    whole, cut = (project.captioner.caption(images, unsure=mode) for mode in ("keep", "omit"))
    with_figure = [short for long, short in zip(whole, cut, strict=True) if long.endswith("on it.")]
    assert with_figure and not any(caption.endswith("number.") for caption in with_figure)
