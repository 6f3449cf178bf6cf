"""The Review and Bank views."""

import csv
import shutil

import pytest
from playwright.sync_api import expect

from memcap_ray import Captioner
from memcap_ray.memory.bank.store import Bank
from tests.browser import MARKUP, notice


@pytest.fixture
def folder(photos, tmp_path):
    (folder := tmp_path / "=shots" / "more").mkdir(parents=True)
    for number, photo in enumerate(photos[:6]):
        shutil.copy(photo, (folder if number % 2 else folder.parent) / f"{number}.png")
    (folder / "notes.txt").write_text("No image")
    (folder / "cut.png").write_bytes(b"no picture")
    return folder.parent


def queued(tab, folder):
    """Add the folder, and return its images in the grid's order."""
    tab.set_input_files("#folder", folder)
    expect(tab.locator(".tile")).to_have_count(7)
    return [folder.parent / name for name in tab.locator(".tile .id").all_inner_texts()]


def test_a_folder_is_reviewed_by_keyboard_outlasts_a_reload_and_is_taught(visit, model, own_bank, folder):
    captioner, tab, text = Captioner.load(model.source, own_bank), visit(model, own_bank), f"A {MARKUP} quokka"
    files, version = queued(tab, folder), Bank(own_bank).version
    truth = captioner.explain(files[:6])
    assert [one.confidence for one in truth] == sorted(one.confidence for one in truth) and files[6].name == "cut.png"
    expect(tab.locator(".tile .quote")).to_have_text([*(one.caption for one in truth), ""])
    expect(tab.locator(".tile").last).to_contain_text("it is not an image")
    expect(notice(tab, "Passed over 1 file")).to_be_visible()

    for key in ("a", "e", "Control+a"):
        tab.keyboard.press(key)
    tab.keyboard.insert_text(text)
    for key in ("Enter", "s", "a", "u", "ArrowRight", "e", "Control+a"):
        tab.keyboard.press(key)
    tab.keyboard.type("Half")
    expect(tab.locator("#tally")).to_have_text("7 images · 1 accepted · 1 edited · 1 skipped · 1 failed")
    tab.wait_for_timeout(200)  # for the browser to store the last key

    tab.reload()
    expect(tab.locator(".verdict")).to_have_text(["accepted", "edited", "skipped"])
    expect(tab.get_by_role("textbox", name="Caption")).to_be_focused()
    expect(tab.get_by_role("textbox", name="Caption")).to_have_value("Half")
    tab.get_by_role("button", name="Teach 2").click()
    expect(notice(tab, "First save or cancel your edit")).to_be_visible()
    tab.keyboard.press("Escape")
    tab.get_by_role("button", name="Teach 2").click()
    expect(tab.locator(".verdict")).to_have_text(["accepted, taught", "edited, taught", "skipped"])
    taught = captioner.list_memory(corrections=True)
    assert (taught.bank_version, [one.teaches for one in taught.records]) == (version + 1, [True, True])
    assert captioner.caption(files[:2]) == [truth[0].caption, text]

    tab.get_by_role("link", name="Bank").click()
    tab.get_by_role("button", name="Undo version").click()
    tab.keyboard.press("Enter")
    expect(tab.locator("#summary")).to_contain_text("0 corrections")
    tab.get_by_role("link", name="Review").click()
    expect(tab.get_by_role("button", name="Teach 2")).to_be_enabled()
    tab.keyboard.press("w")
    expect(tab.locator("#imageName")).to_have_text(str(files[4].relative_to(folder.parent)))
    expect(tab.locator(".first .caption")).to_have_text(truth[4].caption)
    tab.get_by_label("Correct it").fill("From the evidence")
    tab.keyboard.press("Enter")
    expect(tab.locator(".first .caption")).to_have_text("From the evidence")
    tab.go_back()
    expect(tab.locator(".tile", has_text="From the evidence").locator(".verdict")).to_have_text("edited, corrected")
    [record] = captioner.list_memory(files[4].name, corrections=True).records
    captioner.remove(record.id)
    tab.reload()
    expect(tab.get_by_role("button", name="Only correct 3")).to_be_enabled()


def test_the_export_is_safe_in_a_spreadsheet_and_corrects_what_was_approved(visit, model, own_bank, folder, cli):
    tab, text = visit(model, own_bank, token=None), '=1+1, "Größe"'
    files = queued(tab, folder)
    expect(tab.locator("#queueReadOnly")).to_contain_text("Edits are off")
    tab.keyboard.press("a")
    tab.keyboard.press("e")
    tab.get_by_role("textbox", name="Caption").fill(text)
    tab.keyboard.press("Enter")
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Export CSV").click()
    download.value.save_as(table := folder.parent / "captions.csv")
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert len(rows) == 7 and all(row["image"].startswith("'=shots/") for row in rows)
    assert [row["caption"] for row in rows if row["review"] == "edited"] == [f"'{text}"]
    assert "2 corrected, 5 left out" in cli("memory", "correct", own_bank, "--table", table).out
    assert Captioner.load(model.source, own_bank).caption(files[1]) == text


def test_cards_that_were_reached_stay_put_while_captions_arrive_and_only_a_page_is_drawn(visit, model, photos):
    tab, names = visit(model), [f"{number}.png" for number in range(60)]
    files = [{"name": name, "mimeType": "image/png", "buffer": photos[0].read_bytes()} for name in names]
    tab.set_input_files("#files", files[50:])
    expect(tab.locator(".tile")).to_have_count(10)
    tab.keyboard.press("a")
    tab.keyboard.press("e")
    tab.set_input_files("#files", files[:50])  # equally confident, and first by name
    tab.keyboard.type("typed on")
    expect(tab.locator("#gridPager")).to_contain_text("1 to 48 of 60")
    expect(tab.locator(".tile .id")).to_have_text([*names[50:52], *names[:46]])
    assert "typed on" in tab.locator("textarea:focus").input_value()
    tab.get_by_role("button", name="Next").click()
    expect(tab.locator(".tile")).to_have_count(12)
    tab.get_by_role("button", name="Clear").click()
    expect(tab.get_by_role("dialog")).to_contain_text("1 reviewed caption will be lost")
    tab.keyboard.press("Enter")
    expect(tab.get_by_text("Drop a folder here")).to_be_visible()


def test_the_bank_is_paged_searched_pruned_and_undone_step_by_step(visit, model, own_bank, photos):
    captioner = Captioner.load(model.source, own_bank)
    for photo, text in zip(photos, ["First quokka", f"Second quokka {MARKUP}", "Third"], strict=False):
        captioner.correct(photo, text)
    tab = visit(model, own_bank)
    tab.get_by_role("link", name="Bank").click()
    tab.get_by_role("button", name="Next").click()
    expect(tab.locator("#recordPager")).to_contain_text("25 to 48 of 99")
    page = captioner.list_memory(offset=24, limit=24).records
    expect(tab.locator("#records .id")).to_have_text([f"{one.id} · {one.source}" for one in page])
    expect(tab.locator("#records img").first).not_to_have_js_property("naturalWidth", 0)

    tab.get_by_label("Search").fill("QUOKKA")
    expect(tab.locator("#records .card")).to_have_count(2)
    tab.locator("#records .card", has_text="Second").get_by_role("button", name="Withdraw this correction").click()
    tab.keyboard.press("Enter")
    expect(tab.locator("#records .quote")).to_have_text(["First quokka"])

    tab.get_by_label("Search").fill("")
    tab.get_by_label("Only corrections").check()
    for undone, left in ((5, 1), (4, 1), (3, 0)):
        tab.get_by_role("button", name=f"Undo version {undone}").click()
        tab.keyboard.press("Enter")
        expect(tab.locator("#versions li").first).to_contain_text(f"rollback to {undone - 1}")
        expect(tab.locator("#records .card")).to_have_count(left)

    captioner.correct(photos[3], "Someone else's")
    tab.get_by_role("button", name="Go back to 5").click()
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("alert")).to_contain_text("has moved on to version 10")
    expect(tab.locator("#records .quote")).to_have_text(["Someone else's"])
    tab.set_viewport_size({"width": 340, "height": 700})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 340
