"""report.html, opened from disk in Chromium."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from memcap_ray import Captioner
from memcap_ray.core.storage import Location
from memcap_ray.evaluation import report as reporting
from memcap_ray.evaluation.review import review
from memcap_ray.evaluation.summary import accepted_rows, score_rows
from memcap_ray.evaluation.truth import Measured
from memcap_ray.evaluation.verdict import truth_rows
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.reader import Memory
from tests.browser import MARKUP, chromium, watched_tab
from tests.support import split_of

SCORES = {"CIDEr": 71.44, "BLEU-4": 25.7}
GAIN = {"no_memory": {"CIDEr": 69.0, "BLEU-4": 24.6}, "gain": {"CIDEr": 2.44, "interval": [0.1, 4.5]}}


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def opened(browser, model, scenes, tmp_path):
    def write_and_open(memory, **facts):
        split = split_of(model, scenes)
        samples = [
            {"id": example.id, "caption": MARKUP, "references": [MARKUP, *example.captions]}
            for example in split.examples
        ]
        report = SCORES | {"images": 12, "split": "test", "dataset": MARKUP, "tokenizer": "PTB", "warnings": [MARKUP]}
        report |= {"controls": {}, "diagnostics": {}, "samples": samples[:3], "config": {"out": MARKUP}, **facts}
        said = [Caption(MARKUP, confidence=0.25), Caption("a ring", confidence=0.75)]
        measured = Measured(np.array([0.0, 1.0]), np.array([0.0, 1.0]), np.array([0.0, 200.0]))
        report["review"] = review(said, [["a ring"]] * 2, measured)
        report |= {"truth": {"default": measured.summary()}, "facts": [{"name": MARKUP}], "looks_at_images": False}
        reporting.write_report(Location(tmp_path), report, model, split, memory)
        assert reporting.read_report(Location(tmp_path)) == report
        tab.goto((tmp_path / "report.html").as_uri())
        return tab, report, [example.image for example in split.examples]

    with watched_tab(browser, (tmp_path / "report.html").as_uri()) as tab:
        yield write_and_open


def test_it_shows_scores_curves_and_each_samples_evidence_with_markup_as_text(opened, model, bank, scenes, tmp_path):
    memory, text = shutil.copytree(bank.path, tmp_path / "memory"), f"A {MARKUP} <!-- ring."
    captioner = Captioner.load(model.source, memory)
    captioner.correct(split_of(model, scenes).examples[1].image, text, id=MARKUP, teach=True)
    tab, report, images = opened(Memory.of(model, Bank(memory)), training={"xe": model.manifest.training["xe"]}, **GAIN)
    shares = (f"{report['truth']['default'][name]['mean']:.0%}" for name in ("no_false_word", "words_said"))
    expect(tab.locator(".tiles b")).to_have_text([*shares, "71.4", "+2.4"])
    rows = [*truth_rows(report), *score_rows(report), *accepted_rows(report["review"])]
    expect(tab.locator(".scrolls :is(th, td)")).to_have_text([cell for row in rows for cell in row])
    curve = tab.get_by_alt_text("XE: validation CIDEr")
    expect(curve).not_to_have_js_property("naturalWidth", 0)
    tab.set_viewport_size({"width": 340, "height": 700})
    assert 0 < curve.bounding_box()["x"] < 340 - curve.bounding_box()["width"] < 100

    alone = Captioner.load(model.source).caption(images[0])
    expect(tab.locator(".caption")).to_have_text([captioner.caption(images[0]), alone])
    assert tab.locator(".card img").count() == tab.locator(".card").count() > 0

    tab.get_by_role("tab").first.press("ArrowRight")
    card = tab.locator(".card", has_text="· corrections")
    assert card.locator(".quote").text_content() == text
    expect(card.locator(".id")).to_have_text(f"{MARKUP} · corrections")
    expect(card.locator("img")).not_to_have_js_property("naturalWidth", 0)
    expect(tab.locator(".footer li")).to_have_text(report["samples"][1]["references"])


def test_a_run_may_lack_curves_a_bank_and_its_image_files(opened, model, scenes, monkeypatch):
    find = type(scenes).find
    monkeypatch.setattr(type(scenes), "find", lambda *given: [replace(example, image="") for example in find(*given)])
    tab, _, images = opened(None, training={})
    expect(tab.locator(".caption")).to_have_text([Captioner.load(model.source).caption(images[0])])
    expect(tab.get_by_text("No image file")).to_be_visible()
    expect(tab.locator(".plots, .card")).to_have_count(0)


def test_its_size_is_bounded_by_dropping_the_least_prominent_evidence(model, bank, scenes, monkeypatch):
    monkeypatch.setattr(reporting, "KEPT_NEIGHBOURS", 2)
    monkeypatch.setattr(reporting, "MAX_THUMBNAILS", 1)
    split = split_of(model, scenes)
    evidence = reporting._evidence([split.examples[0].id], model, split, Memory.of(model, Bank(bank)))
    full = Captioner.load(model.source, bank).explain(split.examples[0].image).words[0].tokens[0]
    best = sorted(full.neighbours, key=lambda neighbour: (neighbour.token != full.token, -neighbour.share))[:2]
    kept = evidence["samples"][0]["answer"]["words"][0]["tokens"][0]["neighbours"]
    assert [cited["image_id"] for cited in kept] == [neighbour.image_id for neighbour in best]
    assert [image_id for _, image_id, _ in evidence["thumbnails"]] == [best[0].image_id]
