"""Steps and look-ups that the tests of the Review view share."""

import csv
import shutil

from playwright.sync_api import expect

from tests.browser import give_token


def folder_of(photos, path, names=None):
    """Copy the photos into a new folder, by default as 0.png, 1.png and so on."""
    for photo, name in zip(photos, names or [f"{number}.png" for number in range(len(photos))], strict=True):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, path / name)
    return path


def queued(tab, folder, count):
    """Add the folder, wait until the queue has this many cards, and return their files in the grid's order."""
    tab.set_input_files("#folder", folder)
    expect(tab.locator(".tile")).to_have_count(count)
    return [folder.parent / name for name in tab.locator(".tile .name").all_inner_texts()]


def card(tab, file):
    return tab.locator(".tile", has=tab.locator(".name", has_text=f"{file.parent.name}/{file.name}"))


def chosen(tab):
    return tab.locator(".tile[aria-current=true]")


def press(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)


def retype(tab, text):
    """Open the chosen card's editor, and type this in place of its text."""
    press(tab, "e", "Control+a")
    tab.keyboard.insert_text(text)


def second_tab(tab):
    other = tab.context.new_page()
    other.goto(tab.url)
    give_token(other)
    expect(other.locator("#tally")).to_be_visible()
    return other


def exported(tab, path, confirm=False):
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Export CSV").click()
        if confirm:
            tab.get_by_role("button", name="Export the rest").click()
    download.value.save_as(path)
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
