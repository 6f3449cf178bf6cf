"""Signing in to the page."""

from playwright.sync_api import expect

from memcap_ray import Captioner
from tests.browser import CAPTION_TOKEN, give_token


def test_nothing_is_shown_without_the_token_which_lasts_until_signing_out(visit, model, own_bank):
    tab = visit(model, own_bank, token="sésame", signs_in=False)
    give_token(tab, "wrong")
    expect(tab.get_by_role("alert")).to_contain_text("does not know that token")
    expect(tab.get_by_role("link", name="Bank")).to_be_hidden()
    give_token(tab, "sésame")
    tab.get_by_role("link", name="Bank").click()
    expect(tab.locator("#records img").first).not_to_have_js_property("naturalWidth", 0)
    tab.reload()
    expect(tab.locator("#records .card").first).to_be_visible()
    tab.get_by_role("button", name="Sign out").click()
    expect(tab.get_by_label("token")).to_be_focused()
    expect(tab.locator("#records .card")).to_have_count(0)


def test_a_caption_token_captions_and_is_told_what_it_cannot_do(visit, model, own_bank, photos):
    tab = visit(model, own_bank, signs_in=False)
    give_token(tab, CAPTION_TOKEN)
    tab.set_input_files("#file", photos[0])
    expect(tab.locator(".first .caption")).to_have_text(Captioner.load(model.source, own_bank).caption(photos[0]))
    expect(tab.locator(".card, textarea")).to_have_count(0)
    tab.get_by_role("link", name="Bank").click()
    expect(tab.locator("#bankNote")).to_contain_text("This token can only caption")
    expect(tab.get_by_role("alert")).to_have_count(0)
