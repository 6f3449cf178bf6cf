"""The Bank view."""

from playwright.sync_api import expect

from memcap_ray import Captioner
from tests.browser import MARKUP


def test_the_bank_is_paged_searched_pruned_and_undone_step_by_step(visit, model, own_bank, photos):
    captioner = Captioner.load(model.source, own_bank)
    for photo, text in zip(photos, ["First crème quokka", f"Second quokka crème {MARKUP}", "Third"], strict=False):
        captioner.correct(photo, text)
    tab = visit(model, own_bank)
    tab.get_by_role("link", name="Bank").click()
    expect(tab.locator("#versions .changes").nth(1)).to_contain_text(f"{photos[1].name}: added “Second quokka")
    tab.get_by_role("button", name="Next").click()
    expect(tab.locator("#recordPager")).to_contain_text("25 to 48 of 99")
    expect(tab.locator("#records .card").first).to_be_in_viewport()
    page = captioner.list_memory(offset=24, limit=24).records
    expect(tab.locator("#records .id")).to_have_text([f"{record.id} · {record.source}" for record in page])
    expect(tab.locator("#records img").first).not_to_have_js_property("naturalWidth", 0)

    tab.get_by_label("Search").fill("QUOKKA creme")
    expect(tab.locator("#records .card")).to_have_count(2)
    tab.locator("#records .card", has_text="Second").get_by_role("button", name="Withdraw this correction").click()
    tab.keyboard.press("Enter")
    expect(tab.locator("#records .quote")).to_have_text(["First crème quokka"])
    expect(tab.locator("#versions")).not_to_contain_text("Second")

    tab.get_by_label("Search").fill("")
    tab.get_by_label("Only corrections").check()
    # Version 4 added what has been withdrawn, so there is nothing of it to undo.
    for undone, named, left in (5, f"{photos[2].name}: added “Third”", 1), (3, "“First crème quokka”", 0):
        tab.get_by_role("button", name=f"Undo version {undone}").click()
        expect(tab.get_by_role("dialog")).to_contain_text(named)
        tab.keyboard.press("Enter")
        expect(tab.locator("#versions > li").first).to_contain_text(f"rollback to {undone - 1}")
        expect(tab.locator("#versions > li").first).to_contain_text("took back")
        expect(tab.locator("#records .card")).to_have_count(left)

    captioner.correct(photos[3], "Someone else's")
    tab.get_by_role("button", name="Go back to 5").click()
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("alert")).to_contain_text("has moved on to version 9")
    expect(tab.locator("#records .quote")).to_have_text(["Someone else's"])
    tab.set_viewport_size({"width": 340, "height": 700})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 340
