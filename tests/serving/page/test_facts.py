"""Facts and unsure words in the page, over a shop's bank."""

import re

import pytest
from playwright.sync_api import expect

from memcap_ray import Captioner
from memcap_ray.memory.bank.store import Bank
from tests.browser import CAPTION_TOKEN, MARKUP, give_token, notice, upload
from tests.serving.page.reviewing import card, chosen, exported, folder_of, press, queued

pytestmark = pytest.mark.slow


@pytest.fixture
def tab(visit, own_shop):
    return visit(own_shop, own_shop.bank)


@pytest.fixture
def folder(photos, tmp_path):
    return folder_of(photos[:4], tmp_path / "shots")


def in_name_order(tab, folder, count=4):
    files = sorted(queued(tab, folder, count))
    tab.get_by_label("Order").select_option("name")
    return files


def expect_facts(tab, *facts):
    expect(tab.locator(".tile .known")).to_have_text([f"{known}Facts" for known in facts])


def set_fact(tab, name, value):
    tab.get_by_role("dialog").get_by_label(name).fill(value)
    press(tab, "Enter")


def facts_of_corrections(bank):
    records = Captioner.load(memory=bank).list_memory(corrections=True).records
    return {record.name.removeprefix("shots/"): record.facts for record in records}


def test_gaps_are_filled_by_key_and_a_caption_with_one_is_not_finished(tab, shop, own_shop, folder, cli):
    files = in_name_order(tab, folder)
    marked = shop.captioner.explain(files, unsure="mark")
    assert all(len(caption.unsure) == 1 for caption in marked)
    expect(tab.locator(".tile .quote")).to_have_text([caption.caption for caption in marked])
    fillers = marked[0].unsure[0].fillers
    expect(chosen(tab).locator(".fillers bdi")).to_have_text(fillers)
    press(tab, "a")
    expect(notice(tab, "still has a gap")).to_be_visible()
    expect(tab.locator("#tally")).to_have_text("4 left of 4 · 4 with gaps")

    press(tab, "1", "u", "2")
    filled = marked[0].caption.replace("[?]", fillers[1])
    tab.reload()
    tab.get_by_label("Order").select_option("name")
    expect(card(tab, files[0]).locator(".quote")).to_have_text(filled)
    card(tab, files[0]).get_by_role("button", name="Accept").click()
    card(tab, files[1]).locator(".quote").click()
    press(tab, "Shift+A", "e", "Enter")
    expect(notice(tab, "Type over each [?]")).to_be_visible()
    tab.keyboard.type("No 10")
    press(tab, "Enter")
    finished = [filled, shop.captioner.caption(files[1], unsure="omit"), marked[2].caption.replace("[?]", "No 10")]
    expect(tab.locator(".tile .quote")).to_have_text([*finished, marked[3].caption])

    *_, unfinished = exported(tab, table := folder.parent / "captions.csv")
    assert (unfinished["review"], unfinished["unsure"]) == ("unfinished", marked[3].unsure[0].text)
    expect(notice(tab, "The export has 1 unfinished caption")).to_be_visible()
    tab.get_by_role("button", name="Teach 3").click()
    expect(notice(tab, "Taught 3 captions")).to_be_visible()
    assert Captioner.load(memory=own_shop.bank).caption(files[:3]) == finished
    assert "3 corrected, 1 left out" in cli("memory", "correct", own_shop.bank, "--table", table).out


def test_leaving_a_gap_out_keeps_the_caption_well_formed(tab):
    cases = [
        ("[?] low pile rug", [""], "Low pile rug"),
        ("[?] iPhone case", [""], "iPhone case"),
        ("Rug, [?], grey. [?]", ["", ""], "Rug, grey."),
        ("Rug, grey, [?].", [""], "Rug, grey."),
        ("red, [?], [?]", ["", ""], "red"),
        ("👟 [?] Men [?] Shoes [?]", ["$& Co", ""], "👟 $& Co Men Shoes [?]"),
        ("一只[?]狗", [""], "一只狗"),
    ]
    for caption, fills, expected in cases:
        gaps = [{"start": mark.start(), "end": mark.end(), "text": "Guess"} for mark in re.finditer(r"\[\?]", caption)]
        answer = {"caption": caption, "unsure": gaps}
        assert tab.evaluate("([answer, fills]) => filledCaption(answer, fills)", [answer, fills]) == expected


def test_a_bank_that_says_every_word_has_its_unsure_ones_underlined(tab, shop, folder):
    tab.route(re.compile("v1/caption"), lambda route: route.continue_(url=route.request.url.replace("=mark", "=keep")))
    files = queued(tab, folder, 4)
    kept = shop.captioner.explain(files, unsure="keep")
    expect(tab.locator(".tile .quote")).to_have_text([caption.caption for caption in kept])
    expect(tab.locator(".tile u")).to_have_text([gap.text for caption in kept for gap in caption.unsure])


def test_the_folders_table_gives_facts_that_stay_text_and_are_taught_and_exported(tab, shop, own_shop, folder, cli):
    brand = MARKUP.replace('"', '""')
    rows = ["Photo;BRAND;cost", f'0.png;"{brand}";1', r"C:\shots\1.PNG;Kite;2", "2;=Bolt;3", "9.png;Acme;4"]
    (folder / "stock.csv").write_text("\r\n".join(rows), "utf-8-sig")
    files = in_name_order(tab, folder)
    report = (
        "gives Brand for 3 images. It has no column for colour. It has no row that is clearly for 1 image, such as s"
    )
    expect(notice(tab, report)).to_be_visible()
    given = [{"Brand": MARKUP}, {"Brand": "Kite"}, {"Brand": "=Bolt"}, {}]
    expect_facts(tab, f"Brand {MARKUP}", "Brand Kite", "Brand =Bolt", "")
    expect(tab.locator(".tile .quote")).to_have_text(shop.captioner.caption(files, facts=given, unsure="mark"))

    press(tab, *["Shift+A"] * 4)
    version, by_name = Bank(own_shop.bank).version, dict(zip((file.name for file in files), given, strict=True))
    exported(tab, table := folder.parent / "captions.csv")
    tab.get_by_role("button", name="Teach 4").click()
    expect(notice(tab, "Taught 4 captions")).to_be_visible()
    assert facts_of_corrections(own_shop.bank) == by_name
    expect(tab.get_by_role("button", name="Teach 0")).to_be_disabled()

    press(tab, "f")
    set_fact(tab, "colour", "Teal")
    tab.get_by_role("button", name="Teach 1").click()
    expect(notice(tab, "Taught 1 caption.")).to_be_visible()
    assert facts_of_corrections(own_shop.bank)["3.png"] == {"colour": "Teal"}
    assert f"as it was at version {version}, before: " in cli("memory", "rollback", own_shop.bank, version).err
    assert cli("memory", "correct", own_shop.bank, "--table", table).code == 0
    assert facts_of_corrections(own_shop.bank) == by_name


def test_a_row_that_could_be_for_two_images_is_for_neither_and_a_bad_table_loses_nothing(tab, photos, tmp_path):
    names = ["may/a.png", "may/b.png", "june/a.png", "june/b.png", "june/c d.png"]
    in_name_order(tab, folder_of(photos[:5], tmp_path / "shots", names), 5)
    rows = "image,brand\na.png,Either\nmay/b.png,May\nhttps://shop.example/files/c%20d.png?v=2,Web"
    tab.set_input_files("#table", upload("stock.csv", rows.encode()))
    expect_facts(tab, "", "", "Brand Web", "", "Brand May")
    tab.set_input_files("#table", upload("stock.csv", b"image,maker\nmay/b.png,Other"))
    expect(tab.get_by_role("alert")).to_contain_text("No facts were taken from stock.csv: the table has no column")
    expect_facts(tab, "", "", "Brand Web", "", "Brand May")


def test_a_fact_is_set_on_many_cards_in_one_step_and_outranks_a_table(tab, shop, folder):
    files = in_name_order(tab, folder)
    press(tab, "ArrowRight", "x")
    card(tab, files[3]).get_by_label("Tick this card").click(modifiers=["Shift"])
    tab.get_by_role("button", name="Set facts on 3").click()
    set_fact(tab, "Brand", "Kite")
    expect_facts(tab, "", *["Brand Kite"] * 3)
    captions = shop.captioner.caption(files, facts=[{}, *[{"brand": "Kite"}] * 3], unsure="mark")
    expect(tab.locator(".tile .quote")).to_have_text(captions)
    expect(tab.locator(".tile :checked")).to_have_count(0)

    tab.get_by_role("button", name="Set facts").click()
    set_fact(tab, "colour", "Pink")
    with_colour = "colour Pink", *["Brand Kitecolour Pink"] * 3
    expect_facts(tab, *with_colour)
    press(tab, "u")
    expect_facts(tab, "", *["Brand Kite"] * 3)
    expect(tab.locator(".tile .quote")).to_have_text(captions)
    tab.reload()
    tab.get_by_role("button", name="Redo").click()
    tab.get_by_label("Order").select_option("name")
    expect_facts(tab, *with_colour)

    tab.set_input_files("#table", upload("stock.csv", b"image,brand\n0.png,Bolt\n1.png,Bolt"))
    expect_facts(tab, "Brand Boltcolour Pink", *with_colour[1:])
    press(tab, "f")
    set_fact(tab, "Brand", "")
    expect_facts(tab, *with_colour)
    tab.get_by_label("Show").select_option("lackingFacts")
    expect(tab.locator(".tile .name")).to_have_text(["shots/0.png"])
    tab.set_viewport_size({"width": 340, "height": 640})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 340


def test_evidence_gives_each_words_sentence_before_its_numbers_and_saves_the_facts(tab, shop, own_shop, photos):
    tab.set_input_files("#file", photos[0])
    [gap] = shop.captioner.explain(photos[0], unsure="mark").unsure
    expect(tab.get_by_label("Unsure words")).to_contain_text(f"“{gap.text}” is unsure")
    tab.get_by_role("button", name="Set facts").click()
    set_fact(tab, "Brand", "New & Co")
    truth = shop.captioner.explain(photos[0], facts={"brand": "New & Co"}, unsure="mark")
    expect(tab.locator(".first .caption")).to_have_text(truth.caption)
    reasons = [word.reason for word in truth.words]
    assert reasons[0] == "a fact that you gave (Brand)" and reasons[-1] == "in 8 of the 8 most similar photos"
    for word, button in zip(truth.words, tab.locator(".first .word:not(.stop)").all(), strict=True):
        button.click()
        expect(tab.locator(".why")).to_have_text(re.compile(re.escape(f"Why “{word.word}”{word.reason or ''}"), re.I))
        expect(tab.locator(".shares th[scope=row]")).to_have_text([] if word is truth.words[0] else ["Memory"])

    tab.get_by_label("Correct it").fill("New & Co [?] Sticker")
    press(tab, "Enter")
    expect(tab.get_by_role("alert")).to_contain_text("still has a gap")
    tab.get_by_label("Correct it").fill("New & Co Sticker")
    press(tab, "Enter")
    expect(tab.locator(".first .badge")).to_have_text(["a correction"])
    assert facts_of_corrections(own_shop.bank) == {photos[0].name: {"Brand": "New & Co"}}
    tab.get_by_role("link", name="Bank").click()
    expect(tab.locator("#records .card").first).to_contain_text("Brand: New & Co")


def test_a_caption_token_gives_facts_and_sees_gaps_but_no_other_captions_words(visit, shop, own_shop, folder):
    tab = visit(own_shop, own_shop.bank, signs_in=False)
    give_token(tab, CAPTION_TOKEN)
    (folder / "stock.csv").write_text("image,colour\n0.png,Teal")
    files = in_name_order(tab, folder)
    marked = shop.captioner.caption(files[0], facts={"colour": "Teal"}, unsure="mark")
    expect(chosen(tab).locator(".quote")).to_have_text(marked)
    expect(chosen(tab).locator(".fillers button")).to_have_text(["0 Leave out"])
    press(tab, "w")
    expect(tab.locator(".first .caption")).to_have_text(marked)
