"""No key, tap, reload or second tab loses what was typed in the Review view."""

import random

import pytest
from playwright.sync_api import expect

from memcap_ray import Captioner
from tests.serving.page.reviewing import card, chosen, folder_of, press, queued, retype, second_tab

pytestmark = pytest.mark.slow


@pytest.fixture
def tab(visit, model, own_bank):
    return visit(model, own_bank)


@pytest.fixture
def files(tab, photos, tmp_path):
    return queued(tab, folder_of(photos[:4], tmp_path / "shots"), 4)


def test_two_tabs_are_one_review(tab, files):
    other = second_tab(tab)
    press(other, "a", "s")
    retype(other, "A draft")
    tab.get_by_role("button", name="Caption the rest again").click()
    tab.reload()
    expect(tab.locator("#tally")).to_have_text("2 left of 4 · 1 accepted · 1 skipped · 1 being edited")
    expect(card(tab, files[2]).get_by_role("textbox")).to_have_value("A draft")

    press(other, "Enter")
    expect(card(tab, files[2]).locator(".quote")).to_have_text("A draft")
    card(tab, files[2]).locator(".name").click()
    press(tab, "a")
    expect(card(other, files[2]).locator(".quote")).to_have_text("A draft")

    tab.get_by_role("button", name="Clear").click()
    expect(tab.get_by_role("dialog")).to_contain_text("keeps 1 card with typed text")
    card(other, files[3]).get_by_role("button", name="Edit").click()
    other.keyboard.type(" while the question was open")
    expect(card(tab, files[3]).locator("textarea")).to_have_value(
        card(other, files[3]).locator("textarea").input_value()
    )
    tab.get_by_label("Discard that text too").check()
    tab.get_by_role("dialog").get_by_role("button", name="Clear").click()
    for page in tab, other:
        expect(page.locator(".tile .name")).to_have_text([f"shots/{files[3].name}"])


def test_undo_and_redo_follow_the_order_of_the_decisions_across_a_reload(tab, files):
    suggested = card(tab, files[2]).locator(".quote").inner_text()
    press(tab, "s", "ArrowRight")
    retype(tab, "Typed words")
    press(tab, "Enter")
    tab.reload()
    expect(tab.locator(".verdict")).to_have_text(["skipped", "edited"])
    press(tab, "u")
    expect(chosen(tab).locator(".quote, .earlier")).to_have_text([suggested, "You typed “Typed words” Use"])
    press(tab, "Control+z")
    expect(tab.locator(".verdict")).to_have_count(0)
    expect(tab.get_by_role("button", name="Undo")).to_be_disabled()

    tab.reload()
    for _ in range(2):
        tab.get_by_role("button", name="Redo").click()
    expect(chosen(tab).locator(".quote, .verdict")).to_have_text(["Typed words", "edited"])
    expect(tab.get_by_role("button", name="Redo")).to_be_disabled()


def test_text_that_a_decision_or_escape_sets_aside_stays_on_its_card(tab, files):
    retype(tab, "Saved")
    press(tab, "Enter", "ArrowLeft", "s")
    retype(tab, "Cancelled")
    press(tab, "Escape", "ArrowRight")
    retype(tab, "Half typ")
    chosen(tab).locator(".name").click()
    press(tab, "a")
    expect(tab.locator(".earlier bdi")).to_have_text(["Saved", "Cancelled"])
    expect(card(tab, files[2]).locator(".quote")).to_have_text("Half typ")
    card(tab, files[0]).get_by_role("button", name="Use").click()
    press(tab, "Enter")
    expect(card(tab, files[0]).locator(".quote, .verdict")).to_have_text(["Saved", "edited"])


def test_a_key_that_the_database_never_stored_outlasts_a_reload(tab, files):
    press(tab, "e")
    tab.evaluate("() => { IDBDatabase.prototype.transaction = () => { throw new Error('closing') } }")
    press(tab, "Control+a")
    tab.keyboard.type("Last words")
    tab.reload()
    expect(tab.locator("textarea:focus")).to_have_value("Last words")


def test_a_review_that_the_first_version_of_the_page_stored_is_carried_over(tab):
    home = tab.url.partition("#")[0]
    tab.goto(f"{home}healthz")
    store = """async (name) => {
      indexedDB.deleteDatabase(name);
      const opening = indexedDB.open(name, 1);
      opening.onupgradeneeded = () => {
        opening.result.createObjectStore("files", { keyPath: "key" });
        const items = opening.result.createObjectStore("items", { keyPath: "key" });
        items.put({ key: "a", name: "a.png", review: "edited", text: "Mine", draft: null });
        items.put({ key: "b", name: "b.png", draft: "Half" });
      };
      await new Promise((resolve) => (opening.onsuccess = resolve));
      opening.result.close();
    }"""
    tab.evaluate(store, f"memcap {home}")
    tab.goto(home)
    expect(tab.locator(".edited .quote")).to_have_text("Mine")
    expect(tab.locator(".tile textarea")).to_have_value("Half")


TEXTS_BY_NAME = """() => Object.fromEntries([...document.querySelectorAll(".tile")].map((tile) =>
  [tile.querySelector(".name").textContent, `${tile.textContent} ${tile.querySelector("textarea")?.value}`]))"""
TAPS = ["Accept", "Edit", "Skip", "Reopen", "Save", "Cancel", "Use", "Undo", "Redo"]
KEYS = ["a", "s", "u", "r", "Control+z", "ArrowLeft", "ArrowRight", "Enter", "Escape"]


class Reviewer:
    """Does things at random in one or more tabs, and remembers each word that it typed with its card's name."""

    def __init__(self, tab, folder, seed):
        self.tabs, self.folder, self.random = [tab], folder, random.Random(seed)
        self.typed, self.count = {}, 0

    def step(self):
        tab = self.random.choice(self.tabs)
        tab.bring_to_front()
        weights = {self.type: 6, self.key: 7, self.tap: 5, self.reload: 1.2, self.change_tabs: 0.8, self.again: 0.5}
        weights |= {self.teach: 0.5, self.clear: 0.5}
        [action] = self.random.choices(list(weights), list(weights.values()))
        action(tab)

    def type(self, tab):
        tile = tab.locator(".tile").nth(self.random.randrange(tab.locator(".tile").count()))
        name, self.count = tile.locator(".name").inner_text(), self.count + 1
        was_open = tile.locator("textarea").count()
        tile.locator(".name").click()
        # Deleting one's own unfinished text is no loss, so only an editor that has just opened is typed over.
        press(tab, "e", "Control+a" if not was_open and self.random.random() < 0.5 else "Control+End")
        tab.keyboard.type(f" w{self.count}x")
        self.typed[f"w{self.count}x"] = name
        if self.random.random() < 0.15:
            self.reload(tab)

    def key(self, tab):
        key = self.random.choice(KEYS)
        if key not in ("Enter", "Escape") or not tab.locator("textarea:focus").count():
            chosen(tab).locator(".name").click()
        press(tab, key)

    def tap(self, tab):
        offered = [tab.locator(f"#queue button:enabled:text-is('{label}')") for label in TAPS]
        buttons = self.random.choice([buttons for buttons in offered if buttons.count()])
        buttons.nth(self.random.randrange(buttons.count())).tap()

    def reload(self, tab):
        tab.reload()
        self.settle()

    def change_tabs(self, tab):
        if len(self.tabs) == 1 or (len(self.tabs) == 2 and self.random.random() < 0.5):
            self.tabs.append(second_tab(tab))
        else:
            self.tabs.remove(tab)
            tab.close()
        self.settle()

    def again(self, tab):
        tab.get_by_role("button", name="Caption the rest again").tap()
        self.settle()

    def teach(self, tab):
        if tab.locator("#teachAll").is_enabled():
            tab.locator("#teachAll").tap()
            expect(tab.locator("#teachAll")).to_have_text("Teach 0")

    def clear(self, tab):
        """A card may go only once the bank has the caption that was approved after the last typing."""
        self.check()
        taught = {name for name, text in tab.evaluate(TEXTS_BY_NAME).items() if "taught" in text}
        tab.get_by_role("button", name="Clear").tap()
        tab.get_by_role("dialog").get_by_role("button", name="Clear").tap()
        expect(tab.locator("dialog")).to_have_count(0)
        gone = taught - tab.evaluate(TEXTS_BY_NAME).keys()
        self.typed = {word: name for word, name in self.typed.items() if name not in gone}
        tab.set_input_files("#folder", self.folder)
        self.settle()

    def settle(self):
        for tab in self.tabs:
            expect(tab.locator(".tile")).to_have_count(len(list(self.folder.iterdir())))
            expect(tab.locator("#tally")).not_to_contain_text("being captioned")

    def agree(self):
        """Wait until every tab has heard of every entry. No person changes tabs more quickly than that."""
        entries = "[...views.review.queue.shelf.records.journal.keys()].sort().join()"
        for _ in range(200):
            if len({tab.evaluate(entries) for tab in self.tabs}) == 1:
                return
            self.tabs[0].wait_for_timeout(50)
        pytest.fail("the tabs never came to agree")

    def check(self):
        self.agree()
        for tab in self.tabs:
            texts = tab.evaluate(TEXTS_BY_NAME)
            assert [word for word, name in self.typed.items() if word not in texts[name]] == []
        assert len({tab.locator("#tally").inner_text() for tab in self.tabs}) == 1


@pytest.mark.parametrize("seed", [1, 2])
def test_random_keys_taps_reloads_and_tabs_lose_no_typed_text(tab, files, model, own_bank, seed):
    reviewer = Reviewer(tab, files[0].parent, seed)
    for _ in range(90):
        reviewer.step()
        reviewer.check()

    last = reviewer.tabs[0]
    reviewer.reload(last)
    reviewer.check()
    assert len(reviewer.typed) > 10
    expect(last.locator("#teaching")).to_be_visible()
    reviewer.teach(last)
    captioner = Captioner.load(model.source, own_bank)
    for file in files:
        if (
            card(last, file).locator(".verdict:has-text('taught')").count()
            and card(last, file).locator(".quote").count()
        ):
            assert captioner.caption(file) == card(last, file).locator(".quote").text_content()
