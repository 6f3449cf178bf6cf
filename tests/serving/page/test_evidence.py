"""The Evidence view, and its form."""

import io
import re
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from memcap_ray import Captioner
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.memory.bank.edits import set_method
from memcap_ray.memory.settings import Consensus
from memcap_ray.methods.mixture import Mixing
from memcap_ray.models.store import Model
from memcap_ray.serving.routes import page
from memcap_ray.serving.schemas import MAX_BODY_BYTES
from tests.browser import MARKUP, carrying, notice, upload
from tests.support import copy_of

pytestmark = pytest.mark.slow

EDITS = re.compile(r"v1/memory/examples(\?bank=default$|/[^/]*$)")


def save(tab, text):
    tab.get_by_label("Correct it").fill(text)
    tab.keyboard.press("Enter")


def held(model, bank):
    records = Captioner.load(model.source, bank).list_memory().records
    return sorted((record.kind, *record.captions) for record in records if record.source != "scenes")


def test_the_policy_lets_nothing_run_but_the_pages_own_script():
    html, headers = page()
    policy = dict(directive.split(" ", 1) for directive in headers["Content-Security-Policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert re.fullmatch(r"'sha256-[\w+/=]+'", policy["script-src"]) and "unsafe" not in str(policy)
    assert not re.search(r"""(src|href)=["']?(https?:)?//""", html)


def test_by_keyboard_each_word_shows_the_evidence_that_python_gives(visit, model, own_bank, photos):
    set_method(own_bank, Mixing(k=8, weight=0.5, consensus=Consensus(images=7, beams=3)))
    truth, tab = Captioner.load(model.source, own_bank).explain(photos[0]), visit(model, own_bank)
    with tab.expect_file_chooser() as chooser:
        tab.get_by_role("button", name="Choose an image").press("Enter")
    chooser.value.set_files(photos[0])
    expect(tab.locator(".caption")).to_have_text([truth.caption, Captioner.load(model.source).caption(photos[0])])

    tab.keyboard.press("Home")
    for word in truth.words[:3]:
        [token] = word.tokens
        expect(tab.locator(".word:focus[aria-pressed=true]")).to_have_text(word.word, ignore_case=True)
        added = [float(text.lstrip("<")) for text in tab.locator(".shares b").all_inner_texts()]
        assert added == pytest.approx([(1 - token.weight) * token.p_model, token.weight * token.p_memory], abs=0.011)
        cards = tab.locator(".neighbours .card")
        assert {text.split(" · ")[0] for text in cards.locator(".id").all_inner_texts()} <= {
            neighbour.image_id for neighbour in token.neighbours
        }
        expect(cards.first.locator("mark")).to_have_text(token.token, ignore_case=True)
        stage, outline = (tab.locator(f".figure {name}").bounding_box() for name in (".stage", ".outline"))
        corner = [(outline[axis] - stage[axis]) / stage[side] for axis, side in (("x", "width"), ("y", "height"))]
        assert corner == pytest.approx(word.regions[0].box[:2], abs=0.01)
        tab.keyboard.press("ArrowRight")
    expect(cards.first.locator("img")).not_to_have_js_property("naturalWidth", 0)
    tab.keyboard.press("End")
    expect(tab.locator(".why h2")).to_contain_text("the end of caption")

    tab.keyboard.press("Tab")  # one stop for each caption
    tab.keyboard.press("Enter")
    expect(tab.locator(".said:not(.first) .word:focus[aria-pressed=true]")).to_have_count(1)
    expect(tab.locator(".shares .memory, .neighbours")).to_have_count(0)

    vote = tab.locator(".consensus")
    expect(vote).to_contain_text(f"agreement {truth.consensus.agreement:.2f}")
    vote.get_by_role("button", name="Show all 7").press("Enter")
    expect(vote.locator(".quote")).to_have_text([voter.caption for voter in truth.consensus.voters])
    tab.set_viewport_size({"width": 340, "height": 700})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_typed_correction_takes_stays_text_and_can_be_withdrawn(visit, model, own_bank, photos):
    captioner, tab = Captioner.load(model.source, own_bank), visit(model, own_bank)
    text, before = f"A {MARKUP} ring.\nGröße: https://a.b", captioner.caption(photos[0])
    tab.set_input_files("#file", photos[0])
    save(tab, text)
    expect(notice(tab, f"in version 3. It was “{before}”")).to_be_visible()
    expect(tab.locator(".first .badge")).to_have_text("a correction")
    caption = tab.locator(".first .caption")
    assert caption.text_content() == tab.locator(".viewer .card .quote").text_content() == text
    assert captioner.caption(photos[0]) == text
    expect(tab.locator("#summary")).to_contain_text("1 correction")

    tab.set_viewport_size({"width": 3000, "height": 900})
    letters = """word => { const range = new Range(); range.selectNodeContents(word.firstChild);
        return range.getBoundingClientRect().toJSON() }"""
    words = caption.locator(".word:not(.stop)").all()
    at = [word.text_content() for word in words].index("Größe")
    ring, (size, _, *address) = words[at - 1].evaluate(letters), [word.evaluate(letters) for word in words[at:]]
    assert size["top"] > ring["top"] + 10 and size["left"] == pytest.approx(words[0].evaluate(letters)["left"], abs=1)
    assert [box["left"] for box in address[1:]] == pytest.approx([box["right"] for box in address[:-1]], abs=1)

    tab.locator(".held").get_by_role("button", name="Withdraw this correction").press("Enter")
    tab.keyboard.press("Enter")
    expect(caption).to_have_text(before)
    assert captioner.caption(photos[0]) == before
    expect(tab.get_by_label("Correct it")).to_be_focused()
    paste = "d => document.activeElement.dispatchEvent(new ClipboardEvent('paste', {clipboardData: d, bubbles: true}))"
    tab.evaluate(paste, carrying(tab, photos[1]))
    expect(caption).to_have_text(captioner.caption(photos[1]))


def test_what_is_typed_while_an_image_loads_is_for_that_image(visit, model, own_bank, photos):
    captioner, tab = Captioner.load(model.source, own_bank), visit(model, own_bank)
    before = captioner.caption(photos[0])
    tab.set_input_files("#file", photos[0])
    expect(tab.locator(".first .caption")).to_have_text(before)
    with tab.engine.model_lock:
        tab.set_input_files("#file", photos[1])
        expect(tab.get_by_text(f"Reading {photos[1].name}")).to_be_visible()
        tab.get_by_label("Correct it").fill("The second")
    expect(tab.locator(".first .caption")).to_be_visible()
    tab.keyboard.type(" one")
    tab.keyboard.press("Enter")
    expect(tab.locator(".first .caption")).to_have_text("The second one")
    assert captioner.caption(photos[:2]) == [before, "The second one"]


def test_examples_are_all_kept_and_each_removal_names_what_it_removes(visit, model, own_bank, photos):
    Captioner.load(model.source, own_bank).correct(photos[0], "Pinned")
    tab = visit(model, own_bank)
    tab.set_input_files("#file", photos[0])
    tab.get_by_label("Pin this text").uncheck()
    save(tab, "First")
    expect(tab.locator(".held li")).to_have_count(2)
    save(tab, "Second")
    expect(tab.locator(".held li")).to_have_count(3)
    assert held(model, own_bank) == [("correction", "Pinned"), ("example", "First"), ("example", "Second")]

    tab.reload()
    tab.set_viewport_size({"width": 340, "height": 600})
    tab.set_input_files("#file", photos[0])
    tab.get_by_label("Correct it").fill("A draft")
    tab.locator(".held li", has_text="First").get_by_role("button", name="Remove this example").click()
    expect(tab.get_by_role("dialog")).to_contain_text("“First”")
    tab.keyboard.press("Enter")
    expect(notice(tab, "Removed the example “First”")).to_be_in_viewport()
    assert held(model, own_bank) == [("correction", "Pinned"), ("example", "Second")]

    tab.get_by_label("Pin this text").uncheck()
    save(tab, "First")
    tab.get_by_role("button", name="Put it back").click()
    expect(tab.locator(".held li")).to_have_count(3)


def test_the_form_shows_what_is_stored_and_a_new_spelling_keeps_it(visit, model, own_bank, photos):
    captioner, tab = Captioner.load(model.source, own_bank), visit(model, own_bank)
    captioner.correct(photos[0], "Frist", teach=True, exact=True)
    tab.set_input_files("#file", photos[0])
    expect(tab.get_by_label("Correct it")).to_have_value("Frist")
    expect(tab.locator("#result input:checked")).to_have_count(3)
    for text, teaches in ("First", True), ("Second", False):
        tab.get_by_label("Teach similar images too").set_checked(teaches)
        save(tab, text)
        expect(tab.locator(".first .caption")).to_have_text(text)
        [record] = captioner.list_memory(corrections=True).records
        assert (record.teaches, record.exact) == (teaches, True)


def test_under_redaction_a_copys_correction_replaces_the_originals_and_keeps_its_kind(visit, model, own_bank, photos):
    captioner, tab = Captioner.load(model.source, own_bank), visit(model, own_bank, redact=True)
    captioner.correct(photos[0], "Old", teach=True)
    tab.set_input_files("#file", upload("half.jpg", copy_of(photos[0], 0.5, 90)))
    expect(tab.get_by_label("Teach similar images too")).to_have_js_property("indeterminate", True)
    save(tab, "New")
    expect(tab.locator(".first .caption")).to_have_text("New")
    [record] = captioner.list_memory(corrections=True).records
    assert (captioner.caption(photos[0]), record.teaches) == ("New", True)


def test_typed_text_outlasts_a_bad_file_another_image_and_a_reload(visit, model, own_bank, photos, tmp_path):
    tab = visit(model, own_bank)
    field = tab.get_by_label("Correct it")
    tab.set_input_files("#file", photos[0])
    field.fill("Long in the typing")
    (heavy := tmp_path / "heavy.png").write_bytes(bytes(MAX_BODY_BYTES + 1))
    Image.new("1", (10_000, 9_000)).save(wide := tmp_path / "wide.png")
    for file, reason in (upload("bad.png", b"no picture"), "not an image"), (heavy, "32 MiB"), (wide, "pixels"):
        tab.set_input_files("#file", file)
        expect(tab.get_by_role("alert")).to_contain_text(reason)
        expect(tab.locator("#imageName")).to_have_text(photos[0].name)
        expect(field).to_have_value("Long in the typing")

    tab.set_input_files("#file", photos[1])
    expect(tab.locator("#unsaved")).to_contain_text(f"“Long in the typing” for {photos[0].name}")
    expect(field).to_have_value("")
    tab.reload()
    expect(tab.locator("#unsaved")).to_contain_text("Long in the typing")
    tab.set_input_files("#file", photos[0])
    expect(field).to_have_value("Long in the typing")
    field.press("Enter")
    expect(tab.locator(".first .caption")).to_have_text("Long in the typing")
    tab.set_input_files("#file", photos[1])
    expect(tab.locator(".first .badge")).to_contain_text("confidence")
    expect(tab.locator("#unsaved li")).to_have_count(0)


def test_an_examples_own_image_is_not_taken_for_a_correction(visit, model, own_bank, scenes):
    tab = visit(model, own_bank)
    tab.set_input_files("#file", next(scenes.examples("train")).image)
    expect(tab.locator(".first .badge")).to_have_text("an example’s own caption")
    expect(tab.locator(".held li")).to_have_count(0)


def test_a_copys_correction_replaces_the_originals_unless_it_is_said_to_be_no_copy(visit, model, own_bank, photos):
    captioner, half = Captioner.load(model.source, own_bank), copy_of(photos[0], 0.5, 90)
    captioner.correct(photos[0], "Old")
    tab = visit(model, own_bank)
    tab.set_input_files("#file", upload("half.jpg", half))
    save(tab, "New")
    expect(tab.locator(".first .caption")).to_have_text("New")
    assert (captioner.caption(photos[0]), held(model, own_bank)) == ("New", [("correction", "New")])

    tab.get_by_label("Not for copies").last.check()
    tab.get_by_label("Teach similar images too").check()
    save(tab, "Its own")
    expect(notice(tab, "keeps its own correction")).to_be_visible()
    assert captioner.caption([photos[0], half]) == ["New", "Its own"]
    assert [(record.exact, record.teaches) for record in captioner.list_memory("Its own").records] == [(True, True)]


@pytest.mark.parametrize("trouble", ["someone else", "lost answer", "cut answer"])
def test_after_a_troubled_withdrawal_it_shows_what_the_bank_holds(visit, model, own_bank, photos, trouble):
    captioner = Captioner.load(model.source, own_bank)
    correction, tab = captioner.correct(photos[0], "Pinned"), visit(model, own_bank)
    tab.set_input_files("#file", photos[0])
    tab.locator(".held").get_by_role("button").click()

    def spoil(route):
        body = route.fetch().body()
        route.abort() if trouble == "lost answer" else route.fulfill(body=body[:20])

    captioner.remove(correction.id) if trouble == "someone else" else tab.route(EDITS, spoil, times=1)
    tab.keyboard.press("Enter")
    expect(notice(tab, "“Pinned” is no longer in the bank")).to_be_visible()
    expect(tab.locator(".first .caption")).to_have_text(correction.before)
    expect(tab.locator(".held li, #notices [role=alert]")).to_have_count(0)


def test_a_hung_edit_is_said_to_be_so_times_out_and_is_never_blamed_on_the_next_image(visit, model, own_bank, photos):
    tab, hung = visit(model, own_bank), []
    tab.clock.install()
    tab.route(EDITS, lambda route: hung.append(route), times=1)
    tab.set_input_files("#file", photos[0])
    with tab.expect_request(EDITS):
        save(tab, "First")
    tab.get_by_role("button", name="Saving").click()
    expect(notice(tab, "is still under way")).to_be_visible()

    tab.set_input_files("#file", photos[1])
    save(tab, "Second")
    expect(tab.locator(".first .caption")).to_have_text("Second")
    tab.clock.fast_forward(61_000)
    said = f"The correction of {photos[0].name} may or may not have been made: the server did not answer in 60 s"
    expect(tab.get_by_role("alert")).to_contain_text(said)
    assert held(model, own_bank) == [("correction", "Second")]
    hung[0].abort()


def test_a_neighbour_is_removed_from_its_card(visit, model, own_bank, photos):
    tab = visit(model, own_bank)
    tab.set_input_files("#file", photos[0])
    card = tab.locator(".neighbours .card").first
    image_id = card.locator(".id").inner_text().split(" · ")[0]
    card.get_by_role("button", name="Remove this example").click()
    tab.keyboard.press("Enter")
    expect(tab.locator("#summary")).to_contain_text("95 images")
    expect(tab.locator(".neighbours .id", has_text=image_id)).to_have_count(0)
    assert Captioner.load(model.source, own_bank).list_memory(image_id).total == 0


def test_a_webp_with_a_rotation_tag_is_shown_as_the_model_sees_it(visit, model):
    tab, file, exif = visit(model), io.BytesIO(), Image.Exif()
    exif[274] = 6
    Image.new("RGB", (120, 60), "red").save(file, "WEBP", exif=exif)
    tab.set_input_files("#file", upload("turned.webp", file.getvalue()))
    expect(tab.locator(".figure img")).to_have_js_property("naturalHeight", 120)


def test_a_pretrained_models_word_shows_each_of_its_tokens(
    visit, pretrained_model, scenes, make_bank, photos, tmp_path
):
    bank = str(make_bank(pretrained_model, tmp_path / "tiny", dataset=scenes, limit=4, mixing=Mixing(k=4, weight=0.9)))
    captioner = Captioner.load(pretrained_model.source, bank)
    captioner.add(photos[:1], ["A zeppelin above Köln"])
    copy = copy_of(photos[0], 1, 90)  # the example itself would have its caption quoted, and not decoded
    truth, tab = captioner.explain(copy), visit(pretrained_model, bank)
    place, word = next((place, word) for place, word in enumerate(truth.words) if len(word.tokens) > 1)
    tab.set_input_files("#file", upload("copy.jpg", copy))
    tab.locator(".first .word:not(.stop)").nth(place).click()
    expect(tab.locator(".pieces .chip")).to_have_text([token.token.strip() or "space" for token in word.tokens])
    tab.locator(".chip").first.press("ArrowRight")
    expect(tab.locator(".why .total")).to_contain_text(f"Probability of “{word.tokens[1].token.strip()}”")
    expect(tab.locator(".neighbours .card").first).to_be_visible()


def test_an_endpoints_word_shows_the_examples_that_were_in_its_prompt(visit, endpoint, own_bank, photos):
    endpoint.reply = lambda request: "I cannot describe this." if endpoint.requests[1:] else "Caption: There is a yak."
    tab = visit(Model.load("openai:seer", encoder=EncoderConfig(kind="builtin")), own_bank)
    tab.set_input_files("#file", photos[0])
    expect(tab.locator(".first .word:not(.stop)")).to_have_text(["There", "is", "a", "yak", "."])
    tab.locator(".first .word:not(.stop)").nth(2).click()
    expect(tab.locator(".neighbours .card").first).to_be_visible()
    tab.set_input_files("#file", photos[1])
    expect(tab.get_by_text("the model refused")).to_be_visible()


def test_an_id_with_markup_stays_text_and_finds_its_thumbnail(visit, model, own_bank, photos):
    odd_id = f"a/b?c#{MARKUP}"
    Captioner.load(model.source, own_bank).correct(photos[0], "A ring.", id=odd_id)
    tab = visit(model, own_bank, token=None)
    tab.set_input_files("#file", photos[0])
    expect(tab.locator(".card .id")).to_have_text(f"{odd_id} · corrections")
    expect(tab.locator(".card img")).not_to_have_js_property("naturalWidth", 0)
    expect(tab.locator("#result").get_by_text("Edits are off")).to_be_visible()


def test_a_dropped_image_shows_where_each_sentence_looked(visit, imap_model, paragraphs):
    image = Path(next(paragraphs.examples("test")).image)
    truth, tab = Captioner.load(imap_model.source).explain(image), visit(imap_model)
    tab.dispatch_event("#result .drop", "drop", {"dataTransfer": carrying(tab, image)})
    expect(tab.locator(".caption")).to_have_text([truth.caption])
    expect(tab.locator("#summary")).to_contain_text("No memory")
    sentences = re.findall(r"\w[^.]*\.", truth.caption)
    assert len(sentences) > 1
    expect(tab.locator(".sentence")).to_have_text([f"{at} {text}" for at, text in enumerate(sentences, 1)])

    totals = {}
    for region in (region for word in truth.words if word.sentence == 1 for region in word.regions):
        totals[tuple(region.box)] = totals.get(tuple(region.box), 0) + region.attention
    ranked = sorted(totals, key=totals.get)
    veil = "(c, [l, t, r, b]) => c.getContext('2d').getImageData(c.width*(l+r)/2, c.height*(t+b)/2, 1, 1).data[3]"
    least, most = (tab.locator(".sentence canvas").nth(1).evaluate(veil, list(ranked[end])) for end in (0, -1))
    assert most < 5 and most < least
    tab.keyboard.press("ArrowDown")
    expect(tab.locator(".word:focus")).to_have_text(sentences[1].split()[0])


def test_a_server_that_redacts_shows_shares_and_no_records(visit, model, own_bank, photos):
    tab = visit(model, own_bank, redact=True)
    tab.set_input_files("#file", photos[0])
    expect(tab.get_by_text("records are not shown here")).to_be_visible()
    assert (tab.locator(".shares .memory").count(), tab.locator(".card").count()) == (1, 0)
    save(tab, "Pinned")
    expect(tab.locator(".held")).to_contain_text("--redact, which hides the ids that Withdraw needs")
    tab.get_by_role("link", name="Bank").click()
    expect(tab.locator("#bankNote")).to_contain_text("--redact")


def test_trouble_is_said_and_nothing_partial_goes_unmarked(visit, model, own_bank, photos):
    tab = visit(model, own_bank)
    tab.set_input_files("#file", upload(f"{MARKUP[9:]}.png", b"no picture"))
    expect(tab.get_by_role("alert")).to_contain_text(re.compile("<b id=injected>.png: it is not an image"))

    moved = Path(own_bank).rename(f"{own_bank}-moved")
    tab.set_input_files("#file", photos[0])
    expect(tab.get_by_role("alert")).to_contain_text("No caption with memory")
    expect(tab.locator(".said .label")).to_have_text(["Without memory"])
    moved.rename(own_bank)

    # A server without actors is never degraded.
    answer = Captioner.load(model.source, own_bank).explain(photos[0]).to_dict() | {"degraded": True}
    tab.route(re.compile("memory=true"), lambda route: route.fulfill(json=answer))
    tab.get_by_role("button", name="Try again").click()
    expect(tab.locator(".badge.warning")).to_contain_text("degraded")
    expect(tab.get_by_role("alert")).to_have_count(0)
