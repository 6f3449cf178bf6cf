"""The Review view: its order, filters and zoom, teaching, and the export."""

import io
import re
import shutil
import threading

import pytest
from PIL import Image
from playwright.sync_api import expect

from memcap_ray import Captioner
from memcap_ray.data.own_tables import image_checksum
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.store import Bank
from memcap_ray.serving.editing import Editor
from tests.browser import MARKUP, notice, upload
from tests.serving.page.reviewing import card, chosen, exported, folder_of, press, queued, retype

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(photos, tmp_path):
    names = [f"more/{number}.png" if number % 2 else f"{number}.png" for number in range(6)]
    folder = folder_of(photos[:6], tmp_path / "=shots", names)
    (folder / "more/notes.txt").write_text("No image")
    (folder / "more/cut.png").write_bytes(b"no picture")
    return folder


def corrections(model, bank):
    records = Captioner.load(model.source, bank).list_memory(corrections=True).records
    return sorted((*record.captions, record.teaches, record.exact) for record in records)


def test_a_folder_is_reviewed_by_keyboard_outlasts_a_reload_and_is_taught(visit, model, own_bank, folder):
    captioner, tab, text = Captioner.load(model.source, own_bank), visit(model, own_bank), f"A {MARKUP} quokka"
    files, version = queued(tab, folder, 7), Bank(own_bank).version
    truth = captioner.explain(files[:6])
    confidences = [caption.confidence for caption in truth]
    assert confidences == sorted(confidences) and files[6].name == "cut.png"
    expect(tab.locator(".tile .quote")).to_have_text([caption.caption for caption in truth])
    expect(tab.locator(".tile").last).to_contain_text("it is not an image")
    expect(notice(tab, "Passed over 1 file")).to_be_visible()

    press(tab, "a")
    retype(tab, text)
    press(tab, "Enter", "s", "a", "u", "ArrowRight")
    retype(tab, "Half")
    expect(tab.locator("#tally")).to_have_text(
        "4 left of 7 · 1 accepted · 1 edited · 1 skipped · 1 being edited · 1 failed"
    )

    tab.reload()
    expect(tab.locator(".verdict")).to_have_text(["accepted", "edited", "skipped"])
    expect(tab.locator("textarea:focus")).to_have_value("Half")
    tab.get_by_role("button", name="Teach 2").click()
    expect(tab.locator(".verdict")).to_have_text(["accepted, taught", "edited, taught", "skipped"])
    taught = captioner.list_memory(corrections=True)
    assert (taught.bank_version, [record.teaches for record in taught.records]) == (version + 1, [True, True])
    assert captioner.caption(files[:2]) == [truth[0].caption, text]

    tab.get_by_role("link", name="Bank").click()
    tab.get_by_role("button", name="Undo version").click()
    press(tab, "Enter")
    expect(tab.locator("#summary")).to_contain_text("0 corrections")
    tab.get_by_role("link", name="Review").click()
    expect(tab.get_by_role("button", name="Teach 2")).to_be_enabled()
    press(tab, "Escape", "w")
    expect(tab.locator("#imageName")).to_have_text(str(files[4].relative_to(folder.parent)))
    expect(tab.locator(".first .caption")).to_have_text(truth[4].caption)
    tab.get_by_label("Correct it").fill("From the evidence")
    press(tab, "Enter")
    expect(tab.locator(".first .caption")).to_have_text("From the evidence")
    tab.go_back()
    expect(tab.locator(".tile", has_text="From the evidence").locator(".verdict")).to_have_text("edited, corrected")
    [record] = captioner.list_memory(files[4].name, corrections=True).records
    captioner.remove(record.id)
    tab.reload()
    tab.get_by_role("button", name="Only correct 3").click()
    expect(tab.get_by_role("dialog")).to_contain_text(f"{files[4].name} was removed from the bank earlier")
    press(tab, "Enter")
    expect(tab.get_by_role("button", name="Only correct 0")).to_be_disabled()
    assert captioner.caption(files[4]) == "From the evidence"


@pytest.mark.parametrize("redact", [False, True])
def test_after_a_reload_during_teaching_the_cards_show_what_the_bank_took(
    visit, model, own_bank, photos, tmp_path, monkeypatch, redact
):
    tab, version = visit(model, own_bank, redact=redact), Bank(own_bank).version
    queued(tab, folder_of(photos[:4], tmp_path / "shots"), 4)
    press(tab, *"aaaa")
    arrived, reloaded, correct_many = threading.Event(), threading.Event(), Editor.correct_many

    def after_the_reload(*arguments):
        arrived.set()
        assert reloaded.wait(60)
        return correct_many(*arguments)

    monkeypatch.setattr(Editor, "correct_many", after_the_reload)
    tab.get_by_role("button", name="Teach 4").click()
    assert arrived.wait(60)
    tab.reload()
    expect(tab.get_by_role("button", name="Teach 4")).to_be_visible()
    reloaded.set()
    expect(tab.locator(".verdict")).to_have_text(["accepted, taught"] * 4)
    expect(tab.get_by_role("button", name="Teach 0")).to_be_disabled()

    edits.rollback(own_bank, version)
    tab.reload()
    tab.get_by_role("button", name="Teach 4").click()
    expect(notice(tab, "Taught 4 captions")).to_be_visible()
    expect(tab.get_by_role("button", name="Teach 0")).to_be_disabled()


def test_a_bad_card_and_a_photo_with_two_captions_keep_no_other_from_being_taught(
    visit, model, own_bank, photos, tmp_path
):
    names = ["a/same.png", "a/twice.png", "b/same.png", "b/twice.png", "good.png"]
    folder = folder_of([*photos[:2], *photos[:3]], tmp_path / "shots", names)
    (folder / "cut.png").write_bytes(b"no picture")
    tab, version = visit(model, own_bank), Bank(own_bank).version
    queued(tab, folder, 6)
    tab.get_by_label("Order").select_option("name")
    for text in "One", "Agreed", "Other", "Agreed", "Unreadable", "Good":
        retype(tab, text)
        press(tab, "Enter")
    tab.get_by_role("button", name="Teach 4").click()
    expect(notice(tab, "Taught 3 captions")).to_be_visible()
    expect(notice(tab, "1 caption could not be saved. shots/cut.png")).to_be_visible()
    assert corrections(model, own_bank) == [("Agreed", True, False), ("Good", True, False)]
    assert Bank(own_bank).version == version + 1

    tab.get_by_label("Show").select_option("failed")
    reasons = ["shots/b/same.png is the same photo", "shots/a/same.png is the same photo", "not an image"]
    expect(tab.locator(".tile p.warning")).to_contain_text(reasons)
    press(tab, "s")
    tab.get_by_role("button", name="Teach 2").click()
    expect(card(tab, folder / "b/same.png").locator(".verdict")).to_have_text("edited, taught")


def test_a_new_spelling_keeps_teaching_and_exactness_by_button_and_by_export(
    visit, model, own_bank, photos, tmp_path, cli
):
    Captioner.load(model.source, own_bank).correct(photos[0], "Frist", teach=True, exact=True)
    tab = visit(model, own_bank)
    queued(tab, folder_of(photos[:1], tmp_path / "shots"), 1)
    retype(tab, "First")
    press(tab, "Enter")
    tab.get_by_role("button", name="Only correct 1").click()
    expect(tab.locator(".verdict")).to_have_text("edited, taught, not for copies")
    retype(tab, "Second")
    press(tab, "Enter")
    exported(tab, table := tmp_path / "captions.csv")
    assert cli("memory", "correct", own_bank, "--table", table).code == 0
    assert corrections(model, own_bank) == [("Second", True, True)]


def test_the_export_is_safe_in_a_spreadsheet_and_corrects_what_was_approved(
    visit, model, own_bank, folder, photos, cli
):
    tab, text = visit(model, own_bank, token=None), '=1+1, "Größe"'
    files = queued(tab, folder, 7)
    expect(tab.locator("#queueReadOnly")).to_contain_text("Edits are off")
    press(tab, "a")
    retype(tab, text)
    press(tab, "Enter")
    retype(tab, "Half")
    table = folder.parent / "captions.csv"
    rows = {row["image"]: row for row in exported(tab, table)}
    edited, unfinished = (rows[f"'{file.relative_to(folder.parent)}"] for file in files[1:3])
    assert (len(rows), edited["caption"], unfinished["unapproved_typing"]) == (7, f"'{text}", "Half")
    assert edited["image_checksum"] == image_checksum(files[1].read_bytes())
    assert "2 corrected, 5 left out" in cli("memory", "correct", own_bank, "--table", table).out
    assert Captioner.load(model.source, own_bank).caption(files[1]) == text
    shutil.copy(photos[7], files[1])
    assert "no longer the file" in cli("memory", "correct", own_bank, "--table", table).err


def test_two_folders_with_the_same_paths_are_told_apart_and_the_same_folder_is_added_once(
    visit, model, photos, tmp_path
):
    tab = visit(model)
    first, second = folder_of(photos[:2], tmp_path / "may/shots"), folder_of(photos[2:4], tmp_path / "june/shots")
    queued(tab, first, 2)
    queued(tab, second, 4)
    expect(notice(tab, "listed under “shots (2)”")).to_be_visible()
    for folder in first, second:
        tab.set_input_files("#folder", folder)
    tab.set_input_files("#files", photos[4])
    expect(tab.locator(".tile")).to_have_count(5)
    checksums = {row["image"]: row["image_checksum"] for row in exported(tab, tmp_path / "captions.csv")}
    names = ["shots/0.png", "shots/1.png", "shots (2)/0.png", "shots (2)/1.png", photos[4].name]
    assert checksums == {name: image_checksum(photo.read_bytes()) for name, photo in zip(names, photos, strict=False)}


def test_no_card_moves_while_captions_arrive_and_an_export_meanwhile_has_no_blank_row(visit, model, photos, tmp_path):
    tab, names, held_back = visit(model), [f"{number}.png" for number in range(60)], []
    files = [upload(name, photos[0].read_bytes()) for name in names]  # equally confident, and so in the order of names
    asked = iter(range(60))
    tab.route(
        re.compile("v1/caption"), lambda route: route.continue_() if next(asked) < 10 else held_back.append(route)
    )
    tab.set_input_files("#files", files[50:] + files[:50])
    expect(tab.locator("#tally")).to_contain_text("50 being captioned")
    expect(tab.locator(".tile")).to_have_count(0)
    rows = exported(tab, tmp_path / "captions.csv", confirm=True)
    assert len(rows) == 10 and all(row["caption"] for row in rows)

    tab.get_by_role("button", name="Start now").click()
    first_ten = tab.locator(".tile .name").all_inner_texts()
    press(tab, "e")
    tab.unroute_all(behavior="ignoreErrors")
    tab.keyboard.type(" typed on")
    expect(tab.locator("#gridPager")).to_contain_text("1 to 48 of 60")
    assert tab.locator(".tile .name").all_inner_texts()[:10] == first_ten
    expect(chosen(tab).locator(".name")).to_have_text(first_ten[0])
    assert tab.locator("textarea:focus").input_value().endswith(" typed on")

    press(tab, "Enter")
    tab.get_by_role("button", name="Sort again").click()
    expect(tab.locator(".tile .name")).to_have_text(
        [first_ten[0], *[name for name in names if name != first_ten[0]][:47]]
    )
    tab.get_by_role("button", name="Next").click()
    expect(tab.locator(".tile")).to_have_count(12)
    expect(tab.locator(".tile").first).to_be_in_viewport()
    tab.get_by_role("button", name="Clear").click()
    tab.get_by_label("Discard that text too").check()
    tab.get_by_role("dialog").get_by_role("button", name="Clear").click()
    expect(tab.get_by_text("Drop a folder here")).to_be_visible()


def test_the_filters_choose_cards_and_a_decided_card_keeps_its_place(visit, model, folder):
    tab = visit(model)
    (folder / "0.png").rename(folder / "Crème jar.png")
    names = [str(file.relative_to(folder.parent)) for file in queued(tab, folder, 7)]
    press(tab, "a", "s")
    shown = tab.locator(".tile .name")
    for choice, expected in (
        ("approved", names[:1]),
        ("skipped", names[1:2]),
        ("failed", names[6:]),
        ("unreviewed", names[2:]),
    ):
        tab.get_by_label("Show").select_option(choice)
        expect(shown).to_have_text(expected)
    press(tab, "a")
    expect(shown).to_have_text(names[2:])
    expect(tab.locator("#tally b")).to_have_text("4 left of 7")
    press(tab, "u", "u")  # the second is of a card that the filter hides
    expect(chosen(tab).locator(".name")).to_have_text(names[1])
    tab.get_by_label("File name").press_sequentially("jar creme")
    expect(shown).to_have_text(["=shots/Crème jar.png"])
    tab.get_by_label("File name").press_sequentially("s")
    expect(tab.get_by_text("No card matches")).to_be_visible()


@pytest.mark.parametrize(("kind", "width"), [("PNG", 3000), ("TIFF", 1024)])
def test_zoom_shows_the_file_itself_and_magnifies_it(visit, model, photos, kind, width):
    tab, file = visit(model), io.BytesIO()
    Image.open(photos[0]).resize((3000, 1500)).save(file, kind)
    tab.set_input_files("#files", upload(f"label.{kind.lower()}", file.getvalue()))
    expect(chosen(tab)).to_be_focused()
    press(tab, "z")
    image = tab.locator(".zoom img")
    expect(image).to_have_js_property("naturalWidth", width)
    image.click(position={"x": 1200, "y": 330})
    assert image.bounding_box()["width"] >= 3000 and image.bounding_box()["x"] < -1500
    press(tab, "a", "Escape")
    expect(chosen(tab)).to_be_focused()
    expect(tab.locator(".verdict")).to_have_count(0)


def test_a_phone_can_undo_and_reads_what_the_buttons_mean(visit, model, own_bank, folder):
    tab = visit(model, own_bank)
    tab.set_viewport_size({"width": 340, "height": 640})
    files = queued(tab, folder, 7)
    for meaning in "similar images learn from it", "no other caption changes", "copy of the image does not get":
        expect(tab.get_by_text(meaning)).to_be_visible()
    card(tab, files[4]).get_by_role("button", name="Skip").tap()
    expect(tab.get_by_role("button", name="Undo")).to_be_in_viewport()
    tab.get_by_role("button", name="Undo").tap()
    expect(tab.locator(".verdict")).to_have_count(0)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 340 and not tab.locator("#queue [title]").count()


def test_an_unfamiliar_image_has_no_caption_to_accept_and_can_be_given_one(
    visit, ngram_model_with, narrow_bank, photos, tmp_path
):
    tab = visit(ngram_model_with(fallback=False), narrow_bank)
    queued(tab, folder_of(photos[:2], tmp_path / "shots"), 2)
    expect(chosen(tab)).to_contain_text(re.compile("No caption.*unfamiliar"))
    press(tab, "a")
    expect(tab.locator("#tally")).to_have_text("2 left of 2")
    press(tab, "w")
    expect(tab.locator(".said")).to_contain_text([re.compile("unfamiliar.*No caption")])
    expect(tab.get_by_role("alert")).to_have_count(0)
    tab.get_by_label("Correct it").fill("Now known")
    press(tab, "Enter")
    expect(notice(tab, "It had no caption")).to_be_visible()
    expect(tab.locator(".caption")).to_have_text(["Now known"])


def test_a_caption_that_was_cut_off_is_marked(visit, model, photos):
    tab = visit(model)
    tab.route(re.compile("v1/caption"), lambda route: route.continue_(url=f"{route.request.url}&max_tokens=2"))
    tab.set_input_files("#files", photos[0])
    expect(chosen(tab)).to_contain_text("cut off at the length limit")
