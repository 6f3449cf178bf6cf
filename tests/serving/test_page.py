"""The page in Chromium, over the real routes and engine. Each server is under a route prefix."""

import re
import shutil
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect

from memcap_ray import Captioner
from memcap_ray.memory.bank.edits import set_mixing
from memcap_ray.memory.settings import Consensus, Mixing
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.routes import create_api, page
from tests.browser import MARKUP, chromium, watched_tab

TOKEN = "open-sesame"


@pytest.fixture(scope="module")
def site():
    app, listener = FastAPI(), socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with chromium() as browser:
        thread.start()
        yield SimpleNamespace(app=app, url=f"http://127.0.0.1:{listener.getsockname()[1]}", browser=browser)
    server.should_exit = True
    thread.join()


@pytest.fixture
def own_bank(bank, tmp_path):
    return str(shutil.copytree(bank.path, tmp_path / "memory"))


@pytest.fixture
def visit(site, tmp_path):
    home = f"{site.url}/{tmp_path.name}/"

    def serve_and_open(model, memory=None, token=TOKEN, **settings):
        engine = Engine(ServeConfig(model=model.source, memory=memory, shard_replicas=0, **settings))

        async def submit(job):
            return engine.caption([job])[0]

        site.app.mount(f"/{tmp_path.name}", create_api(engine, submit, token))
        tab.goto(home)
        return tab

    with watched_tab(site.browser, home) as tab:
        yield serve_and_open


def test_the_policy_lets_nothing_run_but_the_pages_own_script():
    html, headers = page()
    policy = dict(one.split(" ", 1) for one in headers["Content-Security-Policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert re.fullmatch(r"'sha256-[\w+/=]+'", policy["script-src"]) and "unsafe" not in str(policy)
    assert not re.search(r"""(src|href)=["']?(https?:)?//""", html)


def test_by_keyboard_each_word_shows_the_evidence_that_python_gives(visit, model, own_bank, photos):
    set_mixing(own_bank, Mixing(k=8, weight=0.5, consensus=Consensus(images=7, beams=3)))
    truth, tab = Captioner.load(model.source, own_bank).explain(photos[0]), visit(model, own_bank)
    with tab.expect_file_chooser() as chooser:
        tab.keyboard.press("Tab")
        expect(tab.get_by_role("button", name="Choose an image")).to_be_focused()
        tab.keyboard.press("Enter")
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
            one.image_id for one in token.neighbours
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
    captioner, tab, text = Captioner.load(model.source, own_bank), visit(model, own_bank), f"A {MARKUP} ring. Größe!"
    before, caption = captioner.caption(photos[0]), tab.locator(".first .caption")
    tab.set_input_files("#file", photos[0])
    tab.get_by_label("Correct it").fill(text)
    tab.get_by_label("token").fill("wrong")
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("status")).to_contain_text("not the server’s token")
    tab.keyboard.type(TOKEN)  # over the wrong one, which is selected
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("status")).to_contain_text(f"Corrected in version 3. It was “{before}”")
    assert caption.text_content() == tab.locator(".card .quote").text_content() == text == captioner.caption(photos[0])
    expect(tab.locator(".first .badge")).to_have_text("a correction")
    expect(tab.locator("#bank")).to_contain_text("1 correction")

    tab.get_by_role("button", name="Withdraw").press("Enter")
    expect(tab.get_by_role("status")).to_contain_text("Withdrawn")
    assert caption.text_content() == before == captioner.caption(photos[0])
    expect(tab.get_by_label("Correct it")).to_be_focused()

    tab.get_by_role("checkbox").uncheck()
    tab.get_by_role("button", name="Teach").click()
    expect(tab.get_by_role("status")).to_contain_text("Added as an example")
    expect(tab.locator("#bank")).to_contain_text("97 images · 0 corrections")


def test_an_id_with_markup_stays_text_and_finds_its_thumbnail(visit, model, own_bank, photos):
    odd_id = f"a/b?c#{MARKUP}"
    Captioner.load(model.source, own_bank).correct(photos[0], "A ring.", id=odd_id)
    tab = visit(model, own_bank, token=None)
    tab.set_input_files("#file", photos[0])
    expect(tab.locator(".card .id")).to_have_text(f"{odd_id} · corrections")
    expect(tab.locator(".card img")).not_to_have_js_property("naturalWidth", 0)
    expect(tab.get_by_text("Corrections are off")).to_be_visible()


def test_a_dropped_image_shows_where_each_sentence_looked(visit, imap_model, paragraphs):
    image = Path(next(paragraphs.examples("test")).image)
    truth, tab = Captioner.load(imap_model.source).explain(image), visit(imap_model)
    carried = tab.evaluate_handle(
        "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'a.png')); return d }",
        list(image.read_bytes()),
    )
    tab.dispatch_event(".drop", "drop", {"dataTransfer": carried})
    expect(tab.locator(".caption")).to_have_text([truth.caption])
    expect(tab.locator("#bank")).to_contain_text("No memory")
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
    expect(tab.get_by_text("does not show its memory’s records")).to_be_visible()
    assert (tab.locator(".shares .memory").count(), tab.locator(".card").count()) == (1, 0)


def test_trouble_is_said_and_nothing_partial_goes_unmarked(visit, model, own_bank, photos):
    tab = visit(model, own_bank)
    tab.set_input_files("#file", {"name": f"{MARKUP[9:]}.png", "mimeType": "image/png", "buffer": b"no picture"})
    expect(tab.get_by_role("alert")).to_contain_text(re.compile("<b id=injected>.png: it is not an image"))

    moved = Path(own_bank).rename(f"{own_bank}-moved")
    tab.set_input_files("#file", photos[0])
    expect(tab.get_by_role("alert")).to_contain_text("No caption with memory")
    expect(tab.locator(".said .label")).to_have_text(["Without memory"])
    moved.rename(own_bank)

    # A server without actors is never degraded, and a word model has one token to a word.
    answer = Captioner.load(model.source, own_bank).explain(photos[0]).to_dict() | {"degraded": True}
    answer["words"][0]["tokens"].append(answer["words"][1]["tokens"][0] | {"token": "ish", "p": 0.25})
    tab.route(re.compile("memory=true"), lambda route: route.fulfill(json=answer))
    tab.get_by_role("button", name="Try again").click()
    expect(tab.locator(".badge.warning")).to_contain_text("degraded")
    expect(tab.get_by_role("alert")).to_have_count(0)
    tab.locator(".word").first.click()
    tab.locator(".chip").first.press("ArrowRight")
    expect(tab.locator(".why h2")).to_have_text("Why “ish” probability 0.25")
